"""The form of the gated activation: as users give it, and as planned ops take it."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple


class Gate(NamedTuple):
    """As in `kernels/gate.py`."""

    run: int  # Of gate's columns and of up's in turn. 0 for halves.
    clamped: bool
    alpha: Any
    limit: Any
    offset: Any


GATE = "int run, bool clamped, float alpha, float limit, float offset"


@dataclass(frozen=True, kw_only=True)
class SwiGLU:
    """gate * sigmoid(alpha * gate) * (up + offset), and where gate and up are in a projection.

    gpt-oss has `SwiGLU(interleave=1, alpha=1.702, limit=7.0, offset=1.0)`.
    """

    interleave: int | None = None  # They alternate in runs this long, or else lie in halves.
    alpha: float = 1.0
    limit: float | None = None  # First gate is capped at this, and up held within it.
    offset: float = 0.0

    def __post_init__(self) -> None:
        run = self.interleave
        if run is not None and (type(run) is not int or run < 1 or run & (run - 1)):
            raise ValueError(f"interleave must be a power of two or None, got {run!r}")
        for name, value in (("alpha", self.alpha), ("offset", self.offset)):
            if not isinstance(value, (int, float)) or not -math.inf < value < math.inf:
                raise ValueError(f"{name} must be a finite number, got {value!r}")
        if self.limit is not None and not (isinstance(self.limit, (int, float)) and self.limit > 0):
            raise ValueError(f"limit must be a positive number or None, got {self.limit!r}")


PLAIN = SwiGLU()


def gate_of(activation: Any) -> Gate:
    if not isinstance(activation, SwiGLU):
        raise TypeError(f"activation must be an sf.SwiGLU(), got {activation!r}")
    limit = activation.limit
    numbers = float(activation.alpha), 0.0 if limit is None else float(limit)
    return Gate(activation.interleave or 0, limit is not None, *numbers, float(activation.offset))


def check_interleave(run: int, features: int) -> None:
    if run and features % run:
        raise ValueError(f"interleave must divide the {features} features, got {run}")
