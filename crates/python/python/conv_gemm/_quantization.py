"""The keywords of layers with 8-bit inputs and weights."""

from typing import Any

from numpy.typing import ArrayLike

from ._arrays import as_array, whole_number, whole_numbers

KEYWORDS = [f"{part}_{kind}" for part in ("input", "weight", "output", "residual") for kind in ("scale", "zero_point")]
_NEEDS = {
    "input_scale": "weight_scale",
    "weight_scale": "input_scale",
    "output_scale": "input_scale",
    "output_zero_point": "output_scale",
    "residual_scale": "output_scale",
    "residual_zero_point": "residual_scale",
}


def integer_options(given: dict[str, ArrayLike]) -> dict[str, Any]:
    """Pairs each scale with its zero point. The engine checks their values."""
    for keyword, partner in _NEEDS.items():
        if keyword in given and partner not in given:
            raise ValueError(f"{keyword} needs {partner}")

    def scales(part: str) -> list[float]:
        return [float(scale) for scale in as_array(f"{part}_scale", given.get(f"{part}_scale", 1)).flat]

    def pair(part: str) -> tuple[float | None, int]:
        if len(values := scales(part)) != 1:
            raise ValueError(f"{part}_scale has {len(values)} values: expected one")
        zero_point = whole_number(f"{part}_zero_point", given.get(f"{part}_zero_point", 0), -128, 255)
        return values[0] if f"{part}_scale" in given else None, zero_point

    return {
        "input": pair("input"),
        "weight": (scales("weight"), whole_numbers("weight_zero_point", given.get("weight_zero_point", 0), -128, 255)),
        "output": pair("output") if "output_scale" in given else None,
        "residual": pair("residual") if "residual_scale" in given else None,
    }
