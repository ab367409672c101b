"""Which inputs each output of a filter sums: SciPy's modes, axes and broadcasting, from the shapes alone."""

import functools
from typing import NamedTuple

from ._arrays import Shape

BOUNDARIES = ("zeros", "reflect", "symmetric", "replicate", "circular")


class Windows(NamedTuple):
    """The kernel here has an axis for each of the data's, and is applied as a correlation."""

    data_shape: Shape
    kernel_shape: Shape
    result_shape: Shape
    # The filtered axes, in rising order.
    axes: Shape
    # For each axis of the data, how far the first window starts before it.
    pads: Shape
    boundary: str


@functools.lru_cache(maxsize=256)
def find_windows(data: Shape, kernel: Shape, mode: str, boundary: str, axes: Shape | None, origin: Shape) -> Windows:
    if mode not in ("full", "same", "valid"):
        raise ValueError(f"mode {mode!r}: expected 'full', 'same' or 'valid'")
    if boundary not in BOUNDARIES:
        raise ValueError(f"boundary {boundary!r}: expected one of {', '.join(BOUNDARIES)}")
    filtered = _filtered_axes(data, axes)
    kernel = _aligned_kernel(data, kernel, filtered)
    if len(origin) not in (1, len(filtered)) or (any(origin) and mode != "same"):
        raise ValueError(f"origin {origin}: expected one number or one for each filtered axis, and mode 'same'")
    excess = [kernel[axis] - data[axis] for axis in filtered]
    if mode == "valid" and min(excess) < 0 < max(excess):
        raise ValueError(f"mode 'valid' needs one of the shapes {data} and {kernel} to hold the other")

    result = [taps if size == 1 else size for size, taps in zip(data, kernel, strict=True)]
    pads = [0] * len(data)
    for axis, shift in zip(filtered, origin * len(filtered), strict=False):
        size, taps = data[axis], kernel[axis]
        if mode == "full":
            pads[axis], result[axis] = taps - 1, size + taps - 1
        elif mode == "valid":
            pads[axis], result[axis] = max(taps - size, 0), abs(size - taps) + 1
        elif 0 <= taps // 2 - shift < taps:
            pads[axis], result[axis] = taps // 2 - shift, size
        else:
            raise ValueError(f"origin {shift} lies outside {taps} taps: expected {-((taps - 1) // 2)} to {taps // 2}")
    # In that mode, taps outside the data stand for a kernel that holds all of it, and add nothing.
    boundary = "zeros" if mode == "valid" else boundary
    return Windows(data, kernel, tuple(result), tuple(sorted(filtered)), tuple(pads), boundary)


def _filtered_axes(data: Shape, axes: Shape | None) -> list[int]:
    """Counted from 0, in the order that they were given in."""
    listed = tuple(range(len(data))) if axes is None else axes
    filtered = [axis % len(data) for axis in listed if -len(data) <= axis < len(data)]
    if not listed or len(set(filtered)) != len(listed):
        raise ValueError(f"axes {listed} of data of shape {data}: expected one or more different ones")
    return filtered


def _aligned_kernel(data: Shape, kernel: Shape, filtered: list[int]) -> Shape:
    """A kernel that has only the filtered axes has them in the data's order, as in `scipy.ndimage`."""
    given = kernel
    if len(kernel) == len(filtered):
        lengths = dict(zip(sorted(filtered), kernel, strict=True))
        kernel = tuple(lengths.get(axis, 1) for axis in range(len(data)))
    if len(kernel) != len(data):
        raise ValueError(f"the kernel has shape {given}, but axes {tuple(filtered)} of {data} are filtered")
    if 0 in kernel or any(data[axis] == 0 for axis in filtered):
        raise ValueError(f"data of shape {data} and a kernel of shape {given}: an axis is empty")
    for axis in set(range(len(data))) - set(filtered):
        if len({data[axis], kernel[axis]} - {1}) > 1:
            raise ValueError(f"the kernel has shape {given}, which does not broadcast with {data} along axis {axis}")
    if sum(kernel[axis] > 1 for axis in filtered) > 3:
        raise ValueError(f"the kernel has shape {given}: at most 3 of the filtered axes may be longer than 1")
    return kernel
