"""Gathers the calls of a record into steps: stretches for the engine, and the calls of PyTorch between them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor

from .._arrays import Array
from ._values import Call, Value
from ._weights import Geometry, Layer, Layers, layer_of

FLOAT_TYPES = (torch.float32, torch.float64, torch.float16, torch.bfloat16)


class Left(Exception):
    """The call stays in PyTorch, for this reason."""

    @staticmethod
    def because(reason: str) -> NoReturn:
        raise Left(reason)


class Handle(NamedTuple):
    """A value as a node of a network. Axis 0 of its tensor is the batch."""

    node: int
    # The axis of the tensor that has the channels, and then those that are the network's spatial axes.
    axes: tuple[int, ...]


class Node(NamedTuple):
    operator: str
    operands: list[int]
    options: tuple[Any, ...]
    name: str
    place: int


def is_channels_last(value: Value, axes: tuple[int, ...]) -> bool:
    return all(value.strides[axes[0]] <= value.strides[axis] or value.shape[axis] == 1 for axis in axes[1:])


class Stretch:
    """Neighbouring calls that the engine does as one network."""

    def __init__(self, like: Value) -> None:
        self.batch, self.in_f64 = like.shape[0], like.dtype == torch.float64
        self.nodes: list[Node] = []
        self.inputs: dict[tuple[Value, tuple[int, ...]], Handle] = {}
        self.results: dict[Value, Handle] = {}
        # The calls that show its results in other ways, with the handles that those have.
        self.views: list[Call] = []
        self.viewed: dict[Value, Handle] = {}

    def handle(self, value: Value) -> Handle | None:
        return self.results.get(value) or self.viewed.get(value)


class Draft:
    """The steps so far. The last stretch is *open* until PyTorch needs one of its results."""

    def __init__(self, value_of: Callable[[Tensor], Value], layers: Layers) -> None:
        self._value_of, self._layers = value_of, layers
        self._open: Stretch | None = None
        # The call that is being read.
        self.call: Call
        self.steps: list[Call | Stretch] = []
        self.asks_sizes = False
        # The model's tensors whose values have gone into the record.
        self.origins: set[str] = set()
        # The lines of the report for what stays in PyTorch.
        self.left: list[str] = []

    def close(self) -> None:
        if self._open:
            self.steps += [self._open, *self._open.views]
        self._open = None

    def handle(self, value: Value) -> Handle | None:
        return self._open.handle(value) if self._open else None

    def leave(self, call: Call) -> None:
        """Adds a call of PyTorch. Unless it reads the open stretch or changes a tensor, it runs before that."""
        if any(memory.varies for memory in call.written) or any(map(self.handle, call.operands)):
            self.close()
        self.steps.append(call)

    def read(self, call: Call, reader: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """What a reader makes of a call. Nodes that it has added before it gives up are never read."""
        self.call, call.reader = call, reader
        # Constants that are computed may follow the sizes.
        call.follows_sizes = any(not (value.memory.varies or value.memory.is_state) for value in call.operands)
        self.origins.update(name for value in call.operands for name in value.memory.origins)
        try:
            return reader(self, *args, **kwargs)
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError):
            raise Left("the engine lacks its options") from None

    def take(self, call: Call, handles: list[Handle], is_view: bool) -> None:
        """Adds a call that has been read."""
        assert self._open
        call.stretch = self._open
        (self._open.viewed if is_view else self._open.results).update(zip(call.results, handles, strict=True))
        if is_view:
            self._open.views.append(call)

    # The rest serves the readers.

    def add(self, operator: str, operands: Handle | list[Handle], *options: Any) -> Handle:
        assert self._open
        handles = [operands] if isinstance(operands, Handle) else operands
        name, place = self.call.modules[-1] or "forward", len(self._open.nodes)
        node = self._keep(Node(operator, [handle.node for handle in handles], options, name, place))
        return Handle(node.place, handles[0].axes if handles else ())

    def _keep(self, node: Node) -> Node:
        assert self._open
        self.call.nodes += [node] if node.operands else []
        self._open.nodes.append(node)
        return node

    def ask_sizes(self) -> None:
        """The nodes of this call hold for the sizes of these inputs only."""
        self.asks_sizes = self.call.follows_sizes = True

    def varies(self, operand: Any) -> bool:
        return isinstance(operand, Tensor) and self._value_of(operand).memory.varies

    def _constant(self, tensor: Tensor) -> Value:
        value = self._value_of(tensor)
        if value.memory.varies:
            raise Left("its weights depend on the input")
        if not tensor.is_cpu or tensor.layout != torch.strided or tensor.is_complex() or not tensor.numel():
            raise Left(f"its weights are {tuple(tensor.shape)} of {tensor.dtype} on {tensor.device}")
        return value

    def numbers(self, constant: Any, default: Any = None) -> Array:
        """A number or a constant tensor, as finite numbers in a row."""
        if isinstance(constant, Tensor):
            self._constant(constant)
            if constant.dtype == torch.float64 and constant.ndim and not self._is_in_f64():
                raise Left("its constant makes it float64")
            constant = constant.detach().to(torch.float64, copy=True).numpy()
        numbers = np.array(default if constant is None else constant, np.float64).ravel()
        return numbers if math.isfinite(numbers.sum()) else Left.because("its numbers are not finite")

    def _is_in_f64(self) -> bool:
        return all(value.dtype == torch.float64 for value in self.call.operands if value.memory.varies)

    def layer(self, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Layer:
        if bias is not None:
            self._constant(bias)
        origins = self._constant(weight).memory.origins or self.call.modules[-1:]
        layer = layer_of(self._layers, origins[0], weight, bias, geometry)
        return layer or Left.because("its weights keep changing, or are no floats")

    def pending(self, tensor: Tensor) -> Handle:
        """A result of the open stretch. Light work on any other tensor would not repay a call of the engine."""
        return self.handle(self._value_of(tensor)) or Left.because("no layer comes before it")

    def image(self, tensor: Tensor, axes: int | None = None) -> Handle:
        """A tensor whose channels are its axis 1."""
        if axes not in (None, tensor.ndim - 2):
            raise Left("its input has no batch")
        return self._with_axes([tensor], tuple(range(1, tensor.ndim)))[0]

    def rows(self, tensor: Tensor) -> Handle:
        """A tensor whose channels are its last axis, whichever order its pixels have."""
        handle = self.handle(self._value_of(tensor))
        if handle and handle.axes[0] == tensor.ndim - 1:
            return handle
        return self._with_axes([tensor], (tensor.ndim - 1, *range(1, tensor.ndim - 1)))[0]

    def alike(self, tensors: list[Tensor], broadcasts: bool) -> list[Handle]:
        """Operands with the same axes, of which one at least is a result of the open stretch."""
        known = [handle for tensor in tensors if (handle := self.handle(self._value_of(tensor)))]
        axes = known[0].axes if known else Left.because("no layer comes before it")
        if any(tensor.ndim != len(axes) + 1 for tensor in tensors):
            raise Left("its operands have different ranks")
        sizes = {tuple(tensor.shape[axis] for axis in axes[1:]) for tensor in tensors}
        if len(sizes - {(1,) * len(axes[1:])} if broadcasts else sizes) > 1:
            raise Left("it broadcasts along some pixels")
        return self._with_axes(tensors, axes)

    def _with_axes(self, tensors: list[Tensor], axes: tuple[int, ...]) -> list[Handle]:
        """The handles of some tensors. Any that the open stretch does not have in this way becomes an input."""
        values = [self._value_of(tensor) for tensor in tensors]
        for tensor, value in zip(tensors, values, strict=True):
            is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.layout == torch.strided
            if not (is_plain and value.memory.varies and value.dtype in FLOAT_TYPES and tensor.numel()):
                raise Left("its input is a constant, or no floats on the CPU")
            is_alike = len(tensor) == len(tensors[0]) and (value.dtype == torch.float64) == self._is_in_f64()
            if not 2 <= tensor.ndim <= 5 or not is_alike:
                raise Left("its inputs are no images of one batch and type")
        stretch, first = self._open, values[0]
        fits = stretch and (stretch.batch, stretch.in_f64) == (first.shape[0], first.dtype == torch.float64)
        if not fits or any(handle and handle.axes != axes for handle in map(self.handle, values)):
            self.close()
        stretch = self._open = self._open or Stretch(first)
        for value in values:
            if not stretch.handle(value) and (value, axes) not in stretch.inputs:
                stretch.inputs[value, axes] = self.add("input", [], is_channels_last(value, axes))._replace(axes=axes)
        return [stretch.handle(value) or stretch.inputs[value, axes] for value in values]


class Rereading(Draft):
    """Reads calls of a finished draft again. They must give the same nodes, but for their options."""

    def __init__(self, value_of: Callable[[Tensor], Value], layers: Layers) -> None:
        super().__init__(value_of, layers)
        self.changed: dict[Stretch, dict[int, Node]] = {}

    def reread(self, call: Call, /, *args: Any, **kwargs: Any) -> None:
        assert call.reader
        self._open, self._expected = call.stretch, call.nodes[::-1]
        self.read(dataclasses.replace(call), call.reader, *args, **kwargs)
        if self._expected:
            raise Left("it has fewer nodes")

    def _keep(self, node: Node) -> Node:
        old: Node = self._expected.pop()
        if (node.operator, node.operands) != (old.operator, old.operands) or not self._open:
            raise Left("it has other nodes")
        is_same = [
            a is b or (type(a) is not Layer and np.array_equal(a, b))
            for a, b in zip(node.options, old.options, strict=True)
        ]
        if not all(is_same):
            self.changed.setdefault(self._open, {})[old.place] = old._replace(options=node.options)
        return old
