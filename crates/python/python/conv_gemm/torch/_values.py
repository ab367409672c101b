"""What a record is made of: the values that a call meets, and the functions of PyTorch that it calls."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import torch
from torch import Tensor

# A tensor's axes, from the outermost in memory.
Order: TypeAlias = tuple[int, ...]
_SCALARS = {bool, int, float, str, type(None)}


class Lost(Exception):
    """A replay would lose something, which the message names."""


@functools.lru_cache(4096)
def order_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> Order:
    return tuple(sorted(range(len(shape)), key=lambda axis: (-strides[axis], shape[axis] == 1)))


def dense_strides(shape: Any, order: Order) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


@functools.lru_cache(4096)
def arrangement(shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """All of a tensor's sizes and strides by which PyTorch lays out a result, or makes a view in place of a copy."""
    order = order_of(shape, strides)
    has_gaps = [stride != dense for stride, dense in zip(strides, dense_strides(shape, order), strict=True)]
    return order, tuple(min(size, 2) for size in shape), tuple(map(bool, strides)), tuple(has_gaps)


def dense_copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype, copy=True, memory_format=torch.contiguous_format)


def autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def is_transformed() -> bool:
    """Whether tensors may carry what the engine would drop, as under `vmap` and forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def mapped(value: Any, kind: Any, function: Callable[[Any], Any]) -> Any:
    """Arguments or results, with a function applied to each item of one kind."""
    if type(value) is tuple or type(value) is list:
        return type(value)([item if type(item) in _SCALARS else mapped(item, kind, function) for item in value])
    if type(value) is dict:
        return {key: item if type(item) in _SCALARS else mapped(item, kind, function) for key, item in value.items()}
    if type(value) is slice:
        return slice(*mapped((value.start, value.stop, value.step), kind, function))
    return function(value) if isinstance(value, kind) else value


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, tuple | list):
        return [tensor for item in value if type(item) not in _SCALARS for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


@dataclass(eq=False)
class Memory:
    """What a tensor shares with its views."""

    # Whether the inputs decide its contents. If not, it is a constant of the record.
    varies: bool
    # The names of the model's tensors that a constant is made of.
    origins: tuple[str, ...] = ()
    is_state: bool = False


@dataclass(eq=False)
class Value:
    """A tensor, from the call that gives it to the next one that changes it."""

    memory: Memory
    shape: torch.Size
    strides: tuple[int, ...]
    dtype: torch.dtype
    # Whether no other tensor can see a change of it.
    is_private: bool = False


@dataclass(eq=False)
class Call:
    """A function of PyTorch, with a `Value` for each tensor among its arguments."""

    function: Callable[..., Any]
    name: str
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    operands: list[Value]
    # The modules that were running, from the outermost.
    modules: tuple[str, ...]
    results: list[Value] = field(default_factory=list)
    written: list[Memory] = field(default_factory=list)
    # If the engine does it: what has read it, into which nodes of which stretch, and whether they follow the sizes.
    reader: Callable[..., Any] | None = None
    nodes: list[Any] = field(default_factory=list)
    stretch: Any = None
    follows_sizes: bool = False

    @property
    def varies(self) -> bool:
        return any(value.memory.varies for value in self.operands)

    def run(self, tensors: dict[Value, Tensor]) -> None:
        # A tensor may come to share the memory of an array.
        args, kwargs = mapped(
            self.arguments, (Value, np.ndarray), lambda it: tensors[it] if type(it) is Value else it.copy()
        )
        tensors.update(zip(self.results, tensors_in(self.function(*args, **kwargs)), strict=True))


class Result(NamedTuple):
    """What a module returns, flattened, with a `Value` in the place of each tensor."""

    leaves: list[Any]
    structure: Any

    @property
    def values(self) -> list[Value]:
        return [leaf for leaf in self.leaves if isinstance(leaf, Value)]


class Part(NamedTuple):
    """One call of a module that takes only tensors, and gives one."""

    operands: list[Value]
    calls: list[Call]
    result: Value
