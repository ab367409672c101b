"""Records a forward pass as a graph of `torch.fx`.

`fx.symbolic_trace` patches every module of the process while it works, and silently loses changes in place, random
numbers and state. Here a copy of the module just runs on proxies. All that the inputs do not reach is computed on the
spot, so weights arrive with their values. What a graph cannot hold raises `Untraceable`.
"""

import collections
import gc
import random
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, fx, nn
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from ._copies import Snapshot, own_tensors, scratch_copy
from ._nodes import asks_no_values, changed_by, could_be_pure, is_number, name_of, new_rank, new_type, viewed_constant
from ._proxies import Proxy

_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)
# They look at sizes and hold no convolution, so each is one node.
_OPAQUE = (
    nn.modules.instancenorm._InstanceNorm,
    nn.MultiheadAttention,
    nn.RNNBase,
    nn.TransformerEncoderLayer,
    nn.TransformerDecoderLayer,
    nn.TransformerEncoder,
    nn.TransformerDecoder,
)
_DROPOUTS = {"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout", "feature_alpha_dropout"}


class Untraceable(Exception):
    """It says why."""


class Trace(NamedTuple):
    graph: fx.Graph
    # The constants and the modules that it names.
    attributes: dict[str, Any]
    # How the list that it gives becomes the module's result.
    structure: Any


def mapped(value: Any, of_tensor: Callable[[Any], Any]) -> Any:
    """The arguments of a call, with something else for each tensor."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter or kind is Proxy:
        return of_tensor(value)
    if kind is tuple or kind is list:
        return kind([mapped(item, of_tensor) for item in value])
    if kind is dict or kind is collections.OrderedDict:
        return kind({key: mapped(item, of_tensor) for key, item in value.items()})
    if kind in _PLAIN_VALUES:
        return value
    raise Untraceable(f"it takes a {kind.__name__}")


class _Tracer(fx.proxy.GraphAppendingTracer):
    def __init__(self, module: nn.Module) -> None:
        super().__init__(fx.Graph())
        self.attributes: dict[str, Any] = {}
        self.failure: str | None = None
        self.has_told_ranks = False
        self.proxies: list[weakref.ref[Proxy]] = []
        # The modules that are running, from the outermost.
        self.names: list[str] = []
        # The memory of the tensors that outlast the trace.
        self.lasting = {_memory(tensor) for part in module.modules() for tensor in own_tensors(part)}

    def fail(self, reason: str) -> NoReturn:
        # The model may catch the exception.
        self.failure = self.failure or (f"{reason}, in {self.names[-1]}" if self.names else reason)
        raise Untraceable(self.failure)

    def keep(self, value: Any) -> str:
        name = f"kept_{len(self.attributes)}"
        self.attributes[name] = value
        return name

    def proxy(self, node: fx.Node) -> Proxy:
        self.proxies.append(weakref.ref(proxy := Proxy(node, self)))
        return proxy

    def to_bool(self, obj: fx.Proxy) -> bool:
        self.fail("it branches on a size or a value")

    def iter(self, obj: fx.Proxy) -> NoReturn:
        self.fail("it loops over a size or a value")

    def create_arg(self, a: Any) -> Any:
        if not isinstance(a, Tensor):
            return super().create_arg(a.item() if isinstance(a, np.generic) else a)
        self.lasting.add(_memory(a))
        node = self.graph.create_node("get_attr", self.keep(a))
        node.meta.update(constant=a, rank=a.ndim, dtype=a.dtype if a.is_cpu else None)
        return node

    def create_proxy(self, kind: str, target: Any, args: Any, kwargs: Any, *rest: Any, **options: Any) -> Any:
        if torch.is_autocast_enabled("cpu"):
            self.fail("it turns autocast on")
        if getattr(target, "__name__", None) in _DROPOUTS and kwargs.get("training") is False:
            return args[0]
        if target in ("to", "type_as") and isinstance(args[0], Tensor) and isinstance(args[-1], Proxy) and not kwargs:
            if len(args) == 2 and (dtype := args[1].node.meta.get("dtype")):
                return args[0].to("cpu", dtype)
        proxy = super().create_proxy(kind, target, args, kwargs, *rest, **options)
        node = proxy.node
        node.meta.update(module=self.names[-1] if self.names else "", is_number=is_number(node), dtype=new_type(node))
        node.meta["rank"] = 0 if asks_no_values(node) and name_of(node) == "getitem" else new_rank(node)
        return proxy

    def follow(self, name: str, module: nn.Module) -> None:
        """Prepares a module of the copy."""
        convolves = isinstance(module, _OPAQUE) and any(
            isinstance(it, nn.modules.conv._ConvNd) for it in module.modules()
        )
        if isinstance(module, _OPAQUE) and type(module).forward.__module__.startswith("torch.nn.") and not convolves:
            kept = self.keep(scratch_copy(module))
            vars(module)["forward"] = lambda *args, **kwargs: self.create_proxy("call_module", kept, args, kwargs)
        elif isinstance(module, nn.modules.batchnorm._BatchNorm):
            vars(module)["_check_input_dim"] = lambda _: None
        forward = module.forward

        def named_forward(*args: Any, **kwargs: Any) -> Any:
            self.names.append(name)
            result = forward(*args, **kwargs)
            self.names.pop()
            return result

        vars(module)["forward"] = named_forward


def _memory(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


class _Watch(TorchDispatchMode):
    """Looks at what is computed on the spot."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self._tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would take seconds to import its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded in func.tags:
            self._tracer.fail("it draws random numbers")
        for index, parameter in enumerate(func._schema.arguments):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = pytree.tree_leaves(args[index] if index < len(args) else kwargs.get(parameter.name))
                if any(isinstance(tensor, Tensor) and _memory(tensor) in self._tracer.lasting for tensor in written):
                    self._tracer.fail("it changes a tensor of its own")
        return func(*args, **kwargs)


def _random_state() -> Any:
    state: Any = np.random.get_state()
    return random.getstate(), state[1].tobytes(), state[2]


def trace(module: nn.Module, prefix: str, arguments: tuple[Any, Any]) -> Trace:
    """For positional and keyword arguments like these. Of their tensors only the ranks, types and devices count."""
    for name, part in module.named_modules(prefix=prefix):
        if isinstance(part, torch.jit.ScriptModule):
            raise Untraceable(f"{name or 'it'} is TorchScript")
        if part is not module and (part._forward_hooks or part._forward_pre_hooks):
            raise Untraceable(f"{name} has a hook")
    tracer, traced = _Tracer(module), None
    try:
        with torch.no_grad():
            traced = _record(tracer, scratch_copy(module), prefix, arguments)
    except Untraceable as reason:
        tracer.failure = str(reason)
    except Exception as error:
        tracer.failure = f"tracing it raises {type(error).__name__}: {error}".partition("\n")[0]
    if _take_back(tracer.proxies) or not traced:
        raise Untraceable(tracer.failure or "it keeps a value outside itself")
    return traced


def _take_back(proxies: list[weakref.ref[Proxy]]) -> bool:
    """Tells whether any has outlived the trace, and removes those from the lists that they were put in."""
    if any(proxy() is not None for proxy in proxies):
        gc.collect()
    living = {id(proxy): proxy for reference in proxies if (proxy := reference()) is not None}
    for holder in gc.get_referrers(*living.values()) if living else ():
        if type(holder) is list:
            holder[:] = [item for item in holder if id(item) not in living]
    return bool(living)


def _record(tracer: _Tracer, module: nn.Module, prefix: str, arguments: tuple[Any, Any]) -> Trace:
    forward = module.forward
    for name, part in list(module.named_modules(prefix=prefix))[1:]:
        tracer.follow(name, part)

    def placeholder(tensor: Tensor) -> Proxy:
        node = tracer.graph.placeholder(f"input_{len(tracer.graph.nodes)}")
        node.meta.update(rank=tensor.ndim, dtype=tensor.dtype if tensor.is_cpu else None)
        return tracer.proxy(node)

    args, kwargs = proxies = mapped(arguments, placeholder)
    snapshot, before = Snapshot(module), (mapped(proxies, id), _random_state())
    with _Watch(tracer):
        results, structure = pytree.tree_flatten(forward(*args, **kwargs))
    if tracer.failure:
        raise Untraceable(tracer.failure)
    if not snapshot.still_holds():
        raise Untraceable("it changes its own state")
    if before != (mapped(proxies, id), _random_state()):
        raise Untraceable("it changes its arguments, or draws random numbers")
    for result in results:
        if not isinstance(result, (fx.Proxy, *_PLAIN_VALUES)):
            raise Untraceable(f"it returns a {'constant' if isinstance(result, Tensor) else type(result).__name__}")
    output = tracer.graph.output(tracer.create_arg(results))
    nodes = list(tracer.graph.nodes)
    if any(map(viewed_constant, (tensor for node in nodes for tensor in changed_by(node)))):
        raise Untraceable("it changes a tensor that no input gives")
    if any(viewed_constant(node) for node in output.all_input_nodes):
        raise Untraceable("it returns a constant")
    # In this order, no answer has to go far back.
    for node in nodes:
        could_be_pure(node)
        node.meta["needs_batch"] = tracer.has_told_ranks
    return Trace(tracer.graph, tracer.attributes, structure)
