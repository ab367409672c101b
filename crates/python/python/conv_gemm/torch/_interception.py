"""Moves the convolutions that untraceable code calls itself, for as long as each comes with the same weights."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from ._graphs import Graph
from ._nodes import CONVOLUTIONS
from ._ranges import Ranges
from ._tracing import Untraceable, mapped

# Options that keep changing follow the size of the input.
_MOST_KINDS = 8


class _Bound(nn.Module):
    """A function with all but its first argument."""

    def __init__(self, function: Callable[..., Any], rest: Any) -> None:
        super().__init__()
        self.function, self.rest = function, rest

    def forward(self, x: Tensor) -> Any:
        args, kwargs = self.rest
        return self.function(x, *args, **kwargs)


def _kind(function: Callable[..., Any], x: Tensor, rest: Any) -> str:
    return repr(
        (function.__name__, x.ndim, x.dtype, x.device, mapped(rest, lambda it: (it.shape, it.dtype, it.device)))
    )


class Call:
    def __init__(self, function: Callable[..., Any], x: Tensor, rest: Any, ranges: Ranges, name: str) -> None:
        self._rest = mapped(rest, lambda tensor: tensor.detach().clone())
        self.graph: Graph | None = Graph(_Bound(function, self._rest), "", ((x,), {}), ranges, name)

    def check(self, rest: Any) -> None:
        """Gives the graph up for good if the weights differ. They can change without a sign, so it reads them."""
        pairs = zip(pytree.tree_leaves(rest), pytree.tree_leaves(self._rest), strict=True)
        if self.graph and not all(torch.equal(new, old) for new, old in pairs if isinstance(new, Tensor)):
            self.graph = None


class Interception(TorchFunctionMode):
    def __init__(self, calls: dict[tuple[int, str], Call], ranges: Ranges, name: str) -> None:
        """`calls` are those of earlier passes, by their place in the pass and their kind."""
        super().__init__()
        self._calls, self._ranges, self._name = calls, ranges, name
        self._count = 0

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        graph = None
        if getattr(func, "__name__", None) in CONVOLUTIONS and args and type(args[0]) is Tensor:
            graph = self._graph(func, args[0], (args[1:], kwargs))
        return graph([args[0]]) if graph else func(*args, **kwargs)

    def _graph(self, function: Callable[..., Any], x: Tensor, rest: Any) -> Graph | None:
        self._count += 1
        if torch.is_autocast_enabled("cpu") or any(getattr(it, "requires_grad", 0) for it in pytree.tree_leaves(rest)):
            return None
        try:
            if call := self._calls.get(key := (self._count, _kind(function, x, rest))):
                call.check(rest)
            elif sum(count == self._count for count, _ in list(self._calls)) < _MOST_KINDS:
                call = self._calls[key] = Call(function, x, rest, self._ranges, f"{self._name} {key}")
        except Untraceable:
            return None
        return call.graph if call else None
