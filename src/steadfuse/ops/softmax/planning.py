"""Turns the metadata of a softmax call into launches."""

import math
from typing import Any

import torch

from steadfuse.ops.layout.planning import Divisor, can_prefetch, divisor, untransposed
from steadfuse.ops.softmax import tiles
from steadfuse.ops.softmax.triangle import first_row_sees
from steadfuse.runtime.plan import Passed, Plan, TensorMeta, cdiv

_MAX_SEGMENTS = 256
# A head's mask that is smaller than this stays in the L2 cache until the next head reads it.
_CACHED_MASK_BYTES = 1 << 20


def forward(
    plan: Plan,
    x: TensorMeta,
    scale: Passed,
    triangle: int,
    mask: TensorMeta | None,
    sink: TensorMeta | None = None,
) -> None:
    import steadfuse.ops.softmax.kernels as kernels

    args = _row_arguments(plan, scale, triangle)
    y, vec = plan.outputs[0], args["VEC"]
    x, mask = untransposed(plan, x), mask and untransposed(plan, mask)
    args["x_ptr"], args["mask_ptr"], args["sink_ptr"] = x, mask, sink
    args["x_step"], args["x_dims"], args["X_ALIGN"] = _addressing(x, y, vec)
    args["mask_step"], args["mask_dims"], args["MASK_ALIGN"] = _addressing(mask, y, vec)
    args["sharing"] = mask and _sharing(args["mask_dims"], args["n_cols"])
    # Fused with the subtraction of the peak, the peak's own score would not come out as zero.
    args["enable_fp_fusion"] = False
    args["sink_prob_ptr"] = sink and plan.outputs[1]
    args["heads"] = sink and (divisor(x.shape[2]), divisor(x.shape[1]), sink.strides[0])
    _launch(plan, kernels.held_fwd_kernel, kernels.streamed_fwd_kernel, args, [x])


def backward(
    plan: Plan,
    dy: TensorMeta,
    y: TensorMeta,
    scale: Passed,
    triangle: int,
    sink_prob: TensorMeta | None = None,
) -> None:
    import steadfuse.ops.softmax.kernels as kernels

    args = _row_arguments(plan, scale, triangle)
    dx, vec = plan.outputs[0], args["VEC"]
    dy, y = untransposed(plan, dy), untransposed(plan, y)
    dots = sink_prob and plan.scratch(sink_prob.shape, torch.float32)
    args["dy_ptr"], args["y_ptr"], args["dot_ptr"] = dy, y, dots
    args["dy_step"], args["dy_dims"], args["DY_ALIGN"] = _addressing(dy, dx, vec)
    args["y_step"], args["y_dims"], args["Y_ALIGN"] = _addressing(y, dx, vec)
    _launch(plan, kernels.held_bwd_kernel, kernels.streamed_bwd_kernel, args, [dy, y])
    if sink_prob is not None:
        sink_gradient(plan, plan.outputs[1], dots, sink_prob)


def sink_gradient(plan: Plan, dsink: TensorMeta, dots: Any, sink_prob: TensorMeta) -> None:
    """Sums -sink_prob * dots, which are [batch, heads, queries], for each head."""
    import steadfuse.ops.softmax.kernels as kernels

    batches, heads, queries = sink_prob.shape
    plan.launch(
        kernels.sink_grad_kernel,
        (heads,),
        dsink_ptr=dsink,
        dot_ptr=dots,
        sink_prob_ptr=sink_prob,
        prob_strides=sink_prob.strides,
        count=batches * queries,
        n_queries=queries,
        BLOCK=4096,
        num_warps=16,
    )


def _row_arguments(plan: Plan, scale: Passed, triangle: int) -> dict[str, Any]:
    """The kernel arguments that the output's shape decides."""
    out = plan.outputs[0]
    shape = out.shape
    vec = tiles.vector_width(shape[-1], out.dtype.itemsize)
    return {
        "out_ptr": out,
        "n_rows": math.prod(shape[:-1]),
        "n_cols": shape[-1],
        "triangle": (divisor(shape[-2]), first_row_sees(triangle, *shape[-2:]))
        if triangle
        else None,
        "scale": scale,
        "VEC": vec,
        "RAGGED": shape[-1] % vec != 0,
    }


def _launch(
    plan: Plan, held: Any, streamed: Any, args: dict[str, Any], inputs: list[TensorMeta]
) -> None:
    out, n_rows, vec = plan.outputs[0], args["n_rows"], args["VEC"]
    body = args["n_cols"] // vec * vec
    backward, causal = len(inputs) == 2, args["triangle"] is not None
    masked = args.get("mask_ptr") is not None
    tile = tiles.choose(body, out.dtype.itemsize, backward, causal, masked)
    args["CHUNK"] = tile.chunk
    args["num_warps"] = max(1, tile.threads // plan.gpu.warp_size)
    if tile.registers and plan.gpu.backend == "cuda":
        args["maxnreg"] = tile.registers
    if tile.chunks:
        prefetches = can_prefetch(plan.gpu) and all(x.strides == out.strides for x in inputs)
        row_bytes = len(inputs) * tile.chunks * tile.chunk * out.dtype.itemsize
        args["ahead"] = (tile.prefetch << 20) // row_bytes if prefetches and tile.prefetch else None
        args["FEWEST"] = 1 if causal and tile.rows == 1 else tile.fewest
        plan.launch(held, (cdiv(n_rows, tile.rows),), ROWS=tile.rows, CHUNKS=tile.chunks, **args)
        return

    # With too few rows to fill the GPU, each is cut into segments, whose sums meet in scratch.
    steps = cdiv(body, tile.chunk)
    wanted = min(_MAX_SEGMENTS, 4 * plan.gpu.multiprocessors // max(n_rows, 1))
    steps_each = cdiv(steps, max(wanted, 1))
    segments = cdiv(steps, steps_each)
    grid = (n_rows * segments,)
    args.update(segments=(segments, steps_each), MAX_SEGMENTS=_MAX_SEGMENTS)
    if segments == 1:
        plan.launch(streamed, grid, partial_ptr=None, REDUCE=True, APPLY=True, **args)
    else:
        partials = plan.scratch((n_rows, segments, 1 if backward else 2), torch.float32)
        plan.launch(streamed, grid, partial_ptr=partials, REDUCE=True, APPLY=False, **args)
        plan.launch(streamed, grid, partial_ptr=partials, REDUCE=False, APPLY=True, **args)


def _addressing(
    tensor: TensorMeta | None, out: TensorMeta, vec: int
) -> tuple[int | None, tuple[Any, ...] | None, int]:
    """(step, dims, ALIGN) for `kernels.rows.source`, of an input that broadcasts to `out`."""
    if tensor is None:
        return None, None, 1
    shape = out.shape
    if tensor.strides == out.strides and tensor.shape == shape:
        return None, (shape[-1],), vec if tensor.aligned else 1

    strides = [0] * (len(shape) - len(tensor.shape))
    strides += [0 if n == 1 else s for n, s in zip(tensor.shape, tensor.strides, strict=True)]
    step = None if strides[-1] == 1 or shape[-1] == 1 else strides[-1]
    aligned = tensor.aligned and step is None
    dims: list[int] = []
    for d in range(len(shape) - 2, -1, -1):
        size, stride = shape[d], strides[d]
        if size == 1:
            continue
        # Vectors need every row to start as far past a vector's start as the output's row does.
        aligned = aligned and (stride - out.strides[d]) % vec == 0
        if dims and dims[-2] * dims[-1] == stride:
            dims[-1] *= size
        else:
            dims += (stride, size)
    # The count of dimensions is compiled in, so a batch or a query count of 1 must not change it.
    dims += (0, 1) * (3 - len(dims) // 2)
    return (
        step,
        tuple(divisor(n) if i % 2 else n for i, n in enumerate(dims[:-1])),
        vec if aligned else 1,
    )


def _sharing(dims: tuple[Any, ...], n_cols: int) -> tuple[Divisor, Divisor]:
    """(heads, rows per head) for `kernels.rows.row_at`; (1, 1) keeps the rows in order."""
    if len(dims) > 1 and dims[0] and not dims[2] and dims[1][0] * n_cols > _CACHED_MASK_BYTES:
        return dims[3], dims[1]
    return divisor(1), divisor(1)
