"""Layers with the arguments of PyTorch."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from ._arrays import (
    Array,
    DType,
    PerAxis,
    Shape,
    as_array,
    check_out,
    check_shape,
    contiguous,
    is_ready,
    whole_number,
    whole_numbers,
)
from ._engine import Layer, Plan
from ._pieces import Arrangement, is_one_piece, make_plan, run
from ._precision import FLOAT32, FLOAT64, fits_float32, float_type, warn_if_rounded
from ._quantization import KEYWORDS, integer_options

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_FLOAT16 = np.dtype(np.float16)
_KEPT_CALLS = 16


class _Call(NamedTuple):
    """What follows from the shape and the type of an input."""

    plan: Plan
    arrangement: Arrangement
    output_shape: Shape
    output_type: DType
    is_one_piece: bool


class Conv:
    """A convolution over 1 to 3 axes, which packs its weights once and takes images of any size.

    The weights are ``(K, C / groups, *kernel)`` in either layout, or ``(C, K / groups, *kernel)`` if transposed. The
    options mean what they do in ``torch.nn.functional.conv2d`` and its relatives. Beyond those:

    - ``padding`` may also list all beginnings and then all ends.
    - ``padding_mode`` is "zeros", "reflect", "symmetric", "replicate" or "circular".
    - ``activation`` is "relu", "leaky-relu[:SLOPE]", "elu[:ALPHA]", "sigmoid", "tanh", "silu", "hard-swish", "gelu" or
      "gelu-tanh", and ``clamp`` is a pair of bounds. The order is bias, residual, activation, clamp, unless
      ``residual_last`` moves the residual to the end.
    - ``layout`` is "nchw" or "nhwc", for any number of axes.
    - ``algorithm`` is "auto", "gemm", "direct", "winograd" or "fft". ``strict`` allows only plain sums, and
      ``reproducible`` gives the same bits on every CPU. The choice is made for ``expected_batch`` images.
    - A float input gives its own type. Integers of up to 16 bits give float32, and wider ones float64.
    - With 8-bit inputs and weights, the sums are exact and the output is int32. ``input_scale`` and ``weight_scale``
      make it float32, and ``output_scale`` too makes it the input's type. Each has its ``..._zero_point``, as does
      ``residual_scale``. Those of the weights may have a value for each output channel.

    >>> layer = Conv(np.ones((8, 3, 3, 3)), padding="same", activation="silu")
    >>> layer(np.zeros((2, 3, 32, 40), np.float32)).shape
    (2, 8, 32, 40)
    >>> Conv(np.int8([[[1, -2]]]), input_zero_point=10)(np.uint8([[11, 13, 10]])).tolist()
    [[-5, 3]]
    """

    def __init__(
        self,
        weight: ArrayLike,
        bias: ArrayLike | None = None,
        *,
        stride: PerAxis = 1,
        padding: PerAxis | str = 0,
        dilation: PerAxis = 1,
        groups: int = 1,
        padding_mode: str = "zeros",
        transposed: bool = False,
        output_padding: PerAxis = 0,
        activation: str | None = None,
        clamp: tuple[float | None, float | None] | None = None,
        residual_last: bool = False,
        layout: str = "nchw",
        algorithm: str = "auto",
        strict: bool = False,
        reproducible: bool = False,
        expected_batch: int = 1,
        **quantization: ArrayLike | None,
    ) -> None:
        weight = as_array("weight", weight)
        if not 3 <= weight.ndim <= 5:
            raise ValueError(f"weight has shape {weight.shape}: expected two axes of channels and 1 to 3 of the kernel")
        if unknown := sorted(set(quantization) - set(KEYWORDS)):
            raise TypeError(f"Conv() got an unexpected keyword argument {unknown[0]!r}")
        given = {keyword: value for keyword, value in quantization.items() if value is not None}
        if given and weight.dtype not in _BYTES:
            raise ValueError(f"{min(given)} needs weights of uint8 or int8, not {weight.dtype}")
        self._weight = np.array(weight, weight.dtype.newbyteorder("="), order="C")
        self._bias = None if bias is None else as_array("bias", bias).copy()
        if self._bias is not None and self._bias.ndim != 1:
            raise ValueError(f"bias has shape {self._bias.shape}: expected one value for each output channel")
        self._integers = integer_options(given) if given else None
        self._options = {
            "stride": whole_numbers("stride", stride, 1),
            "padding": _pads(padding),
            "dilation": whole_numbers("dilation", dilation, 1),
            "groups": whole_number("groups", groups, 1),
            "padding_mode": str(padding_mode),
            "transposed": bool(transposed),
            "output_padding": whole_numbers("output_padding", output_padding),
            "activation": None if activation in (None, "relu") else str(activation),
            "clamp": _bounds(clamp, activation == "relu"),
            "residual_last": bool(residual_last),
            "layout": str(layout).lower(),
            "algorithm": str(algorithm),
            "strict": bool(strict),
            "reproducible": bool(reproducible),
            "expected_batch": whole_number("expected_batch", expected_batch, 1),
        }
        self._forget()
        # A wrong name shows now, and not at the first call.
        self._layer(_BYTES[0] if given else self._float_type)

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Array | None = None) -> Array:
        """Convolves a batch, or one image without the batch axis.

        ``residual`` and ``out`` have the output's shape and type. They may be the same array, but ``out`` may not
        overlap ``x``.
        """
        x = as_array("the input", x)
        call = self._calls.get((x.shape, x.dtype)) or self._new_call(x)
        if out is None:
            y = np.empty(call.output_shape, call.output_type)
        else:
            check_out(out, input=x)
            _check_like_output("out", out, call)
            y = np.asarray(out)
        if call.output_type == FLOAT64:
            warn_if_rounded("the input", x)
        if residual is not None:
            residual = self._residual(as_array("the residual", residual), y, call)
        plan = call.plan
        if call.is_one_piece and residual is None and is_ready(y, plan.output_type):
            # Cutting would take longer than a small layer does.
            plan.run(contiguous(x, plan.input_type), y)
        else:
            run(plan, call.arrangement, x, y, residual)
        return y if out is None else out

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in ("_weight", "_bias", "_integers", "_options")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._forget()

    def __repr__(self) -> str:
        return f"<Conv with {self._weight.dtype} weights of shape {self._weight.shape}>"

    def _forget(self) -> None:
        """Starts what is made from the options, and is not pickled."""
        self._layers: dict[tuple[int, DType], Layer] = {}
        self._calls: dict[tuple[Shape, DType], _Call] = {}
        # A filter of 1e-50 is 0 in float32, though its products with the input need not be.
        filters = self._weight.swapaxes(0, 1) if self._options["transposed"] else self._weight
        fits = fits_float32(filters) and (self._bias is None or fits_float32(self._bias))
        self._float_type = FLOAT32 if fits else FLOAT64

    def _new_call(self, x: Array) -> _Call:
        rank = self._weight.ndim - 2
        batch_axes = x.ndim - 1 - rank
        if batch_axes not in (0, 1):
            raise ValueError(f"the input has shape {x.shape}: expected {rank + 2} axes, or one fewer")
        arrangement = Arrangement(batch_axes, batch_axes + (self._options["layout"] != "nhwc"))
        batch, image = x.shape[:batch_axes], x.shape[batch_axes:]
        dtype = self._input_type(x.dtype)
        layer = self._layer(FLOAT64 if dtype.kind == "f" and self._float_type == FLOAT64 else dtype)
        plan = make_plan(layer, x.shape[arrangement.first_spatial_axis :][:rank], self._weight.size)
        if image != (wanted := tuple(plan.input_shape[1:])):
            raise ValueError(f"the input has shape {x.shape}, but the channels of the weights need {batch + wanted}")
        output_shape = (*batch, *plan.output_shape[1:])
        output_type = dtype if dtype.kind == "f" else plan.output_type
        if output_type == FLOAT64:
            warn_if_rounded("the weight", self._weight)
        call = _Call(plan, arrangement, output_shape, output_type, is_one_piece(plan, math.prod(batch)))
        if len(self._calls) >= _KEPT_CALLS:
            self._calls.clear()
        self._calls[x.shape, x.dtype] = call
        return call

    def _input_type(self, given: DType) -> DType:
        if given in _BYTES and self._weight.dtype in _BYTES:
            return given
        if self._integers:
            raise TypeError(f"the input has type {given}, but a layer with scales or zero points needs uint8 or int8")
        return _FLOAT16 if given.char == _FLOAT16.char else float_type(given)

    def _residual(self, residual: Array, y: Array, call: _Call) -> Array:
        if self._integers and self._integers["output"] and not self._integers["residual"]:
            raise ValueError("a residual with output_scale needs residual_scale")
        if call.output_type in (FLOAT32, FLOAT64):
            check_shape("the residual", residual, call.output_shape)
        else:
            _check_like_output("the residual", residual, call)
        if call.output_type == FLOAT64:
            warn_if_rounded("the residual", residual)
        # A piece of the output may overwrite only its own residual.
        if np.may_share_memory(residual, y) and _place(residual) != _place(y):
            return residual.copy()
        return residual

    def _layer(self, dtype: DType) -> Layer:
        # A forked child makes its own, since another thread of the parent may have held a layer's lock.
        key = os.getpid(), dtype
        if layer := self._layers.get(key):
            return layer
        weight, bias = self._weight, self._bias
        real_type = FLOAT64 if dtype == FLOAT64 else FLOAT32
        integers = (self._integers or integer_options({})) if dtype in _BYTES else None
        if not integers:
            weight = contiguous(weight, real_type)
        if bias is not None and integers and bias.dtype.kind != "f":
            bias = np.array(whole_numbers("bias", bias, -(2**31), 2**31 - 1), np.int32)
        elif bias is not None:
            if integers and integers["input"][0] is None:
                raise ValueError(f"a bias of {bias.dtype} on 8-bit inputs needs input_scale and weight_scale")
            bias = contiguous(bias, real_type)
        layer = Layer(dtype.char, weight, {**self._options, "bias": bias, "integers": integers})
        return self._layers.setdefault(key, layer)


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    out: Array | None = None,
    **options: Any,
) -> Array:
    """Makes a `Conv` with these options and calls it once. Keep the layer to pack its weights only once.

    >>> conv(np.float32([[1, 2, 3, 4]]), [[[1, 10]]], stride=2).tolist()
    [[21.0, 43.0]]
    """
    return Conv(weight, bias, **options)(x, residual=residual, out=out)


def _pads(padding: PerAxis | str) -> list[int] | None:
    if not isinstance(padding, str):
        return whole_numbers("padding", padding)
    if padding not in ("same", "valid"):
        raise ValueError(f"padding {padding!r}: expected 'same', 'valid' or whole numbers")
    return None if padding == "same" else [0]


def _bounds(clamp: tuple[float | None, float | None] | None, after_relu: bool) -> tuple[float, float]:
    try:
        low, high = (None, None) if clamp is None else clamp
        low, high = -math.inf if low is None else float(low), math.inf if high is None else float(high)
    except (TypeError, ValueError):
        raise ValueError(f"clamp {clamp!r}: expected two bounds") from None
    return (max(low, min(0.0, high)) if after_relu else low), high


def _check_like_output(name: str, array: Array, call: _Call) -> None:
    if array.dtype.newbyteorder("=") != call.output_type:
        raise TypeError(f"{name} has type {array.dtype}, but the output has {call.output_type}")
    check_shape(name, array, call.output_shape)


def _place(array: Array) -> tuple[int, Shape, int]:
    return array.ctypes.data, array.strides, array.itemsize
