"""main_grad += d_output^T input, summed in fp32 over all the leading dimensions."""

import torch
from torch import Tensor

from steadfuse.ops.linear.ops import as_rows
from steadfuse.ops.linear.product import add_wide_product, wide_product
from steadfuse.ops.softmax.checks import check_float


def _check(x: Tensor, dy: Tensor, main_grad: Tensor, dtypes: tuple[torch.dtype, ...]) -> None:
    check_float("input", x)
    if dy.dtype != x.dtype:
        raise TypeError(f"d_output must be {x.dtype} as input is, got {dy.dtype}")
    if main_grad.dtype not in dtypes:
        raise TypeError(f"main_grad must be {' or '.join(map(str, dtypes))}, got {main_grad.dtype}")
    rows = x.shape[:-1].numel(), dy.shape[:-1].numel()
    if rows[0] != rows[1] or main_grad.shape != dy.shape[-1:] + x.shape[-1:]:
        raise ValueError(
            "input, d_output and main_grad must be [..., in], [..., out] and [out, in], got "
            f"{list(x.shape)}, {list(dy.shape)} and {list(main_grad.shape)}"
        )


@torch.no_grad()
def _accumulate(x: Tensor, dy: Tensor, main_grad: Tensor, *dtypes: torch.dtype) -> None:
    _check(x, dy, main_grad, dtypes)
    x, dy = as_rows(x), as_rows(dy)
    if not len(x):
        return
    if main_grad.dtype == x.dtype:
        main_grad.addmm_(dy.T, x)
    elif main_grad.dtype == torch.float32:
        add_wide_product(main_grad, dy.T, x, overwrite=False)
    else:
        main_grad.add_(wide_product(dy.T, x, torch.float32))


def wgrad_gemm_accum_fp32(input: Tensor, d_output: Tensor, main_grad: Tensor) -> None:
    _accumulate(input, d_output, main_grad, torch.float32)


def wgrad_gemm_accum_fp16(input: Tensor, d_output: Tensor, main_grad: Tensor) -> None:
    _accumulate(input, d_output, main_grad, torch.float16, torch.bfloat16)
