"""Weight gradients that go into `weight.main_grad`, by Megatron's convention."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.linear.product import wide_product


def main_grad_of(weight: Any) -> Tensor:
    main_grad = getattr(weight, "main_grad", None)
    if not isinstance(main_grad, Tensor):
        raise ValueError("fuse_wgrad_accumulation needs a tensor in weight.main_grad")
    wanted = (weight.shape, weight.device, True)
    if (main_grad.shape, main_grad.device, main_grad.is_floating_point()) != wanted:
        raise ValueError(
            f"weight.main_grad must be floats of shape {list(weight.shape)} on {weight.device}, "
            f"got {main_grad.dtype} of shape {list(main_grad.shape)} on {main_grad.device}"
        )
    return main_grad


def is_asked_for(ctx: Any, position: int = 1) -> bool:
    """Whether this backward pass wants the weight's gradient, and not only the input's.

    `position` is the weight's among the tensors that the forward pass took.
    """
    try:
        return torch._C._will_engine_execute_node(ctx.next_functions[position][0])
    except RuntimeError:  # Its answer for a leaf that was named to `autograd.grad`
        return True


def overwrites(weight: Any, first_microbatch: bool) -> bool:
    return first_microbatch or bool(getattr(weight, "overwrite_main_grad", False))


def accumulate(weight: Any, gradient: Tensor, overwrite: bool) -> Tensor | None:
    """Returns what autograd is to take as the weight's gradient."""
    main_grad = main_grad_of(weight)
    if overwrites(weight, overwrite):
        main_grad.copy_(gradient)
    else:
        main_grad.add_(gradient)
    return stand_in(weight)


def stand_in(weight: Any) -> Tensor | None:
    """For a gradient that has gone into `main_grad`."""
    if not hasattr(weight, "grad_added_to_main_grad"):
        return None
    # Megatron's hooks run only for a gradient, and add it to main_grad if they ask for zeros.
    weight.grad_added_to_main_grad = True
    make = torch.zeros_like if getattr(weight, "zero_out_wgrad", False) else torch.empty_like
    return make(weight)


class AccumulatingLinear(torch.autograd.Function):
    """For matrices that are not quantized, with products in `dtype`."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Any, dtype: torch.dtype, overwrite: bool
    ) -> Tensor:
        ctx.weight, ctx.overwrite = weight, overwrite
        x, weight = x.to(dtype), weight.to(dtype)
        ctx.save_for_backward(x, weight)
        return torch.nn.functional.linear(x, weight, bias if bias is None else bias.to(dtype))

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Any:
        refuse_second_derivative()
        x, weight = ctx.saved_tensors
        need_x, _, need_bias = ctx.needs_input_grad[:3]
        dx = wide_product(dy, weight, dy.dtype) if need_x else None
        dw = None
        if is_asked_for(ctx):
            dw = accumulate(ctx.weight, wide_product(dy.T, x, torch.float32), ctx.overwrite)
        return dx, dw, dy.sum(0) if need_bias else None, None, None


def refuse_second_derivative() -> None:
    if not torch.compiler.is_compiling() and torch.is_grad_enabled():
        raise NotImplementedError(
            "grouped layers, linear_cross_entropy, and a Linear with a recipe or "
            "fuse_wgrad_accumulation have no second derivative"
        )
