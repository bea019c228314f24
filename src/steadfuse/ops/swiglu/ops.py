"""`swiglu`, and the two planned ops under it."""

from typing import Any

from torch import Tensor

from steadfuse.ops.layout.ranks import call_in_four_dimensions
from steadfuse.ops.quant.checks import NOTHING
from steadfuse.ops.softmax.checks import check_alike, check_rows
from steadfuse.ops.swiglu import planning, reference
from steadfuse.ops.swiglu.form import GATE, PLAIN, SwiGLU, check_interleave, gate_of
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.plan import Output, TensorLike
from steadfuse.runtime.registry import OPS


def _outputs(z: TensorLike, up: TensorLike | None, run: int, *_: Any) -> list[Output]:
    if up is not None:
        check_alike("up", up, "gate", z)
        if run:
            raise ValueError(f"interleave is for gate and up in one tensor, got {run} with two")
        return [Output(z.shape, z.dtype)]
    if z.shape[-1] % 2:
        raise ValueError(f"without up, gate must be [..., 2 * features], got shape {list(z.shape)}")
    check_interleave(run, z.shape[-1] // 2)
    return [Output((*z.shape[:-1], z.shape[-1] // 2), z.dtype)]


def _gradients(
    dh: TensorLike, z: TensorLike, up: TensorLike | None, need_h: bool, *_: Any
) -> list[Output]:
    """Those of gate and up, and the activation again"""
    dz, h = Output(z.shape, z.dtype), Output(dh.shape, z.dtype)
    return [dz, NOTHING if up is None else dz, h if need_h else NOTHING]


def _save(ctx: Any, args: tuple[Any, ...], _: Tensor) -> None:
    ctx.save_for_backward(*args[:2])
    ctx.gate = args[2:]


def _gradient(ctx: Any, dh: Tensor) -> Any:
    z, up = ctx.saved_tensors
    dz, d_up, _ = backward(dh, z, up, False, *ctx.gate)
    return dz, None if up is None else d_up, *[None] * len(ctx.gate)


_forward = OPS.planned(
    f"_swiglu(Tensor gate, Tensor? up, {GATE}) -> Tensor",
    outputs=_outputs,
    launches=planning.forward,
    reference=reference.forward,
    keyed=["run"],
    gradient=Gradient(_save, _gradient),
)
backward = OPS.planned(
    f"_swiglu_backward(Tensor dh, Tensor gate, Tensor? up, bool need_h, {GATE})"
    " -> (Tensor, Tensor, Tensor)",
    outputs=_gradients,
    launches=planning.backward,
    reference=reference.backward,
    keyed=["run"],
)


def swiglu(gate: Tensor, up: Tensor | None = None, *, activation: SwiGLU = PLAIN) -> Tensor:
    """silu(gate) * up. The backward pass keeps both. See docs/layers.md.

    Args:
        gate, up: [..., features]. Without `up`, `gate` has both: [..., 2 * features].
        activation: Its variants, and how one tensor holds both.
    """
    check_rows("gate", gate)
    if up is not None:
        check_rows("up", up)
    return call_in_four_dimensions(_forward, gate, up, *gate_of(activation))  # type: ignore[no-any-return]
