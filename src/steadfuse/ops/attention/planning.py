"""Turns an attention problem into launches."""

import math
from typing import Any

import torch

from steadfuse.ops.attention import addressing, tiles
from steadfuse.ops.attention.addressing import as_bhsd, destination
from steadfuse.ops.attention.checks import MOST_TOKENS
from steadfuse.ops.attention.problem import LARGEST_HEAD, THD, Problem, Sizes, sizes_of
from steadfuse.ops.layout.planning import contiguous, divisor, padded_scratch
from steadfuse.ops.softmax.planning import sink_gradient as add_up_sink
from steadfuse.runtime.plan import Plan, TensorMeta, cdiv, next_power_of_2

_L2_BYTES = 24 << 20  # That the heads running together may read again and again
_SCHEDULE_BLOCK = 512


def _sizes(p: Problem) -> Sizes:
    n = sizes_of(p)
    if max(n.d_qk, n.d_v) > LARGEST_HEAD or max(n.queries, n.keys) >= MOST_TOKENS:
        raise ValueError(
            f"the kernels take heads of up to {LARGEST_HEAD} features and under 2^29 tokens, got "
            f"q {list(p.q.shape)} and v {list(p.v.shape)}"
        )
    return n


def _seen(p: Problem) -> int:
    """The most keys that the band lets a query see. No length counts, as that would compile."""
    return p.left + p.right + 1 if min(p.left, p.right) >= 0 else MOST_TOKENS


def _tile(kernel: str, plan: Plan, p: Problem, n: Sizes) -> tiles.Tile:
    dense_terms = addressing.varies_by_query(p.bias) or addressing.varies_by_query(p.mask)
    head = max(n.d_qk, n.d_v)
    return tiles.choose(kernel, plan.gpu, head, p.q.dtype.itemsize, _seen(p), dense_terms)


def _order(section: int, count: int, heads: int) -> Any:
    return divisor(section), divisor(count), divisor(heads)


def _launch_tiles(
    plan: Plan, kernel: Any, p: Problem, n: Sizes, tile: tiles.Tile, heads: int, **args: Any
) -> None:
    """A program for each tile of each of `heads`. The tiles are of keys if `args` has `dk`."""
    from steadfuse.ops.attention.kernels.schedule import schedule_kernel

    of_keys = "dk" in args
    owned, streamed = (n.keys, n.queries) if of_keys else (n.queries, n.keys)
    if not owned * n.batch:
        return
    count, batch, table = cdiv(owned, tile.rows), n.batch, None
    if p.cu_seqlens_q or p.cu_seqlens_kv:
        sequences = addressing.sequences(p, n)
        count = owned // tile.rows + sequences["count"] + 2 if p.layout == THD else count * batch
        batch, table = 1, plan.scratch((count, 8), torch.int32)
        plan.launch(
            schedule_kernel,
            (cdiv(count, _SCHEDULE_BLOCK),),
            table_ptr=table,
            tiles=count,
            band=args["band"],
            **sequences,
            ROWS=tile.rows,
            KEYS=of_keys,
            BLOCK=_SCHEDULE_BLOCK,
            num_warps=8,
        )

    together = heads // n.kv_heads
    streams = n.heads // n.kv_heads if of_keys else 1
    token_bytes = streams * (n.d_qk + n.d_v) * p.q.dtype.itemsize
    fitting = min(64, _L2_BYTES // (token_bytes * min(streamed, _seen(p)) + 1))
    section = next((s for s in range(fitting, 1, -1) if batch * n.kv_heads % s == 0), 1)
    plan.launch(
        kernel,
        (batch * heads * count,),
        table_ptr=table,
        order=_order(section * together, count, heads),
        **args,
        ROWS=tile.rows,
        STEP=tile.step,
        TMA=tile.tma,
        num_warps=tile.warps,
        num_stages=tile.stages,
        **({"maxnreg": tile.registers} if tile.registers else {}),
    )


def _launch_rows(plan: Plan, kernel: Any, shape: tuple[int, ...], **args: Any) -> None:
    """For a kernel that passes once over a bhsd tensor."""
    batch, heads, tokens, features = shape
    rows = 4096 // max(32, next_power_of_2(features))
    count = cdiv(tokens, rows)
    order, sizes = _order(heads, count, heads), (heads, tokens, tokens)
    grid = (batch * heads * count,)
    plan.launch(kernel, grid, order=order, sizes=sizes, **args, ROWS=rows, num_warps=4)


def _sink_terms(plan: Plan, lse: TensorMeta) -> tuple[TensorMeta, TensorMeta]:
    return plan.scratch(lse.shape, torch.float32), plan.scratch(lse.shape, torch.float32)


def forward(plan: Plan, *args: Any) -> None:
    from steadfuse.ops.attention.kernels.forward import attention_fwd_kernel

    p = Problem(*args)
    n = _sizes(p)
    out, lse, details = plan.outputs
    q, k, v = addressing.operands(plan, *(as_bhsd(x, p.layout) for x in (p.q, p.k, p.v)))
    _launch_tiles(
        plan,
        attention_fwd_kernel,
        p,
        n,
        _tile("forward", plan, p, n),
        n.heads,
        out=destination(as_bhsd(out, p.out_layout), n.d_v),
        lse_ptr=lse,
        details=(details, details.strides[0]) if details.shape[0] else None,
        q=q,
        k=k,
        v=v,
        sink=addressing.vector(p.sink),
        **addressing.scoring(plan, p, n),
    )


def backward(plan: Plan, *args: Any) -> None:
    backward_into(plan, *plan.outputs[:3], *args)


def backward_into(plan: Plan, *args: Any) -> None:
    from steadfuse.ops.attention.kernels.backward import attention_dq_kernel

    dq, dk, dv, dout, dlse, out, lse, details, bias_grad = args[:9]
    p = Problem(*args[9:])
    n = _sizes(p)
    dsink, dbias = plan.outputs[-2:]
    inputs = [as_bhsd(x, p.layout) for x in (p.q, p.k, p.v)]
    results = [as_bhsd(x, p.out_layout) for x in (dout, out)]
    q, k, v, dout, out = addressing.operands(plan, *inputs, *results)
    sixteens = cdiv(n.queries, 16) + (p.cu_seqlens_q.shape[0] + 1 if p.layout == THD else 0)
    saved = plan.scratch((n.batch, n.heads, 3, 16 * sixteens), torch.float32), sixteens
    sink_terms = p.sink and _sink_terms(plan, lse)
    shared = dict(rows_saved=saved, dout=dout, q=q, k=k, v=v, **addressing.scoring(plan, p, n))

    _launch_tiles(
        plan,
        attention_dq_kernel,
        p,
        n,
        _tile("dq", plan, p, n),
        n.heads,
        dq=destination(as_bhsd(dq, p.layout), n.d_qk),
        sink_terms=sink_terms,
        dlse_ptr=dlse and contiguous(plan, dlse),
        out=out,
        gain_ptr=None if p.is_plain() else contiguous(plan, details),
        lse_ptr=contiguous(plan, lse),
        sink=addressing.vector(p.sink),
        **shared,
    )
    _key_gradients(plan, p, n, as_bhsd(dk, p.layout), as_bhsd(dv, p.layout), shared)
    if sink_terms:
        add_up_sink(plan, dsink, *sink_terms)
    if bias_grad:
        _bias_gradient(plan, p, n, dbias, shared)


def _key_gradients(
    plan: Plan, p: Problem, n: Sizes, dk: TensorMeta, dv: TensorMeta, shared: dict[str, Any]
) -> None:
    from steadfuse.ops.attention.kernels.backward import add_parts_kernel, attention_dkv_kernel

    tile, group = _tile("dkv", plan, p, n), n.heads // n.kv_heads
    # With few key heads, each is split into parts, so that there are programs for the whole GPU.
    programs = n.batch * n.kv_heads * cdiv(n.keys, tile.rows) * tile.warps
    wanted = min(group, cdiv(12 * plan.gpu.multiprocessors, programs or 1))
    parts = next(count for count in range(wanted, group + 1) if group % count == 0)
    finals = targets = [destination(x, x.shape[3]) for x in (dk, dv)]
    if parts > 1:
        shapes = [(n.batch, n.kv_heads * parts, n.keys, x.shape[3]) for x in (dk, dv)]
        sums = [padded_scratch(plan, shape, torch.float32) for shape in shapes]
        targets = [destination(x, shape[3]) for x, shape in zip(sums, shapes, strict=True)]
    gradients = dict(dk=targets[0], dv=targets[1], share=divisor(group // parts))
    _launch_tiles(plan, attention_dkv_kernel, p, n, tile, n.kv_heads * parts, **gradients, **shared)
    if parts > 1:
        for final, partial in zip(finals, sums, strict=True):
            shape = final[0].shape
            source = addressing.operand(partial)
            _launch_rows(
                plan, add_parts_kernel, shape, out=final, parts=source, count=parts, D=shape[3]
            )


def _bias_gradient(
    plan: Plan, p: Problem, n: Sizes, dbias: TensorMeta, shared: dict[str, Any]
) -> None:
    from steadfuse.ops.attention.kernels.bias import attention_dbias_kernel

    row_bytes = max(n.d_qk, n.d_v) * p.q.dtype.itemsize
    tile = 64 if row_bytes <= 256 and p.q.dtype.itemsize == 2 else 32 if row_bytes <= 512 else 16
    batch, heads, queries, keys = dbias.shape
    grid = (batch, heads, cdiv(queries, tile), cdiv(keys, tile))
    plan.launch(
        attention_dbias_kernel,
        (math.prod(grid),),
        dbias_ptr=dbias,
        grid=grid,
        whole=(n.batch, n.heads, cdiv(n.queries, tile), cdiv(n.keys, tile)),
        **addressing.sequences(p, n),
        **shared,
        TILE=tile,
        SUM_QUERIES=queries != n.queries,
        SUM_KEYS=keys != n.keys,
        num_warps=4,
        num_stages=1,
    )


def add_sink(plan: Plan, out: TensorMeta, lse: TensorMeta, sink: TensorMeta) -> None:
    from steadfuse.ops.attention.kernels.sink import add_sink_kernel

    _launch_rows(
        plan,
        add_sink_kernel,
        out.shape,
        new_out=destination(plan.outputs[0], out.shape[3]),
        new_lse_ptr=plan.outputs[1],
        out=addressing.operands(plan, out)[0],
        lse_ptr=contiguous(plan, lse),
        sink=addressing.vector(sink),
        D_V=out.shape[3],
    )


def sink_gradient(
    plan: Plan, dout: TensorMeta, out: TensorMeta, lse: TensorMeta, sink: TensorMeta
) -> None:
    from steadfuse.ops.attention.kernels.sink import sink_rows_kernel

    sink_terms = _sink_terms(plan, lse)
    dout_operand, out_operand = addressing.operands(plan, dout, out)
    _launch_rows(
        plan,
        sink_rows_kernel,
        out.shape,
        sink_terms=sink_terms,
        dout=dout_operand,
        out=out_operand,
        lse_ptr=contiguous(plan, lse),
        sink=addressing.vector(sink),
        D_V=out.shape[3],
    )
    add_up_sink(plan, plan.outputs[0], *sink_terms)
