"""A layer of the engine, with all that has been folded into it."""

import math
import os
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from .. import _engine
from ._nodes import name_of
from ._operations import Affine, Clamp, Convolution, Curve, Operation, Pad, Sum
from ._ranges import Quantization

_LETTERS = {torch.float32: "f", torch.float64: "d", torch.float16: "e", torch.bfloat16: "H", torch.uint8: "B"}
_DEFAULTS = {
    **{"stride": [1], "padding": [0], "dilation": [1], "groups": 1, "padding_mode": "zeros", "transposed": False},
    **{"output_padding": [0], "activation": None, "slopes": None, "clamp": (-math.inf, math.inf)},
    **{"residual_last": False, "algorithm": "auto", "strict": False, "reproducible": False, "expected_batch": 1},
}


class Form(NamedTuple):
    """What decides the engine's layer, besides the graph."""

    dtype: torch.dtype
    layout: str
    channels: int
    # For an input of bytes. An output without it is float32.
    input: Quantization | None = None
    output: Quantization | None = None
    residual: Quantization | None = None


class Layer:
    """Without a convolution it takes each channel as it is, and so does only what has been folded into it.

    Its tensors have `rank` axes. A linear layer has none: it takes any tensor as one line of pixels.
    """

    def __init__(self, input: Node, rank: int | None, convolution: Convolution | None = None) -> None:
        self.input, self.rank, self.convolution = input, rank, convolution
        self.residual: Node | None = None
        # Those that it stands for, of which the last is its result.
        self.nodes: list[Node] = []
        self._options: dict[str, Any] = dict(convolution.options) if convolution else {}
        self._scale, self._shift = torch.tensor([[1], [0]], dtype=torch.float64)
        self._types = {convolution.weight.dtype} if convolution else set()
        self._built: dict[tuple[int, Form], _engine.Layer] = {}

    def __str__(self) -> str:
        return " + ".join(map(name_of, self.nodes))

    @property
    def operands(self) -> list[Node]:
        return [self.input, self.residual] if self.residual else [self.input]

    def channels(self) -> tuple[int, int] | None:
        """Those of the input and of the output, if it has weights."""
        if not self.convolution:
            return None
        outer, inner = self.convolution.weight.shape[:2]
        inner *= self._options.get("groups", 1)
        return (outer, inner) if self._options.get("transposed") else (inner, outer)

    def take_padding(self, pad: Pad) -> bool:
        """Folds in what comes before it, if it can."""
        own, axes = self._options.get("padding"), (self.rank or 0) - 2
        if own is None or self._options.get("transposed") or len(own) not in (1, axes):
            return False
        if len(pad.amounts) not in range(2, 2 * axes + 1, 2) or (pad.mode != "zeros" and any(own)):
            return False
        amounts = (pad.amounts + [0] * 2 * axes)[: 2 * axes]
        sides = np.array([amounts[-2::-2], amounts[::-2]]) + own
        self._options.update(padding=sides.flatten().tolist(), padding_mode=pad.mode)
        self.input = pad.input
        return True

    def take(self, operation: Operation, result: Node) -> bool:
        """Folds in what is done to its result, if the engine has that at this point."""
        options = self._options
        is_curved = bool(options.keys() & {"activation", "clamp"})
        if options.get("residual_last"):
            return False
        match operation:
            case Affine() if not is_curved and not self.residual:
                return self._take_affine(operation)
            case Sum(a, b) if not self.residual:
                self.residual, options["residual_last"] = b if a is result else a, is_curved
            case Curve(_, activation, None) if not is_curved:
                options["activation"] = activation
            case Curve(_, _, slopes) if not is_curved and slopes is not None and self._fits(slopes, on_axis_1=True):
                options.update(activation=None, slopes=slopes.tolist())
            case Clamp(_, low, high) if "clamp" not in options:
                options["clamp"] = low, high
            case _:
                return False
        return True

    def _take_affine(self, affine: Affine) -> bool:
        scale, shift = affine.scale + torch.zeros_like(affine.shift), affine.shift + torch.zeros_like(affine.scale)
        if not affine.is_norm and scale.ndim:
            # It has to vary along the channels alone, and add no axis.
            channel_axis = 1 - self.rank if self.rank else -1
            along_channels = scale.shape[channel_axis] if scale.ndim >= -channel_axis else 1
            if scale.numel() != along_channels or scale.ndim > (self.rank or 1):
                return False
        scale, shift = scale.flatten(), shift.flatten()
        if not self._fits(scale, affine.is_norm) or len({1, len(scale), len(self._scale)}) > 2:
            return False
        self._scale, self._shift = self._scale * scale, self._shift * scale + shift
        self._types |= {affine.dtype} if affine.dtype else set()
        return True

    def _fits(self, numbers: Tensor, on_axis_1: bool) -> bool:
        counts = self.channels()
        is_placed = len(numbers) == 1 or (
            not (on_axis_1 and self.rank is None) and (not counts or len(numbers) == counts[1])
        )
        return is_placed and bool(numbers.float().isfinite().all())

    def accepts(self, dtype: torch.dtype, channels: int) -> bool:
        """Whether PyTorch would give such an input the type and the channels that the engine does."""
        inputs, outputs = self.channels() or (channels, channels)
        return self._types <= {dtype} and channels == inputs and len(self._scale) in (1, outputs)

    def gain(self) -> float:
        """By how much it multiplies errors of its inputs that are independent, on average over its filters."""
        weights, bias = self._folded(torch.float32, 1)
        phases = math.prod(self._options["stride"]) if self._options.get("transposed") else 1
        return math.sqrt(weights.square().sum().item() / len(bias) / phases) if bias.isfinite().all() else math.inf

    def built(self, form: Form) -> _engine.Layer:
        # A forked child makes its own, since another thread of the parent may have held a layer's lock.
        key = os.getpid(), form
        return self._built.get(key) or self._built.setdefault(key, self._build(form))

    def _weight(self, channels: int) -> Tensor:
        if not self.convolution:
            return torch.ones(channels, *[1] * ((self.rank or 3) - 1), device="cpu")
        return self.convolution.weight if self.rank else self.convolution.weight[..., None]

    def _filter_axes(self) -> tuple[int, int]:
        """Those of the folded weights that lie within a filter."""
        return (1, 3) if self._options.get("transposed") else (2, 3)

    def _folded(self, real: torch.dtype, channels: int) -> tuple[Tensor, Tensor]:
        """The weights and the bias. The axes of the weights are the groups, the two of the channels, and the taps."""
        weight, bias = self._weight(channels), self._shift
        if self.convolution and self.convolution.bias is not None:
            bias = bias + self.convolution.bias * self._scale
        groups = self._options.get("groups", 1) if self.convolution else channels
        grouped = weight.to(real).reshape(groups, -1, weight.shape[1], math.prod(weight.shape[2:]))
        each_filter = [1 if axis in self._filter_axes() else size for axis, size in enumerate(grouped.shape)]
        scale, bias = (numbers.expand(math.prod(each_filter)).to(real).contiguous() for numbers in (self._scale, bias))
        return grouped * scale.view(each_filter), bias

    def _build(self, form: Form) -> _engine.Layer:
        weights, bias = self._folded(torch.float64 if form.dtype == torch.float64 else torch.float32, form.channels)
        options: dict[str, Any] = _DEFAULTS | self._options
        options.update(layout=form.layout, groups=len(weights), bias=bias.numpy(), integers=None)
        if form.input:
            magnitudes, axes = weights.abs(), self._filter_axes()
            largest = magnitudes.amax(axes, True)
            # A coarser step keeps the bias and the sums within 32 bits.
            reach = 255 * magnitudes.sum(axes, True) + bias.abs().view(largest.shape) / form.input[0]
            steps = torch.maximum(largest / 127, reach / 2**30).clamp(min=1e-20)
            weights = (weights / steps).round().to(torch.int8)
            scales = steps.flatten().tolist(), [0]
            options["integers"] = {
                "input": form.input,
                "weight": scales,
                "output": form.output,
                "residual": form.residual,
            }
        weights = weights.reshape(self._weight(form.channels).shape).contiguous()
        return _engine.Layer(_LETTERS[form.dtype], weights.numpy(), options)
