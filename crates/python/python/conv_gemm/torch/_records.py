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
from torch.utils import _pytree as pytree

from .._engine import Arguments, Lost, Misfit
from ._old_ranges import adopt
from ._recorder import Recorder, Strayed, autocast
from ._replay import THREAD, Record, Settings
from ._state import Snapshot, State, described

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


@dataclass
class _Kind:
    # By the sizes of the inputs, or under `None` for all sizes.
    records: dict[Any, Record] = field(default_factory=dict)
    # The records that other sizes can follow, one for each way through the module, from the latest that served.
    guides: list[Record] = field(default_factory=list)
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
        try:
            if record:
                result = record.replay(inputs, self._settings)
                self.latest, self._changes = record, 0
                return result
            for guide in () if is_passing else kind.guides:
                if record := self._follow(guide, forward, state, arguments):
                    kind.guides = sorted(kind.guides, key=lambda other: other is not guide)
                    return self._replay_first(kind, sizes, record, inputs)
        except (Misfit, RuntimeError, ValueError, IndexError):
            # The model's own Python raises its own error, or recovers. It must not change an input a second time.
            if record and record.steps.changes_inputs:
                raise
        if is_passing or not self._is_worth_recording((key, sizes)):
            # Following in vain costs more than the parts do.
            kind.guides = []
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
        recorder = Recorder(state, self._settings, inputs, self._name, guide=None)
        result = recorder.watch(forward)
        try:
            record = self._conclude(recorder, state, result, arguments)
        except Lost as reason:
            self.latest = recorder.loss or f"{reason}, in {described(inspect.unwrap(self._module.forward))}"
            self.is_exposed = True
            kind.loss = None if recorder.may_pass else self.latest
            self._changes += recorder.may_pass
            return result
        is_general = not (recorder.tape.asks_sizes or record.steps.changes_inputs or None in kind.records)
        self._sized_recordings += not is_general
        try:
            # A replay gives the first call the bits of all later ones.
            recorder.tape.undo()
            result = self._replay_first(kind, None if is_general else sizes, record, inputs)
        except Misfit as reason:
            recorder.tape.undo()
            kind.loss = str(reason)
            raise Lost(kind.loss) from None
        is_worth_following = record.steps.is_cheap_to_follow or self._settings.needs_records
        if not is_general and record.steps.can_guide and is_worth_following:
            kind.guides = [record, *kind.guides][:_FREE_RECORDINGS]
        return result

    def _follow(self, guide: Record, forward: Callable[[], Any], state: State, arguments: Arguments) -> Record | None:
        """A record for the sizes of other arguments, unless the module takes another way with them."""
        recorder = Recorder(state, self._settings, arguments.tensors, self._name, guide)
        given = Snapshot()
        given.add(arguments.given)
        given.take()
        with contextlib.suppress(Strayed, Exception):
            return self._conclude(recorder, state, recorder.watch(forward), arguments)
        # The call is about to be made in earnest.
        for snapshot in state.own, state.outside, given:
            snapshot.restore()
        return None

    def _replay_first(self, kind: _Kind, sizes: Any, record: Record, inputs: list[Tensor]) -> Any:
        result = record.replay(inputs, self._settings)
        kind.records = dict([*kind.records.items(), (sizes, record)][-_KEPT_SIZES:])
        self.latest = record
        return result

    def _conclude(self, recorder: Recorder, state: State, returned: Any, arguments: Arguments) -> Record:
        """The record of a call that has ended. It raises `Lost` if a replay would lose something."""
        if recorder.loss:
            raise Lost(recorder.loss)
        leaves, structure = pytree.tree_flatten(returned)
        if odd := [leaf for leaf in leaves if not isinstance(leaf, (Tensor, *_PLAIN_VALUES))]:
            raise Lost(f"it returns a {type(odd[0]).__name__}")
        if not arguments.are_unchanged():
            raise Lost("it changes its arguments")
        tape, settings = recorder.tape, self._settings
        if tape.has_kept_a_tensor(leaves) or not state.holds():
            recorder.may_pass = True
            raise Lost("it changes its own state, or keeps a tensor")
        state.freeze(tape.origins)
        if settings.old_ranges and not recorder.is_following:
            adopt(settings, tape.summaries())
        steps = tape.finish(leaves, "fast" if autocast() else settings.precision)
        self.is_exposed |= steps.gives_state
        return Record(steps, structure)
