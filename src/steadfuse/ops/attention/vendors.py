"""cuDNN and PyTorch's flash kernels, with a sink on top. Tensors here are bhsd."""

from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor

from steadfuse.ops.attention import planned
from steadfuse.ops.attention.problem import UNBOUNDED, Problem, view_as_bhsd, view_from_bhsd
from steadfuse.runtime.autograd import is_recorded

aten = torch.ops.aten


class Vendor(Protocol):
    """`settings` is (left, right, scale). `state` is whatever else the backward pass needs."""

    def forward(self, qkv: Any, settings: Any, with_lse: bool) -> tuple[Tensor, Tensor, Any]:
        """The output, the log-sum-exp as [batch, heads, queries], and the state."""

    def backward(
        self, dout: Tensor, qkv: Any, settings: Any, out: Tensor, lse: Tensor, state: Any
    ) -> Any: ...


class _Cudnn:
    def forward(self, qkv: Any, settings: Any, with_lse: bool) -> tuple[Tensor, Tensor, Any]:
        (q, k, v), (_, right, scale) = qkv, settings
        # The function takes less host time, but Dynamo can trace only the op.
        home: Any = aten if torch.compiler.is_compiling() else torch
        results = home._scaled_dot_product_cudnn_attention(
            q, k, v, None, with_lse, 0.0, right != UNBOUNDED, scale=scale
        )
        out, lse = results[:2]
        return out, lse.view(out.shape[:3]) if with_lse else lse, results[6:8]

    def backward(
        self, dout: Tensor, qkv: Any, settings: Any, out: Tensor, lse: Tensor, state: Any
    ) -> Any:
        _, right, scale = settings
        if torch.compiler.is_compiling():
            # A compiler drops this copy where it can, but adds one if it is asked for strides.
            dout = torch.empty_like(out).copy_(dout)
        else:
            dout = _with_strides(out.stride(), dout)
        lengths = qkv[0].shape[2], qkv[1].shape[2]
        unpacked = (None, None, None, *lengths, 0.0, right != UNBOUNDED)
        return aten._scaled_dot_product_cudnn_attention_backward.default(
            dout, *qkv, out, lse[..., None], *state, *unpacked, scale=scale
        )


class _Flash:
    def forward(self, qkv: Any, settings: Any, with_lse: bool) -> tuple[Tensor, Tensor, Any]:
        q, k, v = (x.transpose(1, 2) for x in qkv)
        out, lse, *state, _ = aten._flash_attention_forward.default(
            q, k, v, None, None, q.shape[1], k.shape[1], 0.0, False, False, **_keywords(settings)
        )
        return out.transpose(1, 2), lse.contiguous(), state

    def backward(
        self, dout: Tensor, qkv: Any, settings: Any, out: Tensor, lse: Tensor, state: Any
    ) -> Any:
        dout, q, k, v, out = (x.transpose(1, 2) for x in (dout, *qkv, out))
        if misaligned(dout):
            dout = dout.clone()
        unpacked = (None, None, q.shape[1], k.shape[1], 0.0, False)
        gradients = aten._flash_attention_backward.default(
            dout, q, k, v, out, lse, *unpacked, *state, **_keywords(settings)
        )
        return [x.transpose(1, 2) for x in gradients]


def _keywords(settings: Any) -> dict[str, Any]:
    left, right, scale = settings
    return {"scale": scale, "window_size_left": left, "window_size_right": right}


VENDORS: dict[str, Vendor] = {"cudnn": _Cudnn(), "flash": _Flash()}


def misaligned(x: Tensor) -> bool:
    # A compiler aligns what it allocates, and cannot trace an offset.
    return not torch.compiler.is_compiling() and bool(x.storage_offset() % 8)


def _with_strides(strides: tuple[int, ...], dout: Any) -> Any:
    """PyTorch keys cuDNN's plans on the strides of q, k and v alone, so others must not vary."""
    if dout is None or (dout.stride() == strides and not misaligned(dout)):
        return dout
    return dout.new_empty_strided(dout.shape, strides).copy_(dout)


def _usable(x: Tensor) -> Tensor:
    *outer, inner = x.stride()
    if inner == 1 and all(s > 0 and s % 8 == 0 for s in outer) and not misaligned(x):
        return x
    return x.clone(memory_format=torch.contiguous_format)


def _run(name: str, qkv: Any, sink: Tensor | None, settings: Any, with_lse: bool) -> Any:
    out, lse, state = VENDORS[name].forward(qkv, settings, with_lse or sink is not None)
    if sink is not None:
        out, lse = planned.add_sink(out, lse, sink)
    return out, lse, state


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, q: Tensor, k: Tensor, v: Tensor, sink: Any, name: str, layout: int, *settings: Any
    ) -> Any:
        qkv = [_usable(view_as_bhsd(x, layout)) for x in (q, k, v)]
        out, lse, state = _run(name, qkv, sink, settings, True)
        ctx.save_for_backward(*qkv, sink, out, lse, *state)
        ctx.name, ctx.layout, ctx.settings = name, layout, settings
        return out

    @staticmethod
    def backward(ctx: Any, dout: Tensor) -> Any:
        q, k, v, sink, out, lse, *state = ctx.saved_tensors
        dsink = planned.sink_gradient(dout, out, lse, sink) if ctx.needs_input_grad[3] else None
        gradients = VENDORS[ctx.name].backward(dout, (q, k, v), ctx.settings, out, lse, state)
        return *[view_from_bhsd(x, ctx.layout) for x in gradients], dsink, *[None] * 5


def attend(name: str, p: Problem, training: bool) -> Tensor:
    settings = (p.left, p.right, p.scale)
    if training and (p.sink is not None or is_recorded()):
        out = _Attention.apply(p.q, p.k, p.v, p.sink, name, p.layout, *settings)
    else:
        qkv = [_usable(view_as_bhsd(x, p.layout)) for x in (p.q, p.k, p.v)]
        out, _, _ = _run(name, qkv, p.sink, settings, training)
        if training:  # By the vendor op's own derivative, which takes far less host time
            out.register_hook(partial(_with_strides, out.stride()))
    return view_from_bhsd(out, p.out_layout).contiguous()
