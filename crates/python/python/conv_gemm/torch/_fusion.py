"""Finds the layers of a graph, and folds into each what nothing else reads."""

import itertools
from typing import NamedTuple, TypeAlias

import torch
from torch.fx import Graph, Node

from ._layers import Layer
from ._nodes import CONVOLUTIONS, ELEMENT_WISE, is_barrier, name_of, rank_of
from ._operations import Cat, Convolution, Left, Mean, Operation, Pad, Product, Sum, read


class Join(NamedTuple):
    """Puts the channels of some tensors side by side."""

    operands: list[Node]
    nodes: list[Node]
    rank: int

    def __str__(self) -> str:
        return "cat"


class Gating(NamedTuple):
    """In float32: the mean of an image over its pixels or, with a second operand, the image times that one pixel."""

    operands: list[Node]
    nodes: list[Node]
    rank: int

    def __str__(self) -> str:
        return name_of(self.nodes[0])


Step: TypeAlias = Layer | Join | Gating


class Fusion:
    def __init__(self, graph: Graph) -> None:
        # Each under its last node, where it runs.
        self.steps: dict[Node, Step] = {}
        # The convolutions, linear layers and norms that stay in PyTorch, and why.
        self.left: dict[Node, str] = {}
        self._taken: set[Node] = set()
        # The results of steps that are means, or come from them, and so are taken to have one pixel.
        self._pooled: set[Node] = set()
        self._is_float32 = True
        self._barriers = dict(zip(graph.nodes, itertools.accumulate(map(is_barrier, graph.nodes)), strict=True))
        self.has_barriers = any(self._barriers.values())
        for node in graph.nodes:
            if node not in self._taken and (step := self._start(node)):
                self.steps[step.nodes[-1]] = step
                self._taken.update(step.nodes)
                if self._pooled.issuperset(step.operands) or (isinstance(step, Gating) and len(step.operands) == 1):
                    self._pooled.add(step.nodes[-1])

    def _start(self, node: Node) -> Step | None:
        try:
            operation = read(node)
            if isinstance(operation, Convolution):
                return self._extended(self._convolution(node, operation))
        except Left as reason:
            if name_of(node) in CONVOLUTIONS | {"linear", "batch_norm"}:
                self.left[node] = str(reason)
            return None
        # Other work is worth moving only if it keeps a chain of layers together.
        operands = operation.parts if isinstance(operation, Cat) else node.all_input_nodes
        source = next((operand for operand in operands if operand in self.steps), None)
        rank = self.steps[source].rank if source else None
        if not source or not rank or isinstance(operation, Pad):
            return None
        if isinstance(operation, Cat):
            return Join(operands, [node], rank) if operation.axis in (1, 1 - rank) else None
        if isinstance(operation, Mean | Product):
            return self._gating(node, operation, rank) if self._is_float32 else None
        layer = Layer(source, rank)
        if self._broadcasts(layer, operation, source) or not layer.take(operation, source):
            return None
        layer.nodes.append(node)
        return self._extended(layer)

    def _gating(self, node: Node, operation: Mean | Product, rank: int) -> Gating | None:
        if isinstance(operation, Mean):
            axes = sorted(axis + rank if axis < 0 else axis for axis in operation.axes)
            return Gating([operation.input], [node], rank) if axes == list(range(2, rank)) else None
        image, gate = sorted(operation, key=self._pooled.__contains__)
        if image in self._pooled or image not in self.steps or gate not in self._pooled:
            return None
        step = self.steps[gate]
        is_one_channel = isinstance(step, Layer) and (step.channels() or (0, 0))[1] == 1
        return (
            Gating([image, gate], [node], rank) if self.steps[image].rank == step.rank and not is_one_channel else None
        )

    def _broadcasts(self, layer: Layer, operation: Operation, result: Node) -> bool:
        """Whether it adds one pixel to many, which a residual cannot do."""
        if not isinstance(operation, Sum):
            return False
        other = operation.other if operation.input is result else operation.input
        return (layer.input in self._pooled) != (other in self._pooled)

    def _convolution(self, node: Node, convolution: Convolution) -> Layer:
        rank = int(name_of(node)[-2]) + 2 if convolution.options else None
        if convolution.weight.ndim != (rank or 2) or len(convolution.weight) % convolution.options.get("groups", 1):
            raise Left(f"its weights have the shape {tuple(convolution.weight.shape)}")
        if not rank and not _holds_pixels(convolution.input):
            raise Left("its input is no image")
        self._is_float32 &= convolution.weight.dtype == torch.float32
        layer, before = Layer(convolution.input, rank, convolution), convolution.input
        pad = _read(before) if len(before.users) == 1 and self._may_move(before, node) else None
        layer.nodes += [before, node] if isinstance(pad, Pad) and layer.take_padding(pad) else [node]
        return layer

    def _extended(self, layer: Layer) -> Layer:
        while len((last := layer.nodes[-1]).users) == 1:
            (user,) = last.users
            operation = _read(user) if user not in self._taken and self._may_move(layer.nodes[0], user) else None
            is_wider = isinstance(operation, Sum) and layer.rank and (rank_of(user) or 0) > layer.rank
            # A sum has the layout of its first operand, and a linear layer's result is contiguous.
            is_turned = isinstance(operation, Sum) and not layer.rank and operation.input is not last
            if not operation or is_wider or is_turned or self._broadcasts(layer, operation, last):
                break
            if not layer.take(operation, last):
                break
            layer.nodes.append(user)
        return layer

    def _may_move(self, node: Node, later: Node) -> bool:
        """Whether no tensor changes between the two."""
        return self._barriers[node] == self._barriers[later.prev]


def _read(node: Node) -> Operation | None:
    try:
        return read(node)
    except Left:
        return None


def _holds_pixels(node: Node) -> bool:
    """Whether its channels were moved to the end. A classifier's few rows would not repay a copy of its weights."""
    while name_of(node) in ELEMENT_WISE | {"layer_norm", "linear", "contiguous"}:
        node = node.all_input_nodes[0]
    return name_of(node) in ("permute", "transpose", "movedim")
