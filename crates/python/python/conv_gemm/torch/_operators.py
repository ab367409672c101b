"""Reads calls of PyTorch as nodes of the engine. Each reader takes the draft, and then the parameters of its function.

A reader raises `Left` if the call stays in PyTorch. It need not check what PyTorch itself refuses.
"""

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from .._options import respelled
from ._draft import Draft, Handle, Left
from ._values import Lost
from ._weights import Geometry


def _wholes(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers if isinstance(numbers, tuple | list) else [numbers]))


def _conv(
    draft: Draft,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_padding: Any = None,
) -> Handle:
    pads = {"same": None, "valid": (0,)}[padding] if isinstance(padding, str) else _wholes(padding)
    geometry = Geometry(_wholes(stride), pads, _wholes(dilation), operator.index(groups), output_padding)
    layer = draft.layer(weight, bias, geometry)
    return draft.add("conv", draft.image(input, weight.ndim - 2), layer)


def _transposed(
    draft: Draft,
    input: Tensor,
    weight: Tensor,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
) -> Handle:
    return _conv(draft, input, weight, bias, stride, padding, dilation, groups, _wholes(output_padding))


def _linear(draft: Draft, input: Tensor, weight: Tensor, bias: Any = None) -> Handle:
    layer = draft.layer(weight, bias, Geometry((1,), (0,), (1,), 1, None)) if weight.ndim == 2 else None
    return draft.add("linear", draft.rows(input), layer or Left.because("its weights are no matrix"))


def _weighted(draft: Draft, x: Handle, weight: Any, bias: Any) -> Handle:
    if weight is None and bias is None:
        return x
    return draft.add(
        "affine", x, draft.numbers(1 if weight is None else weight), draft.numbers(0 if bias is None else bias)
    )


def _batch_norm(
    draft: Draft,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool,
    momentum: Any,
    eps: float,
) -> Handle:
    if training and running_mean is not None:
        raise Lost("it updates a norm's statistics")
    if training:
        raise Left("it takes the statistics of the batch")
    mean, variance = draft.numbers(running_mean), draft.numbers(running_var)
    gain = np.ones_like(mean) if weight is None else draft.numbers(weight)
    shift = np.zeros_like(mean) if bias is None else draft.numbers(bias)
    return draft.add("batch_norm", draft.image(input), mean, variance, gain, shift, float(eps))


def _instance_norm(
    draft: Draft,
    input: Tensor,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    use_input_stats: bool,
    momentum: Any,
    eps: float,
) -> Handle:
    if not use_input_stats or running_mean is not None:
        return _batch_norm(draft, input, running_mean, running_var, weight, bias, use_input_stats, momentum, eps)
    return _weighted(draft, draft.add("instance_norm", draft.image(input), float(eps)), weight, bias)


def _group_norm(draft: Draft, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Handle:
    return _weighted(draft, draft.add("group_norm", draft.image(input), int(num_groups), float(eps)), weight, bias)


def _layer_norm(draft: Draft, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Handle:
    if len(normalized_shape) != 1:
        raise Left("it takes several axes")
    return _weighted(draft, draft.add("layer_norm", draft.rows(input), float(eps)), weight, bias)


def _arithmetic(name: str, draft: Draft, input: Any, other: Any, *, alpha: float = 1) -> Handle:
    if draft.varies(input) and draft.varies(other) and name in ("add", "sub", "mul"):
        x, y = draft.alike([input, other], broadcasts=True)
        factor = -alpha if name == "sub" else alpha
        y = y if factor == 1 else draft.add("affine", y, draft.numbers(factor), draft.numbers(0))
        return draft.add("mul" if name == "mul" else "add", [x, y])
    is_first = draft.varies(input)
    if alpha != 1 or (name == "div" and not is_first):
        raise Left("the engine lacks it")
    variable, constant = (input, other) if is_first else (other, input)
    x = draft.pending(variable)
    if isinstance(constant, Tensor):
        channels = constant.shape[x.axes[0] - variable.ndim] if constant.ndim >= variable.ndim - x.axes[0] else 1
        if constant.ndim > variable.ndim or constant.numel() != channels or channels > variable.shape[x.axes[0]]:
            raise Left("its constant varies over the pixels")
    value, one, zero = draft.numbers(constant), draft.numbers(1), draft.numbers(0)
    if name == "div" and not (abs(value) > 1e-30).all():
        raise Left("it divides by 0")
    if name in ("mul", "div"):
        return draft.add("affine", x, value if name == "mul" else 1 / value, zero)
    subtracted = (one, -value) if is_first else (-one, value)
    return draft.add("affine", x, *(subtracted if name == "sub" else (one, value)))


def _clamp(draft: Draft, input: Tensor, min: Any = None, max: Any = None) -> Handle:
    (low,), (high,) = draft.scalar(-math.inf if min is None else min), draft.scalar(math.inf if max is None else max)
    return draft.add("clamp", draft.pending(input), low, high) if low <= high else Left.because("its range is empty")


def _activation(name: str, draft: Draft, input: Tensor, value: float = 0, *, inplace: bool = False) -> Handle:
    return draft.add("activation", draft.pending(input), respelled(name), *draft.scalar(value))


def _prelu(draft: Draft, input: Tensor, weight: Tensor) -> Handle:
    return draft.add("prelu", draft.image(input) if weight.numel() > 1 else draft.pending(input), draft.numbers(weight))


def _pad(draft: Draft, input: Tensor, pad: Any, mode: str = "constant", value: Any = None) -> Handle:
    amounts, axes = _wholes(pad), input.ndim - 2
    if len(amounts) > 2 * axes or not axes or (mode != "constant" and min(amounts) < 0):
        raise Left("it pads more than pixels")
    # PyTorch lists both sides of each axis, from the last.
    amounts += (0,) * (2 * axes - len(amounts))
    sides = amounts[-2::-2] + amounts[::-2]
    if mode == "constant":
        return draft.add("pad_with", draft.image(input), sides, *draft.scalar(value or 0))
    return draft.add("pad", draft.image(input), sides, mode)


def _cat(draft: Draft, tensors: Any, dim: int = 0) -> Handle:
    parts = draft.alike(list(tensors), broadcasts=False)
    return draft.add("concat", parts) if dim % tensors[0].ndim == parts[0].axes[0] else Left.because("it joins pixels")


def _pool(name: str, axes: int, draft: Draft, input: Tensor, size: Any, stride: Any, *options: Any) -> Handle:
    padding, dilation, ceil_mode, counts_padding = options
    window = _wholes(size), _wholes(stride or size), _wholes(padding), _wholes(dilation)
    return draft.add(name, draft.image(input, axes), *window, bool(ceil_mode), bool(counts_padding))


def _max_pool(
    axes: int,
    draft: Draft,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Handle:
    return _pool("max_pool", axes, draft, input, kernel_size, stride, padding, dilation, ceil_mode, False)


def _avg_pool(
    axes: int,
    draft: Draft,
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: Any = None,
) -> Handle:
    if divisor_override:
        raise Left("it has a divisor of its own")
    return _pool("avg_pool", axes, draft, input, kernel_size, stride, padding, 1, ceil_mode, count_include_pad)


def _adaptive(name: str, axes: int, draft: Draft, input: Tensor, output_size: Any, **indices: bool) -> Handle:
    x, size = draft.image(input, axes), _wholes(output_size)
    is_mean = name == "adaptive_avg_pool" and set(size) == {1}
    return draft.add("global_avg_pool", x) if is_mean else draft.add(name, x, size)


def _mean(draft: Draft, input: Tensor, dim: Any, keepdim: bool = False) -> Handle:
    x = draft.pending(input)
    if not x.axes[1:] or sorted(axis % input.ndim for axis in _wholes(dim)) != sorted(x.axes[1:]):
        raise Left("it is no mean over the pixels")
    x = draft.add("global_avg_pool", x)
    return x if keepdim else draft.add("reshape_pixels", x, ())._replace(axes=(1,))


def _interpolate(
    draft: Draft,
    input: Tensor,
    size: Any,
    scale_factor: Any,
    mode: str,
    align_corners: bool | None,
    recompute_scale_factor: bool | None,
    antialias: bool,
) -> Handle:
    if antialias or mode not in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear"):
        raise Left(f"the engine lacks {mode} resizing{' with antialiasing' * antialias}")
    options = mode, bool(align_corners)
    if size is not None:
        return draft.add("resize_to", draft.image(input), _wholes(size), *options)
    factors = np.broadcast_to(np.array(scale_factor, float), input.ndim - 2).tolist()
    if recompute_scale_factor:
        draft.ask_sizes()
        size = [int(size * factor) for size, factor in zip(input.shape[2:], factors, strict=True)]
        return draft.add("resize_to", draft.image(input), size, *options)
    if mode == "nearest" and any(1 < factor < 1.5 or 2 < factor < 2.5 for factor in factors):
        raise Left("PyTorch picks other pixels in each layout at such a factor")
    return draft.add("resize_by", draft.image(input), factors, *options)


def _pixel_shuffle(draft: Draft, input: Tensor, upscale_factor: int) -> Handle:
    return draft.add("pixel_shuffle", draft.image(input, 2), int(upscale_factor))


def _each_rank(name: str, reader: Callable[..., Handle]) -> dict[str, Callable[..., Handle]]:
    return {f"{name}{axes}d": partial(reader, axes) for axes in (1, 2, 3)}


CONVOLUTIONS = {
    f"conv{kind}{axes}d": reader for kind, reader in (("", _conv), ("_transpose", _transposed)) for axes in "123"
}

# By the name of a function or a method, without the underscore of its form in place.
READERS: dict[str, Callable[..., Handle]] = {
    **CONVOLUTIONS,
    **_each_rank("max_pool", _max_pool),
    **_each_rank("avg_pool", _avg_pool),
    **_each_rank("adaptive_avg_pool", partial(_adaptive, "adaptive_avg_pool")),
    **_each_rank("adaptive_max_pool", partial(_adaptive, "adaptive_max_pool")),
    **{name: partial(_arithmetic, name) for name in ("add", "sub", "mul", "div")},
    **{name: partial(_activation, name) for name in ("sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid")},
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    "__rsub__": lambda draft, input, other: _arithmetic("sub", draft, other, input),
    "neg": lambda draft, input: _arithmetic("mul", draft, input, -1),
    "relu": lambda draft, input, inplace=False: _clamp(draft, input, 0),
    "relu6": lambda draft, input, inplace=False: _clamp(draft, input, 0, 6),
    "hardtanh": lambda draft, input, min_val=-1, max_val=1, inplace=False: _clamp(draft, input, min_val, max_val),
    "leaky_relu": lambda draft, input, negative_slope=0.01, inplace=False: _activation(
        "leaky_relu", draft, input, negative_slope
    ),
    "elu": lambda draft, input, alpha=1, *, inplace=False: _activation("elu", draft, input, alpha),
    "gelu": lambda draft, input, approximate="none": _activation(
        "gelu" + "-tanh" * (approximate == "tanh"), draft, input
    ),
    "prelu": _prelu,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "instance_norm": _instance_norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "pad": _pad,
    "mean": _mean,
    "interpolate": _interpolate,
    "pixel_shuffle": _pixel_shuffle,
}
