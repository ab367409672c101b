"""The records of one module, each for a kind of arguments and, if it asked for any, for their sizes."""

import collections
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._old_ranges import adopt
from ._recorder import Abandoned, Recorder
from ._replay import THREAD, Misfit, Replay, Settings
from ._state import State
from ._values import Lost, arrangement
from ._weights import Watch

# A module that meets more kinds of arguments, or that changes in more calls in a row, keeps running its own Python.
_MOST_KINDS = 16
_MOST_CHANGES = 3
_KEPT_SIZES = 32
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


def kind_of(value: Any, tensors: list[Tensor]) -> Any:
    """All of some arguments that a record depends on, but their sizes. It lists their tensors."""
    kind = type(value)
    if kind is Tensor or kind is nn.Parameter:
        if value.layout != torch.strided or value.is_nested:
            raise Lost(f"it takes a tensor of the layout {value.layout}")
        place = next((index for index, tensor in enumerate(tensors) if tensor is value), len(tensors))
        tensors[place:] = tensors[place:] or [value]
        return place, value.dtype, value.device, value.requires_grad, arrangement(value.shape, value.stride())
    if kind is tuple or kind is list:
        return kind, *[kind_of(item, tensors) for item in value]
    if kind is dict or kind is collections.OrderedDict:
        return kind, *[(key, kind_of(item, tensors)) for key, item in value.items()]
    if kind in _PLAIN_VALUES:
        return kind, value
    raise Lost(f"it takes a {kind.__name__}")


class Record(NamedTuple):
    replay: Replay
    # The module's result, flattened, with `Tensor` in the place of each tensor.
    leaves: list[Any]
    structure: Any
    left: list[str]

    def run(self, inputs: list[Tensor]) -> Any:
        outputs = iter(self.replay(inputs))
        return pytree.tree_unflatten(
            [next(outputs) if leaf is Tensor else leaf for leaf in self.leaves], self.structure
        )


@dataclass
class _Kind:
    # By the sizes of the inputs, or under `None` for all sizes.
    records: dict[Any, Record] = field(default_factory=dict)
    # Why no record holds, once that is known.
    loss: str | None = None


class Records:
    def __init__(self, module: nn.Module, name: str, settings: Settings) -> None:
        self._module, self._name, self._settings = module, name, settings
        self._kinds: dict[Any, _Kind] = {}
        self._outcomes: dict[Any, Any] = {}
        self._state: State | None = None
        self._watched: set[str] = set()
        self._watch = Watch(())
        self._changes = 0
        self._lock = threading.RLock()
        # Whether any code but its own can reach the module's attributes and weights.
        self.is_exposed = bool(name)
        # What the last call did: its record, or why it ran the module's own Python.
        self.latest: Record | str | None = None

    def _check(self) -> State:
        """Drops the records if what they were made from has changed."""
        state = self._state
        is_exposed = self.is_exposed or (state and state.outside.tensors)
        has_changed = not state or not state.outside.holds() or (is_exposed and not state.own_holds())
        if state and not has_changed and (not is_exposed or self._watch.holds()):
            return state
        with self._lock:
            if not self._watch.holds():
                self._settings.layers.forget(self._watched)
            self._changes += bool(state and has_changed)
            self._kinds, self._watched, self._watch = {}, set(), Watch(())
            self._state = state = State(self._module, self._name)
        return state

    def exposed_tensors(self) -> list[Tensor]:
        """The module's own tensors, if any other code could have made them want a gradient."""
        if not self.is_exposed:
            return []
        return self._state.own.tensors if self._state else list(self._module.parameters())

    def run(self, forward: Callable[[], Any], arguments: Any) -> Any:
        """Replays or records a call. It raises `Lost` before anything has run if the module's own Python has to."""
        if self._changes > _MOST_CHANGES:
            raise Lost(self.latest if isinstance(self.latest, str) else "its state changes between calls")
        state = self._check()
        if state.hook or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            if state.hook or self._module._modules:
                raise Lost(state.hook or "all modules have a hook")
        inputs: list[Tensor] = []
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        key = kind_of(arguments, inputs), modes, torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu")
        if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            raise Lost("its arguments keep changing")
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        if kind.loss:
            raise Lost(kind.loss)
        sizes = tuple([(x.shape, x.stride()) for x in inputs])
        if record := kind.records.get(sizes) or kind.records.get(None):
            try:
                result = record.run(inputs)
                self.latest, self._changes = record, 0
                return result
            except Misfit:
                pass
        with self._lock:
            for is_hollow in (True, False) if kind.records else (False,):
                recorder = Recorder(state, self._settings, inputs, self._outcomes, is_hollow)
                try:
                    result = self._record(recorder, forward, state, arguments, key[0])
                    break
                except (Abandoned, Exception):
                    if not is_hollow:
                        raise
                    state.own.restore(), state.outside.restore(), recorder.undo()  # type: ignore[func-returns-value]
            if recorder.loss:
                self.latest, kind.loss = recorder.loss, None if recorder.may_pass else recorder.loss
                self._changes += recorder.may_pass
                self.is_exposed = True
                return result
            record = self._keep(recorder, state, *pytree.tree_flatten(result))
            recorder.undo()
            is_general = not (recorder.draft.asks_sizes or recorder.originals or None in kind.records)
            kind.records = dict([*kind.records.items(), (None if is_general else sizes, record)][-_KEPT_SIZES:])
            # The replay gives the first call the bits of all later ones. It also tells the networks the record's sizes.
            try:
                result = record.run(inputs)
            except Misfit as reason:
                kind.loss = str(reason)
                raise Lost(kind.loss) from None
        self.latest = record
        return result

    def _record(self, recorder: Recorder, forward: Callable[[], Any], state: State, arguments: Any, kind: Any) -> Any:
        outer, THREAD.recorder = THREAD.recorder, recorder
        recorder.modules = (self._name,)
        try:
            result = recorder.watch(forward)
        finally:
            THREAD.recorder = outer
        try:
            leaves = pytree.tree_leaves(result)
            if odd := [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *_PLAIN_VALUES))]:
                raise Lost(f"it returns a {type(odd[0]).__name__}")
            kept = {
                value.memory
                for value in recorder.inputs + [recorder.value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
            }
            if kind_of(arguments, []) != kind:
                raise Lost("it changes its arguments")
            if not (state.own_holds() and state.outside.holds()):
                recorder.lose("it changes its own state", may_pass=True, is_located=False)
            if any(value.memory not in kept for value in recorder.survivors()):
                recorder.lose("it keeps a tensor outside itself", may_pass=True, is_located=False)
        except Lost as reason:
            recorder.lose(str(reason), is_located=False)
        return result

    def _keep(self, recorder: Recorder, state: State, leaves: list[Any], structure: Any) -> Record:
        if not self._watched.issuperset(recorder.draft.origins):
            self._watched |= recorder.draft.origins
            self._watch = Watch(state.tensors[name] for name in self._watched)
        outputs = [recorder.value_of(leaf) for leaf in leaves if isinstance(leaf, Tensor)]
        self.is_exposed |= any(value.memory.is_state for value in outputs)
        if self._settings.old_ranges:
            adopt(self._settings, recorder.calls)
        replay = Replay(recorder.draft, recorder.inputs, recorder.state, outputs, self._settings)
        return Record(
            replay, [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves], structure, recorder.left
        )
