"""Turns what users pass into the arrays and numbers that the engine takes."""

import operator
import sys
import warnings
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
PerAxis: TypeAlias = int | Sequence[int]

FLOAT32 = np.dtype(np.float32)


class PrecisionWarning(UserWarning):
    """Data in float64, or in integers of more than 16 bits, was narrowed to float32."""


def as_array(name: str, value: ArrayLike) -> Array:
    """A view of anything that holds real numbers."""
    if type(value) is not np.ndarray:
        # PyTorch does not lend a tensor that has a gradient.
        value = np.asarray(value.detach() if hasattr(value, "detach") else value)
    if value.dtype.kind not in "fiub":
        raise TypeError(f"{name} has type {value.dtype}: expected real numbers")
    return value


def contiguous(array: Array, dtype: DTypeLike) -> Array:
    """The array itself if the engine can read it in place, and else a copy."""
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


def narrowed(name: str, array: Array) -> Array:
    """The data in float32, with a warning if its type holds more."""
    if array.dtype != FLOAT32 and not np.can_cast(array.dtype, FLOAT32):
        # The warning is about the first line outside this package.
        frame, level = sys._getframe(), 1
        while frame.f_back and frame.f_globals.get("__package__") == __package__:
            frame, level = frame.f_back, level + 1
        warnings.warn(f"{name} was narrowed from {array.dtype} to float32", PrecisionWarning, stacklevel=level)
    return contiguous(array, FLOAT32)


def whole_numbers(name: str, value: Any, least: int = 0, most: int = sys.maxsize) -> list[int]:
    """One whole number or several, as a list."""
    if type(value) is int and least <= value <= most:
        return [value]
    try:
        numbers = list(map(operator.index, np.asarray(value, object).flat))
    except TypeError:
        raise ValueError(f"{name} {value!r}: expected whole numbers") from None
    if numbers and not least <= min(numbers) <= max(numbers) <= most:
        raise ValueError(f"{name} {value!r}: expected {least} to {most}")
    return numbers


def whole_number(name: str, value: Any, least: int = 0, most: int = sys.maxsize) -> int:
    numbers = whole_numbers(name, value, least, most)
    if len(numbers) != 1:
        raise ValueError(f"{name} {value!r}: expected one number")
    return numbers[0]
