"""What a module gets in place of tensors while it is traced.

A plain proxy of `torch.fx` gives a wrong answer to some questions, and drops some changes. This one answers what is
known, and else ends the trace.
"""

import dis
import operator
import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor, fx

from ._nodes import asks_no_values, rank_of

_CHANGE_RANK = {"squeeze_", "unsqueeze_", "resize_", "resize_as_", "set_"}


def _is_the_models(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").split(".")[0] not in ("torch", "conv_gemm", "weakref")


def _coming(frame: FrameType, count: int) -> list[str]:
    """The instruction that it is at, and those after it."""
    return [it.opname for it in dis.get_instructions(frame.f_code) if it.offset >= frame.f_lasti][:count]


class Proxy(fx.Proxy):
    tracer: Any
    # NumPy's numbers then leave their operators to it.
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> Any:
        if not hasattr(Tensor, name):
            raise AttributeError(name)
        rank, dtype = rank_of(self.node), self.node.meta.get("dtype")
        if rank is not None and name in ("ndim", "dim"):
            self.tracer.has_told_ranks = True
            return rank if name == "ndim" else lambda: rank
        if dtype and name in ("dtype", "device"):
            return dtype if name == "dtype" else torch.device("cpu")
        if name in _CHANGE_RANK:
            self.tracer.fail("it changes the axes of a tensor in place")
        if callable(getattr(Tensor, name)):
            return super().__getattr__(name)
        if name in ("dtype", "layout") and "IS_OP" in _coming(sys._getframe(1), 4):
            self.tracer.fail("it branches on a type")
        return self.tracer.create_proxy("call_function", getattr, (self, name), {})

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in ("node", "tracer"):
            self.tracer.fail(f"it sets .{name} of a tensor")
        super().__setattr__(name, value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tracer.create_proxy("call_function", operator.setitem, (self, key, value), {})

    def __hash__(self) -> int:
        if _is_the_models(sys._getframe(1)):
            self.tracer.fail("it looks a size or a value up")
        return id(self)

    def __format__(self, _: str = "") -> str:
        if _is_the_models(sys._getframe(1)):
            self.tracer.fail("it prints a size or a value")
        return repr(self)

    __str__ = __format__

    def _asked_for_class(self) -> type:
        """`isinstance` asks this before it says no. Claiming to be a tensor would mislead PyTorch's own C++."""
        asker = sys._getframe(1)
        may_ask = (
            "isinstance" in asker.f_code.co_names or asker.f_code.co_code[asker.f_lasti] == dis.opmap["MATCH_CLASS"]
        )
        if asker.f_code.co_name == "is_tensor" or (may_ask and _is_the_models(asker)):
            self.tracer.fail("it asks for the type of a value")
        return Proxy

    __class__: Any = property(_asked_for_class)


def _in_place(name: str) -> Callable[[Proxy, Any], Any]:
    """A plain proxy takes `x += y` for `x = x + y`."""
    pure, changing = (getattr(operator, f"__{prefix}{name}__") for prefix in ("", "i"))

    def function(a: Any, b: Any) -> Any:
        return changing(a, b)

    def method(self: Proxy, other: Any) -> Any:
        target = pure if asks_no_values(self.node) else function
        return self.tracer.create_proxy("call_function", target, (self, other), {})

    function.__name__ = function.__qualname__ = f"{name}_" if name not in ("and", "or") else f"bitwise_{name}_"
    return method


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor"):
    setattr(Proxy, f"__i{_name}__", _in_place(_name))
