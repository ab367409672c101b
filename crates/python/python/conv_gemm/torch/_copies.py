"""Copies of modules, and a test of whether one has changed."""

import collections
import copy
import logging
import random
import types
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize, prune
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_OF_EVERY_MODULE = set(vars(nn.Module())) - {
    "_parameters",
    "_buffers",
    "_modules",
    "_forward_hooks",
    "_forward_pre_hooks",
}


def own_tensors(module: nn.Module) -> Iterator[Tensor]:
    values = (*module._parameters.values(), *module._buffers.values(), *vars(module).values())
    return (value for value in values if isinstance(value, Tensor))


def deep_copy(module: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """`copy.deepcopy`, after which no closure among the hooks and attributes points at the original any more."""
    result = copy.deepcopy(module, memo)
    for container in Snapshot(result).containers:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in list(items) if isinstance(container, dict | list) else ():
            if isinstance(value, types.FunctionType):
                container[key] = _rebound(value, memo)
    return result


def _contents(cell: types.CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return None


def _rebound(function: types.FunctionType, memo: dict[int, Any]) -> types.FunctionType:
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    held = [_contents(cell) for cell in cells]
    if not any(id(value) in memo for value in (*held, *defaults)):
        return function
    pairs = zip(cells, held, strict=True)
    closure = tuple(types.CellType(memo[id(value)]) if id(value) in memo else cell for cell, value in pairs)
    defaults = tuple(memo.get(id(value), value) for value in defaults)
    result = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy that shares nothing, and in which weights that are computed from others have their values."""
    with torch.inference_mode(False), torch.no_grad():
        # `deepcopy` refuses a tensor that has a history, as `weight_norm` leaves it.
        computed = (tensor for module in model.modules() for tensor in own_tensors(module) if not tensor.is_leaf)
        result = deep_copy(model, {id(tensor): tensor.detach().clone() for tensor in computed})
        for module in list(result.modules()):
            _compute_weights(module)
        for parameter in result.parameters():
            parameter.requires_grad, parameter.grad = False, None
    return result


def _compute_weights(module: nn.Module) -> None:
    for hook in list(module._forward_pre_hooks.values()):
        if isinstance(hook, WeightNorm | SpectralNorm | prune.BasePruningMethod):
            name = hook._tensor_name if isinstance(hook, prune.BasePruningMethod) else hook.name
            removers: dict[type, Any] = {
                WeightNorm: nn.utils.remove_weight_norm,
                SpectralNorm: nn.utils.remove_spectral_norm,
            }
            removers.get(type(hook), prune.remove)(module, name)
    if parametrize.is_parametrized(module):
        # `remove_parametrizations` would change the class, which the copy shares with the original.
        values = {name: getattr(module, name) for name in module.get_submodule("parametrizations")._modules}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        module._load_state_dict_pre_hooks.clear()
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value.clone(), requires_grad=False))


def scratch_copy(module: nn.Module) -> nn.Module:
    """A copy that shares the tensors."""
    return deep_copy(module, {id(tensor): tensor for part in module.modules() for tensor in own_tensors(part)})


def _state(value: Any) -> Any:
    """What tells a change of an array or of a generator of random numbers."""
    if isinstance(value, Tensor):
        return value._version
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, np.ndarray):
        return value.tobytes()
    return repr(value.bit_generator.state if isinstance(value, np.random.Generator) else value.get_state(legacy=False))


class Snapshot:
    """All that a module holds: its attributes, its parts, and what lies in them."""

    def __init__(self, module: nn.Module) -> None:
        self.containers: list[Any] = []
        self._changing: list[Any] = []
        waiting: list[Any] = [module]
        seen = set()
        while waiting:
            if id(value := waiting.pop()) not in seen:
                seen.add(id(value))
                waiting += self._look_at(value)
        self._copies = [copy.copy(container) for container in self.containers]
        self._states = list(map(_state, self._changing))

    def _look_at(self, value: Any) -> list[Any]:
        """Notes it, and tells what it holds."""
        if isinstance(value, Tensor | np.ndarray | random.Random | np.random.Generator | np.random.RandomState):
            self._changing += [] if isinstance(value, Tensor) and value.is_inference() else [value]
        elif isinstance(value, dict):
            self.containers.append(value)
            return [item for name, item in value.items() if name not in _OF_EVERY_MODULE]
        elif isinstance(value, list | set | collections.deque):
            self.containers.append(value)
            return list(value)
        elif isinstance(value, tuple):
            return list(value)
        elif isinstance(value, nn.Module) or not (
            callable(value) or isinstance(value, types.ModuleType | logging.Logger)
        ):
            return [vars(value)] if hasattr(value, "__dict__") else []
        return []

    def still_holds(self) -> bool:
        try:
            # Containers take what is the same object as equal, without asking it.
            return self.containers == self._copies and self._states == list(map(_state, self._changing))
        except (RuntimeError, ValueError):
            return False
