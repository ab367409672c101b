"""Runs a plan on arrays of any type, strides and size.

Arrays that the engine cannot use in place go slab by slab, so that little is converted at a time. A *slab* is some
whole images, or a box of the output of one. The engine gives it the bits of a whole run, so no cut changes a
result.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._arrays import Array, contiguous, is_ready
from ._boxes import Box, boxes
from ._engine import Plan, get_num_threads

# The elements that a slab has for each thread.
_SLAB_ELEMENTS = 1 << 20
# A slab stops growing at this many threads.
_MOST_THREADS = 8
# An FFT fills its vectors with tiles, so it needs about this many for each thread.
_TILES_AT_ONCE = 32


class Arrangement(NamedTuple):
    """What the axes of the input and the output mean. Those that are not named here hold channels."""

    # The first axes count the images.
    batch_axes: int
    first_spatial_axis: int
    # The engine takes the last spatial axis and all after it as one, which has so many positions for each of ours.
    interleaved: int = 1


class Slab(NamedTuple):
    arrangement: Arrangement
    # Along every axis before the spatial ones.
    images: Box
    # Along the spatial axes, or nothing for whole images.
    box: Box

    def of(self, y: Array) -> Array:
        """Its part of the output."""
        return y[self.images + self.box]

    def under(self, plan: Plan, x: Array) -> tuple[Plan, Array]:
        """Its own plan, and the input of that. Masked elements are zeros there."""
        x = x[self.images]
        if self.box:
            scales = [1] * (len(self.box) - 1) + [self.arrangement.interleaved]
            plan, spans = plan.region([(cut.start * n, cut.stop * n) for cut, n in zip(self.box, scales, strict=True)])
            x = _gathered(x, len(self.images), spans, self.arrangement.interleaved)
        return plan, x if type(x) is np.ndarray else np.ma.filled(x, 0)


def is_one_slab(plan: Plan, images: int) -> bool:
    """Whether so many images are never cut, on any number of threads."""
    return images * _elements(plan) <= _SLAB_ELEMENTS


def _elements(plan: Plan) -> int:
    """The size of one image, as input or as output, whichever is larger."""
    return max(math.prod(plan.input_shape), math.prod(plan.output_shape))


def slabs(plan: Plan, arrangement: Arrangement, y: Array) -> Iterator[Slab]:
    batch_axes, first_spatial_axis, interleaved = arrangement
    threads = min(get_num_threads(), _MOST_THREADS)
    # How many images a slab has, which may be a share of one.
    images = _SLAB_ELEMENTS * threads / _elements(plan)
    if plan.algorithm == "fft":
        images = max(images, _TILES_AT_ONCE * threads * math.prod(plan.cut_steps) / math.prod(plan.output_size))
    channels = (slice(None),) * (first_spatial_axis - batch_axes)
    own_boxes = _boxes_of_an_image(plan, images, interleaved) if images < 1 else [()]
    for own_images in boxes(y.shape[:batch_axes], int(images)):
        for box in own_boxes:
            yield Slab(arrangement, own_images + channels, box)


def _boxes_of_an_image(plan: Plan, share: float, interleaved: int) -> list[Box]:
    """The engine's boxes for a share of the image's bytes, along our axes."""
    input_bytes = math.prod(plan.input_shape) * plan.input_type.itemsize
    output_bytes = math.prod(plan.output_shape) * plan.output_type.itemsize
    found = []
    for *outer, (start, end) in plan.boxes_within(int(share * (input_bytes + output_bytes))):
        # A cut within one of our positions moves to its start.
        last = slice(start // interleaved, end // interleaved)
        if last.start < last.stop:
            found.append((*(slice(*span) for span in outer), last))
    return found


def run(plan: Plan, arrangement: Arrangement, x: Array, y: Array, residual: Array | None = None) -> None:
    """Fills `y`. The residual may be `y` itself, but may not overlap it otherwise."""
    if type(x) is np.ndarray and is_ready(x, plan.input_type) and _writes_in_place(plan, y, residual):
        plan.run(x, y, residual)
        return
    for slab in slabs(plan, arrangement, y):
        run_slab(*slab.under(plan, x), slab.of(y), None if residual is None else slab.of(residual))


def run_slab(plan: Plan, x: Array, y: Array, residual: Array | None = None) -> None:
    """Fills `y` in one run of the engine."""
    x = contiguous(x, plan.input_type)
    residual = None if residual is None else contiguous(residual, plan.output_type)
    target = y if _writes_in_place(plan, y, residual) else np.empty(y.shape, plan.output_type)
    plan.run(x, target, residual)
    if target is not y:
        y[...] = target


def sums(plan: Plan, x: Array, y: Array) -> Array:
    """The engine's own output, in the shape of `y`."""
    result = np.empty(y.shape, plan.output_type)
    run_slab(plan, x, result)
    return result


def _writes_in_place(plan: Plan, y: Array, residual: Array | None) -> bool:
    if residual is not None and (not is_ready(residual, plan.output_type) or np.may_share_memory(residual, y)):
        return False
    return is_ready(y, plan.output_type)


def _gathered(x: Array, first_axis: int, spans: list[tuple[int, int]], interleaved: int) -> Array:
    """The engine's box of the input. Under circular padding, a span may pass the end and go on at the start."""
    start, end = spans[-1]
    spans = [*spans[:-1], (start // interleaved, -(-end // interleaved))]
    inside = [
        slice(*span) if span[1] <= size else slice(None)
        for span, size in zip(spans, x.shape[first_axis:], strict=False)
    ]
    x = x[(slice(None),) * first_axis + tuple(inside)]
    for axis, (span, cut) in enumerate(zip(spans, inside, strict=True), first_axis):
        if cut.stop is None:
            x = x[(slice(None),) * axis + (np.arange(*span) % x.shape[axis],)]
    if interleaved == 1:
        return x
    return x.reshape(*x.shape[: first_axis + len(spans) - 1], -1)[..., start % interleaved :][..., : end - start]
