"""Validates what users give to grouped layers. Safe on symbolic sizes."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.quant.checks import members_of
from steadfuse.ops.quant.ops import splits_on_device
from steadfuse.ops.quant.storage import MOST_MEMBERS
from steadfuse.ops.softmax.checks import check_float, check_scores, not_a_tensor
from steadfuse.ops.swiglu.form import check_interleave
from steadfuse.runtime.autograd import is_recorded


def require(name: str, x: Any, shape: Sequence[int], device: torch.device) -> None:
    if not isinstance(x, Tensor):
        raise not_a_tensor(name, x)
    if tuple(x.shape) != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, got {list(x.shape)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, but the input on {device}")


def require_floats(name: str, x: Any, shape: Sequence[int], device: torch.device) -> None:
    require(name, x, shape, device)
    check_float(name, x)


def weight_and_bias(name: str, weight: Any, bias_name: str, bias: Any) -> None:
    check_scores(name, weight, 3, "[groups, out, in]")
    if not 1 <= weight.shape[0] <= MOST_MEMBERS:
        raise ValueError(
            f"{name} must have 1 to {MOST_MEMBERS} groups, got shape {list(weight.shape)}"
        )
    if bias is not None:
        require_floats(bias_name, bias, weight.shape[:2], weight.device)


def projections(gate_up: Any, down: Any, biases: tuple[Any, Any], run: int) -> None:
    weight_and_bias("gate_up", gate_up, "gate_up_bias", biases[0])
    weight_and_bias("down", down, "down_bias", biases[1])
    (groups, pairs, _), features = gate_up.shape, down.shape[2]
    if (groups, pairs) != (down.shape[0], 2 * features):
        raise ValueError(
            "gate_up must be [experts, 2 * features, in] and down [experts, out, features], got "
            f"shapes {list(gate_up.shape)} and {list(down.shape)}. For the other orientation, "
            "pass their .mT"
        )
    require("down", down, down.shape, gate_up.device)
    if down.dtype != gate_up.dtype:
        raise TypeError(f"down is {down.dtype}, but gate_up is {gate_up.dtype}")
    check_interleave(run, features)


def size(name: str, value: Any, least: int = 0, most: float = math.inf) -> int:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        limits = f"from {least}" + (f" to {most}" if most < math.inf else "")
        raise ValueError(f"{name} must be a whole number {limits}, got {value!r}")
    return int(value)


def splits_of(splits: Any, groups: int, rows: int, device: torch.device) -> Tensor:
    """Row counts on the host are checked, and sent without waiting for the GPU."""
    if isinstance(splits, Tensor) and splits.is_cpu and device.type == "cuda":
        members_of(splits, rows)
        splits = splits.to(device) if is_recorded() else splits.tolist()
    on_device = splits_on_device(splits, rows, device)
    if on_device is None:
        raise TypeError("splits must be a tensor or a list of integers, got None")
    members_of(on_device, rows)
    require("splits", on_device, (groups,), device)
    return on_device


def routing(index: Any, weights: Any, x: Tensor) -> None:
    if not isinstance(index, Tensor):
        raise not_a_tensor("index", index)
    if index.is_floating_point() or index.is_complex() or index.dtype == torch.bool:
        raise TypeError(f"index must be integers, got {index.dtype}")
    if index.dim() != x.dim() or index.shape[:-1] != x.shape[:-1]:
        raise ValueError(
            f"index must be [..., choices] for an input of shape {list(x.shape)}, "
            f"got shape {list(index.shape)}"
        )
    require("index", index, index.shape, x.device)
    require_floats("weights", weights, index.shape, x.device)
