"""Reads the nodes that the engine can do. Each reader has the parameters of PyTorch's function."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor
from torch.fx import Node

from .._arrays import whole_numbers
from .._options import pads, respelled
from ._nodes import asks_no_values, constant, could_be_pure, name_of

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Left(Exception):
    """The node stays in PyTorch, for this reason."""


class Convolution(NamedTuple):
    input: Node
    weight: Tensor
    bias: Tensor | None
    # In the engine's words. A linear layer has none.
    options: dict[str, Any]


class Affine(NamedTuple):
    """`input * scale + shift`, in float64."""

    input: Node
    scale: Tensor
    shift: Tensor
    # A norm's numbers lie along axis 1, and any others broadcast.
    is_norm: bool = False
    # That of an operand which takes part in the result's type.
    dtype: torch.dtype | None = None


class Curve(NamedTuple):
    input: Node
    activation: str | None
    slopes: Tensor | None = None


class Clamp(NamedTuple):
    input: Node
    low: float
    high: float


class Sum(NamedTuple):
    input: Node
    other: Node


class Product(NamedTuple):
    input: Node
    other: Node


class Mean(NamedTuple):
    """Over some axes, which are left with one element."""

    input: Node
    axes: list[int]


class Pad(NamedTuple):
    input: Node
    # As PyTorch lists them, from the last axis.
    amounts: list[int]
    mode: str


class Cat(NamedTuple):
    parts: list[Node]
    axis: int


Operation: TypeAlias = Convolution | Affine | Curve | Clamp | Sum | Product | Mean | Pad | Cat


def _fixed(value: Any) -> Tensor:
    tensor = constant(value)
    if tensor is None:
        raise Left("its weights depend on the input")
    if not tensor.is_cpu or tensor.dtype not in FLOAT_TYPES or tensor.layout != torch.strided or not tensor.numel():
        raise Left(f"its weights are {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}")
    return tensor.detach()


def _number(value: Any) -> float:
    if not isinstance(value, int | float) or math.isnan(value):
        raise Left("an option is no fixed number")
    return float(value)


def _varies(value: Any) -> bool:
    return isinstance(value, Node) and constant(value) is None and not asks_no_values(value)


def _linear(input: Node, weight: Any, bias: Any = None, **options: Any) -> Convolution:
    result = Convolution(input, _fixed(weight), None if bias is None else _fixed(bias), options)
    if result.bias is not None and (result.bias.ndim, result.bias.dtype) != (1, result.weight.dtype):
        raise Left("its bias does not fit its weights")
    return result


def _convolution(
    input: Node, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: Any = 1
) -> Convolution:
    per_axis = {"stride": whole_numbers("stride", stride, 1), "dilation": whole_numbers("dilation", dilation, 1)}
    return _linear(input, weight, bias, padding=pads(padding), groups=whole_numbers("groups", groups, 1)[0], **per_axis)


def _transposed(
    input: Node,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: Any = 1,
    dilation: Any = 1,
) -> Convolution:
    result = _convolution(input, weight, bias, stride, padding, dilation, groups)
    result.options.update(transposed=True, output_padding=whole_numbers("output_padding", output_padding))
    return result


def _batch_norm(
    input: Node,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: Any = None,
    eps: Any = 1e-5,
) -> Affine:
    if training:
        raise Left("it takes the statistics of the batch")
    scale = (1 if weight is None else _fixed(weight).double()) / (_fixed(running_var).double() + _number(eps)).sqrt()
    shift = (0 if bias is None else _fixed(bias).double()) - _fixed(running_mean).double() * scale
    return Affine(input, scale, shift, is_norm=True)


def _arithmetic(name: str, input: Any, other: Any) -> Affine | Sum | Product:
    if name in ("add", "mul") and _varies(input) and _varies(other) and input is not other:
        return (Sum if name == "add" else Product)(input, other)
    variable, fixed = (input, other) if _varies(input) else (other, input)
    if name == "div" and variable is other:
        raise Left("it divides by a tensor")
    tensor = _fixed(fixed) if isinstance(fixed, Node) else torch.tensor(_number(fixed), dtype=torch.float64)
    value, one, zero = tensor.double(), *torch.tensor([1, 0], dtype=torch.float64)
    difference = (one, -value) if variable is input else (-one, value)
    scale, shift = {"add": (one, value), "sub": difference, "mul": (value, zero), "div": (1 / value, zero)}[name]
    return Affine(variable, scale, shift, dtype=tensor.dtype if tensor.ndim else None)


def _clamp(input: Node, min: Any = None, max: Any = None) -> Clamp:
    result = Clamp(input, -math.inf if min is None else _number(min), math.inf if max is None else _number(max))
    if result.low > result.high:
        raise Left("its range is empty")
    return result


def _curve(name: str, input: Node, inplace: bool = False) -> Curve:
    return Curve(input, respelled(name))


def _mean(input: Node, dim: Any, keepdim: Any = False) -> Mean:
    if keepdim is not True:
        raise Left("it drops axes")
    return Mean(input, whole_numbers("dim", dim, -5))


def _adaptive_mean(axes: int, input: Node, output_size: Any) -> Mean:
    if whole_numbers("output_size", output_size) not in ([1], [1] * axes):
        raise Left("it leaves more than a pixel")
    return Mean(input, list(range(-axes, 0)))


def _pad(input: Node, pad: Any, mode: str = "constant", value: Any = None) -> Pad:
    if value not in (None, 0):
        raise Left("it pads with another value than 0")
    return Pad(input, whole_numbers("pad", pad), respelled(mode))


def _cat(tensors: Any, dim: Any = 0) -> Cat:
    if not isinstance(tensors, list | tuple) or not all(map(_varies, tensors)):
        raise Left("its parts are not known")
    return Cat(list(tensors), int(_number(dim)))


_READERS: dict[str, Callable[..., Operation]] = {
    **{f"conv{rank}d": _convolution for rank in (1, 2, 3)},
    **{f"conv_transpose{rank}d": _transposed for rank in (1, 2, 3)},
    **{name: partial(_arithmetic, name.removeprefix("true")) for name in ("add", "sub", "mul", "div", "truediv")},
    **{name: partial(_curve, name) for name in ("sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid")},
    **dict.fromkeys(("cat", "concat", "concatenate"), _cat),
    **dict.fromkeys(("clamp", "clip", "clamp_min"), _clamp),
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_mean, rank) for rank in (1, 2, 3)},
    "mean": _mean,
    "linear": _linear,
    "batch_norm": _batch_norm,
    "pad": _pad,
    "relu": lambda input, inplace=False: _clamp(input, 0),
    "relu6": lambda input, inplace=False: _clamp(input, 0, 6),
    "hardtanh": lambda input, min_val=-1, max_val=1, inplace=False: _clamp(input, min_val, max_val),
    "leaky_relu": lambda input, negative_slope=0.01, inplace=False: Curve(
        input, f"leaky-relu:{_number(negative_slope)}"
    ),
    "elu": lambda input, alpha=1, inplace=False: Curve(input, f"elu:{_number(alpha)}"),
    "gelu": lambda input, approximate="none": Curve(input, {"none": "gelu", "tanh": "gelu-tanh"}[approximate]),
    "prelu": lambda input, weight: Curve(input, None, _fixed(weight).double().flatten()),
}


def read(node: Node) -> Operation:
    """Raises `Left` if the engine cannot do it."""
    name = name_of(node)
    # The function of this name in `torch` has other parameters than the one in `torch.nn.functional`.
    if name not in _READERS or node.target is torch.batch_norm or not could_be_pure(node) or asks_no_values(node):
        raise Left("the engine lacks it")
    try:
        operation = _READERS[name](*node.args, **node.kwargs)
    except (TypeError, ValueError, KeyError):
        raise Left("its options depend on the input, or the engine lacks them") from None
    if not isinstance(operation, Cat) and not _varies(operation.input):
        raise Left("its input is a constant")
    return operation
