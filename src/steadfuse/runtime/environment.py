"""The versions and hardware that a result depends on, in words."""

import platform
from importlib import metadata

import torch

from steadfuse.runtime.platform import gpu_of


def version_of(package: str) -> str:
    """By import name: Triton alone is published under three."""
    names = metadata.packages_distributions().get(package, [package])
    try:
        return metadata.version(names[0])
    except metadata.PackageNotFoundError:
        return "not installed"


def versions() -> dict[str, str]:
    return {
        "steadfuse": version_of("steadfuse"),
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        "Triton": version_of("triton"),
    }


def device_name(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU ({platform.machine()})"
    arch = gpu_of(device).arch
    return f"{torch.cuda.get_device_name(device)} ({'sm' if isinstance(arch, int) else ''}{arch})"


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
