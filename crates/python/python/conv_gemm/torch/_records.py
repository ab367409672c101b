"""The records of one module, each for a kind of arguments and, if it asked for any, for their sizes."""

import collections
import contextlib
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from ._follower import Follower, Strayed
from ._old_ranges import adopt
from ._recorder import Recorder
from ._replay import THREAD, Misfit, Record, Settings
from ._state import Snapshot, State, described
from ._values import Lost, Value, arrangement, autocast

# A module that meets more kinds of arguments, or that changes in more calls in a row, keeps running its own Python.
_MOST_KINDS = 16
_MOST_CHANGES = 3
_KEPT_SIZES = 32
# A recording costs many calls of PyTorch. After a few that serve only some sizes, a size has to come often to get one.
_FREE_RECORDINGS = 3
_CALLS_TO_RECORD = 8
_COUNTED_SIZES = 128
_PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Size)


class Unsteady(Lost):
    """A record for these sizes would not repay its making."""


class Arguments:
    """Those of one call."""

    def __init__(self, given: Any) -> None:
        self.given = given
        self.tensors: list[Tensor] = []
        # All of them that a record depends on, but their sizes.
        self.kind = self._kind_of(given)

    def _kind_of(self, value: Any) -> Any:
        kind, tensors = type(value), self.tensors
        if kind is Tensor or kind is nn.Parameter:
            if value.layout != torch.strided or value.is_nested:
                raise Lost(f"it takes a tensor of the layout {value.layout}")
            place = next((index for index, tensor in enumerate(tensors) if tensor is value), len(tensors))
            if place == len(tensors):
                tensors.append(value)
            return place, value.dtype, value.device, value.requires_grad, arrangement(value.shape, value.stride())
        if kind is tuple or kind is list:
            return kind, *map(self._kind_of, value)
        if kind is dict or kind is collections.OrderedDict:
            return kind, *[(key, self._kind_of(item)) for key, item in value.items()]
        if kind in _PLAIN_VALUES:
            return kind, value
        raise Lost(f"it takes a {kind.__name__}")

    def are_unchanged(self) -> bool:
        with contextlib.suppress(Lost):
            now = Arguments(self.given)
            return now.kind == self.kind and list(map(id, now.tensors)) == list(map(id, self.tensors))
        return False


@dataclass
class _Kind:
    # By the sizes of the inputs, or under `None` for all sizes.
    records: dict[Any, Record] = field(default_factory=dict)
    # The latest recording that other sizes can follow.
    template: tuple[Recorder, Record] | None = None
    # Why no record holds, once that is known.
    loss: str | None = None


class Records:
    def __init__(self, module: nn.Module, name: str, settings: Settings) -> None:
        self._module, self._name, self._settings = module, name, settings
        self._state: State | None = None
        self._changes = 0
        # How many recordings have served only some sizes, and how often each size has gone without a record since.
        self._sized_recordings = 0
        self._misses: collections.Counter[Any] = collections.Counter()
        self._process = os.getpid()
        # Whether any code but its own can reach the module's attributes and weights.
        self.is_exposed = bool(name)
        # What the last call did: its record, or why it ran the module's own Python.
        self.latest: Record | str | None = None

    def _current_state(self) -> State:
        """A new one, which has no records, if what they were made from has changed."""
        state = self._state
        if self._process != os.getpid():
            # Another thread of the parent may have held a lock of the engine when this process was forked.
            self._process = os.getpid()
            self._settings.layers.clear()
        elif state:
            is_exposed = self.is_exposed or bool(state.outside.tensors)
            holds = state.holds() if is_exposed else state.outside.holds()
            self._changes += not holds
            if is_exposed and not state.has_its_values():
                self._settings.layers.clear()
            elif holds:
                return state
        self._sized_recordings = 0
        self._state = state = State(self._module, self._name)
        return state

    def exposed_tensors(self) -> list[Tensor]:
        """The module's own tensors, if any other code could have made them want a gradient."""
        if not self.is_exposed:
            return []
        return self._state.own.tensors if self._state else list(self._module.parameters())

    def run(self, forward: Callable[[], Any], given: Any) -> Any:
        """Replays or records a call. It raises `Lost` before anything has run if the module's own Python has to."""
        if self._changes > _MOST_CHANGES:
            raise Lost(self.latest if isinstance(self.latest, str) else "its state changes between calls")
        state = self._current_state()
        if state.obstacle:
            raise Lost(state.obstacle)
        has_hook = nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks
        if has_hook and self._module._modules:
            raise Lost("all modules have a hook")
        arguments = Arguments(given)
        inputs = arguments.tensors
        modes = torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.get_default_dtype(), autocast()
        key = arguments.kind, modes
        if key not in state.kinds and len(state.kinds) >= _MOST_KINDS:
            raise Lost("its arguments keep changing")
        kind: _Kind = state.kinds.get(key) or _Kind()
        if kind.loss:
            raise Lost(kind.loss)
        sizes = tuple([(x.shape, x.stride()) for x in inputs])
        record = kind.records.get(sizes) or kind.records.get(None)
        # The parts of an unsteady module meet new sizes too, so each is recorded only to see if one record serves all.
        is_passing = THREAD.is_unsteady and self._sized_recordings > 0 and not self._settings.needs_records
        template = None if is_passing else kind.template
        try:
            if record:
                result = record.replay(inputs)
                self.latest, self._changes = record, 0
                return result
            if record := template and _followed(*template, forward, state, arguments):
                return self._replay_first(kind, sizes, record, inputs)
        except (Misfit, RuntimeError, ValueError, IndexError):
            # The model's own Python raises its own error, or recovers. It must not change an input a second time.
            if record and record.changes_inputs:
                raise
        if is_passing or not self._is_worth_recording((key, sizes)):
            # Following in vain costs more than the parts do.
            kind.template = None
            raise Unsteady("its sizes keep changing")
        return self._record(state.kinds.setdefault(key, kind), sizes, forward, state, arguments)

    def _is_worth_recording(self, call: Any) -> bool:
        """Counts a call that no record serves."""
        if self._settings.needs_records or self._sized_recordings < _FREE_RECORDINGS:
            return True
        if len(self._misses) > _COUNTED_SIZES:
            self._misses.clear()
        self._misses[call] += 1
        return self._misses[call] % _CALLS_TO_RECORD == 0

    def _record(self, kind: _Kind, sizes: Any, forward: Callable[[], Any], state: State, arguments: Arguments) -> Any:
        inputs = arguments.tensors
        recorder = Recorder(state, self._settings, inputs, self._name)
        result = recorder.watch(forward)
        try:
            record = self._conclude(recorder, state, result, arguments)
        except Lost as reason:
            self.latest = recorder.loss or f"{reason}, in {described(inspect.unwrap(self._module.forward))}"
            self.is_exposed = True
            kind.loss = None if recorder.may_pass else self.latest
            self._changes += recorder.may_pass
            return result
        is_general = not (recorder.draft.asks_sizes or recorder.originals or None in kind.records)
        self._sized_recordings += not is_general
        try:
            # A replay gives the first call the bits of all later ones.
            recorder.undo(inputs)
            result = self._replay_first(kind, None if is_general else sizes, record, inputs)
        except Misfit as reason:
            recorder.undo(inputs)
            kind.loss = str(reason)
            raise Lost(kind.loss) from None
        if not is_general and recorder.is_worth_following():
            kind.template = recorder, record
        return result

    def _replay_first(self, kind: _Kind, sizes: Any, record: Record, inputs: list[Tensor]) -> Any:
        result = record.replay(inputs)
        kind.records = dict([*kind.records.items(), (sizes, record)][-_KEPT_SIZES:])
        self.latest = record
        return result

    def _conclude(self, recorder: Recorder, state: State, returned: Any, arguments: Arguments) -> Record:
        """The record of a call that has ended. It raises `Lost` if a replay would lose something."""
        if recorder.loss:
            raise Lost(recorder.loss)
        result = recorder.flattened(returned)
        if odd := [leaf for leaf in result.leaves if not isinstance(leaf, (Value, *_PLAIN_VALUES))]:
            raise Lost(f"it returns a {type(odd[0]).__name__}")
        if not arguments.are_unchanged():
            raise Lost("it changes its arguments")
        if recorder.originals and recorder.has_shapes_from_values:
            raise Lost("it changes an input, and has shapes that follow from values")
        kept = {value.memory for value in recorder.inputs + result.values}
        alive = (value for tensor, value in recorder.values.values() if tensor() is not None)
        if any(value.memory.varies and value.memory not in kept for value in alive) or not state.holds():
            recorder.may_pass = True
            raise Lost("it changes its own state, or keeps a tensor")
        state.freeze(recorder.draft.origins)
        if self._settings.old_ranges:
            adopt(self._settings, recorder.calls)
        self.is_exposed |= any(value.memory.is_state for value in result.values)
        try:
            record = Record(recorder.draft, recorder.inputs, recorder.state, result, self._settings)
        except ValueError as error:
            raise Lost(f"the engine refuses {error}") from None
        record.changes_inputs = bool(recorder.originals)
        return record


def _followed(
    recorder: Recorder, record: Record, forward: Callable[[], Any], state: State, arguments: Arguments
) -> Record | None:
    """A record for the sizes of other arguments, unless the module takes another way with them."""
    follower, given = Follower(recorder, arguments.tensors), Snapshot()
    given.add(arguments.given)
    given.take()
    with contextlib.suppress(Strayed, Exception):
        result = follower.flattened(follower.watch(forward))
        is_same = follower.done == len(recorder.calls) and result.values == record.result.values
        if is_same and arguments.are_unchanged() and state.holds():
            return record.with_changes(follower.changed, follower.draft.changed, result)
    # The call is about to be made in earnest.
    for snapshot in state.own, state.outside, given:
        snapshot.restore()
    return None
