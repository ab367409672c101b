"""Copies of modules."""

import collections
import copy
import functools
import types
from typing import Any

import torch
from torch import nn
from torch.nn.utils import parametrize

from ._state import Snapshot, own_tensors, variable

_HOOKS = "_forward_hooks", "_forward_pre_hooks"


def _tensors(model: nn.Module) -> list[torch.Tensor]:
    return [tensor for module in model.modules() for tensor in own_tensors(module).values()]


def deep_copy(model: nn.Module, memo: dict[int, Any]) -> nn.Module:
    """`copy.deepcopy`, after which hooks and closures point at the copy where they pointed into the model, and else at
    the objects that they were bound to."""
    hooks = [vars(module)[name] for module in model.modules() for name in _HOOKS]
    memo.update({id(original): collections.OrderedDict() for original in hooks})
    result = copy.deepcopy(model, memo)
    for module in result.modules():
        # A `Forward` is copied as its original, which the instance need not hold if it is the method of its class.
        forward = vars(module).get("forward")
        if isinstance(forward, types.MethodType) and forward == types.MethodType(type(module).forward, module):
            del module.forward
    contents = Snapshot()
    contents.add(result)
    for container in contents.containers:
        items = container.items() if isinstance(container, dict) else enumerate(container)
        for key, value in list(items) if isinstance(container, dict | list) else ():
            if isinstance(value, types.FunctionType):
                container[key] = _rebound(value, memo)
    for original in hooks:
        memo[id(original)].update({key: _rebound(hook, memo) for key, hook in original.items()})
    return result


def _rebound(function: Any, memo: dict[int, Any]) -> Any:
    if isinstance(function, types.MethodType) and id(function.__self__) in memo:
        return types.MethodType(function.__func__, memo[id(function.__self__)])
    if type(function) is functools.partial:
        keywords = {name: _rebound(value, memo) for name, value in function.keywords.items()}
        args = (_rebound(value, memo) for value in function.args)
        return functools.partial(_rebound(function.func, memo), *args, **keywords)
    if not isinstance(function, types.FunctionType):
        return memo.get(id(function), function)
    cells, defaults = function.__closure__ or (), function.__defaults__ or ()
    held = list(map(variable, cells))
    if not any(id(value) in memo for value in (*held, *defaults)):
        return function
    closure = tuple(
        types.CellType(memo[id(value)]) if id(value) in memo else cell for cell, value in zip(cells, held, strict=True)
    )
    defaults = tuple(memo.get(id(value), value) for value in defaults)
    result = types.FunctionType(function.__code__, function.__globals__, function.__name__, defaults, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    return result


def frozen_copy(model: nn.Module) -> nn.Module:
    """A copy that shares no tensor, and wants no gradients."""
    with torch.inference_mode(False), torch.no_grad():
        # `deepcopy` refuses a tensor that has a history, as `weight_norm` leaves it.
        result = deep_copy(model, {id(it): it.detach().clone() for it in _tensors(model) if not it.is_leaf})
        for parameter in result.parameters():
            parameter.requires_grad, parameter.grad = False, None
    return result


def storable_copy(model: nn.Module) -> nn.Module:
    """A copy that shares the tensors. PyTorch does not store parametrizations, so those give way to their results."""
    result = deep_copy(model, {id(tensor): tensor for tensor in _tensors(model)})
    for module in filter(parametrize.is_parametrized, list(result.modules())):
        # `remove_parametrizations` would change the class, which the copy shares with the original.
        values = {name: getattr(module, name) for name in module.get_submodule("parametrizations")._modules}
        module.__class__ = parametrize.type_before_parametrizations(module)
        del module.parametrizations
        module._load_state_dict_pre_hooks.clear()
        for name, value in values.items():
            module.register_parameter(name, nn.Parameter(value.detach().clone(), requires_grad=False))
    return result
