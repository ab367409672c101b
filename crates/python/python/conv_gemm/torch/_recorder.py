"""Watches one call of a module through PyTorch's modes, and shows each function that it calls to the engine's tape."""

import contextlib
import os
import random
import sys
import traceback
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode, handle_torch_function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from .._engine import Lost, Tape
from ._replay import THREAD, Record, Settings
from ._state import State, is_library

CONVOLUTIONS = {f"{kind}{axes}d" for kind in ("conv", "conv_transpose") for axes in (1, 2, 3)}
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ANY_TENSOR = (torch.empty(0, device="cpu"),)


class Strayed(BaseException):
    """The module has left the record that it follows. If its own code catches this, its next call raises it again."""


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def aside(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Gives the innermost mode a function to call, which it does with itself switched off."""
    return handle_torch_function(function, _ANY_TENSOR, *args, **kwargs)


def autocast() -> torch.dtype | None:
    return torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None


def is_transformed() -> bool:
    """Whether tensors may carry what the engine would drop, as under `vmap` and forward-mode AD."""
    return torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def _random_state() -> Any:
    numpys: Any = np.random.get_state()
    return torch.get_rng_state().numpy().tobytes(), random.getstate(), numpys[1].tobytes(), numpys[2]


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


class Recorder(TorchFunctionMode):
    def __init__(self, state: State, settings: Settings, inputs: list[Tensor], name: str, guide: Record | None) -> None:
        """With a `guide` the call follows that record, and no layer is computed."""
        super().__init__()
        self.settings = settings
        self.tape = Tape(inputs, state.names, settings.layers, guide.steps if guide else None)
        self.is_following = bool(guide)
        self._state = state
        self._autocast = autocast()
        # The modules that are running, from the outermost.
        self._modules: tuple[str, ...] = (name,)
        # Whether a function of PyTorch has arrived and not yet returned, and whether it is being made.
        self.is_busy = self._is_calling = False
        # Why no record can hold. From then on the calls are only passed on.
        self.loss = "it is given its own weights" if any(id(x) in state.names for x in inputs) else None
        # Whether the next call might do better, as after a cache has been filled.
        self.may_pass = False

    def watch(self, forward: Callable[[], Any]) -> Any:
        # A profiler of the user's own keeps its place.
        profiler, random_state = sys.getprofile(), _random_state()
        operators = contextlib.nullcontext() if self.is_following else _Operators(self._note_operator)
        with THREAD.having("recorder", self):
            try:
                with operators, self:
                    if not profiler:
                        sys.setprofile(self._note_native_call)
                    return forward()
            finally:
                if not profiler:
                    sys.setprofile(None)
                if random_state != _random_state():
                    # Another thread may have drawn them.
                    self.lose("it draws random numbers", may_pass=True, has_place=False)

    def lose(self, reason: str, may_pass: bool = False, has_place: bool = True) -> None:
        """Gives up, and names the line of the model's code that is running."""
        if self.is_following:
            self.loss = reason
            raise Strayed
        if not self.loss:
            self.loss, self.may_pass = reason, may_pass
            for frame, line in traceback.walk_stack(sys._getframe()) if has_place else ():
                if not is_library(frame.f_globals.get("__name__")):
                    self.loss += f", at {frame.f_code.co_filename}:{line}"
                    break

    def run_module(self, module: nn.Module, name: str, forward: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        def take_state() -> State | None:
            state = State(module, name)
            # The state would keep a tensor alive that the caller has lent to the part.
            return state if state.names.keys() <= self._state.names.keys() else None

        is_plain_call = not kwargs and autocast() == self._autocast
        result = self._tell_aside(self.tape.begin_part, id(module), args if is_plain_call else (), take_state)
        if result is None:
            self._modules += (name,)
            try:
                result = forward(*args, **kwargs)
            finally:
                self._modules = self._modules[:-1]
                self._tell_aside(self.tape.end_part, result)
        return result

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        self.is_busy = True
        try:
            # Weights that take the type of an input are still constants.
            if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
                return self._see(Tensor.to, "to", (args[0], args[1].device, args[1].dtype), kwargs)
            # PyTorch 2.4 cannot give the `data` of an inference tensor while its operators are watched.
            if name == "data":
                return self._see(Tensor.detach, "detach", args, kwargs)
            if name in CONVOLUTIONS and args and args[0].ndim == int(name[-2]) + 1:
                batch = self._see(Tensor.unsqueeze, "unsqueeze", (args[0], 0), {})
                return self._see(Tensor.squeeze, "squeeze", (self._see(func, name, (batch, *args[1:]), kwargs), 0), {})
            return self._see(func, name, args, kwargs)
        finally:
            self.is_busy = False

    def _see(self, function: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        if name == "__set__" or autocast() != self._autocast or is_transformed():
            self.lose("it switches autocast, transforms a function, or sets an attribute of a tensor")
        result = self._tell(self.tape.begin, function, name, tuple(args), kwargs, self._modules)
        if result is None:
            self._is_calling = True
            try:
                result = function(*args, **kwargs)
            except Exception:
                self.lose("it catches an error")
                raise
            finally:
                self._is_calling = False
        self._tell(self.tape.end, result)
        return result

    def _tell(self, method: Callable[..., Any], *args: Any, may_pass: bool = False) -> Any:
        """Calls a method of the tape, for as long as a record can hold."""
        try:
            return self.lose(self.loss) if self.loss else method(*args)
        except Lost as reason:
            self.lose(str(reason), may_pass)

    def _tell_aside(self, method: Callable[..., Any], *args: Any) -> Any:
        """The same between functions, where what the tape asks of PyTorch would pass for the module's own calls."""
        was_busy, self.is_busy = self.is_busy, True
        try:
            with torch._C.DisableTorchFunction():
                return self._tell(method, *args)
        finally:
            self.is_busy = was_busy

    def _note_native_call(self, frame: Any, event: str, function: Any) -> None:
        """A function in C that is not PyTorch's may do anything."""
        if event == "c_call" and not self.is_busy:
            # Callbacks of the garbage collector read the clock too.
            is_clock = function.__module__ == "time" and frame.f_code.co_filename in self._state.outside.files
            if is_clock or function in (print, os.urandom) or not is_library(function.__module__):
                self.lose(f"it calls {function.__qualname__}", may_pass=True)

    def _note_operator(self, operator: Any, args: Any, kwargs: Any) -> None:
        if not self._is_calling:
            return None if self.is_busy else self.lose("it runs code that cannot be watched, such as TorchScript")
        tags = operator.tags
        if torch.Tag.nondeterministic_seeded in tags:
            # Attention is tagged as random even if it draws nothing, so the default generator is watched itself.
            is_on_cpu = all(leaf.is_cpu for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor))
            if kwargs.get("generator") or not is_on_cpu or "attention" not in operator.__name__:
                self.lose("it draws random numbers")
        follows_values = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        if operator.__name__ == "index.Tensor":
            follows_values = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if follows_values or operator.namespace != "aten":
            self._tell(self.tape.note_shapes_from, args)
        for index, parameter in enumerate(operator._schema.arguments if operator._schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                written = args[index] if index < len(args) else kwargs.get(parameter.name)
                self._tell(self.tape.note_write, written, may_pass=True)
