"""The product of two quantized matrices: by cuBLAS where it has one, or else in 16 bits."""

from typing import NamedTuple

import torch
from torch import Tensor

from steadfuse.ops.quant import planned
from steadfuse.ops.quant.kinds import BLOCK, MX, ROW, SQUARE, TENSOR
from steadfuse.ops.quant.storage import Cast
from steadfuse.runtime.autograd import constant, is_recorded
from steadfuse.runtime.platform import Gpu, gpu_of
from steadfuse.runtime.registry import OPS


class Operand(NamedTuple):
    """One usage, padded with zeros as `for_product` asks."""

    data: Tensor
    scales: Tensor
    kind: int


def native_kinds(gpu: Gpu, cuda: tuple[int, ...], pytorch: tuple[int, ...]) -> tuple[int, ...]:
    """Those that `torch._scaled_mm` takes."""
    if gpu.arch == 90 and cuda >= (12, 9) and pytorch >= (2, 10):
        return TENSOR, ROW, BLOCK, SQUARE
    if isinstance(gpu.arch, int) and gpu.arch >= 100:
        return TENSOR, ROW, MX
    return TENSOR, ROW


_native: dict[torch.device, tuple[int, ...]] = {}


@constant
def is_native(kind: int, device: torch.device) -> bool:
    if device not in _native:
        texts = torch.version.cuda or "0.0", torch.__version__
        cuda, pytorch = (tuple(map(int, text.split(".")[:2])) for text in texts)
        on_gpu = device.type == "cuda"
        _native[device] = native_kinds(gpu_of(device), cuda, pytorch) if on_gpu else ()
    return kind in _native[device]


def for_product(cast: Cast, native: bool) -> Cast:
    # cuBLAS reads the scales of 128 x 128 blocks as if padded to 4 along the contraction, and
    # PyTorch hands them over unpadded: any other length than a multiple of 512 comes out wrong.
    along = 512 if native and cast.kind in (BLOCK, SQUARE) else 32 if cast.kind == MX else 16
    kept = cast.kind, cast.fp8, cast.power_of_2, cast.margin, cast.epsilon
    return Cast(
        *kept,
        swizzle=native and cast.kind == MX,
        row_multiple=16,
        column_multiple=along,
        keep_overflow=True,
    )


def wide_product(a: Tensor, b: Tensor, dtype: torch.dtype) -> Tensor:
    """a @ b in `dtype`, from sums in fp32."""
    with torch.autocast(a.device.type, enabled=False):
        if dtype == a.dtype or (a.is_cuda and (torch.version.hip or a.dtype == torch.float32)):
            return (a @ b).to(dtype)
        if a.is_cuda:
            return torch.mm(a, b, out_dtype=torch.float32).to(dtype)
        return (a.float() @ b.float()).to(dtype)


def add_wide_product(out: Tensor, a: Tensor, b: Tensor, overwrite: bool) -> None:
    """out += a @ b, where out is fp32. On NVIDIA's GPUs the product's own kernel adds."""
    if a.is_cuda and a.dtype != torch.float32 and not torch.version.hip:
        torch.addmm(out, a, b, torch.float32, beta=int(not overwrite), out=out)
    else:
        (out.copy_ if overwrite else out.add_)(wide_product(a, b, torch.float32))


def _native_product(
    a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool
) -> tuple[Tensor, Tensor | None]:
    """The product, and the bias if that is still to be added."""
    if a.kind == MX:
        scales = [x.scales.view(torch.float8_e8m0fnu) for x in (a, b)]
    else:
        scales = [a.scales, b.scales if a.kind == TENSOR else b.scales.T]
    made = torch.bfloat16 if a.kind == ROW else dtype  # The one that every GPU has for rows
    fused = None
    if bias is not None and made == dtype != torch.float32:
        missing = b.data.shape[0] - bias.shape[0]
        fused, bias = bias.to(dtype), None
        if missing or not fused.is_contiguous() or fused.data_ptr() % 16:
            fused = torch.cat([fused, fused.new_zeros(missing)])
    fast = fast and a.kind <= ROW
    return torch._scaled_mm(a.data, b.data.T, scales[0], scales[1], fused, None, made, fast), bias


def _emulated_product(a: Operand, b: Operand, dtype: torch.dtype) -> Tensor:
    """Under scales that are powers of two, bfloat16 holds every value exactly."""
    held = torch.bfloat16 if a.data.is_cuda else torch.float32
    left, right = (
        planned.dequantize(x.data, x.scales, None, x.data.shape[0], x.kind, False, False, held)
        for x in (a, b)
    )
    return wide_product(left, right.T, dtype)


def _product(
    a: Operand, b: Operand, bias: Tensor | None, m: int, n: int, dtype: torch.dtype, fast: bool
) -> Tensor:
    if not (a.data.numel() and b.data.numel()):
        out = a.data.new_zeros((m, n), dtype=dtype)
    elif is_native(a.kind, a.data.device):
        out, bias = _native_product(a, b, bias, dtype, fast)
    else:
        out = _emulated_product(a, b, dtype if bias is None else torch.float32)
    # Never a view, which its user could not change in place.
    if out.shape[1] != n:
        out = out[:m, :n].clone(memory_format=torch.contiguous_format)
    elif out.shape[0] != m:
        out.resize_(m, n)
    out = out if bias is None else out.float().add_(bias)
    return out if out.dtype == dtype else out.to(dtype)


_recorded = OPS.opaque(
    "_scaled_product(Tensor a, Tensor a_scales, int a_kind, Tensor b, Tensor b_scales, int b_kind, "
    "Tensor? bias, SymInt m, SymInt n, ScalarType dtype, bool fast) -> Tensor",
    lambda *args: _product(Operand(*args[:3]), Operand(*args[3:6]), *args[6:]),
    lambda a, *args: a.new_empty(args[6:8], dtype=args[8]),
)


def product(
    a: Operand, b: Operand, bias: Tensor | None, m: int, n: int, dtype: torch.dtype, fast: bool
) -> Tensor:
    """a @ b.T + bias, as [m, n]. `fast` lets the tensor cores keep their narrower sums."""
    if is_recorded() or a.data.is_meta:
        return _recorded(*a, *b, bias, m, n, dtype, fast)  # type: ignore[no-any-return]
    return _product(a, b, bias, m, n, dtype, fast)
