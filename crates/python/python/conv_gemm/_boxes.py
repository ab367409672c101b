"""Cuts shapes into boxes of bounded size."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from ._arrays import Array

Box: TypeAlias = tuple[slice, ...]

# So many elements stay in the cache while they are tested.
_TESTED_AT_ONCE = 1 << 16


def boxes(shape: Sequence[int], most: int) -> Iterator[Box]:
    """Covers the shape in C order, with boxes of at most so many elements. The first axes are cut first."""
    size = list(shape)
    for axis in range(len(size)):
        size[axis] = max(min(size[axis] * most // max(math.prod(size), 1), size[axis]), 1)
    cuts = [
        [slice(start, min(start + step, end)) for start in range(0, end, step)]
        for end, step in zip(shape, size, strict=True)
    ]
    return itertools.product(*cuts)


def small_parts(array: Array) -> Iterator[Array]:
    """Views that cover the array, in the order of its memory."""
    if array.size <= _TESTED_AT_ONCE:
        return iter([array])
    array = array.transpose(sorted(range(array.ndim), key=lambda axis: -abs(array.strides[axis])))
    return (array[box] for box in boxes(array.shape, _TESTED_AT_ONCE))


def holds_any(array: Array, test: Callable[[Array], Array]) -> bool:
    """`test(array).any()` without a large temporary array, and only as far as the first find."""
    return any(test(part).any() for part in small_parts(array))
