"""Each member's rows times its weight, and one of three endings.

    PLAIN     out = product + bias * scale
    GATED     z = product + bias, and out = the activation of z
    GRADIENT  x is the activation's gradient: out = z's, h = the activation again, and `sums` has
              each tile's part of the scale's

GRADIENT has no weight and no product. GATED may have none either, and then reads z, which has dense
rows.
"""

import triton
import triton.language as tl

from steadfuse.ops.grouped import endings
from steadfuse.ops.grouped.kernels.operands import (
    add_product,
    inverse_scales,
    load,
    pairs_of_runs,
    pieces_of,
    store,
    view_of,
)
from steadfuse.ops.grouped.kernels.schedule import entry
from steadfuse.ops.swiglu.kernels import gate

PLAIN, GATED, GRADIENT = map(tl.constexpr, (endings.PLAIN, endings.GATED, endings.GRADIENT))


@triton.jit
def _factors(
    scales: tl.tuple,
    tile: tl.tuple,
    column: tl.tensor,
    k: tl.tensor,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    X_KIND: tl.constexpr,
    W_KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNWISE: tl.constexpr,
) -> tl.tensor:
    """`scales` is (x's, the weight's, the padded rows of each weight as it was quantized)."""
    member, start = tile[0], tile[0] * scales[2]
    left = inverse_scales(scales[0], member, tile[3], k, ROWS, X_KIND, WIDTH, False)
    if COLUMNWISE:
        right = inverse_scales(scales[1], member, column, start + k, COLS, W_KIND, WIDTH, True)
    else:
        right = inverse_scales(scales[1], member, start + column, k, COLS, W_KIND, WIDTH, False)
    return left * tl.trans(right)


@triton.jit
def _z_views(
    z: tl.tuple,
    run: tl.tensor,
    RUN: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tuple:
    """A view for each part of a block. Apart, each ends with its last column."""
    if RUN is None:
        ptr, n_rows, n_cols, row_stride, col_stride = z[0]
        views: tl.tuple = ()
        for i in tl.static_range(2):
            start = ptr + i * run
            part = (start, n_rows, n_cols - run, row_stride, col_stride)
            views += (view_of((part,), ROWS, COLS, TMA),)
    else:
        views = (view_of(z, ROWS, 2 * COLS, TMA),)
    return views


@triton.jit
def _load_z(
    views: tl.tuple, spot: tl.tuple, ROWS: tl.constexpr, COLS: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tuple:
    z: tl.tuple = ()
    for i in tl.static_range(len(views)):
        z += (load(views[i], spot, ROWS, COLS * 2 // len(views), ALIGN),)
    return z


@triton.jit
def _rounded(parts: tl.tuple, DTYPE: tl.constexpr) -> tl.tuple:
    result: tl.tuple = ()
    for i in tl.static_range(len(parts)):
        result += (parts[i].to(DTYPE),)
    return result


@triton.jit
def _zero_rest(out: tl.tuple, first: tl.tensor, ALIGN: tl.constexpr) -> None:
    for row in range(first + 8 * tl.program_id(0), out[0][1], 8 * tl.num_programs(0)):
        for column in range(0, out[0][2], 512):
            store((out,), (0, row, 8, column), tl.zeros((8, 512), tl.float32), ALIGN)


@triton.jit
def rows_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    scales: tl.tuple,
    bias: tl.tuple,
    row_scale: tl.tuple,
    out: tl.tuple,
    z: tl.tuple,
    h: tl.tuple,
    sums: tl.tuple,
    table_ptr: tl.tensor,
    depth: tl.tensor,
    glu: tl.tuple,
    run: tl.tensor,
    ENDING: tl.constexpr,
    RUN: tl.constexpr,
    CLAMPED: tl.constexpr,
    ZERO_REST: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    X_KIND: tl.constexpr,
    W_KIND: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNWISE: tl.constexpr,
    NARROW: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    STEP: tl.constexpr,
    PIECE: tl.constexpr,
    TMA: tl.constexpr,
    TMA_STORE: tl.constexpr,
    FLATTEN: tl.constexpr,
    VECTOR: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """COLS and PIECE count the activation's features, or for PLAIN out's columns. A weight is
    [out, in] unless TRANSPOSED. WIDTH is that of the blocks that have scales, or 1."""
    ACROSS: tl.constexpr = 2 * COLS if ENDING == GATED else COLS
    APART: tl.constexpr = ENDING == GATED and RUN is None
    PARTS: tl.constexpr = 2 if APART else 1
    SPAN: tl.constexpr = PIECE * (ACROSS // COLS) // PARTS
    run = run // ALIGN * ALIGN
    if weight is not None:
        x_view = view_of(x, ROWS, STEP, TMA)
        if APART:
            w_view = pairs_of_runs(weight, run, COLS, STEP)
        elif TRANSPOSED:
            w_view = view_of(weight, STEP, ACROSS, TMA)
        else:
            w_view = view_of(weight, ACROSS, STEP, TMA)
    if ENDING == GRADIENT:
        out_views = _z_views(out, run, RUN, ROWS, PIECE, False)
    else:
        out_views = (view_of(out, ROWS, PIECE, TMA_STORE),)
    if z is not None:
        z_views = _z_views(z, run, RUN, ROWS, PIECE, TMA_STORE)
    DTYPE: tl.constexpr = out[0][0].dtype.element_ty

    for turn in tl.range(tl.program_id(0), tl.load(table_ptr), tl.num_programs(0), flatten=FLATTEN):
        tile = entry(table_ptr, turn)
        member, row, live, feature = tile[0], tile[1], tile[2], tile[5] * COLS
        column = gate.column_of(feature, run, RUN) if ENDING == GATED else feature
        if weight is not None:
            product = tl.zeros((ROWS, ACROSS), tl.float32)
            for k in range(0, depth, STEP):
                a = load(x_view, (member, row, live, k), ROWS, STEP, VECTOR)
                if APART:
                    b = w_view.load([member, feature // run * 2, feature % run, k])
                    b = tl.trans(b.reshape(ACROSS, STEP))
                elif TRANSPOSED:
                    b = load(w_view, (member, k, 0, column), STEP, ACROSS, VECTOR)
                else:
                    b = tl.trans(load(w_view, (member, column, 0, k), ACROSS, STEP, VECTOR))
                if WIDTH > 1:
                    factors = _factors(
                        scales, tile, column, k, ROWS, ACROSS, X_KIND, W_KIND, WIDTH, COLUMNWISE
                    )
                    product += tl.dot(a, b) * factors
                else:
                    product = add_product(product, a, b, NARROW)
            pieces = pieces_of(product, SPAN)

        scale = 1.0
        if row_scale is not None:
            scale = load((row_scale,), (member, row, live, 0), ROWS, 1, 1).to(tl.float32)
        total = tl.zeros((ROWS,), tl.float32)
        for p in tl.static_range(COLS // PIECE):
            spot = (member, row, live, feature + p * PIECE)
            values: tl.tuple = ()
            if weight is not None:
                for i in tl.static_range(PARTS):
                    piece, n = pieces[i * (COLS // PIECE) + p], column + i * run + p * SPAN
                    if scales is not None and WIDTH == 1:
                        piece *= _factors(
                            scales, tile, n, 0, ROWS, SPAN, X_KIND, W_KIND, 1, COLUMNWISE
                        )
                    if bias is not None:
                        term = load((bias,), (0, member, 1, n), 1, SPAN, 8)
                        piece += term.to(tl.float32) * (scale if ENDING == PLAIN else 1.0)
                    values += (piece,)
            elif ENDING == GRADIENT:
                values = (load((x,), spot, ROWS, PIECE, ALIGN).to(tl.float32),)

            if ENDING == PLAIN:
                store(out_views[0], spot, values[0], ALIGN)
            else:
                z_spot = (member, row, live, gate.column_of(spot[3], run, RUN))
                if weight is None:
                    parts = _load_z(z_views, z_spot, ROWS, PIECE, ALIGN)
                else:
                    parts = _rounded(values, DTYPE)  # As the backward pass will find them
                    if z is not None:
                        for i in tl.static_range(PARTS):
                            store(z_views[i], z_spot, parts[i], ALIGN)
                parts = gate.separated(parts, RUN)

            if ENDING == GATED:
                store(out_views[0], spot, gate.activation(parts, scale, glu, CLAMPED), ALIGN)
            elif ENDING == GRADIENT:
                d_gate, d_up, active = gate.gradients(values[0], parts, scale, glu, CLAMPED)
                dz = gate.interleaved(_rounded((d_gate, d_up), DTYPE), RUN)
                for i in tl.static_range(len(dz)):
                    store(out_views[i], z_spot, dz[i], ALIGN)
                if h is not None:
                    store((h,), spot, active * scale, ALIGN)
                total += tl.sum(values[0] * active, 1)

        rows = tl.arange(0, ROWS)
        if sums is not None:
            tl.store(sums[0] + tile[5].to(tl.int64) * sums[2] + row + rows, total, mask=rows < live)
    if ZERO_REST:
        _zero_rest(out, tl.load(table_ptr + 1), ALIGN)
