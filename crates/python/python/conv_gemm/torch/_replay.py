"""Runs a record, under what its model and its thread are in the middle of."""

import contextlib
import ctypes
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
    recorder: Any = None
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
    layers: _engine.Layers = field(init=False, default_factory=_engine.Layers)

    @property
    def needs_records(self) -> bool:
        """Part by part, linear layers and a module's own convolutions would leave int8."""
        return bool(self.calibration or self.observations)


class Record(NamedTuple):
    steps: _engine.Record
    # The containers that the module returns its tensors in.
    structure: pytree.TreeSpec

    def replay(self, inputs: list[Tensor], settings: Settings) -> Any:
        leaves, THREAD.is_unfamiliar = self.steps.replay(inputs, settings, POOL, bool(THREAD.is_unfamiliar))
        if THREAD.is_unfamiliar and settings.calibration and not settings.has_warned:
            settings.has_warned = True
            warnings.warn("an input is unlike the calibration, and so runs in floats", RuntimeWarning, stacklevel=2)
        return pytree.tree_unflatten(leaves, self.structure)
