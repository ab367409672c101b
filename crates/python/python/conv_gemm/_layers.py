"""Layers with the arguments of PyTorch."""

import math
import os
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from . import _engine
from ._arrays import FLOAT32, Array, PerAxis, as_array, contiguous, narrowed, whole_number, whole_numbers
from ._quantization import KEYWORDS, integer_options

_BYTES = (np.dtype(np.uint8), np.dtype(np.int8))
_FLOAT16 = np.dtype(np.float16)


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
        self._weight = np.array(weight, weight.dtype if weight.dtype in _BYTES else FLOAT32, order="C")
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
        self._layers: dict[tuple[int, np.dtype[Any]], _engine.Layer] = {}
        # A wrong name shows now, and not at the first call.
        self._layer(_BYTES[0] if given else FLOAT32)

    def __call__(self, x: ArrayLike, *, residual: ArrayLike | None = None, out: Array | None = None) -> Array:
        """Convolves a batch, or one image without the batch axis.

        ``residual`` and ``out`` have the output's shape and type. They may be the same array, but ``out`` may not
        overlap ``x``.
        """
        x = as_array("the input", x)
        if out is not None:
            _check_out(out, x)
        lacks_batch = x.ndim == self._weight.ndim - 1
        if x.ndim != self._weight.ndim and not lacks_batch:
            raise ValueError(f"the input has shape {x.shape}: expected {self._weight.ndim} axes, or one fewer")
        x = self._converted(x)
        if residual is not None:
            residual = self._residual(as_array("the residual", residual), x, out)
        target = out
        if out is not None and not (out.flags.c_contiguous and out.flags.aligned and out.dtype.isnative):
            target = np.empty(out.shape, out.dtype.newbyteorder("="))
        layer, channels_last = self._layer(x.dtype), self._options["layout"] == "nhwc"
        if lacks_batch:
            batches = [array if array is None else array[None] for array in (residual, target)]
            y: Array = layer.run(x[None], batches[0], batches[1], channels_last)[0]
        else:
            y = layer.run(x, residual, target, channels_last)
        if out is None:
            return y
        if target is not out:
            out[...] = target
        return out

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_layers": {}}

    def __repr__(self) -> str:
        return f"<Conv with {self._weight.dtype} weights of shape {self._weight.shape}>"

    def _converted(self, x: Array) -> Array:
        if x.dtype in _BYTES and self._weight.dtype in _BYTES:
            return contiguous(x, x.dtype)
        if self._integers:
            raise TypeError(f"the input has type {x.dtype}, but a layer with scales or zero points needs uint8 or int8")
        return contiguous(x, _FLOAT16) if x.dtype.char == _FLOAT16.char else narrowed("the input", x)

    def _residual(self, residual: Array, x: Array, out: Array | None) -> Array:
        integers = self._integers or {}
        if x.dtype == FLOAT32 or (integers and integers["input"][0] is not None and not integers["output"]):
            residual = narrowed("the residual", residual)
        elif integers.get("output") and not integers["residual"]:
            raise ValueError("a residual with output_scale needs residual_scale")
        residual = contiguous(residual, residual.dtype.newbyteorder("="))
        return residual.copy() if out is not None and np.may_share_memory(residual, out) else residual

    def _layer(self, dtype: np.dtype[Any]) -> _engine.Layer:
        # A forked child makes its own, since another thread of the parent may have held a layer's lock.
        key = os.getpid(), dtype
        if layer := self._layers.get(key):
            return layer
        weight, bias = self._weight, self._bias
        integers = (self._integers or integer_options({})) if dtype in _BYTES else None
        if not integers:
            weight = contiguous(weight, FLOAT32)
        if bias is not None and integers and bias.dtype.kind != "f":
            bias = np.array(whole_numbers("bias", bias, -(2**31), 2**31 - 1), np.int32)
        elif bias is not None:
            if integers and integers["input"][0] is None:
                raise ValueError(f"a bias of {bias.dtype} on 8-bit inputs needs input_scale and weight_scale")
            bias = contiguous(bias, FLOAT32)
        layer = _engine.Layer(dtype.name, weight, {**self._options, "bias": bias, "integers": integers})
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


def _check_out(out: Array, x: Array) -> None:
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}: expected a NumPy array")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    if np.may_share_memory(out, x) and np.shares_memory(out, x):
        raise ValueError("out overlaps the input")
