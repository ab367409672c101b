"""Filters with the arguments of SciPy."""

import math
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ._arrays import Array, as_array, narrowed, whole_numbers
from ._layers import Conv

Mode: TypeAlias = Literal["full", "same", "valid"]

# Up to so many signals that are interleaved count as the channels of a pixel.
_FEW_SIGNALS = 16
_BOUNDARIES = ("zeros", "reflect", "symmetric", "replicate", "circular")


def convolve(
    data: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    *,
    boundary: str = "zeros",
    axes: int | Sequence[int] | None = None,
    strict: bool = False,
) -> NDArray[np.float32]:
    """Convolves data with a kernel of 1 to 3 axes, as ``scipy.signal.convolve`` does, in float32.

    ``boundary`` says what lies outside the data: "zeros", "reflect", "symmetric", "replicate" or "circular", as in
    ``numpy.pad``. ``axes`` are those of the data that the kernel's run along, by default all; the others hold
    independent signals. ``strict`` allows only plain sums, whose error is relative to each output's own terms.

    >>> photo = np.full((100, 150, 3), 200, np.uint8)
    >>> blurred = convolve(photo, np.full((2, 2), 0.25), "same", boundary="reflect", axes=(0, 1))
    >>> blurred.shape, round(float(blurred[0, 0, 0]))
    ((100, 150, 3), 200)
    """
    return correlate(data, np.flip(as_array("kernel", kernel)), mode, boundary=boundary, axes=axes, strict=strict)


def correlate(
    data: ArrayLike,
    kernel: ArrayLike,
    mode: Mode = "full",
    *,
    boundary: str = "zeros",
    axes: int | Sequence[int] | None = None,
    strict: bool = False,
) -> NDArray[np.float32]:
    """`convolve` with the kernel not flipped, as ``scipy.signal.correlate``.

    >>> correlate(np.float32([1, 2, 3]), [1, 10], "valid").tolist()
    [21.0, 32.0]
    """
    data = as_array("data", data)
    kernel, filtered = _aligned(data, as_array("kernel", kernel), axes)
    pads = _pads(data, kernel, filtered, mode)
    data = narrowed("data", data)
    if boundary not in _BOUNDARIES:
        raise ValueError(f"boundary {boundary!r}: expected one of {', '.join(_BOUNDARIES)}")
    if mode == "valid" and any(before for before, _ in pads):
        # No output reads outside the data. The zeros only stand in for swapping it with the kernel.
        boundary = "zeros"
    may_swap = mode != "same" and boundary == "zeros" and len(filtered) == data.ndim
    # As a weight, a NaN would meet the padding too, and spread beyond its windows.
    if may_swap and kernel.size > data.size and np.isfinite(data).all():
        data, kernel = np.flip(kernel).astype(np.float32), np.flip(data)
        pads = _pads(data, kernel, filtered, mode)
    return _apply(data, kernel, pads, filtered, {"padding_mode": boundary, "strict": strict})


def _aligned(data: Array, kernel: Array, axes: int | Sequence[int] | None) -> tuple[Array, list[int]]:
    """The kernel with an axis for each of the data's, and those that are filtered, in order."""
    listed = range(data.ndim) if axes is None else whole_numbers("axes", axes, -data.ndim, data.ndim - 1)
    filtered = [axis % data.ndim for axis in listed]
    others = tuple(axis for axis in range(data.ndim) if axis not in filtered)
    if len(set(filtered)) != len(filtered) or not 1 <= len(filtered) <= 3:
        raise ValueError(f"axes {tuple(listed)} of data of shape {data.shape}: expected 1 to 3 different ones")
    if kernel.ndim == len(filtered) and filtered != list(range(data.ndim)):
        kernel = np.expand_dims(kernel.transpose(np.argsort(filtered)), others)
    if kernel.ndim != data.ndim or any(kernel.shape[axis] != 1 for axis in others):
        raise ValueError(f"the kernel has shape {kernel.shape}, but axes {tuple(listed)} of the data are filtered")
    if kernel.size == 0 or any(data.shape[axis] == 0 for axis in filtered):
        raise ValueError(f"data of shape {data.shape} and a kernel of shape {kernel.shape}: an axis is empty")
    return kernel, sorted(filtered)


def _pads(data: Array, kernel: Array, filtered: list[int], mode: str) -> list[tuple[int, int]]:
    if mode == "full":
        return [(taps - 1, taps - 1) for taps in kernel.shape]
    if mode == "same":
        return [(taps // 2, (taps - 1) // 2) for taps in kernel.shape]
    if mode != "valid":
        raise ValueError(f"mode {mode!r}: expected 'full', 'same' or 'valid'")
    excess = [kernel.shape[axis] - data.shape[axis] if axis in filtered else 0 for axis in range(data.ndim)]
    if min(excess) < 0 < max(excess):
        raise ValueError(f"mode 'valid' needs one of the shapes {data.shape} and {kernel.shape} to hold the other")
    return [(max(taps, 0), max(taps, 0)) for taps in excess]


def _apply(
    data: Array, kernel: Array, pads: list[tuple[int, int]], filtered: list[int], options: dict[str, Any]
) -> NDArray[np.float32]:
    """Sees the data as a batch of images: the axes before the filtered ones count the images."""
    first, end = filtered[0], filtered[-1] + 1
    if end - first > 3:
        order = [axis for axis in range(data.ndim) if axis not in filtered] + filtered
        last = list(range(data.ndim - len(filtered), data.ndim))
        result = _apply(data.transpose(order), kernel.transpose(order), [pads[axis] for axis in order], last, options)
        return np.ascontiguousarray(result.transpose(np.argsort(order)))
    shape = [size + sum(pad) - taps + 1 for size, pad, taps in zip(data.shape, pads, kernel.shape, strict=True)]
    if data.size == 0:
        return np.empty(shape, np.float32)
    batch, signals = math.prod(data.shape[:first]), math.prod(data.shape[end:])
    size, taps, pads = data.shape[first:end], kernel.shape[first:end], pads[first:end]
    dilation = [1] * len(size)
    if signals > _FEW_SIGNALS and len(size) < 3:
        size, taps, pads, dilation, signals = (*size, signals), (*taps, 1), [*pads, (0, 0)], [*dilation, 1], 1
    elif options["padding_mode"] == "zeros":
        # Interleaved signals under one kernel are a single signal under a dilated one.
        before, after = pads[-1]
        size, pads = (*size[:-1], size[-1] * signals), [*pads[:-1], (before * signals, after * signals)]
        dilation[-1], signals = signals, 1
    weight = kernel.reshape(1, 1, *taps).repeat(signals, 0)
    padding = [before for before, _ in pads] + [after for _, after in pads]
    layer = Conv(
        weight, padding=padding, dilation=dilation, groups=signals, layout="nhwc", expected_batch=batch, **options
    )
    return layer(data.reshape(batch, *size, signals)).reshape(shape)
