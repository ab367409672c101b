"""Carries a record over to other sizes, without computing.

The module's Python runs again and has to make the same calls, though their options may differ. In place of each result
of the engine it gets a tensor of the right shape and strides, with no contents. The record shows that it never looks at
those.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from ._draft import Rereading
from ._replay import Settings
from ._values import Call, Lost, Value, dense_strides, mapped, order_of, tensors_in
from ._views import VIEWS
from ._watcher import ABOUT_SIZES, Watcher, is_about_kind

# The engine's operators whose results have the shape of an operand.
_KEEP_SHAPE = {"affine", "batch_norm", "group_norm", "instance_norm", "layer_norm", "clamp", "activation", "add", "mul"}


class Strayed(BaseException):
    """The module has left its record. Its own code does not catch this."""


class Follower(Watcher):
    def __init__(self, calls: list[Call], tensors: dict[Value, Tensor], settings: Settings) -> None:
        """`tensors` are the inputs and the module's own."""
        super().__init__(settings)
        self.remaining = calls[::-1]
        self.draft = Rereading(self.value_of, settings.layers)
        # The calls whose options differ from the record's.
        self.changed: dict[Call, Call] = {}
        for value, tensor in tensors.items():
            self.bind(tensor, value)

    def see(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.remaining or function != self.remaining[-1].function:
            if name in ABOUT_SIZES or is_about_kind(name):
                return function(*args, **kwargs)
            raise Strayed
        try:
            return self._follow(self.remaining.pop(), args, kwargs)
        except Exception:
            raise Strayed from None

    def _follow(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        # Most calls have no tensor within a list, and a flat look at them is much quicker.
        flat = tuple([self.value_of(it) if isinstance(it, Tensor) else it for it in args])
        named = {key: self.value_of(it) if isinstance(it, Tensor) else it for key, it in kwargs.items()}
        has_changed = (flat, named) != call.arguments
        if has_changed and (arguments := mapped((flat, named), Tensor, self.value_of)) != call.arguments:
            operands: list[Value] = []
            mapped(arguments, Value, operands.append)
            if list(dict.fromkeys(operands)) != call.operands or not call.results:
                raise Lost("it takes other tensors")
            self.changed[call] = dataclasses.replace(call, arguments=arguments)
        is_computed = call.reader and call.name not in VIEWS
        result = self._empty_result(call, args, kwargs) if is_computed else call.function(*args, **kwargs)
        results = tensors_in(result)
        if call.reader and (has_changed or call.follows_sizes):
            self.draft.reread(call, *(args if is_computed else (args[0], results, *args[1:])), **kwargs)
        for tensor, value in zip(results, call.results, strict=True) if call.results else ():
            self.bind(tensor, value)
        return result

    def _empty_result(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        if call.written:
            return args[0]
        like, node = call.results[0], call.nodes[-1]
        first = call.operands[0]
        is_like_first = (first.shape, first.strides) == (like.shape, like.strides) and first.memory.varies
        if node.operator in _KEEP_SHAPE and is_like_first:
            return torch.empty_like(args[0], dtype=like.dtype)
        if node.operator == "conv" and call not in self.changed:
            shape = [args[0].shape[0], like.shape[1], *node.options[0].weights.output_size(args[0].shape[2:])]
        else:
            # An empty batch gets PyTorch's own shape for nothing.
            varying = [it for it in tensors_in((*args, *kwargs.values())) if self.value_of(it).memory.varies]
            empty = {id(tensor): tensor[:0] for tensor in varying}
            args, kwargs = mapped((args, kwargs), Tensor, lambda tensor: empty.get(id(tensor), tensor))
            shape = [len(varying[0]), *call.function(*args, **kwargs).shape[1:]]
        strides = dense_strides(shape, order_of(like.shape, like.strides))
        return torch.empty_strided(shape, strides, dtype=like.dtype, device="cpu")
