"""Reads the calls that only show a tensor in another way. The engine looks through them, and PyTorch repeats one only
if it needs the result itself. So aliases and strides stay PyTorch's own.

A reader learns what its call does by trying it on an empty tensor, and gives a handle for each result.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor

from ._draft import Draft, Handle, Left
from ._values import tensors_in


def _permute(draft: Draft, input: Tensor, *args: Any, **kwargs: Any) -> list[Handle]:
    x = draft.pending(input)
    # Each axis of the trial is known by its size.
    sizes = range(1, input.ndim + 1)
    shape = draft.call.function(input.new_empty(tuple(sizes)), *args, **kwargs).shape
    if shape[0] != sizes[0]:
        raise Left("it moves the batch")
    return [x._replace(axes=tuple(shape.index(sizes[axis]) for axis in x.axes))]


def _reshape(draft: Draft, input: Tensor, *args: Any, **kwargs: Any) -> list[Handle]:
    """Follows the shapes alone, and so holds for these sizes only."""
    x = draft.pending(input)
    result = draft.call.function(input.new_empty(input.shape), *args, **kwargs)
    channel_axis, *pixel_axes = x.axes
    channels = input.shape[channel_axis]
    keeps_order = pixel_axes == sorted(pixel_axes) and channel_axis in (1, input.ndim - 1)
    keeps_images = len(result) == len(input) and result.numel() == input.numel() and result.dtype == input.dtype
    if not (keeps_order and keeps_images and 2 <= result.ndim <= 5):
        raise Left("it mixes axes")
    is_single_pixel = math.prod(input.shape[1:]) == channels
    stays_first = channel_axis == 1 or is_single_pixel
    new_axis = 1 if stays_first and result.shape[1] == channels else result.ndim - 1
    pixel_axes = [axis for axis in range(1, result.ndim) if axis != new_axis]
    if result.ndim == 2 and channel_axis == 1:
        x = draft.add("flatten", x)
    elif result.shape[new_axis] == channels and (is_single_pixel or (new_axis == 1) == (channel_axis == 1)):
        x = draft.add("reshape_pixels", x, [result.shape[axis] for axis in pixel_axes])
    else:
        raise Left("it mixes axes")
    draft.ask_sizes()
    return [x._replace(axes=(new_axis, *pixel_axes))]


def _flatten(draft: Draft, input: Tensor, start_dim: int = 0, end_dim: int = -1) -> list[Handle]:
    x = draft.pending(input)
    if (start_dim, end_dim) == (1, -1) and x.axes == tuple(range(1, input.ndim)):
        return [draft.add("flatten", x)._replace(axes=(1,))]
    return _reshape(draft, input, start_dim, end_dim)


def _cut(draft: Draft, input: Tensor, *args: Any, **kwargs: Any) -> list[Handle]:
    """Each result is a box of the input, whose corner its offset tells."""
    x, trial, handles = draft.pending(input), input.new_empty(input.shape), []
    channel_axis, *pixel_axes = x.axes
    for box in tensors_in(draft.call.function(trial, *args, **kwargs)):
        if box.untyped_storage() is not trial.untyped_storage() or not box.numel():
            raise Left("it picks elements")
        if box.ndim > input.ndim:
            return _reshape(draft, input, *args, **kwargs)
        if box.stride() != trial.stride() or len(box) != len(input):
            raise Left("it skips elements")
        starts = list(map(int, np.unravel_index(int(box.storage_offset()), input.shape)))
        ends = [start + size for start, size in zip(starts, box.shape, strict=True)]
        has_all_channels = box.shape[channel_axis] == input.shape[channel_axis]
        part = x if has_all_channels else draft.add("slice", x, starts[channel_axis], ends[channel_axis])
        margins = [-starts[axis] for axis in pixel_axes] + [ends[axis] - input.shape[axis] for axis in pixel_axes]
        handles.append(draft.add("pad_with", part, margins, 0.0) if any(margins) else part)
    draft.ask_sizes()
    return handles


VIEWS: dict[str, Callable[..., list[Handle]]] = {
    **dict.fromkeys(("contiguous", "clone", "detach", "permute", "transpose", "movedim"), _permute),
    **dict.fromkeys(("view", "reshape", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("chunk", "split", "__getitem__"), _cut),
    "flatten": _flatten,
}
