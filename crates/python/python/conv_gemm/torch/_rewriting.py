"""Writes the graph that runs: neighbouring steps become one call, and their results stay channels last.

That layout passes only through operators that are known not to mind it. Before any other, and at the end, a tensor gets
back the layout that PyTorch would have given it. So views, strides and changes in place mean what they did.
"""

import operator
from collections.abc import Callable
from typing import Any

from torch import fx
from torch.fx import Node

from ._chains import Chain
from ._fusion import Fusion, Step
from ._layers import Layer
from ._nodes import ELEMENT_WISE, KEEP_LAYOUT, MIND_LAYOUT, RESET_LAYOUT, asks_no_values, constant, is_barrier, name_of
from ._orders import as_image, common, first_known, forced_by, order_of, restored
from ._ranges import Ranges
from ._tracing import Trace


class Rewriting:
    def __init__(self, trace: Trace, fusion: Fusion, ranges: Ranges, name: str) -> None:
        self._fusion, self._ranges, self._name = fusion, ranges, name
        self._graph, self._attributes = fx.Graph(), dict(trace.attributes)
        self._members = {node for step in fusion.steps.values() for node in step.nodes}
        # For each old node: the new one, and for those in the engine's layout also the one in PyTorch's.
        self._values: dict[Node, Node] = {}
        self._restored: dict[Node, Node] = {}
        self._in_own_layout: set[Node] = set()
        # The order that PyTorch would give its axes, or the node that works it out.
        self._layouts: dict[Node, Any] = {}
        self.chains: list[Chain] = []

        waiting: list[Step] = []
        for node in trace.graph.nodes:
            step = fusion.steps.get(node)
            if step or (node not in self._members and node.op != "get_attr"):
                if waiting and not (step and step.rank == waiting[0].rank):
                    self._call(waiting)
                    waiting = []
                waiting.append(step) if step else self._copy(node)
        for node in reversed(self._graph.nodes):
            if node.target in (order_of, as_image, first_known, common) and not node.users:
                self._graph.erase_node(node)
        self.run: Callable[..., list[Any]] = fx.GraphModule(self._attributes, self._graph).forward

    def _minds_layout(self, user: Node) -> bool:
        if user in self._members or asks_no_values(user):
            return False
        return name_of(user) not in (KEEP_LAYOUT | RESET_LAYOUT) - MIND_LAYOUT or is_barrier(user)

    def _operand(self, node: Node, user: Node) -> Node:
        if node.op == "get_attr" and node not in self._values:
            self._values[node] = self._graph.node_copy(node)
        return self._restored[node] if node in self._restored and self._minds_layout(user) else self._values[node]

    def _layout(self, node: Node) -> Any:
        if node not in self._layouts and not asks_no_values(node):
            tensor = constant(node)
            is_known = tensor is not None
            self._layouts[node] = (
                order_of(tensor) if is_known else self._graph.call_function(order_of, (self._values[node],))
            )
        return self._layouts.get(node)

    def _combined(self, combine: Callable[..., Any], layouts: list[Any]) -> Any:
        known = tuple(dict.fromkeys(layout for layout in layouts if layout is not None))
        return self._graph.call_function(combine, known) if len(known) > 1 else next(iter(known), None)

    def _as_image(self, layout: Any) -> Any:
        if not isinstance(layout, Node):
            return as_image(layout)
        return layout if layout.target is as_image else self._graph.call_function(as_image, (layout,))

    def _layout_after(self, node: Node, operands: list[Node]) -> Any:
        name = name_of(node)
        if name in RESET_LAYOUT:
            return None
        layout = self._combined(common if "cat" in name else first_known, list(map(self._layout, operands)))
        return layout if name in ELEMENT_WISE - {"batch_norm"} else self._as_image(layout)

    def _layout_of_step(self, step: Step) -> Any:
        if not isinstance(step, Layer):
            return self._layout_after(step.nodes[0], step.operands)
        own = self._layout(step.input)
        if step.convolution:
            own = forced_by(step.convolution.weight) or self._as_image(own)
        layouts = [own, self._layout(step.residual)] if step.residual else [own]
        is_added_to = any(name_of(node) == "add" and node.args[:1] == (step.residual,) for node in step.nodes)
        return self._combined(first_known, layouts[::-1] if is_added_to else layouts)

    def _keep_own_layout(self, node: Node) -> None:
        self._in_own_layout.add(node)
        if any(map(self._minds_layout, node.users)):
            self._restored[node] = self._graph.call_function(restored, (self._values[node], self._layouts[node]))
            # A change to one of two copies would not reach the other.
            if self._fusion.has_barriers:
                self._values[node] = self._restored[node]
                self._in_own_layout.remove(node)

    def _copy(self, node: Node) -> None:
        operands = node.all_input_nodes
        passes_on = name_of(node) in KEEP_LAYOUT and not self._minds_layout(node) and not asks_no_values(node)
        passes_on = passes_on and not self._in_own_layout.isdisjoint(operands)
        if passes_on:
            self._layouts[node] = self._layout_after(node, operands)
        self._values[node] = self._graph.node_copy(node, lambda operand: self._operand(operand, node))
        if passes_on:
            self._keep_own_layout(node)

    def _call(self, steps: list[Step]) -> None:
        inside = {node for step in steps for node in step.nodes}
        inputs = list(dict.fromkeys(node for step in steps for node in step.operands if node not in inside))
        outputs = [step.nodes[-1] for step in steps if not inside.issuperset(step.nodes[-1].users)]
        rank = steps[0].rank
        for step in steps if rank else ():
            self._layouts[step.nodes[-1]] = self._layout_of_step(step)
        are_restored = all(any(map(self._minds_layout, node.users)) for node in outputs)
        chain = Chain(steps, inputs, outputs, are_restored, self._ranges, self._name)
        self.chains.append(chain)
        self._attributes[name := f"chain_{len(self.chains)}"] = chain
        results = self._graph.call_module(name, tuple(self._values[node] for node in inputs))
        for index, node in enumerate(outputs):
            self._values[node] = self._graph.call_function(operator.getitem, (results, index))
            if rank:
                self._keep_own_layout(node)
