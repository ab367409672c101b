"""What takes the place of a module's `forward`: its graph, or else the original with its parts replaced."""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ._copies import Snapshot, own_tensors
from ._graphs import Graph
from ._interception import Call, Interception
from ._nodes import CONVOLUTIONS
from ._ranges import Ranges
from ._tracing import Untraceable, mapped

# A module that meets more kinds of arguments, or changes more often, is not traced again.
_MOST_GRAPHS = 8
_MOST_CHANGES = 2

# Not every release of PyTorch has both.
_is_tracing = getattr(torch.jit, "is_tracing", bool)
_is_exporting = getattr(torch.compiler, "is_exporting", bool)


def _kind(arguments: Any, tensors: list[Tensor]) -> str:
    """All of the arguments that a graph depends on. It lists their tensors."""

    def note(tensor: Tensor) -> Any:
        tensors.append(tensor)
        return tensor.ndim, tensor.dtype, tensor.is_cpu

    return repr(mapped(arguments, note))


class Forward:
    def __init__(self, module: nn.Module, name: str, ranges: Ranges) -> None:
        self._module, self._name, self._ranges = module, name, ranges
        earlier = module.forward
        self._original: Callable[..., Any] = earlier._original if isinstance(earlier, Forward) else earlier
        self._has_forward = getattr(earlier, "__func__", None) is not nn.Module.forward
        self._graphs: dict[str, Graph | str] = {}
        self._snapshot: Snapshot | None = None
        self._changes = 0
        # Only code from outside the graph can change a module: a hook, or the module around it.
        self.is_watched = bool(name or module._forward_hooks or module._forward_pre_hooks)
        names = getattr(getattr(self._original, "__code__", None), "co_names", ())
        self._convolves = not CONVOLUTIONS.isdisjoint(names) or any(tensor.ndim > 2 for tensor in own_tensors(module))
        self._calls: dict[tuple[int, str], Call] = {}
        self._lock = threading.RLock()

    def install(self) -> None:
        if self._has_forward and not isinstance(self._module, torch.jit.ScriptModule):
            vars(self._module)["forward"] = self

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    def __reduce__(self) -> Any:
        """A copy of the module, or a stored one, has its original again."""
        return next, (iter([self._original]),)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing() or _is_exporting():
            raise RuntimeError("a traced or exported graph cannot hold this engine's layers: use the original model")
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._run)(args, kwargs)
        return self._run(args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_autocast_enabled("cpu") or any(isinstance(arg, torch.fx.Proxy) for arg in args):
            return self._original(*args, **kwargs)
        tensors: list[Tensor] = []
        graph = self._graph(self._positional(args, kwargs) if kwargs else (args, kwargs), tensors)
        if isinstance(graph, Graph):
            try:
                return graph(tensors)
            except Untraceable as reason:
                self._graphs = {kind: str(reason) if it is graph else it for kind, it in self._graphs.items()}
        if not self._convolves:
            return self._original(*args, **kwargs)
        with Interception(self._calls, self._ranges, self._name):
            return self._original(*args, **kwargs)

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """Naming an argument must not make another graph, which calibration has not seen."""
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except (TypeError, ValueError):
            return args, kwargs
        return bound.args, bound.kwargs

    def _graph(self, arguments: Any, tensors: list[Tensor]) -> Graph | str:
        """That for these arguments, or why there is none."""
        if self._changes > _MOST_CHANGES:
            return "its state changes between calls"
        try:
            kind = _kind(arguments, tensors)
        except Untraceable as reason:
            self.is_watched = True
            return str(reason)
        graph = self._graphs.get(kind)
        if isinstance(graph, str) or (graph and not self.is_watched):
            return graph
        if graph and self._snapshot and self._snapshot.still_holds():
            return graph
        with self._lock:
            return self._new_graph(kind, arguments)

    def _new_graph(self, kind: str, arguments: Any) -> Graph | str:
        if not self._snapshot or not self._snapshot.still_holds():
            self._changes += bool(self._snapshot)
            self._graphs, self._snapshot = {}, Snapshot(self._module)
        if kind not in self._graphs:
            try:
                if len(self._graphs) >= _MOST_GRAPHS:
                    raise Untraceable("its arguments keep changing")
                self._graphs[kind] = Graph(self._module, self._name, arguments, self._ranges, f"{self._name} {kind}")
            except Untraceable as reason:
                self.is_watched = True
                if len(self._graphs) >= _MOST_GRAPHS:
                    return str(reason)
                self._graphs[kind] = str(reason)
        return self._graphs[kind]

    def report(self) -> tuple[list[str], bool]:
        """What became of the module, and whether that covers its parts. Before any call, it guesses the arguments."""
        if not self._has_forward:
            return [], False
        graph = next(reversed(self._graphs.values()), None) or self._graph((self._usual_arguments(), {}), [])
        title = f"{self._name}{' ' * bool(self._name)}{type(self._module).__name__}"
        if isinstance(graph, Graph):
            head, *lines = graph.report()
            return [f"{title}: {head}", *lines], True
        own = "; its own convolutions run one by one" * self._convolves
        return [f"{title}: runs part by part, since {graph}{own}"], False

    def _usual_arguments(self) -> tuple[Tensor, ...]:
        """A batch of images for each parameter without a default."""
        weights = (part.weight for part in self._module.modules() if isinstance(part, nn.modules.conv._ConvNd))
        like = next(weights, torch.empty(1, 1, 1, 1))
        image = like.new_empty([1] * like.ndim)
        try:
            parameters = list(self.__signature__.parameters.values())
        except (TypeError, ValueError):
            parameters = []
        needed = sum(it.default is it.empty and it.kind <= it.POSITIONAL_OR_KEYWORD for it in parameters)
        return (image,) * max(needed, 1)
