"""Which type of float a computation takes, and what that rounds."""

import sys
import warnings

import numpy as np

from ._arrays import Array, DType
from ._boxes import holds_any

FLOAT32 = np.dtype(np.float32)
FLOAT64 = np.dtype(np.float64)

_EXACT_IN_FLOAT64 = 2**53
# Beside a weight in this range, what underflows in float32 is far less than a roundoff.
_FLOAT32_RANGE = 2.0**-100, 2.0**127


class PrecisionWarning(UserWarning):
    """A long double, or an integer past 2^53 that meets floats, was rounded to float64."""


def float_type(data: DType) -> DType:
    """float32 if that holds every value of the type, or both its parts, and else float64."""
    return FLOAT32 if np.can_cast(data, np.complex64) else FLOAT64


def fits_float32(filters: Array) -> bool:
    """Whether rounding each filter along the first axis to float32 neither overflows nor loses it to underflow."""
    if filters.dtype.kind != "f" or filters.itemsize <= FLOAT32.itemsize:
        return True
    largest = abs(filters).max(tuple(range(1, filters.ndim)), initial=0)
    is_inside = (_FLOAT32_RANGE[0] <= largest) & (largest <= _FLOAT32_RANGE[1])
    return bool((is_inside | (largest == 0)).all())


def may_round(dtype: DType) -> bool:
    """Whether the type has values that float64 lacks."""
    return dtype.itemsize == 8 if dtype.kind in "iu" else not np.can_cast(dtype, np.complex128)


def warn_if_rounded(name: str, array: Array) -> None:
    """For an operand of a result in float64."""
    if not may_round(array.dtype):
        return
    if array.dtype.kind in "iu" and not holds_any(array, lambda x: (x > _EXACT_IN_FLOAT64) | (x < -_EXACT_IN_FLOAT64)):
        return
    # The warning is about the first line outside this package.
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__package__") == __package__:
        frame, level = frame.f_back, level + 1
    warnings.warn(f"{name} was rounded from {array.dtype} to float64", PrecisionWarning, stacklevel=level)
