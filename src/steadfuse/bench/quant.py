"""Casts of bfloat16 to FP8, beside the same arithmetic under `torch.compile`."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from steadfuse import quant
from steadfuse.bench.case import OURS, Case, Contender, Work, compiled, relative_error

_FP8 = torch.float8_e4m3fn
_LARGEST = torch.finfo(_FP8).max

# The recipe, the role, and the rows and columns that share a scale, with 0 for all of them
_CASTS = {
    "mxfp8": (quant.MXFP8(), "input", (1, 32)),
    "1x128": (quant.BlockScaling(), "input", (1, 128)),
    "128x128": (quant.BlockScaling(), "weight", (128, 128)),
    "delayed": (quant.DelayedScaling(), "input", (0, 0)),
    "current": (quant.CurrentScaling(), "input", (0, 0)),
    "per-row": (quant.CurrentScaling(per_row=True), "input", (1, 0)),
}


def cases(device: torch.device) -> Iterator[Case]:
    large, odd = ((16384, 8192), (15001, 2880)) if device.type == "cuda" else ((128, 256), (70, 96))
    problems: list[Any] = [(name, both, large, "") for name in _CASTS for both in (False, True)]
    problems += [("mxfp8", True, large, extra) for extra in ("swizzle", "bias_gradient", "splits")]
    problems += [(name, True, odd, "") for name in ("mxfp8", "1x128", "current")]
    for name, both, (rows, cols), extra in problems:
        # A scale for more than a tile needs a read of its own.
        reads = 2 if name == "current" or (name == "per-row" and both) else 1
        label = f"{name} {'both' if both else 'rowwise'} {rows} x {cols} {extra}".strip()
        work = partial(_work, name, both, (rows, cols), extra, device)
        yield Case(label, work, rows * cols * (2 * reads + 1 + both))


def _plain(name: str, x: Tensor) -> tuple[Tensor, ...]:
    """One usage: its values, and its scales."""
    down, along = (n or size for n, size in zip(_CASTS[name][2], x.shape, strict=True))
    blocks = x.float().reshape(x.shape[0] // down, down, -1, along)
    amax = blocks.abs().amax((1, 3), keepdim=True)
    inverse = amax.clamp(min=1e-30) / _LARGEST
    if name in ("mxfp8", "1x128", "128x128"):
        inverse = ((inverse.view(torch.int32) + 0x7FFFFF) & 0x7F800000).view(torch.float32)
    used = torch.full_like(inverse, 1 / 64) if name == "delayed" else inverse
    values = (blocks * used.reciprocal()).clamp(-_LARGEST, _LARGEST).to(_FP8).reshape(x.shape)
    kept = (inverse.view(torch.int32) >> 23).to(torch.uint8) if name == "mxfp8" else inverse
    return values.contiguous(), kept


def _work(name: str, both: bool, shape: tuple[int, int], extra: str, device: torch.device) -> Work:
    x = torch.randn(shape, dtype=torch.bfloat16, device=device)
    recipe, role, _ = _CASTS[name]
    options: dict[str, Any] = {"role": role, "columnwise": both} | ({extra: True} if extra else {})
    if name == "delayed":
        options["amax"] = torch.full((1,), 7.0, device=device)
    if extra == "splits":
        options["splits"] = torch.randint(32, (shape[0],), device=device).bincount(minlength=32)

    def plain(x: Tensor) -> tuple[Tensor, ...]:
        return _plain(name, x) + (_plain(name, x.T) if both else ())

    def error(result: Any) -> float:
        if isinstance(result, quant.Quantized):
            back = result.dequantize(torch.float32, columnwise=both)
            # FP8's own rounding is 2.7% of normal values.
            return abs(relative_error(back, x.float()) - 0.027)
        return relative_error(result[0].float(), _plain(name, x)[0].float())

    contenders: dict[str, Contender] = {OURS: lambda: partial(quant.quantize, x, recipe, **options)}
    if device.type == "cuda" and not extra and shape[0] % 128 == 0:
        contenders["compile"] = lambda: partial(compiled(plain), x)
    return Work(contenders, error)
