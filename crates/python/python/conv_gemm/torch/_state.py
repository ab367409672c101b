"""All that a module's Python could read or change beside its arguments, and a test of whether it has changed."""

import collections
import copy
import logging
import random
import sys
import threading
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from .._engine import Frozen

# These hooks only compute a module's weights, which a record can follow.
WEIGHT_HOOKS = WeightNorm | SpectralNorm | prune.BasePruningMethod
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "conv_gemm"} - {"os"}
_PLAIN = (bool, int, float, str, type(None), logging.Logger, type)
# A module that mentions a larger container from outside itself is not taken to depend on its contents.
_MOST_ITEMS = 1000


def is_library(name: str | None) -> bool:
    return (name or "builtins").partition(".")[0] in _LIBRARIES


def own_tensors(module: nn.Module) -> dict[str, Tensor]:
    attributes = vars(module) | module._buffers | module._parameters
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}


def described(function: Any) -> str:
    """Names a function for the report."""
    code = getattr(getattr(function, "func", function), "__code__", None)
    return f"{code.co_name} of {code.co_filename}:{code.co_firstlineno}" if code else type(function).__name__


def _contents(value: Any) -> Any:
    """What tells a change of an array or of a generator of random numbers."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False))


def _shallow_copy(container: Any) -> Any:
    # `copy.copy` stores each item anew, and a subclass of `dict` may change it then.
    is_unordered = isinstance(container, dict) and not isinstance(container, collections.OrderedDict)
    return dict.copy(container) if is_unordered else copy.copy(container)


def variable(holder: Any, name: str = "cell_contents") -> Any:
    """An attribute, or what a closure's cell holds. Either may be unset."""
    try:
        return getattr(holder, name)
    except (AttributeError, ValueError):
        return None


class Snapshot:
    """Some objects, and all that can be reached from them through containers and attributes."""

    def __init__(self) -> None:
        self.containers: list[Any] = []
        self.tensors: list[Tensor] = []
        # The functions and modules that were met, but not entered.
        self.code: list[Any] = []
        # The files of the code that was followed.
        self.files: set[str] = set()
        self._arrays: list[Any] = []
        self.has_iterator = False
        # Global variables and attributes of classes, each with its namespace. Then slots and cells, with their holders.
        self._names: list[tuple[Any, str]] = []
        self._variables: list[tuple[Any, str]] = []
        self._seen: set[int] = set()

    def add(self, value: Any, most_items: float = float("inf")) -> None:
        waiting = [value]
        while waiting:
            value = waiting.pop()
            if not isinstance(value, _PLAIN) and id(value) not in self._seen:
                self._seen.add(id(value))
                held = self._note(value, most_items)
                waiting += held if len(held) <= most_items else []

    def _note(self, value: Any, most_items: float) -> list[Any]:
        """Notes a value, and tells what it holds."""
        if isinstance(value, Tensor):
            self.tensors.append(value)
        elif isinstance(value, np.ndarray | random.Random | np.random.Generator | np.random.RandomState):
            self._arrays += [value] if getattr(value, "size", 0) <= 100 * most_items else []
        elif isinstance(value, dict | list | set | collections.deque):
            self.containers += [value] if len(value) <= most_items else []
            if isinstance(value, dict):
                return [item for name, item in value.items() if name not in _OF_EVERY_MODULE]
            return list(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, types.FunctionType | types.MethodType) or hasattr(type(value), "__wrapped__"):
            self.code.append(value)
        elif isinstance(value, nn.Module):
            self.code.append(value)
            self.containers += value._forward_hooks, value._forward_pre_hooks
            return [vars(value).get("_model", vars(value)) if type(value).__name__ == "Optimized" else vars(value)]
        elif not isinstance(value, types.ModuleType) and type(value).__module__.partition(".")[0] != "conv_gemm":
            self.has_iterator |= isinstance(value, Iterator)
            kinds = [kind for kind in type(value).__mro__ if not is_library(kind.__module__)]
            members = [member for kind in kinds for member in vars(kind).values()]
            slots = [(value, it.__name__) for it in members if isinstance(it, types.MemberDescriptorType)]
            self._variables += slots
            return [getattr(value, "__dict__", None), *(variable(*slot) for slot in slots)]
        return []

    def add_code(self, own: "Snapshot") -> None:
        """Adds what the code in another snapshot mentions: global variables, closures, and attributes of classes."""
        self._seen |= own._seen
        waiting: list[tuple[Any, type | None]] = [
            (type(it).forward, type(it)) if isinstance(it, nn.Module) else (getattr(it, "__wrapped__", it), None)
            for it in own.code
        ]
        followed = set()
        while waiting:
            function, owner = waiting.pop()
            function = getattr(function, "__func__", function)
            if not isinstance(function, types.FunctionType) or (function, owner) in followed:
                continue
            followed.add((function, owner))
            for value in self._mentioned(function, owner):
                self.add(value, _MOST_ITEMS)
                waiting.append((value.fget if isinstance(value, property) else value, owner))

    def _mentioned(self, function: types.FunctionType, owner: type | None) -> Iterator[Any]:
        # A library's decorator holds the function that it wraps.
        if is_library(function.__globals__.get("__name__")):
            yield getattr(function, "__wrapped__", None)
            return
        self.files.add(function.__code__.co_filename)
        self._variables += [(cell, "cell_contents") for cell in function.__closure__ or ()]
        yield from map(variable, function.__closure__ or ())
        yield from function.__defaults__ or ()
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names = {name for code in codes for name in code.co_names}
        classes = [it for it in getattr(owner, "__mro__", ()) if not is_library(it.__module__)]
        spaces, entered = [function.__globals__, *map(vars, classes)], set()
        for space in spaces:
            for name in names & space.keys():
                value = space[name]
                if isinstance(value, type | types.ModuleType):
                    home = value.__module__ if isinstance(value, type) else value.__name__
                    spaces += [] if is_library(home) or value in entered else [vars(value)]
                    entered.add(value)
                elif not callable(value) or isinstance(value, nn.Module):
                    self._names.append((space, name))
                yield value

    def _now(self) -> tuple[list[Any], ...]:
        return (
            [space.get(name) for space, name in self._names],
            [variable(holder, name) for holder, name in self._variables],
            list(map(_contents, self._arrays)),
        )

    def take(self) -> "Snapshot":
        """Remembers how all that was added is now."""
        self._copies = list(map(_shallow_copy, self.containers))
        self._before = self._now()
        return self

    def holds(self) -> bool:
        try:
            # Containers take what is the same object as equal, without asking it.
            return self.containers == self._copies and self._now() == self._before
        except (RuntimeError, ValueError):
            return False

    def restore(self) -> None:
        """Undoes the changes to containers, variables and arrays. Other threads may be reading them."""
        if self.holds():
            return
        for container, before in zip(self.containers, self._copies, strict=True):
            if isinstance(container, dict):
                container.update(before)
                [container.pop(key) for key in container.keys() - before.keys()]
            elif isinstance(container, list):
                container[:] = before
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(before)
        for array, before in zip(self._arrays, self._before[2], strict=True):
            if isinstance(array, np.ndarray) and not array.dtype.hasobject and array.tobytes() != before:
                array.flat[:] = np.frombuffer(before, array.dtype)
        for (space, name), value in zip(self._names, self._before[0], strict=True):
            if isinstance(space, dict):
                space[name] = value
        for (holder, name), value in zip(self._variables, self._before[1], strict=True):
            if variable(holder, name) is not value:
                setattr(holder, name, value)


class State:
    """A module's own attributes and parts, and what its code mentions outside it."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self.own, self.outside = Snapshot(), Snapshot()
        self.own.add(module)
        self.outside.add_code(self.own)
        # The tensors that outlast a call, and their names by their `id`. One that is no attribute gets a number.
        tensors = self.own.tensors + self.outside.tensors
        self.names = names = {id(tensor): f"{prefix}.({index})" for index, tensor in enumerate(tensors)}
        # What rules a record out, whatever the call.
        self.obstacle = "it holds an iterator" if self.own.has_iterator else None
        self._computed: list[tuple[nn.Module, str, Any]] = []
        for path, part in reversed(list(module.named_modules(prefix=prefix))):
            names.update({id(tensor): f"{path}.{name}".lstrip(".") for name, tensor in own_tensors(part).items()})
            for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
                if isinstance(hook, WEIGHT_HOOKS):
                    name = getattr(hook, "name", None) or vars(hook)["_tensor_name"]
                    self._computed.append((part, name, vars(part).get(name)))
                elif part is not module:
                    self.obstacle = f"{path} has the hook {described(hook)}"
        self.tensors = {names[id(tensor)]: tensor for tensor in tensors}
        self.own.take()
        self.outside.take()
        # What has been recorded in this state, and the tensors whose values have gone into that.
        self.kinds: dict[Any, Any] = {}
        self._frozen: dict[str, Frozen] = {}
        self._lock = threading.Lock()

    def holds(self) -> bool:
        # A hook computes its weights anew for each call, which is no change.
        for part, name, weight in self._computed:
            vars(part)[name] = weight
        return self.own.holds() and self.outside.holds()

    def freeze(self, names: set[str]) -> None:
        with self._lock:
            for name in names - self._frozen.keys():
                if (tensor := self.tensors[name]).is_cpu and tensor.layout == torch.strided:
                    self._frozen[name] = Frozen(tensor)

    def has_its_values(self) -> bool:
        for name, frozen in list(self._frozen.items()):
            if not (confirmed := frozen.confirmed(self.tensors[name])):
                return False
            self._frozen[name] = confirmed
        return True
