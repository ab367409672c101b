"""Neighbouring steps of a graph, as one call of the engine."""

import os
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.fx import Node, map_arg

from ._fusion import Gating, Step
from ._layers import Form, Layer
from ._nodes import CONVOLUTIONS, constant, name_of, rank_of
from ._operations import FLOAT_TYPES, Convolution, read
from ._programs import Bytes, Program
from ._ranges import Ranges
from ._tracing import Untraceable

_KEPT_PROGRAMS = 16
# So few steps do not repay turning their input channels last, and their output back.
_FEW_STEPS = 2
# A layer stays in floats if rounding its input to 8 bits would cost more than this share of its output. That happens
# where the channels differ much in size, mostly before depthwise layers.
_MOST_ROUNDING = 0.08


class _NoGradient(torch.autograd.Function):
    """Ties an output to the inputs, so that a gradient through it is an error and not a silent zero."""

    @staticmethod
    def forward(context: Any, outputs: list[Tensor], *inputs: Tensor) -> Tensor:
        return outputs.pop()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("an optimized model is for inference, and has no gradient: train the original")


class Chain(nn.Module):
    def __init__(
        self, steps: list[Step], inputs: list[Node], outputs: list[Node], are_restored: bool, ranges: Ranges, name: str
    ) -> None:
        """`are_restored` tells that every output is wanted in PyTorch's layout."""
        super().__init__()
        self.steps, self._inputs, self._outputs = steps, inputs, outputs
        self._ranges, self._name = ranges, name
        are_few = len(steps) <= _FEW_STEPS and not any(isinstance(step, Gating) for step in steps)
        self._may_keep_planes = are_restored and are_few and steps[0].rank is not None
        self._programs: dict[Any, Program | None] = {}
        self._bare: dict[Node, Chain] = {}
        self._values = [*inputs, *(step.nodes[-1] for step in steps)]
        layers = [step for step in steps if isinstance(step, Layer)]
        is_calibrated = all(self._range_name(node) in ranges.seen for node in self._values)
        self._is_quantized = is_calibrated and not ranges.is_observing
        self._roundings = {
            layer: ranges.rounding(self._range_name(layer.input), layer.gain(), self._range_name(layer.nodes[-1]))
            for layer in layers
            if self._is_quantized and layer.convolution
        }
        self._in_bytes = {layer for layer, rounding in self._roundings.items() if rounding <= _MOST_ROUNDING}
        # Folding the weights now keeps that out of the first call.
        for layer in () if self._is_quantized or self._may_keep_planes else layers:
            if layer.convolution and (channels := layer.channels()):
                layer.built(Form(layer.convolution.weight.dtype, "nhwc", channels[0]))

    def describe(self, step: Step) -> str:
        if not isinstance(step, Layer) or step not in self._roundings:
            return str(step)
        if step in self._in_bytes:
            return f"{step}, in int8"
        return f"{step}, in float32: an input of 8 bits would add an error of {self._roundings[step]:.0%}"

    def _range_name(self, node: Node) -> str:
        return f"{self._name} {node.name}"

    def forward(self, *inputs: Any) -> list[Tensor]:
        if not all(type(x) in (Tensor, nn.Parameter) and x.is_cpu and x.layout is torch.strided for x in inputs):
            return self._one_by_one(inputs)
        layout = "nchw" if self._may_keep_planes and inputs[0].is_contiguous() else "nhwc"
        observes = self._ranges.is_observing and inputs[0].dtype == torch.float32
        key = os.getpid(), layout, observes, *((x.shape, x.dtype) for x in inputs)
        program = self._programs.get(key) or self._new_program(key, inputs)
        if not program:
            return self._one_by_one(inputs)
        outputs = program.run(inputs)
        if observes:
            values = dict(zip(self._values, (*inputs, *outputs), strict=True))
            for node, value in values.items():
                self._ranges.observe(self._range_name(node), value)
            return [values[node] for node in self._outputs]
        if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
            return [_NoGradient.apply([y], *inputs) for y in outputs]
        return outputs

    def _new_program(self, key: Any, inputs: tuple[Tensor, ...]) -> Program | None:
        _, layout, observes, *_ = key
        if key in self._programs or inputs[0].dtype not in FLOAT_TYPES:
            return None
        outputs = self._values[len(inputs) :] if observes else self._outputs
        quantizes = self._in_bytes and inputs[0].dtype == torch.float32
        scales = {node: self._ranges.quantization(self._range_name(node)) for node in self._values if quantizes}
        quantization = Bytes(self._in_bytes, scales) if quantizes else None
        try:
            program = Program(self.steps, dict(zip(self._inputs, inputs, strict=True)), outputs, layout, quantization)
        except ValueError:
            program = None
        self._programs = dict([*self._programs.items(), (key, program)][-_KEPT_PROGRAMS:])
        return program

    def _one_by_one(self, inputs: tuple[Any, ...]) -> list[Tensor]:
        """Runs the nodes as they were traced, with nothing folded. A wrong input thus gets PyTorch's own error."""
        values = dict(zip(self._inputs, inputs, strict=True))
        nodes = sorted(node for step in self.steps for node in step.nodes)
        for node in nodes:
            args, kwargs = map_arg((node.args, node.kwargs), lambda it: values[it] if it in values else constant(it))
            x = values.get(node.all_input_nodes[0])
            is_unbatched = isinstance(x, Tensor) and x.ndim + 1 == self.steps[0].rank
            if is_unbatched and name_of(node) in CONVOLUTIONS and node.meta["needs_batch"]:
                if rank_of(node) == self.steps[0].rank:
                    raise Untraceable("it asks for the rank of an image without a batch")
            if name_of(node) in CONVOLUTIONS and x is not None and (len(nodes) > 1 or is_unbatched):
                values[node] = self._bare_layer(node)(x[None])[0][0] if is_unbatched else self._bare_layer(node)(x)[0]
            elif isinstance(node.target, str):
                values[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
            else:
                values[node] = node.target(*args, **kwargs)
        return [values[node] for node in self._outputs]

    def _bare_layer(self, node: Node) -> "Chain":
        if node not in self._bare:
            convolution = read(node)
            assert isinstance(convolution, Convolution)
            layer = Layer(convolution.input, self.steps[0].rank, convolution)
            layer.nodes.append(node)
            self._bare[node] = Chain([layer], [convolution.input], [node], True, self._ranges, f"{self._name} bare")
        return self._bare[node]
