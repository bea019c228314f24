"""`sf.multi_tensor` under apex's positional arguments. The kernels choose their own chunks.

As in apex, only the capturable steps and SGD's are skipped when `noop_flag` is set.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from steadfuse import multi_tensor as mt
from steadfuse.multi_tensor import update_scale_hysteresis as update_scale_hysteresis

Lists = Sequence[Sequence[Tensor]]
Norms = tuple[Tensor, Tensor]


def _lists(tensor_lists: Lists, *counts: int) -> Lists:
    if len(tensor_lists) not in counts:
        wanted = " or ".join(map(str, counts))
        raise ValueError(f"tensor_lists must hold {wanted} lists, got {len(tensor_lists)}")
    return tensor_lists


def _norms(result: Any, per_tensor: bool | None) -> Norms:
    total, each = result if per_tensor else (result, result.new_empty(0))
    return total.view(1), each


@torch.no_grad()
def multi_tensor_scale(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, scale: float
) -> None:
    inputs, outputs = _lists(tensor_lists, 2)
    mt.scale(inputs, outputs, scale, overflow=noop_flag)


@torch.no_grad()
def multi_tensor_axpby(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, a: float, b: float, arg_to_check: int
) -> None:
    xs, ys, outputs = _lists(tensor_lists, 3)
    check: Any = {-1: "both", 0: "x", 1: "y"}.get(arg_to_check)
    mt.axpby(xs, ys, outputs, a, b, overflow=noop_flag if check else None, check=check or "both")


def multi_tensor_l2norm(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, per_tensor: bool | None = None
) -> Norms:
    return multi_tensor_unscale_l2norm(chunk_size, noop_flag, tensor_lists, 1.0, per_tensor)


@torch.no_grad()
def multi_tensor_unscale_l2norm(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    inv_scale: Tensor | float,
    per_tensor: bool | None = None,
) -> Norms:
    (tensors,) = _lists(tensor_lists, 1)
    result = mt.unscale_l2norm(tensors, inv_scale, per_tensor=bool(per_tensor), overflow=noop_flag)
    return _norms(result, per_tensor)


@torch.no_grad()
def multi_tensor_l2norm_scale(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    scale: float,
    per_tensor: bool | None = None,
) -> Norms:
    inputs, outputs = _lists(tensor_lists, 2)
    result = mt.l2norm_scale(
        inputs, outputs, scale, per_tensor=bool(per_tensor), overflow=noop_flag
    )
    return _norms(result, per_tensor)


def _adam_options(
    lr: Tensor | float,
    beta1: float,
    beta2: float,
    eps: float,
    step: Tensor | int,
    mode: int,
    bias_correction: int,
    weight_decay: float,
    /,
) -> dict[str, Any]:
    options: dict[str, Any] = dict(lr=lr, betas=(beta1, beta2), eps=eps, step=step)
    options.update(adam_w_mode=bool(mode), bias_correction=bool(bias_correction))
    return options | dict(weight_decay=weight_decay)


def multi_tensor_adam(chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *args: Any) -> None:
    """Then lr, beta1, beta2, eps, step, mode, bias_correction and weight_decay."""
    mt.adam(*_lists(tensor_lists, 4), **_adam_options(*args))


def multi_tensor_adam_capturable(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *args: Any
) -> None:
    """Then the arguments of `multi_tensor_adam`, and inv_scale."""
    options = _adam_options(*args[:-1])
    mt.adam(*_lists(tensor_lists, 4), **options, inv_scale=args[-1], overflow=noop_flag)


@torch.no_grad()
def _round_into(copies: Sequence[Tensor], masters: Sequence[Tensor]) -> None:
    """A pass of its own: with `master_params`, a stale copy would overrule its master."""
    mt.scale(masters, copies, 1.0)


def multi_tensor_adam_capturable_master(
    chunk_size: int, noop_flag: Tensor, tensor_lists: Lists, *args: Any
) -> None:
    grads, copies, *moments, masters = _lists(tensor_lists, 5)
    multi_tensor_adam_capturable(chunk_size, noop_flag, [grads, masters, *moments], *args)
    _round_into(copies, masters)


def multi_tensor_sgd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    wd: float,
    momentum: float,
    dampening: float,
    lr: float,
    nesterov: bool,
    first_run: bool,
    wd_after_momentum: bool,
    scale: float,
) -> None:
    grads, params, buffers, *copies = _lists(tensor_lists, 3, 4)
    options: dict[str, Any] = dict(momentum=momentum, dampening=dampening, nesterov=nesterov)
    options.update(first_run=first_run, weight_decay=wd, wd_after_momentum=wd_after_momentum)
    mt.sgd(grads, params, buffers, lr=lr, inv_scale=scale, overflow=noop_flag, **options)
    if copies:
        _round_into(copies[0], params)


def multi_tensor_adagrad(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    eps: float,
    mode: int,
    weight_decay: float,
) -> None:
    lists = _lists(tensor_lists, 3)
    mt.adagrad(*lists, lr=lr, eps=eps, weight_decay=weight_decay, adagrad_w_mode=bool(mode))


def multi_tensor_novograd(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    grad_norms: Tensor,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    norm_type: int,
) -> None:
    grads, params, exp_avgs = _lists(tensor_lists, 3)
    options = _adam_options(lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    options["reg_inside_moment"] = not options.pop("adam_w_mode")
    options.update(grad_averaging=bool(grad_averaging), norm_type=norm_type)
    mt.novograd(grads, params, exp_avgs, grad_norms, **options)


def multi_tensor_lamb(
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: Lists,
    lr: float,
    beta1: float,
    beta2: float,
    eps: float,
    step: int,
    bias_correction: int,
    weight_decay: float,
    grad_averaging: int,
    mode: int,
    global_grad_norm: Tensor,
    max_grad_norm: float,
    use_nvlamb: bool | None = None,
) -> None:
    options = _adam_options(lr, beta1, beta2, eps, step, mode, bias_correction, weight_decay)
    options.update(grad_averaging=bool(grad_averaging), use_nvlamb=bool(use_nvlamb))
    options.update(grad_norm=global_grad_norm, max_grad_norm=max_grad_norm)
    mt.lamb(*_lists(tensor_lists, 4), **options)
