"""Records one call of a module on real tensors.

The module's Python gets true answers. A question about a size ties the record to the sizes of these arguments, and one
about values means that no record can hold.
"""

import contextlib
import os
import random
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from ._draft import Draft, Left
from ._operators import CONVOLUTIONS, READERS
from ._replay import Settings
from ._state import State, is_library
from ._values import Call, Lost, Memory, Part, Value, autocast, is_transformed, tensors_in
from ._views import VIEWS
from ._watcher import ABOUT_SIZES, Watcher, is_about_kind

# These give their operand itself, whatever its size, if they have nothing to do.
_CONVERSIONS = {"to", "type", "float", "double", "half", "bfloat16", "cpu"}
# The modules of the functions that the readers mean. Methods have none.
_HOMES = {None, "torch", "torch._tensor", "torch.functional", "torch._C._nn", "torch.nn.functional"}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
# A follower spends on each question about a size what PyTorch does on so many elements. A few questions do no harm.
_ELEMENTS_PER_QUESTION = 20_000
_FREE_QUESTIONS = 32


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class _Operators(TorchDispatchMode):
    """Shows the recorder the operators behind each function, whose schemas and tags tell what they do."""

    def __init__(self, note: Callable[..., None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would take seconds to import its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # In inference mode an operator that is made of others arrives whole, and only its parts have their tags.
        if func.namespace == "aten" and torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)
        self._note(func, args, kwargs)
        return func(*args, **kwargs)


def _random_state() -> Any:
    numpys: Any = np.random.get_state()
    return torch.get_rng_state().tolist(), random.getstate(), numpys[1].tobytes(), numpys[2]


class Recorder(Watcher):
    def __init__(self, state: State, settings: Settings, inputs: list[Tensor], name: str) -> None:
        super().__init__(settings)
        # The modules that are running, from the outermost.
        self._modules: tuple[str, ...] = (name,)
        self._files, self._inputs, self._autocast = state.outside.files, inputs, autocast()
        # The call that is running, with its tensors.
        self._call: Call | None = None
        self._operands: dict[Value, Tensor] = {}
        self.has_shapes_from_values = False
        self.draft = Draft(self.value_of, settings.layers)
        self.calls: list[Call] = []
        # The parts that asked for no size, by their first call and their name.
        self.parts: dict[tuple[int, str], Part] = {}
        self._size_questions = 0
        # Whether the next call might do better, as after a cache has been filled.
        self.may_pass = False
        # Whether a follower could do without the tensors' contents, and could tell their strides.
        self.can_be_followed = True
        # What the inputs held before the call changed them.
        self.originals: dict[int, Tensor] = {}
        self.state = {self._new(it, Memory(False, (name,), is_state=True)): it for name, it in state.tensors.items()}
        if not self.values.keys().isdisjoint(map(id, inputs)):
            self.loss = "it is given its own weights"
        self.inputs = [self._new(tensor, Memory(varies=True)) for tensor in inputs]

    def watch(self, forward: Callable[[], Any]) -> Any:
        # A profiler of the user's own keeps its place.
        profiler, random_state = sys.getprofile(), _random_state()
        try:
            with _Operators(self._note_operator):
                if not profiler:
                    sys.setprofile(self._note_native_call)
                return super().watch(forward)
        finally:
            if not profiler:
                sys.setprofile(None)
            self._inputs = []
            if not self.loss and random_state != _random_state():
                # Another thread may have drawn them.
                self.loss, self.may_pass = "it draws random numbers", True

    def lose(self, reason: str, may_pass: bool = False) -> None:
        """Gives up, and names the line of the model's code that is running."""
        if not self.loss:
            self.loss, self.may_pass = reason, may_pass
            for frame, line in traceback.walk_stack(sys._getframe()):
                if not is_library(frame.f_globals.get("__name__")):
                    self.loss += f", at {frame.f_code.co_filename}:{line}"
                    break

    def is_worth_following(self) -> bool:
        elements = sum(value.shape.numel() for call in self.calls for value in call.results)
        is_cheap = self._size_questions <= _FREE_QUESTIONS + elements // _ELEMENTS_PER_QUESTION
        return self.can_be_followed and (is_cheap or self.settings.needs_records)

    def undo(self, inputs: list[Tensor]) -> None:
        """Gives the inputs their values back."""
        for index, original in self.originals.items():
            inputs[index].copy_(original)

    def run_module(self, name: str, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        start, questions, outer = len(self.calls), self._size_questions, self._modules
        operands = [self.values[id(it)][1] for it in args if id(it) in self.values and isinstance(it, Tensor)]
        self._modules += (name,)
        try:
            result = forward(*args, **kwargs)
        finally:
            self._modules = outer
        is_simple = len(operands) == len(args) and not kwargs and questions == self._size_questions
        if is_simple and isinstance(result, Tensor) and id(result) in self.values:
            self.parts[start, name] = Part(operands, self.calls[start:], self.values[id(result)][1])
        return result

    def _new(self, tensor: Tensor, memory: Memory, is_private: bool = False) -> Value:
        is_strided = tensor.layout == torch.strided and not tensor.is_nested
        shape, strides = (tensor.shape, tensor.stride()) if is_strided else (torch.Size(), ())
        return self.bind(tensor, Value(memory, shape, strides, tensor.dtype, is_private))

    def _note_native_call(self, frame: Any, event: str, function: Any) -> None:
        """A function in C that is not PyTorch's may do anything."""
        if event == "c_call" and not self.is_busy:
            # Callbacks of the garbage collector read the clock too.
            is_clock = function.__module__ == "time" and frame.f_code.co_filename in self._files
            if is_clock or function in (print, os.urandom) or not is_library(function.__module__):
                self.lose(f"it calls {function.__qualname__}", may_pass=True)

    def _note_operator(self, operator: Any, args: Any, kwargs: Any) -> None:
        call, tags = self._call, operator.tags
        if not call:
            return None if self.is_busy else self.lose("it runs code that cannot be watched, such as TorchScript")
        # Attention is tagged as random even if it draws nothing, so the default generator is watched itself.
        is_elsewhere = kwargs.get("generator") or not all(tensor.is_cpu for tensor in tensors_in(args))
        if torch.Tag.nondeterministic_seeded in tags and (is_elsewhere or "attention" not in operator.__name__):
            self.lose("it draws random numbers")
        follows_values = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        if operator.__name__ == "index.Tensor":
            follows_values = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if call.varies and (follows_values or operator.namespace != "aten"):
            memories = [self._memories_under(tensor) for tensor in tensors_in(args)]
            if not all(found and not found[0].varies for found in memories):
                self.has_shapes_from_values, self.can_be_followed = True, False
        for index, parameter in enumerate(operator._schema.arguments if operator._schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(parameter.name)):
                    self._note_write(call, tensor)

    def _memories_under(self, tensor: Tensor) -> list[Memory]:
        return [value.memory for value, operand in self._operands.items() if _storage(operand) is _storage(tensor)]

    def _note_write(self, call: Call, tensor: Tensor) -> None:
        # An instance norm may write its statistics back unchanged. Its reader knows when it changes them.
        call.written += [memory for memory in self._memories_under(tensor) if memory.varies or not call.nodes]
        if any(memory.is_state for memory in call.written):
            self.lose("it changes a tensor of its own", may_pass=True)
        for index, input in enumerate(self._inputs):
            if _storage(input) is _storage(tensor) and index not in self.originals:
                self.originals[index], self.can_be_followed = input.clone(), False

    def see(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        call = None
        with self._or_lose():
            if self.loss or name == "__set__" or autocast() != self._autocast or is_transformed():
                raise Lost("it switches autocast, transforms a function, or sets an attribute of a tensor")
            arguments, self._operands = self.described(args, kwargs)
            call = Call(function, name, arguments, list(self._operands), self._modules)
            if tensors_in((call.arguments[0], *call.arguments[1].values())):
                raise Lost("it passes tensors in a container of its own")
            handle = self._read(call, args, kwargs)
        self._call = None if self.loss else call
        try:
            result = function(*args, **kwargs)
        except Exception:
            self.lose("it catches an error")
            raise
        finally:
            self._call = None
        with self._or_lose():
            if call and not self.loss:
                self._note_call(call, handle, args, kwargs, result)
        self._operands = {}
        return result

    @contextlib.contextmanager
    def _or_lose(self) -> Any:
        try:
            yield
        except Lost as reason:
            self.lose(str(reason))

    def _read(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        """The engine's node for a call, if it does it, or the handles of a view's results."""
        name = call.name if call.name.endswith("__") else call.name.removesuffix("_")
        in_place = name != call.name or kwargs.get("inplace")
        reader = VIEWS.get(call.name) or READERS.get(name)
        is_known = getattr(call.function, "__module__", None) in _HOMES
        # A number that varies can be no option of a node.
        has_number = any(value.memory.varies and len(value.shape) < 2 for value in call.operands)
        if not (reader and is_known and call.varies) or has_number or (in_place and not call.operands[0].is_private):
            return None
        try:
            return self.draft.read(call, reader, *args, **kwargs)
        except Left as reason:
            call.nodes = []
            if name in CONVOLUTIONS or name.endswith(("norm", "linear", "interpolate")) or "pool" in name:
                self.draft.left.append(f"{call.modules[-1] or 'forward'}: {name} stays in PyTorch: {reason}")
            return None

    def _note_call(self, call: Call, handle: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        results = tensors_in(result)
        if any(tensor.requires_grad for tensor in results) and torch.is_grad_enabled():
            raise Lost("it asks for gradients")
        is_question = not results and not call.written
        if is_question and is_about_kind(call.name):
            return
        # The number of results may follow a size too, and so may their rank.
        follows_sizes = (results and type(result) in (tuple, list)) or call.name in ("squeeze", "squeeze_")
        if call.varies and (call.name in ABOUT_SIZES or follows_sizes):
            if self.has_shapes_from_values:
                raise Lost("it asks for a size that may follow from values")
            self.draft.asks_sizes = True
            self._size_questions += 1
        if call.name in ABOUT_SIZES:
            return
        self.calls.append(call)
        if is_question:
            if call.varies or call.name in ("numpy", "__array__", "data_ptr"):
                raise Lost("it branches on values, or takes them out of PyTorch")
            self.draft.origins.update(name for value in call.operands for name in value.memory.origins)
        elif handle and call.name in VIEWS:
            self._note_results(call, results)
            self.draft.take(call, handle, is_view=True)
        # A function that has nothing to do may give its operand back, which the engine's would not.
        elif handle and isinstance(result, Tensor) and (call.written or not self._memories_under(result)):
            call.results = [self._new(result, (call.written or [Memory(varies=True)])[0], is_private=True)]
            self.draft.take(call, [handle], is_view=False)
            # In 3-D, PyTorch chooses by the size among kernels that differ in the layouts that they keep.
            if any(tensor.ndim == 5 and not tensor.is_contiguous() for tensor in self._operands.values()):
                self.can_be_followed, self.draft.asks_sizes = False, True
        else:
            call.reader, call.nodes = None, []
            is_idle = (call.name in _CONVERSIONS and "memory_format" not in kwargs) or "dropout" in call.name
            if not (is_idle and args and result is args[0] and not call.written):
                self._note_results(call, results)
                self.draft.leave(call)

    def _note_results(self, call: Call, results: list[Tensor]) -> None:
        """Those of a call that the engine does not compute, though it may look through it."""
        varies = call.varies
        origins = () if varies else tuple(name for value in call.operands for name in value.memory.origins)
        for memory in call.written:
            memory.varies, memory.origins = memory.varies or varies, tuple(dict.fromkeys(memory.origins + origins))
        for value in call.operands:
            value.is_private = False
        for tensor in results:
            memories = self._memories_under(tensor) or [Memory(varies, tuple(dict.fromkeys(origins)))]
            call.results.append(self._new(tensor, memories[0]))
