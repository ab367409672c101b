"""Checks the options of a layer, and puts them in the engine's words."""

import math
import re

from ._arrays import PerAxis, whole_numbers

_SPELLINGS = {
    "constant": "zeros",
    "leakyrelu": "leaky-relu",
    "hardswish": "hard-swish",
    "hardsigmoid": "hard-sigmoid",
    "gelutanh": "gelu-tanh",
}
# The activations that are a clamp to the engine.
CLAMPS = {"relu": (0.0, math.inf), "relu6": (0.0, 6.0)}


def respelled(text: str) -> str:
    """The engine's name for one of PyTorch's functions, modules or modes."""
    name, colon, value = str(text).lower().partition(":")
    return _SPELLINGS.get(re.sub("[-_]", "", name), name) + colon + value


def pads(padding: PerAxis | str) -> list[int] | None:
    if not isinstance(padding, str):
        return whole_numbers("padding", padding)
    if padding not in ("same", "valid"):
        raise ValueError(f"padding {padding!r}: expected 'same', 'valid' or whole numbers")
    return None if padding == "same" else [0]


def bounds(clamp: tuple[float | None, float | None] | None, activation: str | None) -> tuple[float, float]:
    """The one clamp that does what both do in turn."""
    try:
        low, high = (None, None) if clamp is None else clamp
        low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise ValueError(f"clamp {clamp!r}: expected two bounds") from None
    if activation not in CLAMPS or not low <= high:
        return low, high
    least, most = CLAMPS[activation]
    return min(max(least, low), high), min(max(most, low), high)
