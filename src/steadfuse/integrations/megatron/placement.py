"""Where and in which dtype Megatron wants new parameters."""

from typing import Any

import torch


def placement(config: Any) -> dict[str, Any]:
    device = "cpu" if config.use_cpu_initialization else torch.cuda.current_device()
    return dict(device=device, dtype=config.params_dtype)
