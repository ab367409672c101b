"""What the recorder and the follower share: both see each function of PyTorch that a module's Python calls."""

import weakref
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import _pytree as pytree

from ._operators import CONVOLUTIONS
from ._replay import THREAD, Settings
from ._values import Lost, Result, Value, mapped

# Questions whose answers follow from the kind of a module's arguments, and those that follow from their sizes.
_ABOUT_KIND = {"dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "element_size", "itemsize"}
_ABOUT_KIND |= {"result_type", "requires_grad", "grad_fn", "grad", "get_device", "__hash__", "_set_grad_enabled"}
ABOUT_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "storage_offset", "nbytes", "dim_order"}
ABOUT_SIZES |= {"is_contiguous", "is_same_size"}
_ANY_TENSOR = (torch.empty(0, device="cpu"),)


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def is_about_kind(name: str) -> bool:
    return name in _ABOUT_KIND or (name.startswith("is_") and name not in ("is_nonzero", "is_set_to", *ABOUT_SIZES))


def aside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the innermost mode a function to call, which it does with itself switched off."""
    return handle_torch_function(function, _ANY_TENSOR, *args, **kwargs)


class Watcher(TorchFunctionMode):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self.settings = settings
        self.values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        # Whether it is inside a function of PyTorch.
        self.is_busy = False
        # Why no record can hold. From then on it only passes the calls on.
        self.loss: str | None = None

    def bind(self, tensor: Tensor, value: Value) -> Value:
        self.values[id(tensor)] = weakref.ref(tensor), value
        return value

    def value_of(self, tensor: Tensor) -> Value:
        known = self.values.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        raise Lost("it uses a tensor that neither its arguments nor its weights give")

    def described(self, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[Value, Tensor]]:
        """The arguments of a call as a record keeps them, and their tensors."""
        operands = {}

        def kept(operand: Any) -> Any:
            if isinstance(operand, np.ndarray):
                return operand.copy()
            operands[value := self.value_of(operand)] = operand
            return value

        return mapped((args, kwargs), (Tensor, np.ndarray), kept), operands

    def flattened(self, result: Any) -> Result:
        leaves, structure = pytree.tree_flatten(result)
        return Result(mapped(leaves, Tensor, self.value_of), structure)

    def watch(self, forward: Callable[[], Any]) -> Any:
        with THREAD.having("watcher", self), self:
            return forward()

    def run_module(self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def see(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        raise NotImplementedError

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self.is_busy = True
        try:
            # Weights that take the type of an input are still constants.
            if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
                return self.see(Tensor.to, "to", (args[0], args[1].device, args[1].dtype), kwargs)
            # PyTorch 2.4 cannot give the `data` of an inference tensor while its operators are watched.
            if name == "data":
                return self.see(Tensor.detach, "detach", args, kwargs)
            if name in CONVOLUTIONS and args and args[0].ndim == int(name[-2]) + 1:
                batch = self.see(Tensor.unsqueeze, "unsqueeze", (args[0], 0), {})
                return self.see(Tensor.squeeze, "squeeze", (self.see(func, name, (batch, *args[1:]), kwargs), 0), {})
            return self.see(func, name, args, kwargs)
        finally:
            self.is_busy = False
