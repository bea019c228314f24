"""The activation or its gradient, by itself."""

import triton
import triton.language as tl

from steadfuse.ops.layout.kernels import divide
from steadfuse.ops.quant.kernels.places import load_tile, store_tile
from steadfuse.ops.swiglu.kernels import gate


@triton.jit
def swiglu_kernel(
    z: tl.tuple,
    dh: tl.tuple,
    h: tl.tuple,
    dz: tl.tuple,
    across: tl.tuple,
    glu: tl.tuple,
    run: tl.tensor,
    RUN: tl.constexpr,
    CLAMPED: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ALIGN: tl.constexpr,
) -> None:
    """z and dz are each (gate, up) or (both,). In the latter, COLS divides a `run` that is not
    RUN, unless there are only two."""
    down, right = divide(tl.program_id(0), across)
    row, feature = down.to(tl.int64) * ROWS, right.to(tl.int64) * COLS
    PARTS: tl.constexpr = 2 if RUN is None else 1
    run = run // ALIGN * ALIGN
    if len(z) == 2:
        columns: tl.tuple = (feature, feature)
    else:
        first = gate.column_of(feature, run, RUN)
        columns = (first, first + run)
    parts: tl.tuple = ()
    for i in tl.static_range(PARTS):
        parts += (load_tile(z[i % len(z)], (row, columns[i]), ROWS, 2 * COLS // PARTS, ALIGN),)
    parts = gate.separated(parts, RUN)
    if dh is not None:
        gradient = load_tile(dh, (row, feature), ROWS, COLS, ALIGN).to(tl.float32)
    if h is not None:
        store_tile(h, (row, feature), gate.activation(parts, 1.0, glu, CLAMPED), ALIGN)
    if dz is not None:
        d_gate, d_up, _ = gate.gradients(gradient, parts, 1.0, glu, CLAMPED)
        results = gate.interleaved((d_gate, d_up), RUN)
        for i in tl.static_range(PARTS):
            out = dz[i % len(dz)]
            if len(dz) < PARTS and i == 0:  # Gate's columns end where up's last run starts.
                out = (out[0], out[1], out[2] - run, out[3], out[4])
            store_tile(out, (row, columns[i]), results[i], ALIGN)
