"""Finds the layers of a graph, and folds into each what nothing else reads."""

import itertools
from typing import NamedTuple, TypeAlias

from torch.fx import Graph, Node

from ._layers import Layer
from ._nodes import CONVOLUTIONS, ELEMENT_WISE, is_barrier, name_of, rank_of
from ._operations import Cat, Convolution, Left, Operation, Pad, Sum, read


class Join(NamedTuple):
    """Puts the channels of some tensors side by side."""

    operands: list[Node]
    nodes: list[Node]
    rank: int

    def __str__(self) -> str:
        return "cat"


Step: TypeAlias = Layer | Join


class Fusion:
    def __init__(self, graph: Graph) -> None:
        # Each under its last node, where it runs.
        self.steps: dict[Node, Step] = {}
        # The convolutions, linear layers and norms that stay in PyTorch, and why.
        self.left: dict[Node, str] = {}
        self._taken: set[Node] = set()
        self._barriers = dict(zip(graph.nodes, itertools.accumulate(map(is_barrier, graph.nodes)), strict=True))
        self.has_barriers = any(self._barriers.values())
        for node in graph.nodes:
            if node not in self._taken and (step := self._start(node)):
                self.steps[step.nodes[-1]] = step
                self._taken.update(step.nodes)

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
        layer = Layer(source, rank)
        if not layer.take(operation, source):
            return None
        layer.nodes.append(node)
        return self._extended(layer)

    def _convolution(self, node: Node, convolution: Convolution) -> Layer:
        rank = int(name_of(node)[-2]) + 2 if convolution.options else None
        if convolution.weight.ndim != (rank or 2) or len(convolution.weight) % convolution.options.get("groups", 1):
            raise Left(f"its weights have the shape {tuple(convolution.weight.shape)}")
        if not rank and not _holds_pixels(convolution.input):
            raise Left("its input is no image")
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
            if not operation or is_wider or is_turned or not layer.take(operation, last):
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
