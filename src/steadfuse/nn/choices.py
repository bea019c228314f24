"""TransformerEngine's named choices, and the check of one."""

from typing import Any

# The triangle that each of TransformerEngine's mask types applies
MASK_TYPES: dict[str, Any] = {
    "no_mask": False,
    "padding": False,
    "arbitrary": False,
    "causal": "top_left",
    "padding_causal": "top_left",
    "causal_bottom_right": True,
    "padding_causal_bottom_right": True,
}


def one_of(name: str, value: Any, choices: Any) -> Any:
    if value not in tuple(choices):
        raise ValueError(f"{name} must be one of {', '.join(map(str, choices))}, got {value!r}")
    return value
