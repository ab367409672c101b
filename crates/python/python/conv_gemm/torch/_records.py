"""The records of one module, each for a kind of arguments and, if it asked for any, for their sizes."""

import collections
import contextlib
import inspect
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from ._follower import Follower, Strayed
from ._old_ranges import adopt
from ._recorder import Recorder
from ._replay import THREAD, Misfit, Replay, Settings
from ._state import Snapshot, State
from ._values import Lost, Value, arrangement, autocast, mapped
from ._watcher import Watcher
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
    # The module's result, flattened, with a `Value` in the place of each tensor.
    leaves: list[Any]
    structure: Any
    left: list[str]
    changes_inputs: bool

    def run(self, inputs: list[Tensor]) -> Any:
        outputs = iter(self.replay(inputs))
        leaves = [next(outputs) if isinstance(leaf, Value) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.structure)


@dataclass
class _Kind:
    # By the sizes of the inputs, or under `None` for all sizes.
    records: dict[Any, Record] = field(default_factory=dict)
    # The latest recording that other sizes can follow.
    template: tuple[Recorder, Record] | None = None
    # Why no record holds, once that is known.
    loss: str | None = None


def _outputs(leaves: list[Any]) -> list[Value]:
    return [leaf for leaf in leaves if isinstance(leaf, Value)]


class Records:
    def __init__(self, module: nn.Module, name: str, settings: Settings) -> None:
        self._module, self._name, self._settings = module, name, settings
        self._kinds: dict[Any, _Kind] = {}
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
        if state.obstacle or nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks:
            if state.obstacle or self._module._modules:
                raise Lost(state.obstacle or "all modules have a hook")
        inputs: list[Tensor] = []
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype()
        key = kind_of(arguments, inputs), modes, autocast()
        if key not in self._kinds and len(self._kinds) >= _MOST_KINDS:
            raise Lost("its arguments keep changing")
        kind = self._kinds.get(key) or self._kinds.setdefault(key, _Kind())
        if kind.loss:
            raise Lost(kind.loss)
        sizes = tuple([(x.shape, x.stride()) for x in inputs])
        record = kind.records.get(sizes) or kind.records.get(None)
        try:
            if record:
                result = record.run(inputs)
                self.latest, self._changes = record, 0
                return result
            if record := kind.template and self._follow(*kind.template, forward, state, arguments, inputs):
                return self._run_first(kind, sizes, record, inputs)
        except (Misfit, RuntimeError, ValueError, IndexError):
            # The model's own Python raises its own error, or recovers. It must not change an input a second time.
            if record and record.changes_inputs:
                raise
        recorder = Recorder(state, self._settings, inputs)
        after: list[Tensor] = []
        result = self._watched_call(recorder, lambda: recorder.watch(forward))
        with contextlib.suppress(Lost):
            after = after if kind_of(arguments, after) == key[0] else []
        if not (record := self._conclude(recorder, state, result, list(map(id, after)) == list(map(id, inputs)))):
            self.latest, kind.loss = recorder.loss, None if recorder.may_pass else recorder.loss
            self._changes += recorder.may_pass
            self.is_exposed = True
            return result
        is_general = not (recorder.draft.asks_sizes or recorder.originals or None in kind.records)
        try:
            # A replay gives the first call the bits of all later ones.
            recorder.undo(inputs)
            result = self._run_first(kind, None if is_general else sizes, record, inputs)
        except Misfit as reason:
            recorder.undo(inputs)
            kind.loss = str(reason)
            raise Lost(kind.loss) from None
        kind.template = (recorder, record) if recorder.can_be_followed and not is_general else kind.template
        return result

    def _run_first(self, kind: _Kind, sizes: Any, record: Record, inputs: list[Tensor]) -> Any:
        result = record.run(inputs)
        kind.records = dict([*kind.records.items(), (sizes, record)][-_KEPT_SIZES:])
        self.latest = record
        return result

    def _watched_call(self, watcher: Watcher, forward: Callable[[], Any]) -> Any:
        outer, THREAD.watcher, watcher.modules = THREAD.watcher, watcher, (self._name,)
        try:
            return forward()
        finally:
            THREAD.watcher = outer

    def _follow(
        self,
        recorder: Recorder,
        record: Record,
        forward: Callable[[], Any],
        state: State,
        arguments: Any,
        inputs: list[Tensor],
    ) -> Record | None:
        follower, given, after = Follower(recorder, inputs), Snapshot(), list[Tensor]()
        given.add(arguments)
        given.take()
        with contextlib.suppress(Strayed, Exception):
            with follower:
                leaves, structure = pytree.tree_flatten(self._watched_call(follower, forward))
            leaves = mapped(leaves, Tensor, follower.value_of)
            is_same = follower.done == len(recorder.calls) and _outputs(leaves) == _outputs(record.leaves)
            kind_of(arguments, after)
            if (
                is_same
                and list(map(id, after)) == list(map(id, inputs))
                and given.holds()
                and state.own_holds()
                and state.outside.holds()
            ):
                replay = record.replay.with_changes(follower.changed, follower.draft.changed)
                return record._replace(replay=replay, leaves=leaves, structure=structure)
        # The call is about to be made in earnest.
        for snapshot in state.own, state.outside, given:
            snapshot.restore()
        return None

    def _conclude(self, recorder: Recorder, state: State, result: Any, has_same_arguments: bool) -> Record | None:
        """The record of a call that has ended, unless a replay would lose something."""
        try:
            leaves, structure = pytree.tree_flatten(result)
            leaves = mapped(leaves, Tensor, recorder.value_of)
            if odd := [leaf for leaf in leaves if not isinstance(leaf, (Value, *_PLAIN_VALUES))]:
                raise Lost(f"it returns a {type(odd[0]).__name__}")
            if not has_same_arguments:
                raise Lost("it changes its arguments")
            if recorder.originals and recorder.has_shapes_from_values:
                raise Lost("it changes an input, and has shapes that follow from values")
            kept = {value.memory for value in recorder.inputs + _outputs(leaves)}
            alive = (value for tensor, value in recorder.values.values() if tensor() is not None)
            leaks = any(value.memory.varies and value.memory not in kept for value in alive)
            if not recorder.loss and (leaks or not state.own_holds() or not state.outside.holds()):
                recorder.may_pass = True
                raise Lost("it changes its own state, or keeps a tensor")
        except Lost as reason:
            code = getattr(inspect.unwrap(self._module.forward), "__code__", None)
            recorder.loss = (
                recorder.loss or f"{reason}{f', in {code.co_filename}:{code.co_firstlineno}' if code else ''}"
            )
        if recorder.loss:
            return None
        with self._lock:
            if not self._watched.issuperset(recorder.draft.origins):
                self._watched |= recorder.draft.origins
                self._watch = Watch(state.tensors[name] for name in self._watched)
            if self._settings.old_ranges:
                adopt(self._settings, recorder.calls)
        self.is_exposed |= any(value.memory.is_state for value in _outputs(leaves))
        try:
            replay = Replay(recorder.draft, recorder.inputs, recorder.state, _outputs(leaves), self._settings)
        except ValueError as error:
            recorder.loss = f"the engine refuses {error}"
            return None
        return Record(replay, leaves, structure, recorder.left, bool(recorder.originals))
