"""`rope`, and the planned op under it."""

from typing import Any

import torch
from torch import Tensor

from steadfuse.ops.rope import planning, reference
from steadfuse.ops.softmax.checks import check_rank, check_rows, not_a_tensor
from steadfuse.runtime.autograd import Gradient
from steadfuse.runtime.plan import Output, TensorLike
from steadfuse.runtime.registry import OPS

# The dimensions of the batch and of the sequence. "thd" is a batch of one.
_AXES = {"bshd": (0, 1), "sbhd": (1, 0), "bhsd": (0, 2), "thd": (0, 1)}


def _outputs(
    x: TensorLike,
    cos: TensorLike,
    sin: TensorLike,
    starts: TensorLike | None,
    batch: int,
    sequence: int,
    interleaved: bool,
    per_feature: bool,
    backward: bool,
) -> list[Output]:
    shape, table = (1, *x.shape)[-4:], list(cos.shape)
    if list(sin.shape) != table:
        raise ValueError(f"sin has shape {list(sin.shape)}, but cos has {table}")
    if len(table) not in (2, 3) or (len(table) == 3 and table[0] != 1 and table[0] != shape[batch]):
        raise ValueError(
            f"cos must be [positions, pairs] or [{shape[batch]}, positions, pairs], "
            f"got shape {table}"
        )
    if per_feature and (table[-1] % 2 or table[-1] > shape[3]):
        raise ValueError(
            f"with per_feature, cos needs an even number of entries up to {shape[3]}, "
            f"got shape {table}"
        )
    if not per_feature and 2 * table[-1] > shape[3]:
        raise ValueError(
            f"cos needs one entry for each pair, so at most {shape[3] // 2} for heads of "
            f"{shape[3]}, got shape {table}. If it has one for each feature, pass per_feature=True"
        )
    if starts is None:
        if table[-2] < shape[sequence]:
            raise ValueError(f"cos must cover {shape[sequence]} positions, got shape {table}")
    elif starts.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"cu_seqlens must be int32 or int64, got {starts.dtype}")
    elif len(starts.shape) != 1 or starts.shape[0] < 1:
        raise ValueError(f"cu_seqlens must be [sequences + 1], got shape {list(starts.shape)}")
    return [Output(x.shape, x.dtype)]


def _save(ctx: Any, args: tuple[Any, ...], _: Tensor) -> None:
    if args[1].requires_grad or args[2].requires_grad:
        raise ValueError("cos and sin get no gradient, so they must not require one")
    ctx.save_for_backward(*args[1:4])
    ctx.form = (*args[4:8], not args[8])


def _gradient(ctx: Any, dy: Tensor) -> Any:
    return _rope(dy, *ctx.saved_tensors, *ctx.form), *[None] * 8


_rope = OPS.planned(
    "_rope(Tensor x, Tensor cos, Tensor sin, Tensor? cu_seqlens, int batch, int sequence, "
    "bool interleaved, bool per_feature, bool backward) -> Tensor",
    outputs=_outputs,
    launches=planning.rope,
    reference=reference.rope,
    keyed=["batch", "sequence"],
    gradient=Gradient(_save, _gradient),
)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    layout: str = "bshd",
    interleaved: bool = False,
    per_feature: bool = False,
    cu_seqlens: Tensor | None = None,
) -> Tensor:
    """Turns each pair (a, b) of features to (a cos - b sin, b cos + a sin). See docs/layers.md.

    Args:
        x: Queries or keys, in the `layout` "bshd", "sbhd", "bhsd" or "thd".
        cos, sin: [positions, pairs] or [batch, positions, pairs]. Further features pass through.
        interleaved: A pair is two neighbours. Otherwise it is features i and i + pairs.
        per_feature: The tables have an entry for each feature that turns, as transformers' do.
        cu_seqlens: For "thd", where each sequence starts, and the last one ends.
    """
    for name, tensor in (("x", x), ("cos", cos), ("sin", sin)):
        check_rows(name, tensor)
    if layout not in _AXES:
        raise ValueError(f"layout must be one of {', '.join(_AXES)}, got {layout!r}")
    check_rank("x", x, len(layout), layout)
    if cu_seqlens is not None:
        if not isinstance(cu_seqlens, Tensor):
            raise not_a_tensor("cu_seqlens", cu_seqlens)
        if layout != "thd":
            raise ValueError(f"cu_seqlens is for the layout 'thd', got {layout!r}")
    form = (*_AXES[layout], bool(interleaved), bool(per_feature), False)
    return _rope(x, cos, sin, cu_seqlens, *form)  # type: ignore[no-any-return]
