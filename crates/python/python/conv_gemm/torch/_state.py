"""All that a module's Python could read or change beside its arguments, and a test of whether it has changed."""

import collections
import copy
import logging
import random
import sys
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

# These hooks only compute a module's weights, which a record can follow.
WEIGHT_HOOKS = WeightNorm | SpectralNorm | prune.BasePruningMethod
_OF_EVERY_MODULE = set(vars(nn.Module())) - {"_parameters", "_buffers", "_modules"}
_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "conv_gemm"} - {"os"}
_PLAIN = (bool, int, float, str, type(None), logging.Logger, type)
# A module that mentions a larger container from outside itself is not taken to depend on its contents.
_MOST_ITEMS = 1000


def is_library(name: str | None) -> bool:
    return (name or "builtins").partition(".")[0] in _LIBRARIES


def _contents(value: Any) -> Any:
    """What tells a change of an array or of a generator of random numbers."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, random.Random):
        return value.getstate()
    return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False))


def in_cell(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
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
        self._names: list[tuple[Any, str]] = []
        self.has_iterator = False
        self._slots: list[tuple[Any, str]] = []
        self._cells: list[types.CellType] = []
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
            return (
                [it for name, it in value.items() if name not in _OF_EVERY_MODULE]
                if isinstance(value, dict)
                else list(value)
            )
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
            self._slots += slots
            return [getattr(value, "__dict__", None), *(getattr(*slot, None) for slot in slots)]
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
        self._cells += function.__closure__ or ()
        yield from map(in_cell, function.__closure__ or ())
        yield from function.__defaults__ or ()
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
        names = {name for code in codes for name in code.co_names}
        spaces = [
            function.__globals__,
            *(vars(it) for it in getattr(owner, "__mro__", ()) if not is_library(it.__module__)),
        ]
        for space in spaces:
            for name in names & space.keys():
                value = space[name]
                is_space = isinstance(value, type | types.ModuleType)
                if is_space and not is_library(value.__module__ if isinstance(value, type) else value.__name__):
                    spaces += [] if id(value) in map(id, codes) else [vars(value)]
                    codes.append(value)
                if not (is_space or callable(value)) or isinstance(value, nn.Module):
                    self._names.append((space, name))
                yield value

    def _now(self) -> list[Any]:
        return [
            [space.get(name) for space, name in self._names],
            list(map(in_cell, self._cells)),
            list(map(_contents, self._arrays)),
            [getattr(*slot, None) for slot in self._slots],
        ]

    def take(self) -> "Snapshot":
        """Remembers how all that was added is now."""
        self._copies = [copy.copy(container) for container in self.containers]
        self._before = self._now()
        return self

    def holds(self) -> bool:
        try:
            # Containers take what is the same object as equal, without asking it.
            return self.containers == self._copies and self._now() == self._before
        except (RuntimeError, ValueError):
            return False

    def restore(self) -> None:
        """Undoes the changes to containers and variables."""
        for container, before in zip(self.containers, self._copies, strict=True):
            if isinstance(container, dict):
                # Other threads may be reading it.
                container.update(before)
                [container.pop(key) for key in container.keys() - before.keys()]
            else:
                container.clear()
                (container.update if isinstance(container, set) else container.extend)(before)
        for (space, name), value in zip(self._names, self._before[0], strict=True):
            if isinstance(space, dict):
                space[name] = value
        for cell, value in zip(self._cells, self._before[1], strict=True):
            cell.cell_contents = value


class State:
    """A module's own attributes and parts, and what its code mentions outside it."""

    def __init__(self, module: nn.Module, prefix: str) -> None:
        self.own, self.outside = Snapshot(), Snapshot()
        self.own.add(module)
        self.outside.add_code(self.own)
        # The tensors that outlast a call, by their names. One that is no attribute has the name of the module.
        names = {
            id(tensor): f"{prefix}.({index})" for index, tensor in enumerate(self.own.tensors + self.outside.tensors)
        }
        # What rules a record out, whatever the call.
        self.obstacle = "it holds an iterator" if self.own.has_iterator else None
        self._computed: list[tuple[nn.Module, str]] = []
        for path, part in reversed(list(module.named_modules(prefix=prefix))):
            attributes = vars(part) | part._buffers | part._parameters
            names.update(
                {id(it): f"{path}.{name}".lstrip(".") for name, it in attributes.items() if isinstance(it, Tensor)}
            )
            for hook in (*part._forward_pre_hooks.values(), *part._forward_hooks.values()):
                if not isinstance(hook, WEIGHT_HOOKS) and part is not module:
                    self.obstacle = f"{path} has the hook {_described(hook)}"
                elif isinstance(hook, WEIGHT_HOOKS):
                    self._computed.append((part, getattr(hook, "name", None) or vars(hook)["_tensor_name"]))
        self.tensors = {names[id(tensor)]: tensor for tensor in self.own.tensors + self.outside.tensors}
        self._weights = [vars(part).get(name) for part, name in self._computed]
        self.own.take()
        self.outside.take()

    def own_holds(self) -> bool:
        # A hook computes its weights anew for each call, which is no change.
        for (part, name), weight in zip(self._computed, self._weights, strict=True):
            vars(part)[name] = weight
        return self.own.holds()


def _described(hook: Any) -> str:
    code = getattr(getattr(hook, "func", hook), "__code__", None)
    return f"{code.co_name} of {code.co_filename}:{code.co_firstlineno}" if code else type(hook).__name__
