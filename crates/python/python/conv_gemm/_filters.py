"""Filters with the arguments of SciPy."""

import functools
import math
import sys
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from ._arrays import Array, DType, PerAxis, Shape, as_array, check_out, check_shape, whole_numbers
from ._precision import FLOAT64, fits_float32, float_type, may_round, warn_if_rounded
from ._prepared import Recipe, conjugated, flipped, prepare
from ._windows import find_windows

Mode: TypeAlias = Literal["full", "same", "valid"]
Method: TypeAlias = Literal["auto", "direct", "fft"]

_INT64 = np.dtype(np.int64)
_RESULT_TYPES = [np.dtype(name) for name in ("float32", "float64", "complex64", "complex128", "int64")]
# Plain sums of up to so many terms are not much slower than an FFT with a huge kernel.
_FEW_TERMS = 1 << 13
# So many products take less time than looking for a better way does.
_FEW_PRODUCTS = 1 << 18


class _Options(NamedTuple):
    correlates: bool
    mode: str
    method: str
    boundary: str
    axes: Shape | None
    origin: Shape
    dtype: DType | None


def convolve(
    data: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    boundary: str = "zeros",
    axes: PerAxis | None = None,
    origin: PerAxis = 0,
    dtype: DTypeLike | None = None,
    out: Any = None,
    strict: bool = False,
) -> Any:
    """Convolves data with a kernel, as ``scipy.signal.convolve`` does.

    - ``boundary`` says what lies outside the data: "zeros", "reflect", "symmetric", "replicate" or "circular".
    - ``axes`` are the axes of the data that are filtered, by default all. The kernel may be longer than 1 along three
      of them. Along the other axes, data and kernel broadcast.
    - ``origin`` starts the result of "same" so many elements later in that of "full".
    - The result has the data's precision, float32 at least, and is complex if an operand is. Integers by integers are
      exact in int64. ``dtype``, or else the type of ``out``, overrides that.
    - ``out`` receives the result. It may have any strides, or be a memory map or a tensor.
    - ``strict`` is the same as ``method="direct"``: only plain sums.

    >>> photo = np.full((100, 150, 3), 200, np.uint8)
    >>> blurred = convolve(photo, np.full((2, 2), 0.25), "same", boundary="reflect", axes=(0, 1))
    >>> blurred.shape, round(float(blurred[0, 0, 0]))
    ((100, 150, 3), 200)
    >>> convolve([[1, 2, 3]], [[1, 1], [1, -1]], axes=1).tolist()
    [[1, 3, 5, 3], [1, 1, 1, -3]]
    """
    return _filter(data, kernel, _options(False, mode, method, boundary, axes, origin, dtype, strict), out)


def correlate(
    data: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    method: Method = "auto",
    *,
    boundary: str = "zeros",
    axes: PerAxis | None = None,
    origin: PerAxis = 0,
    dtype: DTypeLike | None = None,
    out: Any = None,
    strict: bool = False,
) -> Any:
    """`convolve` with the kernel conjugated and not flipped, as ``scipy.signal.correlate``.

    >>> correlate(np.float32([1, 2, 3]), [1, 10], "valid").tolist()
    [21.0, 32.0]
    """
    return _filter(data, kernel, _options(True, mode, method, boundary, axes, origin, dtype, strict), out)


def _options(
    correlates: bool,
    mode: str,
    method: str,
    boundary: str,
    axes: PerAxis | None,
    origin: PerAxis,
    dtype: DTypeLike | None,
    strict: bool,
) -> _Options:
    """In forms that can be hashed."""
    if method not in (("auto", "direct") if strict else ("auto", "direct", "fft")):
        raise ValueError(f"method {method!r}: expected 'auto', 'direct' or, without strict, 'fft'")
    return _Options(
        correlates,
        str(mode),
        "direct" if strict else method,
        str(boundary),
        None if axes is None else tuple(whole_numbers("axes", axes, -sys.maxsize)),
        tuple(whole_numbers("origin", origin, -sys.maxsize)),
        None if dtype is None else np.dtype(dtype).newbyteorder("="),
    )


def _filter(data: ArrayLike, kernel: ArrayLike, options: _Options, out: Any) -> Any:
    kernel = as_array("the kernel", kernel, may_be_complex=True)
    if out is not None and not isinstance(out, np.ndarray):
        _filter(data, kernel, options, check_out(out))
        return out
    if type(data) is not np.ndarray and isinstance(data, np.ma.MaskedArray):
        return _filter_masked(data, kernel, options, out)
    return _filter_arrays(as_array("data", data, may_be_complex=True), kernel, options, out)


def _filter_masked(data: Array, kernel: Array, options: _Options, out: Array | None) -> Array:
    values = as_array("data", np.ma.getdata(data, subok=False), may_be_complex=True)
    mask = np.ma.getmask(data)
    result = _filter_arrays(values if mask is np.ma.nomask else np.ma.array(values, mask=mask), kernel, options, out)
    reached = np.zeros(result.shape, bool)
    if mask is not np.ma.nomask:
        # Each count of masked elements is stored as whether it is above 0.
        ones = np.broadcast_to(True, kernel.shape)
        _apply(np.asarray(mask), ones, options._replace(method="auto", dtype=None), reached)
    if isinstance(result, np.ma.MaskedArray):
        result.mask = reached
        return result
    return np.ma.array(result, mask=reached)


def _filter_arrays(data: Array, kernel: Array, options: _Options, out: Array | None) -> Array:
    if out is None:
        return _apply(data, kernel, options, None)
    check_out(out, data=data, kernel=kernel)
    out_type = out.dtype.newbyteorder("=")
    dtype = out_type if options.dtype is None else options.dtype
    if out_type not in _RESULT_TYPES or not np.can_cast(dtype, out_type, "same_kind"):
        raise TypeError(f"out has type {out.dtype}: expected {_names()}, of a kind that holds the result")
    _apply(data, kernel, options._replace(dtype=dtype), np.asarray(out))
    if isinstance(out, np.ma.MaskedArray):
        out.mask = False
    return out


def _apply(data: Array, kernel: Array, options: _Options, out: Array | None) -> Array:
    recipe, warns, may_swap = _study(data.shape, data.dtype, kernel.shape, kernel.dtype, options)
    result = np.empty(recipe.windows.result_shape, recipe.result_type) if out is None else out
    check_shape("out", result, recipe.windows.result_shape)
    if warns:
        warn_if_rounded("data", data)
        warn_if_rounded("the kernel", kernel)
    if may_swap:
        kernel = kernel.reshape(recipe.windows.kernel_shape)
        if method := _method_when_swapped(data, kernel, recipe):
            axes = recipe.windows.axes
            data, kernel = conjugated(flipped(kernel, axes)) if options.correlates else kernel, np.ma.filled(data, 0)
            windows = find_windows(data.shape, kernel.shape, options.mode, "zeros", axes, (0,))
            recipe = Recipe(windows, False, method, data.dtype, recipe.result_type)
    prepare(recipe, kernel).apply(data, result, is_the_users=out is not None)
    return result


@functools.lru_cache(maxsize=256)
def _study(
    data: Shape, data_type: DType, kernel: Shape, kernel_type: DType, options: _Options
) -> tuple[Recipe, bool, bool]:
    """The recipe, whether an operand may be rounded to float64, and whether the operands had better change places."""
    windows = find_windows(data, kernel, options.mode, options.boundary, options.axes, options.origin)
    result_type = _result_type(data_type, kernel_type, options.dtype)
    if math.prod(windows.result_shape) * result_type.itemsize > sys.maxsize:
        raise MemoryError(f"a result of shape {windows.result_shape} is too large")
    is_double = result_type in (FLOAT64, np.complex128)
    warns = is_double and (may_round(data_type) or may_round(kernel_type))
    sizes = [data[axis] for axis in windows.axes]
    taps = [windows.kernel_shape[axis] for axis in windows.axes]
    commutes = options.mode != "same" and windows.boundary == "zeros" and 0 not in data
    may_swap = commutes and all(map(int.__le__, sizes, taps)) and math.prod(taps) > max(4 * math.prod(sizes), 256)
    is_small = math.prod(windows.result_shape) * math.prod(taps) <= _FEW_PRODUCTS
    method = "direct" if is_small and options.method == "auto" else options.method
    return Recipe(windows, options.correlates, method, data_type, result_type), warns, may_swap


def _result_type(data: DType, kernel: DType, chosen: DType | None) -> DType:
    kinds = {data.kind, kernel.kind}
    if kinds <= set("biu"):
        natural = _INT64
    else:
        natural = np.promote_types(float_type(data), np.complex64) if "c" in kinds else float_type(data)
    if chosen is None:
        return natural
    if chosen not in _RESULT_TYPES:
        raise ValueError(f"dtype {chosen}: expected {_names()}")
    if not np.can_cast(natural, chosen, "same_kind"):
        raise ValueError(f"a dtype or an out of {chosen} cannot hold the result of {data} by {kernel}")
    return chosen


def _names() -> str:
    return ", ".join(map(str, _RESULT_TYPES))


def _method_when_swapped(data: Array, kernel: Array, recipe: Recipe) -> str | None:
    """How a large kernel can be filtered by small data within the bounds of each output's own window, if it can."""
    axes = recipe.windows.axes
    if recipe.result_type == _INT64:
        return recipe.method
    x = abs(np.ma.filled(data, 0).astype(np.complex128))
    w = abs(kernel.astype(np.promote_types(kernel.dtype, np.float32), copy=False))
    # As the data, it would be rounded to the result's precision.
    if float_type(recipe.result_type) != FLOAT64 and not fits_float32(w.max(axes).ravel()):
        return None
    if recipe.method == "direct":
        return recipe.method
    # Every window holds a corner of the data. The bound over a window is 20 times that over the whole.
    corners = x[tuple(slice(None, None, max(size - 1, 1) if axis in axes else 1) for axis, size in enumerate(x.shape))]
    with np.errstate(all="ignore"):
        allowed = np.minimum(x.max(axes), 20 * corners.min(axes)) * w.sum(axes, FLOAT64)
        if (x.sum(axes) * w.max(axes) <= allowed).all() and np.isfinite(allowed).all():
            return recipe.method
    return "direct" if math.prod(data.shape[axis] for axis in axes) <= _FEW_TERMS else None
