"""Carries a record over to other sizes, without computing.

The module's Python runs again and has to make the same calls, though their options may differ. In place of each result
of the engine it gets a tensor of the right shape and strides, with no contents. The record shows that it never looks at
those.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._draft import Rereading
from ._recorder import Recorder
from ._values import Call, Value, dense_strides, mapped, order_of, tensors_in
from ._views import VIEWS
from ._watcher import ABOUT_SIZES, Watcher, aside, is_about_kind

# The engine's operators whose results have the shape of an operand.
_KEEP_SHAPE = {"affine", "batch_norm", "group_norm", "instance_norm", "layer_norm", "clamp", "activation", "add", "mul"}


class Strayed(BaseException):
    """The module has left its record. Its own code does not catch this."""


def _shape(call: Call, shapes: dict[Value, Any]) -> Any:
    """The shape that a call of the engine gives with the record's options, if a simple rule tells it."""
    like, node = call.results[0], call.nodes[-1]
    if node.operator in _KEEP_SHAPE:
        return next((shapes[it] for it in call.operands if it.memory.varies and it.shape == like.shape), None)
    shape = shapes[call.operands[0]]
    if node.operator == "conv":
        return shape[0], like.shape[1], *node.options[0].weights.output_size(shape[2:])
    if node.operator == "global_avg_pool":
        return [1 if like.shape[axis] == 1 else size for axis, size in enumerate(shape)]
    return None


def _empty(like: Value, shape: Any) -> Tensor:
    strides = dense_strides(shape, order_of(like.shape, like.strides))
    return torch.empty_strided(shape, strides, dtype=like.dtype, device="cpu")


class Follower(Watcher):
    def __init__(self, recorder: Recorder, inputs: list[Tensor]) -> None:
        super().__init__(recorder.settings)
        self._calls, self._parts = recorder.calls, recorder.parts
        self.done = 0
        self.draft = Rereading(self.value_of, self.settings.layers)
        # The calls whose options differ from the record's.
        self.changed: dict[Call, Call] = {}
        for value, tensor in *recorder.state.items(), *zip(recorder.inputs, inputs, strict=True):
            self.bind(tensor, value)

    def run_module(self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        """A part that asked for no size would make the same calls, so only its result's shape is needed."""
        part = self._parts.get((self.done, name))
        if not part or kwargs or mapped(list(args), Tensor, self.value_of) != part.operands:
            return forward(*args, **kwargs)
        shapes = {value: tensor.shape for value, tensor in zip(part.operands, args, strict=True)}
        given = {value.memory for value in part.operands}
        for call in filter(lambda call: call.results or call.written, part.calls):
            is_known = all(value in shapes or value.memory.is_state for value in call.operands)
            is_simple = call.nodes and is_known and not call.follows_sizes and given.isdisjoint(call.written)
            if not is_simple or not (shape := _shape(call, shapes)):
                return forward(*args, **kwargs)
            shapes[call.results[0]] = shape
        if part.result.memory in given or part.result not in shapes:
            return forward(*args, **kwargs)
        self.done += len(part.calls)
        self.bind(result := aside(_empty, part.result, shapes[part.result]), part.result)
        return result

    def see(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.done == len(self._calls) or function != self._calls[self.done].function:
            if function is _empty or name in ABOUT_SIZES or is_about_kind(name):
                return function(*args, **kwargs)
            raise Strayed
        self.done += 1
        try:
            return self._follow(self._calls[self.done - 1], args, kwargs)
        except Exception:
            raise Strayed from None

    def _follow(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        arguments, operands = self.described(args, kwargs)
        if has_changed := arguments != call.arguments:
            if list(operands) != call.operands or not call.results:
                raise Strayed
            self.changed[call] = dataclasses.replace(call, arguments=arguments)
        if not call.reader or call.name in VIEWS:
            result = call.function(*args, **kwargs)
        elif call.written:
            result = args[0]
        else:
            shape = None if has_changed else _shape(call, {value: tensor.shape for value, tensor in operands.items()})
            result = _empty(call.results[0], shape or self._shape_by_pytorch(call, arguments, operands))
        if call.reader and (has_changed or call.follows_sizes):
            self.draft.reread(call, *args, **kwargs)
        for tensor, value in zip(tensors_in(result), call.results, strict=True) if call.results else ():
            self.bind(tensor, value)
        return result

    def _shape_by_pytorch(self, call: Call, arguments: Any, operands: dict[Value, Tensor]) -> Any:
        """An empty batch gets PyTorch's own shape for nothing."""
        args, kwargs = mapped(
            arguments, Value, lambda value: operands[value][:0] if value.memory.varies else operands[value]
        )
        batch = next(len(tensor) for value, tensor in operands.items() if value.memory.varies)
        return batch, *call.function(*args, **kwargs).shape[1:]
