"""Layers with the arguments of PyTorch."""

import functools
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
    bits_of_bfloat16,
    check_out,
    check_shape,
    contiguous,
    is_bfloat16,
    is_ready,
    whole_number,
    whole_numbers,
)
from ._engine import Layer
from ._options import CLAMPS, bounds, pads, respelled
from ._precision import FLOAT32, FLOAT64, fits_float32, float_type, warn_if_rounded
from ._quantization import KEYWORDS, integer_options
from ._slabs import Arrangement, is_one_slab, run

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_FLOAT16 = np.dtype(np.float16)
# To the engine, uint16 stands for bfloat16.
_BFLOAT16 = np.dtype(np.uint16)
_KEPT_CALLS = 16


class _Input(NamedTuple):
    """All that a call's plan depends on."""

    shape: Shape
    dtype: DType
    is_bfloat16: bool
    # The order in which its axes lie in memory, if its channels come last against the layout.
    order: Shape | None
    # A forked child has layers of its own.
    process: int


class _Call(NamedTuple):
    """What follows from such an input. It holds no plan, so the engine alone decides which packings stay."""

    layer: Layer
    size: Shape
    arrangement: Arrangement
    output_shape: Shape
    output_type: DType
    engine_input_type: DType
    # Whether the input is small enough to be converted whole, and the engine gives the output's type.
    is_one_run: bool


class Conv:
    """A convolution over 1 to 3 axes, which packs its weights once and takes images of any size.

    The weights are ``(K, C / groups, *kernel)`` in either layout, or ``(C, K / groups, *kernel)`` if transposed. The
    options mean what they do in ``torch.nn.functional.conv2d`` and its relatives. Beyond those:

    - ``padding`` may also list all beginnings and then all ends.
    - ``padding_mode`` is "zeros", "reflect", "symmetric", "replicate" or "circular".
    - ``activation`` is "relu", "relu6", "leaky-relu[:SLOPE]", "elu[:ALPHA]", "sigmoid", "hard-sigmoid", "tanh", "silu",
      "hard-swish", "mish", "gelu" or "gelu-tanh", also as PyTorch spells them. ``slopes`` are those of PReLU, in its
      place, and ``clamp`` is a pair of bounds. The order is bias, residual, activation, clamp, unless
      ``residual_last`` moves the residual to the end.
    - ``layout`` is "nchw" or "nhwc", for any number of axes. Under "nchw", an input that is stored channels last is
      read in place, and gives an output that is stored so.
    - ``algorithm`` is "auto", "gemm", "direct", "winograd" or "fft". ``strict`` allows only plain sums, and
      ``reproducible`` gives the same bits on every CPU. The choice is made for ``expected_batch`` images.
    - With ``precision="fast"``, floats of up to 32 bits may be multiplied in 16-bit fixed point, where that is quicker.
    - A float input gives its own type. bfloat16 and integers of up to 16 bits give float32, and wider ones float64.
    - With 8-bit inputs and weights, the sums are exact and the output is int32. ``input_scale`` and ``weight_scale``
      make it float32, and ``output_scale`` too makes it the input's type. Each has its ``..._zero_point``, as does
      ``residual_scale``. Those of the weights may have a value for each output channel.

    The options can be read as attributes, and so can ``weight`` and ``bias``.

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
        slopes: ArrayLike | None = None,
        clamp: tuple[float | None, float | None] | None = None,
        residual_last: bool = False,
        layout: str = "nchw",
        algorithm: str = "auto",
        strict: bool = False,
        reproducible: bool = False,
        precision: str = "full",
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
        activation = None if activation is None else respelled(activation)
        if slopes is not None and activation not in (None, "prelu"):
            raise ValueError(f"slopes take the place of the activation {activation!r}")
        if slopes is None and activation == "prelu":
            raise ValueError("the activation 'prelu' needs slopes")
        # The engine has these in other words.
        self._shown = {"activation": activation, "clamp": None if clamp is None else bounds(clamp, None)}
        self._options: dict[str, Any] = {
            "stride": whole_numbers("stride", stride, 1),
            "padding": pads(padding),
            "dilation": whole_numbers("dilation", dilation, 1),
            "groups": whole_number("groups", groups, 1),
            "padding_mode": respelled(padding_mode),
            "transposed": bool(transposed),
            "output_padding": whole_numbers("output_padding", output_padding),
            "activation": None if activation in (*CLAMPS, "prelu") else activation,
            "slopes": None if slopes is None else [float(slope) for slope in as_array("slopes", slopes).flat],
            "clamp": bounds(clamp, activation),
            "residual_last": bool(residual_last),
            "layout": str(layout).lower(),
            "algorithm": str(algorithm),
            "strict": bool(strict),
            "reproducible": bool(reproducible),
            "precision": str(precision).lower(),
            "expected_batch": whole_number("expected_batch", expected_batch, 1),
        }
        if self._options["precision"] == "fast" and (strict or given):
            raise ValueError(f"precision 'fast' and {'strict' if strict else min(given)} exclude each other")
        self._forget()
        # A wrong name shows now, and not at the first call.
        self._layer(_BYTES[0] if given else self._float_type, self._options["layout"])

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Any = None) -> Any:
        """Convolves a batch, or one image without the batch axis, into a NumPy array.

        ``residual`` and ``out`` have the output's shape and type. They may be the same array or tensor, but ``out`` may
        not overlap ``x``.
        """
        has_bits = type(x) is not np.ndarray and is_bfloat16(x)
        x = bits_of_bfloat16(x) if has_bits else as_array("the input", x)
        order = None if x.flags.c_contiguous else self._stored_order(x)
        key = x.shape, x.dtype, has_bits, order, os.getpid()
        call = self._calls.get(key) or self._new_call(_Input(*key))
        if out is not None:
            y = np.asarray(check_out(out, input=x))
            _check_like_output("out", y, call)
        elif order:
            y = np.empty([call.output_shape[axis] for axis in order], call.output_type).transpose(np.argsort(order))
        else:
            y = np.empty(call.output_shape, call.output_type)
        result = y if out is None else out
        if call.output_type == FLOAT64:
            warn_if_rounded("the input", x)
        if residual is not None:
            residual = self._residual(as_array("the residual", residual), y, call)
        if order:
            x, y = x.transpose(order), y.transpose(order)
            residual = None if residual is None else residual.transpose(order)
        if call.is_one_run and residual is None and is_ready(y, call.output_type):
            # Cutting would take longer than a small layer does.
            call.layer.run(call.size, contiguous(x, call.engine_input_type), y)
        else:
            run(call.layer.plan(call.size), call.arrangement, x, y, residual)
        return result

    def _attribute(self, name: str) -> Any:
        if name in ("weight", "bias"):
            array = getattr(self, f"_{name}")
            return None if array is None else np.broadcast_to(array, array.shape)
        value = self._shown[name] if name in self._shown else self._options[name]
        if name in _PER_AXIS:
            return "same" if value is None else tuple(value * (self._weight.ndim - 2) if len(value) == 1 else value)
        return tuple(value) if isinstance(value, list) else value

    def __getstate__(self) -> dict[str, Any]:
        return {name: self.__dict__[name] for name in ("_weight", "_bias", "_integers", "_options", "_shown")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # The first release stored neither slopes nor what it shows, and the second no precision.
        self.__dict__.update({"_shown": {}} | state)
        self._options = {"slopes": None, "precision": "full"} | self._options
        self._forget()

    def __repr__(self) -> str:
        return f"<Conv with {self._weight.dtype} weights of shape {self._weight.shape}>"

    def _forget(self) -> None:
        """Starts what is made from the options, and is not pickled."""
        self._layers: dict[tuple[int, DType, str], Layer] = {}
        self._calls: dict[tuple[Shape, DType, bool, Shape | None, int], _Call] = {}
        # A filter of 1e-50 is 0 in float32, though its products with the input need not be.
        filters = self._weight.swapaxes(0, 1) if self._options["transposed"] else self._weight
        fits = fits_float32(filters) and (self._bias is None or fits_float32(self._bias))
        self._float_type = FLOAT32 if fits else FLOAT64

    def _stored_order(self, x: Array) -> Shape | None:
        channels = x.ndim - (self._weight.ndim - 1)
        if self._options["layout"] != "nchw" or channels not in (0, 1):
            return None
        order = (*range(channels), *range(channels + 1, x.ndim), channels)
        return order if x.transpose(order).flags.c_contiguous else None

    def _new_call(self, x: _Input) -> _Call:
        rank = self._weight.ndim - 2
        batch_axes = len(x.shape) - 1 - rank
        if batch_axes not in (0, 1):
            raise ValueError(f"the input has shape {x.shape}: expected {rank + 2} axes, or one fewer")
        layout = "nhwc" if x.order else self._options["layout"]
        arrangement = Arrangement(batch_axes, batch_axes + (layout != "nhwc"))
        order = x.order or range(len(x.shape))
        stored_shape, batch = tuple(x.shape[axis] for axis in order), x.shape[:batch_axes]

        def shown(image: list[int]) -> Shape:
            return tuple(size for _, size in sorted(zip(order, (*batch, *image[1:]), strict=True)))

        dtype = self._input_type(FLOAT32 if x.is_bfloat16 else x.dtype)
        engine_type = FLOAT64 if dtype.kind == "f" and self._float_type == FLOAT64 else dtype
        if x.is_bfloat16 and engine_type == FLOAT64:
            raise TypeError("the input has type bfloat16, but these weights leave the range of float32")
        layer = self._layer(_BFLOAT16 if x.is_bfloat16 else engine_type, layout)
        size = stored_shape[arrangement.first_spatial_axis :][:rank]
        plan = layer.plan(size)
        if x.shape != (wanted := shown(plan.input_shape)):
            raise ValueError(f"the input has shape {x.shape}, but the channels of the weights need {wanted}")
        output_type = dtype if dtype.kind == "f" else plan.output_type
        if output_type == FLOAT64:
            warn_if_rounded("the weight", self._weight)
        call = _Call(
            layer,
            size,
            arrangement,
            shown(plan.output_shape),
            output_type,
            plan.input_type,
            is_one_slab(plan, math.prod(batch)) and plan.output_type == output_type,
        )
        self._calls = dict([*list(self._calls.items())[1 - _KEPT_CALLS :], (x, call)])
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
        # A slab of the output may overwrite only its own residual.
        if np.may_share_memory(residual, y) and _place(residual) != _place(y):
            return residual.copy()
        return residual

    def _layer(self, dtype: DType, layout: str) -> Layer:
        # A forked child makes its own, since another thread of the parent may have held a layer's lock.
        key = os.getpid(), dtype, layout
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
        options = self._options | {"bias": bias, "integers": integers, "layout": layout, "full_output": True}
        if options["precision"] == "fast" and self._float_type == FLOAT64:
            # Only float64 holds these weights, whatever the input is.
            options["precision"] = "full"
        return self._layers.setdefault(key, Layer(dtype.char, weight, options))


_PER_AXIS = ("stride", "padding", "dilation", "output_padding")
_ATTRIBUTES = (
    *_PER_AXIS,
    *("weight", "bias", "groups", "padding_mode", "transposed", "activation", "slopes", "clamp", "residual_last"),
    *("layout", "algorithm", "strict", "reproducible", "precision", "expected_batch"),
)
for _name in _ATTRIBUTES:
    setattr(Conv, _name, property(functools.partial(Conv._attribute, name=_name), doc="It cannot be changed."))


def conv(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None = None,
    *,
    residual: ArrayLike | None = None,
    out: Any = None,
    **options: Any,
) -> Any:
    """Makes a `Conv` with these options and calls it once. Keep the layer to pack its weights only once.

    >>> conv(np.float32([[1, 2, 3, 4]]), [[[1, 10]]], stride=2).tolist()
    [[21.0, 43.0]]
    """
    return Conv(weight, bias, **options)(x, residual=residual, out=out)


def _check_like_output(name: str, array: Array, call: _Call) -> None:
    if array.dtype.newbyteorder("=") != call.output_type:
        raise TypeError(f"{name} has type {array.dtype}, but the output has {call.output_type}")
    check_shape(name, array, call.output_shape)


def _place(array: Array) -> tuple[int, Shape, int]:
    return array.ctypes.data, array.strides, array.itemsize
