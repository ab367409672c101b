"""Lays the tensors of a chain out in memory, for inputs of given shapes."""

import ctypes
import math
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.fx import Node

from .. import _engine
from .._arrays import Array
from ._fusion import Gating, Join, Step
from ._layers import Form, Layer
from ._ranges import Quantization

# A thread keeps no larger buffer for its next call.
_KEPT_BUFFER_BYTES = 256 << 20
_CACHE_LINE = 64


def _torch_pool() -> _engine.TorchPool | None:
    """PyTorch's threads, which it lends since 2.10. Opening its library again only finds the one that is loaded."""
    for path in (Path(torch.__file__).parent / "lib").glob("*torch_cpu.*"):
        if path.suffix in (".so", ".dylib", ".dll") and hasattr(
            library := ctypes.CDLL(str(path)), "torch_parallel_for"
        ):
            functions = library.torch_parallel_for, library.torch_get_num_threads
            return _engine.TorchPool(*(ctypes.cast(function, ctypes.c_void_p).value or 0 for function in functions))
    return None


POOL = _torch_pool()
_thread = threading.local()


class Misfit(ValueError):
    """The inputs are not what the chain was made for, as when a residual broadcasts."""


class Bytes(NamedTuple):
    """The layers that run in int8, and what each value is as bytes."""

    layers: set[Layer]
    scales: dict[Node, Quantization]


@dataclass(eq=False)
class _Storage:
    """A tensor without gaps."""

    batch: int
    channels: int
    size: list[int]
    dtype: torch.dtype
    quantization: Quantization | None = None
    # The values that fill it, if it is that of a join.
    parts: list[Node] = field(default_factory=list)
    array: int | None = None

    def bytes(self) -> int:
        return self.batch * self.channels * math.prod(self.size) * self.dtype.itemsize


@dataclass(eq=False)
class _Value:
    """Some channels of a storage."""

    storage: _Storage
    channels: int
    first: int = 0

    @staticmethod
    def whole(storage: _Storage) -> "_Value":
        return _Value(storage, storage.channels)


class _Run(NamedTuple):
    work: Any
    input: _Value
    output: _Value
    residual: _Value | None = None

    def storages(self) -> list[_Storage]:
        return [value.storage for value in (self.input, self.residual, self.output) if value]


class _Mean(NamedTuple):
    averaged_pixels: int


class _Gate(NamedTuple):
    gated_pixels: int


class _Place(NamedTuple):
    array: int | None
    bytes: int
    first: int
    channels: int


class Program:
    """It holds no plan, so each layer decides which of its packings stay."""

    def __init__(
        self,
        steps: list[Step],
        inputs: dict[Node, Tensor],
        outputs: list[Node],
        layout: str,
        quantization: Bytes | None,
    ) -> None:
        self._rank, self._layout, self._quantization = steps[0].rank, layout, quantization
        # The values that are never bytes.
        in_bytes = quantization.layers if quantization else set()
        in_floats = [step for step in steps if isinstance(step, Layer) and step.convolution and step not in in_bytes]
        gated = {node for step in steps if isinstance(step, Gating) for node in step.operands + step.nodes}
        self._floats = {*outputs, *gated, *(node for layer in in_floats for node in layer.operands)}
        self._floats.update(
            part for step in steps if isinstance(step, Join) and step.nodes[0] in self._floats for part in step.operands
        )
        first = next(iter(inputs.values()))
        self._dtype = first.dtype
        self._values = {
            node: _Value.whole(self._storage_of(x, first, index)) for index, (node, x) in enumerate(inputs.items())
        }
        self._converted: dict[Node, _Value] = {}
        self._runs: list[_Run] = []
        # These cannot be part of a wider tensor.
        self._whole = {*inputs, *outputs, *gated, *(step.residual for step in steps if isinstance(step, Layer))}
        for step in steps:
            self._values[step.nodes[-1]] = self._step(step)

        # The order of the axes in memory, and the way back.
        rank = self._rank
        self._order = (0, *range(2, rank), 1) if rank and layout == "nhwc" else None
        self._results = []
        for index, storage in enumerate((self._values[node].storage for node in outputs), len(inputs)):
            storage.array = index
            shape = (storage.batch, storage.channels, *storage.size) if rank else (*first.shape[:-1], storage.channels)
            order = (math.prod(storage.size) > 1 and self._order) or range(len(shape))
            strides = [
                math.prod(shape[later] for later in order[order.index(axis) + 1 :]) for axis in range(len(shape))
            ]
            self._results.append((shape, strides))
        self._buffer_bytes = self._share_buffers(len(inputs) + len(outputs))
        self._chain = _engine.Chain([_placed(run) for run in self._runs], len(inputs), POOL)
        del self._runs, self._values, self._converted, self._whole

    def run(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        order = self._order
        arrays = [_bytes((x.permute(order) if order else x).contiguous()) for x in inputs]
        outputs = [
            torch.empty_strided(shape, strides, dtype=self._dtype, device="cpu") for shape, strides in self._results
        ]
        # A signal's handler may run a model meanwhile, which then finds no buffers to share.
        kept = vars(_thread).pop("buffers", {})
        try:
            self._chain.run([*arrays, *map(_bytes, outputs), *_buffers(kept, self._buffer_bytes)])
        finally:
            _thread.buffers = kept
        return outputs

    def _storage_of(self, x: Tensor, first: Tensor, array: int) -> _Storage:
        fits = x.ndim == self._rank if self._rank else x.ndim > 0 and x.shape[:-1] == first.shape[:-1]
        if not fits or x.dtype != first.dtype or not x.numel():
            raise Misfit
        if self._rank:
            return _Storage(x.shape[0], x.shape[1], list(x.shape[2:]), x.dtype, array=array)
        return _Storage(1, x.shape[-1], [math.prod(x.shape[:-1])], x.dtype, array=array)

    def _new(self, node: Node, like: _Storage, channels: int, size: list[int], as_bytes: bool) -> _Value:
        quantization = self._quantization.scales[node] if as_bytes and self._quantization else None
        return _Value.whole(
            _Storage(like.batch, channels, size, torch.uint8 if quantization else self._dtype, quantization)
        )

    def _as(self, node: Node, as_bytes: bool) -> _Value:
        """A value as bytes or as floats, which is converted if it has to be."""
        value = self._values[node]
        storage = value.storage
        if bool(storage.quantization) == as_bytes:
            return value
        if node not in self._converted:
            self._converted[node] = result = self._new(node, storage, value.channels, storage.size, as_bytes)
            if as_bytes:
                self._runs.append(_Run(result.storage.quantization, value, result))
            else:
                self._copy(node, value, result)
        return self._converted[node]

    def _work(self, layer: Layer, x: _Value, output: Quantization | None, residual: _Value | None = None) -> Any:
        storage = x.storage
        form = Form(storage.dtype, self._layout, x.channels, storage.quantization, output)
        return layer.built(form._replace(residual=residual.storage.quantization if residual else None)), storage.size

    def _copy(self, node: Node, x: _Value, y: _Value) -> None:
        self._runs.append(_Run(self._work(Layer(node, self._rank), x, y.storage.quantization), x, y))

    def _step(self, step: Step) -> _Value:
        if isinstance(step, Layer):
            return self._layer(step)
        return self._join(step) if isinstance(step, Join) else self._gating(step)

    def _gating(self, gating: Gating) -> _Value:
        image, *gate = (self._as(node, False) for node in gating.operands)
        batch, channels, size = _shape(image)
        pixel = [1] * len(size)
        if self._dtype != torch.float32 or (gate and _shape(gate[0]) != (batch, channels, pixel)):
            raise Misfit
        y = self._new(gating.nodes[0], image.storage, channels, size if gate else pixel, False)
        # As a residual, the image is overwritten if nothing reads it later.
        pixels = math.prod(size)
        self._runs.append(_Run(_Gate(pixels), gate[0], y, image) if gate else _Run(_Mean(pixels), image, y))
        return y

    def _layer(self, layer: Layer) -> _Value:
        node, x = layer.nodes[-1], self._values[layer.input]
        if not layer.accepts(self._dtype, x.channels):
            raise Misfit
        # Work without weights is not worth quantizing floats for.
        takes_bytes = bool(
            self._quantization and (layer in self._quantization.layers if layer.convolution else x.storage.quantization)
        )
        gives_bytes = takes_bytes and node not in self._floats
        x = self._as(layer.input, takes_bytes)
        residual = self._as(layer.residual, gives_bytes) if layer.residual else None
        y = self._new(node, x.storage, (layer.channels() or (0, x.channels))[1], [], gives_bytes)
        work = self._work(layer, x, y.storage.quantization, residual)
        y.storage.size = work[0].plan(x.storage.size).output_size
        if residual and _shape(residual) != _shape(y):
            raise Misfit
        self._runs.append(_Run(work, x, y, residual))
        return y

    def _join(self, join: Join) -> _Value:
        node, nodes = join.nodes[0], join.operands
        as_bytes = bool(self._quantization) and node not in self._floats
        parts = [self._as(part, True) if as_bytes else self._values[part] for part in nodes]
        if any(_shape(part)[::2] != _shape(parts[0])[::2] for part in parts):
            raise Misfit
        storage = self._new(node, parts[0].storage, 0, parts[0].storage.size, as_bytes).storage
        # A dense block adds to what it has joined before, which can stay where it is.
        for earlier, value in () if self._quantization else self._values.items():
            held = value.storage.parts
            if held and earlier not in self._whole and value.channels == value.storage.channels:
                count = 1 if nodes[0] is earlier else len(held) if nodes[: len(held)] == held else 0
                is_free = all(
                    other not in self._whole for other, it in self._values.items() if it.storage is value.storage
                )
                if count and is_free and all(part.storage is not value.storage for part in parts[count:]):
                    storage, nodes, parts = value.storage, nodes[count:], parts[count:]
                    break
        for source, part in zip(nodes, parts, strict=True):
            place = _Value(storage, part.channels, storage.channels)
            storage.channels += part.channels
            storage.parts.append(source)
            if join.operands.count(source) == 1 and self._may_move(source, storage):
                part.storage, part.first = storage, place.first
            else:
                self._copy(source, part, place)
        return _Value.whole(storage)

    def _may_move(self, node: Node, storage: _Storage) -> bool:
        """Whether its layer can write straight into a join. No layer may read the tensor that it writes."""
        own = self._values[node].storage
        clashes = any({own, storage} <= set(run.storages()) for run in self._runs)
        return not (self._quantization or node in self._whole or own.parts or clashes)

    def _share_buffers(self, first: int) -> list[int]:
        """Gives every storage an array, and tells the sizes of those that it adds."""
        last_uses = {storage: run for run in self._runs for storage in run.storages() if storage.array is None}
        sizes: dict[int, int] = {}
        free: list[int] = []
        for run in self._runs:
            output = run.output.storage
            ended = [storage for storage in dict.fromkeys(run.storages()) if last_uses.get(storage) is run]
            if output.array is None:
                residual = run.residual and run.residual.storage
                if residual in ended and residual is not run.input.storage and residual and not output.parts:
                    # Adding in place touches half the memory.
                    output.array = residual.array
                    ended.remove(residual)
                else:
                    # The one that was freed last is still in the cache.
                    output.array = free.pop() if free else first + len(sizes)
                assert output.array is not None
                sizes[output.array] = max(sizes.get(output.array, 0), output.bytes())
            free += [storage.array for storage in ended if storage.array is not None]
        return list(sizes.values())


def _shape(value: _Value) -> tuple[int, int, list[int]]:
    return value.storage.batch, value.channels, value.storage.size


def _placed(run: _Run) -> Any:
    places = (it and _Place(it.storage.array, it.storage.bytes(), it.first, it.storage.channels) for it in run[1:])
    return _Run(run.work, *places)  # type: ignore[arg-type]


def _bytes(dense: Tensor) -> Array:
    return dense.detach().as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy()


def _buffers(kept: dict[int, Array], sizes: list[int]) -> list[Array]:
    """Memory that all chains of a thread share."""
    buffers = []
    for index, size in enumerate(sizes):
        buffer = kept.get(index)
        if buffer is None or len(buffer) < size:
            room = np.empty(size + _CACHE_LINE, np.uint8)
            buffer = room[-room.ctypes.data % _CACHE_LINE :][:size]
            if size <= _KEPT_BUFFER_BYTES:
                kept[index] = buffer
        buffers.append(buffer)
    return buffers
