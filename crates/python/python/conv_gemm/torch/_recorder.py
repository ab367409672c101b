"""Records one call of a module, by watching the functions of PyTorch that it calls on real tensors.

The module's Python gets true answers. Its questions about types and ranks follow from the kind of the arguments. One
about a size ties the record to the sizes of these arguments, and one about values means that no record can hold.

A *hollow* recording serves further sizes. It skips the work of the engine's operators, and gives tensors with the right
shape, the strides that the operator was seen to give, and no contents. It ends at once if the Python could tell.
"""

import sys
import traceback
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from ._draft import Draft, Left
from ._operators import CONVOLUTIONS, READERS
from ._replay import Settings
from ._state import State, is_library
from ._values import Call, Lost, Memory, Value, arrangement, dense_strides, mapped, order_of, tensors_in
from ._views import VIEWS

_ABOUT_KIND = {
    *("dim", "ndim", "ndimension", "dtype", "device", "layout", "type", "element_size", "itemsize", "result_type"),
    *("requires_grad", "grad_fn", "grad", "names", "get_device", "__hash__"),
}
_ABOUT_SIZES = {"shape", "size", "numel", "nelement", "__len__", "stride", "storage_offset", "nbytes", "dim_order"}
# These give their operand itself, whatever its size, if they have nothing to do.
_CONVERSIONS = {"to", "type", "float", "double", "half", "bfloat16", "cpu"}
_SAME_SHAPE = {"batch_norm", "relu", "silu", "sigmoid", "leaky_relu", "hardtanh", "gelu", "elu"}
_HOMES = {None, "torch", "torch._tensor", "torch._C._nn", "torch.nn.functional"}


class Abandoned(BaseException):
    """Ends a hollow recording. The model's own code does not catch it."""


def name_of(function: Any) -> str:
    name = getattr(function, "__name__", "")
    return str(function.__self__.__name__ if name == "__get__" else name)


def _storage(tensor: Tensor) -> Any:
    return tensor.untyped_storage() if tensor.layout == torch.strided else tensor


class _Operators(TorchDispatchMode):
    """Shows the recorder the operators behind each function."""

    def __init__(self, recorder: "Recorder") -> None:
        super().__init__()
        self._recorder = recorder

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or PyTorch would take seconds to import its compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._recorder.note_operator(func, args, kwargs or {})
        return func(*args, **kwargs or {})


class Recorder(TorchFunctionMode):
    def __init__(
        self, state: State, settings: Settings, inputs: list[Tensor], outcomes: dict[Any, Any], is_hollow: bool
    ) -> None:
        """`outcomes` has the order and the type that each operator was seen to give, by its kinds of operands."""
        super().__init__()
        self._outcomes, self._is_hollow = outcomes, is_hollow
        self._values: dict[int, tuple[weakref.ref[Tensor], Value]] = {}
        self._autocast = torch.is_autocast_enabled("cpu")
        # The call that is running, and whether the recorder itself is.
        self._call: Call | None = None
        self.is_busy = False
        self._has_shapes_from_values = False
        self.modules: tuple[str, ...] = ()
        self.draft = Draft(self.value_of, settings.layers)
        self.settings = settings
        self.calls: list[Call] = []
        self.left: list[str] = []
        # Why no record can hold, and whether the next call might do better.
        self.loss: str | None = None
        self.may_pass = False
        self._state = {id(tensor): name for name, tensor in state.tensors.items()}
        self._files = state.outside.files
        self.state: dict[Value, Tensor] = {}
        self._inputs = inputs
        self.inputs = [self._bind(tensor, Memory(varies=True)) for tensor in inputs]
        # What the inputs held before the call changed them.
        self.originals: dict[int, Tensor] = {}
        if not self._state.keys().isdisjoint(map(id, inputs)):
            self.loss = "it is given its own weights"

    def watch(self, function: Callable[[], Any]) -> Any:
        # A profiler of the user's own keeps its place.
        has_profiler = self._is_hollow or sys.getprofile() is not None
        with self, _Operators(self):
            try:
                if not has_profiler:
                    sys.setprofile(self._note_native_call)
                return function()
            finally:
                if not has_profiler:
                    sys.setprofile(None)

    def lose(self, reason: str, may_pass: bool = False, is_located: bool = True) -> None:
        if not self.loss:
            frames = (
                frame for frame in traceback.walk_stack(None) if not is_library(frame[0].f_globals.get("__name__"))
            )
            frame, line = next(frames, (None, 0)) if is_located else (None, 0)
            self.loss, self.may_pass = reason + (f", at {frame.f_code.co_filename}:{line}" if frame else ""), may_pass
        if self._is_hollow:
            raise Abandoned

    def undo(self) -> None:
        """Gives the inputs their values back."""
        for index, original in self.originals.items():
            self._inputs[index].copy_(original)

    def survivors(self) -> list[Value]:
        """The varying values whose tensors are still alive."""
        return [value for reference, value in self._values.values() if value.memory.varies and reference() is not None]

    def value_of(self, tensor: Tensor) -> Value:
        known = self._values.get(id(tensor))
        if known and known[0]() is tensor:
            return known[1]
        if id(tensor) not in self._state:
            raise Lost("it uses a tensor that neither its arguments nor its weights give")
        value = self._bind(tensor, Memory(varies=False, origins=(self._state[id(tensor)],), is_state=True))
        self.state[value] = tensor
        return value

    def _bind(self, tensor: Tensor, memory: Memory, is_private: bool = False) -> Value:
        if tensor.is_nested:
            raise Lost("it makes a nested tensor")
        strides = tensor.stride() if tensor.layout == torch.strided else ()
        value = Value(memory, tensor.shape, strides, tensor.dtype, is_private)
        self._values[id(tensor)] = weakref.ref(tensor), value
        return value

    def _note_native_call(self, frame: Any, event: str, function: Any) -> None:
        if event == "c_call" and not self.is_busy and not self.loss:
            home = function.__module__
            is_random = type(getattr(function, "__self__", None)).__name__ in ("Random", "RandomState")
            # Callbacks of the garbage collector read the clock too.
            is_clock = home == "time" and frame.f_code.co_filename in self._files
            if is_clock or function is print or is_random or not is_library(home):
                self.is_busy = True
                self.lose(f"it calls {function.__qualname__}", may_pass=True)
                self.is_busy = False

    def note_operator(self, operator: Any, args: Any, kwargs: Any) -> None:
        call = self._call
        if self.loss or (self.is_busy and not call):
            return
        if not call:
            return self.lose("it runs code that cannot be watched, such as TorchScript")
        tags = operator.tags
        # Attention counts as random because of its dropout.
        if torch.Tag.nondeterministic_seeded in tags and not (
            "attention" in operator.__name__ and not any(isinstance(it, float) and it for it in args[3:5])
        ):
            return self.lose("it draws random numbers")
        follows_values = torch.Tag.dynamic_output_shape in tags or torch.Tag.data_dependent_output in tags
        if "index.Tensor" == operator.__name__:
            follows_values = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in args[1])
        if (follows_values or operator.namespace != "aten") and any(value.memory.varies for value in call.operands):
            self._has_shapes_from_values = True
            if self._is_hollow:
                raise Abandoned
        for index, parameter in enumerate(operator._schema.arguments if operator._schema.is_mutable else ()):
            if parameter.alias_info and parameter.alias_info.is_write:
                for tensor in tensors_in(args[index] if index < len(args) else kwargs.get(parameter.name)):
                    self._note_write(call, _storage(tensor))

    def _note_write(self, call: Call, storage: Any) -> None:
        for value in call.operands:
            if _storage(self._operands[value]) is storage:
                call.written.append(value.memory)
                if value.memory.is_state:
                    self.lose("it changes a tensor of its own", may_pass=True)
        for index, tensor in enumerate(self._inputs):
            if _storage(tensor) is storage and index not in self.originals:
                self.originals[index] = tensor.clone()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.loss:
            return func(*args, **kwargs)
        self.is_busy = True
        try:
            name = name_of(func)
            if name in ("to", "type_as") and len(args) == 2 and isinstance(args[1], Tensor):
                func, name, args = Tensor.to, "to", (args[0], args[1].device, args[1].dtype)
            if name in CONVOLUTIONS and args and args[0].ndim == int(name[-2]) + 1:
                batch = self._record(Tensor.unsqueeze, "unsqueeze", (args[0], 0), {})
                return self._record(
                    Tensor.squeeze, "squeeze", (self._record(func, name, (batch, *args[1:]), kwargs), 0), {}
                )
            return self._record(func, name, args, kwargs)
        finally:
            self.is_busy = False

    def _record(self, func: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        self._operands: dict[Value, Tensor] = {}
        ran: list[Any] = []
        try:
            if self.loss or name == "__set__" or torch.is_autocast_enabled("cpu") != self._autocast:
                raise Lost("it switches autocast, or sets an attribute of a tensor")
            call = Call(func, name, mapped((args, kwargs), Tensor, self._operand), list(self._operands), self.modules)
            if not self._record_for_engine(call, args, kwargs, ran):
                self._record_for_pytorch(call, args, kwargs, ran)
        except Lost as reason:
            self.lose(str(reason))
        finally:
            self._operands, self._call = {}, None
        return ran[0] if ran else func(*args, **kwargs)

    def _operand(self, tensor: Tensor) -> Value:
        self._operands[value := self.value_of(tensor)] = tensor
        return value

    def _record_for_engine(self, call: Call, args: Any, kwargs: dict[str, Any], ran: list[Any]) -> bool:
        """Tells whether the engine does the call. If so, its result is appended to `ran`."""
        name = call.name if call.name.endswith("__") else call.name.removesuffix("_")
        if (
            name not in READERS
            or getattr(call.function, "__module__", None) not in _HOMES
            or "Overload" in type(call.function).__name__
        ):
            return False
        in_place = name != call.name or bool(kwargs.get("inplace"))
        if not any(value.memory.varies for value in call.operands) or (in_place and not call.operands[0].is_private):
            return False
        # A number that varies can be no option of a node.
        if any(value.memory.varies and not value.shape for value in call.operands):
            return False
        try:
            handle = self.draft.read(call, READERS[name], *args, **kwargs)
        except Left as reason:
            call.nodes.clear()
            if name in CONVOLUTIONS or name.endswith(("norm", "linear", "interpolate")) or "pool" in name:
                self.left.append(f"{call.modules[-1] or 'forward'}: {name} stays in PyTorch: {reason}")
            return False
        ran.append(result := args[0] if in_place and self._is_hollow else self._result(call, name, args, kwargs))
        # A function that has nothing to do may give its operand back.
        is_new = not any(_storage(result) is _storage(tensor) for tensor in self._operands.values())
        if not is_new and not in_place:
            call.nodes.clear()
            self._add_to_pytorch(call, [result])
            return True
        call.results = [self._bind(result, Memory(varies=True) if is_new else call.operands[0].memory, is_private=True)]
        self.draft.take(call, [handle], is_view=False)
        self.calls.append(call)
        return True

    def _result(self, call: Call, name: str, args: Any, kwargs: dict[str, Any]) -> Any:
        operands = [(arrangement(value.shape, value.strides), value.dtype) for value in call.operands]
        key = call.function, kwargs.get("mode"), *operands
        # In 3-D, PyTorch chooses by the size among kernels that differ in the layouts that they keep.
        is_steady = all(len(value.shape) < 5 or self._operands[value].is_contiguous() for value in call.operands)
        if not is_steady:
            self.draft.ask_sizes()
        if self._is_hollow and is_steady and key in self._outcomes:
            first = next(value.shape for value in call.operands if value.memory.varies)
            if name in _SAME_SHAPE:
                shape = first
            else:
                # An empty batch gets PyTorch's own checks and shapes for nothing.
                empty = mapped(
                    (args, kwargs), Tensor, lambda tensor: tensor[:0] if self.draft.varies(tensor) else tensor
                )
                shape = torch.Size((first[0], *call.function(*empty[0], **empty[1]).shape[1:]))
            if outcome := self._outcomes[key].get(tuple(size == 1 for size in shape)):
                return torch.empty_strided(shape, dense_strides(shape, outcome[0]), dtype=outcome[1], device="cpu")
        result = call.function(*args, **kwargs)
        outcome = order_of(result.shape, result.stride()), result.dtype
        self._outcomes.setdefault(key, {})[tuple(size == 1 for size in result.shape)] = outcome
        return result

    def _record_for_pytorch(self, call: Call, args: Any, kwargs: dict[str, Any], ran: list[Any]) -> None:
        self._call = call
        ran.append(result := call.function(*args, **kwargs))
        self._call = None
        results = tensors_in(result)
        if self.loss:
            return
        if not results and not call.written:
            return self._note_question(call)
        if any(tensor.requires_grad for tensor in results) and torch.is_grad_enabled():
            raise Lost("it asks for gradients")
        is_idle = call.name in _CONVERSIONS or "dropout" in call.name
        if is_idle and args and result is args[0] and not call.written and "memory_format" not in kwargs:
            return
        # The number of results may follow a size.
        if type(result) in (tuple, list):
            self._note_size_question(call)
        is_view = call.name in VIEWS and call.operands and not any(value.memory.varies for value in call.operands[1:])
        handle = self.draft.handle(call.operands[0]) if is_view else None
        try:
            if handle and not call.written:
                handles = self.draft.read(call, VIEWS[call.name], handle, args[0], results, *args[1:], **kwargs)
                self._bind_results(call, results)
                return self.draft.take(call, handles, is_view=True)
        except Left:
            call.nodes.clear()
        self._add_to_pytorch(call, results)

    def _add_to_pytorch(self, call: Call, results: list[Tensor]) -> None:
        self._bind_results(call, results)
        self.draft.leave(call)

    def _bind_results(self, call: Call, results: list[Tensor]) -> None:
        varies = any(value.memory.varies for value in call.operands)
        origins = () if varies else tuple(dict.fromkeys(it for value in call.operands for it in value.memory.origins))
        for memory in call.written:
            memory.varies |= varies
            memory.origins = tuple(dict.fromkeys(memory.origins + origins))
        for value in call.operands:
            value.is_private = False
        for tensor in results:
            shared = (value.memory for value, other in self._operands.items() if _storage(other) is _storage(tensor))
            call.results.append(self._bind(tensor, next(shared, None) or Memory(varies, origins)))
        self.calls.append(call)

    def _note_question(self, call: Call) -> None:
        is_about_kind = call.name in _ABOUT_KIND or (
            call.name.startswith("is_")
            and call.name not in ("is_contiguous", "is_nonzero", "is_same_size", "is_set_to")
        )
        if call.name in _ABOUT_SIZES or call.name in ("is_contiguous", "is_same_size"):
            self._note_size_question(call)
        elif not is_about_kind:
            if (
                any(value.memory.varies for value in call.operands)
                or call.name in ("numpy", "__array__", "data_ptr")
                and not all(value.memory.origins for value in call.operands)
            ):
                raise Lost("it branches on values, or takes them out of PyTorch")
            self.draft.origins.update(name for value in call.operands for name in value.memory.origins)

    def _note_size_question(self, call: Call) -> None:
        if any(value.memory.varies for value in call.operands):
            if self._has_shapes_from_values:
                raise Lost("it asks for a size that may follow from values")
            self.draft.ask_sizes()
