"""Runs a record: its stretches as networks of the engine, and its other calls in PyTorch."""

import contextlib
import copy
import ctypes
import functools
import threading
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from .. import _engine
from ._draft import Draft, Node, Stretch, is_channels_last
from ._values import Call, Order, Result, Value, arrangement, dense_copy, dense_strides, order_of
from ._weights import Layers

_KEPT_SHAPES = 64


def _torch_pool() -> _engine.TorchPool | None:
    """PyTorch's threads, which it lends since 2.10. Opening its library again only finds the one that is loaded."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        library = ctypes.CDLL(str(path)) if path.suffix in (".so", ".dylib", ".dll") else None
        if library and hasattr(library, "torch_parallel_for"):
            functions = library.torch_parallel_for, library.torch_get_num_threads
            return _engine.TorchPool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return None


POOL = _torch_pool()


class _Thread(threading.local):
    """What a thread is in the middle of."""

    watcher: Any = None
    is_intercepting = False
    # Whether a module runs part by part because its sizes keep changing.
    is_unsteady = False
    # `None` outside a call. Within one, whether a network has found its input unlike the calibration.
    is_unfamiliar: bool | None = None

    @contextlib.contextmanager
    def having(self, name: str, value: Any) -> Iterator[None]:
        outer = getattr(self, name)
        setattr(self, name, value)
        try:
            yield
        finally:
            setattr(self, name, outer)


THREAD = _Thread()


class Misfit(Exception):
    """The tensors are not what the record was made for."""


@dataclass(eq=False)
class Settings:
    """What all records of a model share."""

    precision: str
    calibration: _engine.Calibration | None = None
    # The ranges of a model that was stored in version 1 of the format.
    old_ranges: dict[str, Any] = field(default_factory=dict)
    # The rest is not copied. There are observations while a calibration looks at the layers.
    observations: _engine.Observations | None = field(init=False, default=None)
    has_warned: bool = field(init=False, default=False)
    layers: Layers = field(init=False, default_factory=dict)

    @property
    def needs_records(self) -> bool:
        """Part by part, linear layers and a module's own convolutions would leave int8."""
        return bool(self.calibration or self.observations)


class _Port(NamedTuple):
    """An input or an output of a network."""

    value: Value
    node: int
    channels_last: bool
    # The axes of the tensor, in the order that the network has them in.
    order: Order

    @staticmethod
    def of(value: Value, node: int, axes: tuple[int, ...]) -> "_Port":
        last = is_channels_last(value, axes)
        return _Port(value, node, last, (0, *axes[1:], axes[0]) if last else (0, *axes))


class _Network:
    def __init__(self, stretch: Stretch, needed: set[Value], settings: Settings) -> None:
        self._settings = settings
        self._real = torch.float64 if stretch.in_f64 else torch.float32
        self._inputs = [_Port.of(value, handle.node, axes) for (value, axes), handle in stretch.inputs.items()]
        self._outputs = [_Port.of(value, *handle) for value, handle in stretch.results.items() if value in needed]
        self.operands = [port.value for port in self._inputs]
        self.results = [port.value for port in self._outputs]
        self._precision = "fast" if torch.is_autocast_enabled("cpu") else settings.precision
        self._unit_axes: bytes | None = None
        self.stretch = stretch
        self.build({})

    def build(self, changed: dict[int, Node]) -> "_Network":
        nodes = [changed.get(node.place, node) for node in self.stretch.nodes]
        self._in_floats = _engine.Network(nodes, self._outputs, self.stretch.in_f64, self._precision, POOL)
        # The network of the calibration before keeps alive what the next would pack again.
        self._calibrated = functools.lru_cache(2)(self._in_floats.with_calibration)
        # The shapes for the network and those of its outputs, by the shapes and strides of the inputs.
        self._shapes: dict[Any, tuple[list[list[int]], list[Any]]] = {}
        return self

    def engine(self) -> _engine.Network:
        calibration = self._settings.calibration
        return self._calibrated(calibration) if calibration else self._in_floats

    def _plan(self, inputs: list[Tensor]) -> tuple[list[list[int]], list[Any]]:
        for port, x in zip(self._inputs, inputs, strict=True):
            if arrangement(x.shape, x.stride())[:2] != arrangement(port.value.shape, port.value.strides)[:2]:
                raise Misfit("the strides of a tensor have changed")
        shapes = [[x.shape[axis] for axis in port.order] for port, x in zip(self._inputs, inputs, strict=True)]
        try:
            output_shapes, unit_axes = self.engine().plan(shapes)
        except ValueError as error:
            raise Misfit(f"the engine refuses {error}") from None
        # PyTorch lays out a result by which axes have size 1. The first run has the sizes of the record.
        self._unit_axes = self._unit_axes or unit_axes
        if unit_axes != self._unit_axes:
            raise Misfit("other axes have size 1")
        outputs = []
        for port, sizes in zip(self._outputs, output_shapes, strict=True):
            shape = [sizes[port.order.index(axis)] for axis in range(len(sizes))]
            own = dense_strides(shape, port.order)
            wanted = dense_strides(shape, order_of(port.value.shape, port.value.strides))
            is_same = all(size == 1 or first == second for size, first, second in zip(shape, own, wanted, strict=True))
            is_ready = is_same and port.value.dtype == self._real
            outputs.append((shape, wanted, None) if is_ready else (shape, own, wanted))
        return shapes, outputs

    def _dense(self, port: _Port, x: Tensor) -> Tensor:
        x = x.permute(port.order)
        if x.dtype != self._real or not x.is_contiguous() or x.is_neg() or x.data_ptr() % x.itemsize:
            return dense_copy(x, self._real)
        return x

    def run(self, tensors: dict[Value, Tensor]) -> None:
        inputs = [tensors[value] for value in self.operands]
        key = tuple([(x.shape, x.stride()) for x in inputs])
        if not (planned := self._shapes.get(key)):
            planned = self._plan(inputs)
            self._shapes = {**self._shapes, key: planned} if len(self._shapes) < _KEPT_SHAPES else {key: planned}
        shapes, layouts = planned
        inputs = list(map(self._dense, self._inputs, inputs))
        outputs = [torch.empty_strided(shape, strides, dtype=self._real, device="cpu") for shape, strides, _ in layouts]
        addresses = [x.data_ptr() for x in inputs], [y.data_ptr() for y in outputs]
        settings = self._settings
        if (self._in_floats if THREAD.is_unfamiliar else self.engine()).run(shapes, addresses, settings.observations):
            THREAD.is_unfamiliar = True
            if not settings.has_warned:
                settings.has_warned = True
                warnings.warn("an input is unlike the calibration, and so runs in floats", RuntimeWarning, stacklevel=2)
        for value, y, (shape, _, wanted) in zip(self.results, outputs, layouts, strict=True):
            if wanted:
                y = y.new_empty_strided(shape, wanted, dtype=value.dtype).copy_(y)
            tensors[value] = y


class Record:
    # A replay that has changed an input cannot be made again.
    changes_inputs = False

    def __init__(
        self, draft: Draft, inputs: list[Value], state: dict[Value, Tensor], result: Result, settings: Settings
    ) -> None:
        draft.close()
        self._inputs, self.result, self._left = inputs, result, draft.left
        # Each step, with the values that no later one reads. They are found from the last to the first.
        self._steps: list[tuple[Call | _Network, list[Value]]] = []
        needed = set(result.values)
        memories = {value.memory for value in needed}
        for step in reversed(draft.steps):
            runner: Call | _Network
            if isinstance(step, Stretch):
                if needed.isdisjoint(step.results):
                    continue
                runner = _Network(step, needed, settings)
            else:
                # A call on the inputs runs in any case: it may change them, or raise an error.
                is_kept = step.varies and not step.reader
                if not (is_kept or not needed.isdisjoint(step.results) or not memories.isdisjoint(step.written)):
                    continue
                runner = step
            self._steps.insert(0, (runner, list({*runner.operands, *runner.results} - needed)))
            needed.update(runner.operands)
            memories.update(value.memory for value in runner.operands)
        self._state = {value: tensor for value, tensor in state.items() if value in needed}

    def with_changes(self, calls: dict[Call, Call], nodes: dict[Stretch, dict[int, Node]], result: Result) -> "Record":
        """The same with other options for some calls and nodes, and other numbers in its result."""

        def changed(step: Call | _Network) -> Call | _Network:
            if isinstance(step, Call):
                return calls.get(step, step)
            return copy.copy(step).build(nodes[step.stretch]) if step.stretch in nodes else step

        twin = copy.copy(self)
        twin._steps = [(changed(step), finished) for step, finished in self._steps]
        twin.result = result
        return twin

    def replay(self, inputs: list[Tensor]) -> Any:
        tensors = self._state.copy()
        tensors.update(zip(self._inputs, inputs, strict=True))
        for step, finished in self._steps:
            step.run(tensors)
            for value in finished:
                del tensors[value]
        leaves = [tensors[leaf] if isinstance(leaf, Value) else leaf for leaf in self.result.leaves]
        return pytree.tree_unflatten(leaves, self.result.structure)

    def report(self) -> list[str]:
        networks = [step for step, _ in self._steps if isinstance(step, _Network)]
        layers = sum(node.operator in ("conv", "linear") for network in networks for node in network.stretch.nodes)
        calls = len(networks)
        head = f"{layers} layer{'s' * (layers != 1)} in {calls} call{'s' * (calls != 1)} of the engine"
        lines = [line for network in networks for line in str(network.engine()).splitlines()]
        return [head, *lines, *dict.fromkeys(self._left)]
