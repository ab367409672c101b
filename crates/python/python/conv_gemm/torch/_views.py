"""Reads the calls that only show a tensor in another way. The engine looks through them, and PyTorch repeats one only
if it needs the result itself. So aliases and strides stay PyTorch's own.

Each reader takes the draft, the tensor, the results, and the other parameters of its function.
"""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

from ._draft import Draft, Handle, Left


def _permute(draft: Draft, input: Tensor, results: list[Tensor], *order: Any, dims: Any = None) -> list[Handle]:
    x = draft.pending(input)
    axes = [axis % input.ndim for axis in dims or (order if isinstance(order[0], int) else order[0])]
    return [x._replace(axes=tuple(map(axes.index, x.axes)))] if axes[0] == 0 else Left.because("it moves the batch")


def _transpose(draft: Draft, input: Tensor, results: list[Tensor], dim0: int, dim1: int) -> list[Handle]:
    axes = list(range(input.ndim))
    axes[dim0], axes[dim1] = axes[dim1], axes[dim0]
    return _permute(draft, input, results, axes)


def _movedim(draft: Draft, input: Tensor, results: list[Tensor], source: int, destination: int) -> list[Handle]:
    axes = list(range(input.ndim))
    axes.insert(destination % input.ndim, axes.pop(source))
    return _permute(draft, input, results, axes)


def _same(draft: Draft, input: Tensor, results: list[Tensor], *_: Any, **__: Any) -> list[Handle]:
    return [draft.pending(input)]


def _reshape(draft: Draft, input: Tensor, results: list[Tensor], *_: Any, **__: Any) -> list[Handle]:
    """Follows the shapes alone, and so holds for these sizes only."""
    x = draft.pending(input)
    (result,), (channel_axis, *pixel_axes) = results, x.axes
    channels = input.shape[channel_axis]
    keeps_order = pixel_axes == sorted(pixel_axes) and channel_axis in (1, input.ndim - 1)
    if not (keeps_order and 2 <= result.ndim <= 5 and len(result) == len(input) and result.dtype == input.dtype):
        raise Left("it mixes axes")
    is_single_pixel = math.prod(input.shape[1:]) == channels
    stays_first = channel_axis == 1 or is_single_pixel
    new_axis = 1 if stays_first and result.shape[1] == channels else result.ndim - 1
    if result.ndim == 2 and channel_axis == 1:
        x = draft.add("flatten", x)
    elif result.shape[new_axis] == channels and (is_single_pixel or (new_axis == 1) == (channel_axis == 1)):
        x = draft.add(
            "reshape_pixels", x, [size for axis, size in enumerate(result.shape) if axis not in (0, new_axis)]
        )
    else:
        raise Left("it mixes axes")
    draft.ask_sizes()
    return [x._replace(axes=(new_axis, *(axis for axis in range(1, result.ndim) if axis != new_axis)))]


def _flatten(draft: Draft, input: Tensor, results: list[Tensor], start_dim: int = 0, end_dim: int = -1) -> list[Handle]:
    x = draft.pending(input)
    if (start_dim, end_dim) == (1, -1) and x.axes == tuple(range(1, input.ndim)):
        return [draft.add("flatten", x)._replace(axes=(1,))]
    return _reshape(draft, input, results)


def _split(draft: Draft, input: Tensor, results: list[Tensor], parts: Any, dim: int = 0) -> list[Handle]:
    x = draft.pending(input)
    if dim % input.ndim != x.axes[0] or not all(result.numel() for result in results):
        raise Left("it divides the pixels")
    draft.ask_sizes()
    ends = [sum(result.shape[dim] for result in results[:count]) for count in range(len(results) + 1)]
    return [draft.add("slice", x, first, end) for first, end in zip(ends, ends[1:], strict=False)]


def _getitem(draft: Draft, input: Tensor, results: list[Tensor], index: Any) -> list[Handle]:
    x = draft.pending(input)
    parts = list(index) if type(index) is tuple else [index]
    if not all(part is None or part is Ellipsis or type(part) is slice for part in parts) or not results[0].numel():
        raise Left("it picks elements")
    if None in parts:
        is_whole = all(part in (None, Ellipsis, slice(None)) for part in parts)
        return _reshape(draft, input, results) if is_whole else Left.because("it cuts and adds axes")
    gap = parts.index(Ellipsis) if Ellipsis in parts else len(parts)
    after = parts[gap + 1 :]
    parts = parts[:gap] + [slice(None)] * (input.ndim - gap - len(after)) + after
    kept = [range(size)[part] for size, part in zip(input.shape, parts, strict=True)]
    if len(kept[0]) != len(input) or any(part.step != 1 for part in kept):
        raise Left("it skips elements")
    draft.ask_sizes()
    channels, pixel_axes = kept[x.axes[0]], x.axes[1:]
    x = x if len(channels) == input.shape[x.axes[0]] else draft.add("slice", x, channels.start, channels.stop)
    cuts = [-kept[axis].start for axis in pixel_axes] + [kept[axis].stop - input.shape[axis] for axis in pixel_axes]
    return [draft.add("pad_with", x, cuts, 0.0) if any(cuts) else x]


VIEWS: dict[str, Callable[..., list[Handle]]] = {
    **dict.fromkeys(("contiguous", "clone", "detach"), _same),
    **dict.fromkeys(("view", "reshape", "squeeze", "unsqueeze"), _reshape),
    **dict.fromkeys(("chunk", "split"), _split),
    "permute": _permute,
    "transpose": _transpose,
    "movedim": _movedim,
    "flatten": _flatten,
    "__getitem__": _getitem,
}
