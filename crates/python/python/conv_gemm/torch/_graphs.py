"""A module that has been traced, fused and rewritten."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._fusion import Fusion
from ._layers import Layer
from ._nodes import CONVOLUTIONS, name_of
from ._ranges import Ranges
from ._rewriting import Rewriting
from ._tracing import trace


class Graph:
    """A module for one kind of arguments."""

    def __init__(self, module: nn.Module, prefix: str, arguments: Any, ranges: Ranges, name: str) -> None:
        traced = trace(module, prefix, arguments)
        with torch.no_grad(), torch.inference_mode(False):
            self._fusion = Fusion(traced.graph)
            self._rewriting = Rewriting(traced, self._fusion, ranges, name)
        self._structure, self._prefix = traced.structure, prefix

    def __call__(self, tensors: list[Tensor]) -> Any:
        return pytree.tree_unflatten(self._rewriting.run(*tensors), self._structure)

    def report(self) -> list[str]:
        chains, lines = self._rewriting.chains, []
        for chain in chains:
            for step in chain.steps:
                named = next((node for node in step.nodes if name_of(node) in CONVOLUTIONS), step.nodes[0])
                lines.append((named, chain.describe(step)))
        lines += [(node, f"{name_of(node)} stays in PyTorch: {reason}") for node, reason in self._fusion.left.items()]
        layers = sum(isinstance(step, Layer) and bool(step.convolution) for step in self._fusion.steps.values())
        head = f"{layers} layer{'s' * (layers != 1)} in {len(chains)} call{'s' * (len(chains) != 1)} of the engine"
        return [
            head,
            *(f"  {node.meta['module'] or self._prefix or 'forward'}: {text}" for node, text in sorted(lines)),
        ]
