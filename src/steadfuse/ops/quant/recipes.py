"""The recipes: which format and which scales each of a layer's three tensors gets."""

import struct
from dataclasses import dataclass
from typing import Any, ClassVar

from steadfuse.ops.quant import kinds
from steadfuse.ops.quant.storage import Cast

ROLES = ("input", "weight", "gradient")
INPUT, WEIGHT, GRADIENT = range(3)


def _choice(recipe: Any, name: str, *choices: Any) -> None:
    value = getattr(recipe, name)
    if type(value) is not type(choices[0]) or value not in choices:
        raise ValueError(f"{name} must be {' or '.join(map(repr, choices))}, got {value!r}")


def _between(recipe: Any, name: str, types: Any, low: float, high: float) -> None:
    value = getattr(recipe, name)
    if type(value) not in types or not low <= value <= high:
        kind = "number" if float in types else "whole number"
        raise ValueError(f"{name} must be a {kind} from {low} to {high}, got {value!r}")


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """What all recipes share. "hybrid" takes E5M2 for gradients, and E4M3 for the rest."""

    fp8_format: str = "hybrid"

    def __post_init__(self) -> None:
        _choice(self, "fp8_format", "hybrid", "e4m3")

    def cast(self, role: int, fnuz: bool) -> Cast:
        """For the tensor of ROLES[role]."""
        raise NotImplementedError

    def _fp8(self, role: int, fnuz: bool) -> int:
        return 2 * int(fnuz) + int(role == GRADIENT and self.fp8_format == "hybrid")


@dataclass(frozen=True, kw_only=True)
class DelayedScaling(Recipe):
    """One scale for each tensor, from the amaxes of earlier steps. A cast reads its input once."""

    margin: int = 0  # The scale is divided by 2 to this power.
    amax_history_len: int = 1024
    amax_compute_algo: str = "max"

    def __post_init__(self) -> None:
        super().__post_init__()
        _between(self, "margin", (int,), 0, 16)
        _between(self, "amax_history_len", (int,), 1, 1 << 20)
        _choice(self, "amax_compute_algo", "max", "most_recent")

    def cast(self, role: int, fnuz: bool) -> Cast:
        return Cast(kinds.TENSOR, self._fp8(role, fnuz), margin=self.margin)


@dataclass(frozen=True, kw_only=True)
class _Measured(Recipe):
    power_of_2: bool = False  # Scales are rounded down to one.
    amax_epsilon: float = 0.0  # A smaller amax counts as this.
    _epsilon: ClassVar[int]  # Its bits. Not a field.

    def __post_init__(self) -> None:
        super().__post_init__()
        _choice(self, "power_of_2", False, True)
        _between(self, "amax_epsilon", (int, float), 0, 1e30)
        (vars(self)["_epsilon"],) = struct.unpack("i", struct.pack("f", abs(self.amax_epsilon)))

    def _cast(self, kind: int, role: int, fnuz: bool) -> Cast:
        return Cast(kind, self._fp8(role, fnuz), self.power_of_2, 0, self._epsilon)


@dataclass(frozen=True, kw_only=True)
class CurrentScaling(_Measured):
    """One scale for each tensor, or for each row of a usage, from the values at hand."""

    per_row: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        _choice(self, "per_row", False, True)

    def cast(self, role: int, fnuz: bool) -> Cast:
        return self._cast(kinds.ROW if self.per_row else kinds.TENSOR, role, fnuz)


@dataclass(frozen=True, kw_only=True)
class BlockScaling(_Measured):
    """One scale for each block: of 1 x 128 values where a dim is 1, and 128 x 128 where it is 2."""

    fp8_format: str = "e4m3"
    power_of_2: bool = True
    x_block_scaling_dim: int = 1
    w_block_scaling_dim: int = 2
    grad_block_scaling_dim: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        for tensor in ("x", "w", "grad"):
            _choice(self, f"{tensor}_block_scaling_dim", 1, 2)
        if self._dims().count(2) > 1:
            raise ValueError(
                "at most one block_scaling_dim may be 2, since no GEMM takes two matrices in "
                f"128 x 128 blocks, got {self._dims()}"
            )

    def _dims(self) -> tuple[int, int, int]:
        return self.x_block_scaling_dim, self.w_block_scaling_dim, self.grad_block_scaling_dim

    def cast(self, role: int, fnuz: bool) -> Cast:
        return self._cast(kinds.SQUARE if self._dims()[role] == 2 else kinds.BLOCK, role, fnuz)


@dataclass(frozen=True, kw_only=True)
class MXFP8(Recipe):
    """One power of two for each 32 values, rounded up. Fast only on Blackwell."""

    fp8_format: str = "e4m3"

    def cast(self, role: int, fnuz: bool) -> Cast:
        return Cast(kinds.MX, self._fp8(role, fnuz))


# As the commands call them
NAMED: dict[str, Recipe] = {
    "delayed": DelayedScaling(),
    "current": CurrentScaling(),
    "per-row": CurrentScaling(per_row=True),
    "block": BlockScaling(),
    "mxfp8": MXFP8(),
}


def require_recipe(recipe: Any) -> None:
    if not isinstance(recipe, (DelayedScaling, CurrentScaling, BlockScaling, MXFP8)):
        raise TypeError(
            "recipe must be one of sf.quant.DelayedScaling(), CurrentScaling(), BlockScaling() "
            f"and MXFP8(), got {recipe!r}"
        )
