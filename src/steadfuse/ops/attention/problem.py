"""One attention call in the form that every backend takes, and the layouts of its tensors."""

from typing import Any, NamedTuple, TypeVar

from torch import Tensor

BSHD, SBHD, BHSD, THD = range(4)
LAYOUTS = {"bshd": BSHD, "sbhd": SBHD, "bhsd": BHSD, "thd": THD}
NAMES = tuple(LAYOUTS)
UNBOUNDED = -1
LARGEST_HEAD = 256

# Where a dense layout has its batch, heads, tokens and features.
_AXES = ((0, 2, 1, 3), (1, 2, 0, 3), (0, 1, 2, 3))
_INVERSES = ((0, 2, 1, 3), (2, 0, 1, 3), (0, 1, 2, 3))

T = TypeVar("T")

SCHEMA = (
    "Tensor q, Tensor k, Tensor v, int layout, int out_layout, SymInt left, SymInt right,"
    " bool top_left, float? scale=None, Tensor? sink=None, Tensor? cu_seqlens_q=None,"
    " Tensor? cu_seqlens_kv=None, Tensor? cu_seqlens_q_padded=None,"
    " Tensor? cu_seqlens_kv_padded=None, Tensor? mask=None, Tensor? bias=None,"
    " Tensor? alibi_slopes=None, Tensor? seed=None, float dropout=0., bool max_logit=False"
)
KEYED = ("layout", "out_layout", "left", "right", "scale", "dropout")


class Problem(NamedTuple):
    """The arguments of SCHEMA. For a planner, each tensor is its description.

    Query i sees the keys from i + offset - left to i + offset + right. The offset is 0 for
    `top_left`, and otherwise the sequence's keys less its queries.
    """

    q: Any
    k: Any
    v: Any
    layout: int
    out_layout: int
    left: int
    right: int
    top_left: bool
    scale: float | None = None
    sink: Any = None
    cu_seqlens_q: Any = None
    cu_seqlens_kv: Any = None
    cu_seqlens_q_padded: Any = None
    cu_seqlens_kv_padded: Any = None
    mask: Any = None
    bias: Any = None
    alibi_slopes: Any = None
    seed: Any = None  # Two int32 words, if there is dropout
    dropout: float = 0.0
    max_logit: bool = False

    def seeded(self, seed: Tensor) -> "Problem":
        # Not by _replace, which torch.compile cannot trace in PyTorch 2.8.
        fields: Any = (*self[:-3], seed, self.dropout, self.max_logit)
        return Problem(*fields)

    def score_scale(self) -> float:
        return self.q.shape[-1] ** -0.5 if self.scale is None else self.scale

    def is_plain(self) -> bool:
        """Whether a logit is a positive multiple of a 16-bit product, which is the fast case."""
        unbiased = self.bias is None and self.alibi_slopes is None
        return unbiased and self.q.dtype.itemsize == 2 and (self.scale is None or self.scale > 0)


class Sizes(NamedTuple):
    """Packed sequences count as one batch entry."""

    batch: int
    heads: int
    queries: int
    keys: int
    kv_heads: int
    d_qk: int
    d_v: int


def sizes_of(p: Problem) -> Sizes:
    batch, heads, queries, d_qk = to_bhsd(p.q.shape, p.layout, 1)
    _, kv_heads, keys, d_v = to_bhsd(p.v.shape, p.layout, 1)
    return Sizes(batch, heads, queries, keys, kv_heads, d_qk, d_v)


def to_bhsd(values: Any, layout: int, batch: T) -> tuple[T, T, T, T]:
    """Reorders sizes or strides. `batch` stands in where the layout has none."""
    if layout == THD:
        return batch, values[1], values[0], values[2]
    b, h, s, d = _AXES[layout]
    return values[b], values[h], values[s], values[d]


def from_bhsd(values: tuple[T, T, T, T], layout: int) -> tuple[T, ...]:
    if layout == THD:
        return values[2], values[1], values[3]
    return tuple([values[axis] for axis in _INVERSES[layout]])


def view_as_bhsd(x: Tensor, layout: int) -> Tensor:
    if layout == BHSD:
        return x
    return x.transpose(0, 1)[None] if layout == THD else x.permute(_AXES[layout])


def view_from_bhsd(x: Tensor, layout: int) -> Tensor:
    if layout == BHSD:
        return x
    return x[0].transpose(0, 1) if layout == THD else x.permute(_INVERSES[layout])
