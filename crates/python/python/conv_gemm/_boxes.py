"""Cuts shapes into boxes of bounded size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ._arrays import Array

Box: TypeAlias = tuple[slice, ...]

# So many elements stay in the cache while they are tested.
_TESTED_AT_ONCE = 1 << 16


def shrunk(size: Sequence[int], most: int, steps: Sequence[int], least: Sequence[int] = ()) -> list[int]:
    """Shortens the axes in turn, to multiples of their steps, until at most so many elements are left.

    No axis gets shorter than its step, or much shorter than its `least`.
    """
    size = list(size)
    for axis, step in enumerate(steps):
        wanted = max(size[axis] * most // max(math.prod(size), 1), least[axis] if least else 1)
        if wanted < size[axis]:
            size[axis] = min(size[axis], max(wanted // step, 1) * step)
    return size


def boxes(shape: Sequence[int], size: Sequence[int]) -> Iterator[Box]:
    """Covers the shape in C order."""
    cuts = [
        [slice(start, min(start + step, end)) for start in range(0, end, max(step, 1))]
        for end, step in zip(shape, size, strict=True)
    ]
    return itertools.product(*cuts)


def small_parts(array: Array) -> Iterator[Array]:
    """Views that cover the array, in the order of its memory."""
    if array.size <= _TESTED_AT_ONCE:
        return iter([array])
    array = array.transpose(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
    return (array[box] for box in boxes(array.shape, shrunk(array.shape, _TESTED_AT_ONCE, [1] * array.ndim)))


def holds_any(array: Array, test: Callable[[Array], Array]) -> bool:
    """`test(array).any()` without a large temporary array, and only as far as the first find."""
    return any(test(part).any() for part in small_parts(array))
