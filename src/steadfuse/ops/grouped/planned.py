"""The planned ops of grouped products. None has a derivative.

Rows past the sum of the splits are never read. They are written, as zeros, only with `zero_rest`,
and in the row scale's gradient.
"""

from steadfuse.ops.grouped import planning, problem, reference
from steadfuse.ops.grouped.problem import OUTER, PRODUCT
from steadfuse.ops.swiglu.form import GATE
from steadfuse.runtime.registry import OPS

_PRODUCT_KEYS = ("x_kind", "weight_kind", "n", "k")
_OUTER_KEYS = ("a_kind", "b_kind", "rows")

product = OPS.planned(
    f"_grouped_product({PRODUCT}, bool zero_rest) -> Tensor",
    outputs=problem.product,
    launches=planning.product,
    reference=reference.product,
    keyed=_PRODUCT_KEYS,
)
gated = OPS.planned(
    f"_grouped_gated({PRODUCT}, {GATE}, bool keep_z) -> (Tensor, Tensor)",
    outputs=problem.gated,
    launches=planning.gated,
    reference=reference.gated,
    keyed=(*_PRODUCT_KEYS, "run"),
)
gate_gradient = OPS.planned(
    f"_grouped_gate_gradient({PRODUCT}, {GATE}, Tensor z, bool need_h, bool need_scale)"
    " -> (Tensor, Tensor, Tensor)",
    outputs=problem.gate_gradient,
    launches=planning.gate_gradient,
    reference=reference.gate_gradient,
    keyed=(*_PRODUCT_KEYS, "run"),
)
outer = OPS.planned(
    f"_grouped_outer({OUTER}, bool transposed, ScalarType dtype) -> Tensor",
    outputs=problem.outer,
    launches=planning.outer,
    reference=reference.outer,
    keyed=_OUTER_KEYS,
)
outer_into = OPS.planned(
    f"_grouped_outer_into({OUTER}, Tensor(a!) out, bool add) -> ()",
    outputs=lambda *_: [],
    launches=planning.outer_into,
    reference=reference.outer_into,
    keyed=_OUTER_KEYS,
)
