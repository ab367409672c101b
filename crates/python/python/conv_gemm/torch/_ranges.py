"""The ranges of values that calibration has seen, and the scales that follow from them."""

import contextlib
import math
from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from torch import Tensor

# A scale and a zero point.
Quantization: TypeAlias = tuple[float, int]


class Ranges:
    def __init__(self, seen: dict[str, tuple[float, float, float, int, int]] | None = None) -> None:
        # The least and the greatest value, the sum of their squares, how many were not 0, and how many there were.
        self.seen = seen or {}
        self.is_observing = False

    @contextlib.contextmanager
    def observing(self) -> Iterator[None]:
        self.is_observing = True
        try:
            yield
        finally:
            self.is_observing = False

    def observe(self, name: str, values: Tensor) -> None:
        low, high = values.amin().item(), values.amax().item()
        if not math.isfinite(high - low):
            raise ValueError(f"calibration gives values that are not finite, at {name}")
        # 0 is always among them, so that padding is exact.
        least, most, squares, live, count = self.seen.get(name, (0.0, 0.0, 0.0, 0, 0))
        squares, live = squares + values.square().sum().item(), live + int(values.count_nonzero())
        self.seen[name] = min(low, least), max(high, most), squares, live, count + values.numel()

    def quantization(self, name: str) -> Quantization:
        low, high, *_ = self.seen[name]
        scale = float(np.float32(max((high - low) / 255, 1e-15))) if high > low else 1.0
        return scale, min(round(-low / scale), 255)

    def rounding(self, input: str, gain: float, output: str) -> float:
        """What rounding an input to 8 bits adds to an output, over that output, both as root mean squares."""
        low, high, _, live_inputs, inputs = self.seen[input]
        *_, squares, live_outputs, _ = self.seen[output]
        # An input of 0 is exact, and an output that a clamp makes 0 loses its error.
        errors = ((high - low) / 255 * gain) ** 2 / 12 * live_inputs / inputs * live_outputs
        return math.sqrt(errors / (squares or math.inf))
