"""A filter that is ready for data of one shape and type. Those with small kernels are kept for the next call."""

import functools
from typing import NamedTuple

import numpy as np

from ._arrays import Array, DType, Shape, contiguous
from ._boxes import boxes, holds_any, small_parts
from ._exact import ExactSums
from ._floats import FloatSums, NonFiniteSums
from ._lowering import Lowering
from ._precision import FLOAT64, fits_float32
from ._slabs import is_one_slab
from ._windows import Windows

_KEPT_FILTERS = 16
_KEPT_KERNEL_BYTES = 1 << 16
# Python sees Ctrl-C after so many elements.
_SCALED_AT_ONCE = 1 << 22

_lowering = functools.lru_cache(maxsize=256)(Lowering)


class Recipe(NamedTuple):
    """All that decides a filter, except the values of its kernel."""

    windows: Windows
    correlates: bool
    method: str
    data_type: DType
    result_type: DType


class Filter:
    def __init__(self, recipe: Recipe, kernel: Array) -> None:
        windows = recipe.windows
        self._is_real = "c" not in (recipe.data_type.kind, kernel.dtype.kind)
        self._lowering = lowering = _lowering(windows, recipe.data_type.kind == "c", kernel.dtype.kind == "c")
        kernel = kernel.reshape(windows.kernel_shape)
        weights = lowering.weights(conjugated(kernel) if recipe.correlates else flipped(kernel, windows.axes))
        self._sums = sums = _choose_sums(recipe, lowering, weights)

        is_plain = isinstance(sums, FloatSums) and sums.plan.output_type == recipe.result_type and lowering.keeps_order
        self._is_one_run = is_plain and is_one_slab(sums.plan, lowering.images)
        # A transform's rounding can take a sum of positive terms below 0.
        rounds = recipe.result_type.kind != "i" and sums.plan.algorithm in ("fft", "winograd")
        self._may_dip = rounds and self._is_real and not _has_negative(weights)

    def apply(self, data: Array, result: Array, is_the_users: bool) -> None:
        if self._is_one_run and not is_the_users and type(data) is np.ndarray:
            # Cutting and arranging would take longer than a small filter does.
            plan = self._sums.plan
            plan.run(contiguous(data, plan.input_type), result)
        elif result.size:
            self._fill(data, result, is_the_users)
        if self._may_dip and _has_negative(result.real) and not _has_negative(data):
            for part in small_parts(result.real):
                np.maximum(part, 0, out=part)

    def _fill(self, data: Array, result: Array, is_the_users: bool) -> None:
        if self._is_real and result.dtype.kind == "c":
            for part in small_parts(result.imag):
                part[...] = 0
            result = result.real
        x, y = self._lowering.input(data), self._lowering.output(result)
        if is_the_users and isinstance(self._sums, ExactSums) and self._sums.may_overflow(data):
            # A trial into a single element, so that an error leaves the user's array as it was.
            self._sums.fill(x, np.ndarray(y.shape, y.dtype, bytearray(8), strides=[0] * y.ndim))
        self._sums.fill(x, y)


class Scaling:
    """A real kernel of one tap only multiplies, which takes less time than a plan."""

    def __init__(self, recipe: Recipe, kernel: Array) -> None:
        self._kernel = kernel.reshape(recipe.windows.kernel_shape)
        self._type = recipe.result_type if fits_float32(kernel.ravel()) else FLOAT64

    def apply(self, data: Array, result: Array, is_the_users: bool) -> None:
        kernel = np.broadcast_to(self._kernel, result.shape)
        values = np.broadcast_to(np.ma.getdata(data), result.shape)
        hidden = np.broadcast_to(np.ma.getmask(data), result.shape)
        with np.errstate(all="ignore"):
            for box in boxes(result.shape, _SCALED_AT_ONCE):
                part = values[box] if type(data) is np.ndarray else np.where(hidden[box], 0, values[box])
                np.multiply(part, kernel[box], out=result[box], dtype=self._type)


def _choose_sums(recipe: Recipe, lowering: Lowering, weights: Array) -> ExactSums | FloatSums | NonFiniteSums:
    if recipe.result_type.kind == "i":
        return ExactSums(lowering, weights, recipe.data_type, recipe.method)
    if np.isfinite(weights).all():
        return FloatSums(lowering, weights, np.finfo(recipe.result_type).dtype, recipe.method)
    return NonFiniteSums(lowering, weights, recipe.method)


def prepare(recipe: Recipe, kernel: Array) -> Filter | Scaling:
    if recipe.result_type.kind == "f" and all(recipe.windows.kernel_shape[axis] == 1 for axis in recipe.windows.axes):
        return Scaling(recipe, kernel)
    if kernel.nbytes > _KEPT_KERNEL_BYTES:
        return Filter(recipe, kernel)
    return _kept_filter(recipe, kernel.dtype, kernel.tobytes())


@functools.lru_cache(maxsize=_KEPT_FILTERS)
def _kept_filter(recipe: Recipe, kernel_type: DType, kernel: bytes) -> Filter:
    return Filter(recipe, np.frombuffer(kernel, kernel_type))


def flipped(kernel: Array, axes: Shape) -> Array:
    return kernel[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(kernel.ndim))]


def conjugated(kernel: Array) -> Array:
    return kernel.conj() if kernel.dtype.kind == "c" else kernel


def _has_negative(array: Array) -> bool:
    return array.dtype.kind not in "ub" and holds_any(array, lambda part: part < 0)
