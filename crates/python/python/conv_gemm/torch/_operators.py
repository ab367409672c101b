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

# The options of the functions that slide a window, in their order and with their defaults.
_WINDOWS: dict[str, dict[str, Any]] = {
    "conv": dict(bias=None, stride=1, padding=0, dilation=1, groups=1),
    "conv_transpose": dict(bias=None, stride=1, padding=0, output_padding=0, groups=1, dilation=1),
    "max_pool": dict(stride=None, padding=0, dilation=1, ceil_mode=False, return_indices=False),
    "avg_pool": dict(stride=None, padding=0, ceil_mode=False, count_include_pad=True, divisor_override=None),
}


def _options(name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    if kwargs.keys() - _WINDOWS[name].keys():
        raise Left("the engine lacks its options")
    return _WINDOWS[name] | dict(zip(_WINDOWS[name], args, strict=False)) | kwargs


def _number(option: Any) -> float:
    return Left.because("an option is a tensor") if isinstance(option, Tensor) else float(option)


def _wholes(numbers: Any) -> tuple[int, ...]:
    return tuple(map(operator.index, numbers if isinstance(numbers, tuple | list) else [numbers]))


def _conv(name: str, axes: int, draft: Draft, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Handle:
    options = _options(name, args, kwargs)
    padding = options["padding"]
    geometry = Geometry(
        _wholes(options["stride"]),
        {"same": None, "valid": (0,)}[padding] if isinstance(padding, str) else _wholes(padding),
        _wholes(options["dilation"]),
        operator.index(options["groups"]),
        _wholes(options["output_padding"]) if "output_padding" in options else None,
    )
    layer = draft.layer(weight, options["bias"], geometry)
    return draft.add("conv", draft.image(input, axes), layer)


def _linear(draft: Draft, input: Tensor, weight: Tensor, bias: Any = None) -> Handle:
    layer = draft.layer(weight, bias, Geometry((1,), (0,), (1,), 1, None)) if weight.ndim == 2 else None
    return draft.add("linear", draft.rows(input), layer or Left.because("its weights are no matrix"))


def _affine(draft: Draft, x: Handle, weight: Any, bias: Any = None) -> Handle:
    if weight is None and bias is None:
        return x
    return draft.add("affine", x, draft.numbers(weight, default=1), draft.numbers(bias, default=0))


def _norm(draft: Draft, input: Tensor, running_mean: Any, running_var: Any, **options: Any) -> Handle:
    """A batch norm or an instance norm. With stored statistics they are the same."""
    weight, bias, eps = options["weight"], options["bias"], float(options["eps"])
    if options.get("training") or options.get("use_input_stats"):
        if running_mean is not None:
            raise Lost("it updates a norm's statistics")
        if "training" in options:
            raise Left("it takes the statistics of the batch")
        return _affine(draft, draft.add("instance_norm", draft.image(input), eps), weight, bias)
    mean, variance = draft.numbers(running_mean), draft.numbers(running_var)
    gain, shift = draft.numbers(weight, np.ones_like(mean)), draft.numbers(bias, np.zeros_like(mean))
    return draft.add("batch_norm", draft.image(input), mean, variance, gain, shift, eps)


def _group_norm(draft: Draft, input: Tensor, num_groups: int, weight: Any, bias: Any, eps: float) -> Handle:
    return _affine(draft, draft.add("group_norm", draft.image(input), int(num_groups), float(eps)), weight, bias)


def _layer_norm(draft: Draft, input: Tensor, normalized_shape: Any, weight: Any, bias: Any, eps: float) -> Handle:
    if len(normalized_shape) != 1:
        raise Left("it takes several axes")
    return _affine(draft, draft.add("layer_norm", draft.rows(input), float(eps)), weight, bias)


def _arithmetic(name: str, draft: Draft, input: Any, other: Any, *, alpha: float = 1) -> Handle:
    if draft.varies(input) and draft.varies(other) and name in ("add", "sub", "mul"):
        x, y = draft.alike([input, other], broadcasts=True)
        factor = -alpha if name == "sub" else alpha
        y = y if factor == 1 else _affine(draft, y, factor)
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
    value = draft.numbers(constant)
    if name == "div" and not (abs(value) > 1e-30).all():
        raise Left("it divides by 0")
    if name == "sub":
        return _affine(draft, x, 1, -value) if is_first else _affine(draft, x, -1, value)
    return _affine(draft, x, 1, value) if name == "add" else _affine(draft, x, value if name == "mul" else 1 / value)


def _clamp(draft: Draft, input: Tensor, min: Any = None, max: Any = None) -> Handle:
    low, high = _number(-math.inf if min is None else min), _number(math.inf if max is None else max)
    return draft.add("clamp", draft.pending(input), low, high) if low <= high else Left.because("its range is empty")


def _activation(name: str, draft: Draft, input: Tensor, value: float = 0, *, inplace: bool = False) -> Handle:
    return draft.add("activation", draft.pending(input), respelled(name), _number(value))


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
        return draft.add("pad_with", draft.image(input), sides, _number(value or 0))
    return draft.add("pad", draft.image(input), sides, mode)


def _cat(draft: Draft, tensors: Any, dim: int = 0) -> Handle:
    parts = draft.alike(list(tensors), broadcasts=False)
    return draft.add("concat", parts) if dim % tensors[0].ndim == parts[0].axes[0] else Left.because("it joins pixels")


def _pool(name: str, axes: int, draft: Draft, input: Tensor, kernel_size: Any, *args: Any, **kwargs: Any) -> Handle:
    options = _options(name, args, kwargs)
    if options.get("divisor_override"):
        raise Left("it has a divisor of its own")
    window = kernel_size, options["stride"] or kernel_size, options["padding"], options.get("dilation", 1)
    flags = options["ceil_mode"], options.get("count_include_pad")
    return draft.add(name, draft.image(input, axes), *map(_wholes, window), *map(bool, flags))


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


def _interpolate(draft: Draft, input: Tensor, size: Any, scale_factor: Any, mode: str, **flags: bool) -> Handle:
    if flags["antialias"] or mode not in ("nearest", "nearest-exact", "linear", "bilinear", "trilinear"):
        raise Left(f"the engine lacks {mode} resizing{' with antialiasing' * flags['antialias']}")
    options = mode, bool(flags["align_corners"])
    if size is None:
        factors = np.broadcast_to(np.array(scale_factor, float), input.ndim - 2).tolist()
        if not flags["recompute_scale_factor"]:
            if mode == "nearest" and any(1 < factor < 1.5 or 2 < factor < 2.5 for factor in factors):
                raise Left("PyTorch picks other pixels in each layout at such a factor")
            return draft.add("resize_by", draft.image(input), factors, *options)
        draft.ask_sizes()
        size = [int(side * factor) for side, factor in zip(input.shape[2:], factors, strict=True)]
    return draft.add("resize_to", draft.image(input), _wholes(size), *options)


def _pixel_shuffle(draft: Draft, input: Tensor, upscale_factor: int) -> Handle:
    return draft.add("pixel_shuffle", draft.image(input, 2), int(upscale_factor))


def _each_rank(reader: Callable[..., Handle], *names: str) -> dict[str, Callable[..., Handle]]:
    return {f"{name}{axes}d": partial(reader, name, axes) for name in names for axes in (1, 2, 3)}


CONVOLUTIONS = _each_rank(_conv, "conv", "conv_transpose")

# By the name of a function or a method, without the underscore of its form in place.
READERS: dict[str, Callable[..., Handle]] = {
    **CONVOLUTIONS,
    **_each_rank(_pool, "max_pool", "avg_pool"),
    **_each_rank(_adaptive, "adaptive_max_pool", "adaptive_avg_pool"),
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
    "batch_norm": _norm,
    "instance_norm": _norm,
    "group_norm": _group_norm,
    "layer_norm": _layer_norm,
    "pad": _pad,
    "mean": _mean,
    "interpolate": _interpolate,
    "pixel_shuffle": _pixel_shuffle,
}
