"""Runs a model on its calibration, for the engine to choose each layer's type."""

from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from .. import _engine
from ._replay import Settings

T = TypeVar("T")

# The harm of a single layer is measured on the first batches that have this many images together.
_FEW_IMAGES = 4


def on_a_new_thread(function: Callable[..., T], *args: Any) -> T:
    """OpenMP hangs in a process that is forked from a thread which has used it. So the caller's thread must not."""
    with ThreadPoolExecutor(1) as executor:
        return executor.submit(function, *args).result()


def calibrate(
    model: nn.Module, settings: Settings, batches: Iterable[Any], tolerance: float, keep_float: list[str]
) -> _engine.Calibration:
    """`model` is a scratch copy that runs under `settings`."""

    def run(batch: Any) -> list[Tensor]:
        # A model may change its input, and one that draws random numbers must draw the same each time.
        batch = pytree.tree_map_only(Tensor, Tensor.clone, dict(batch) if isinstance(batch, Mapping) else batch)
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            if isinstance(batch, dict):
                result = model(**batch)
            else:
                result = model(*batch) if isinstance(batch, tuple | list) else model(batch)
        outputs = (leaf for leaf in pytree.tree_leaves(result) if isinstance(leaf, Tensor) and leaf.is_floating_point())
        return [y.to(torch.float32, copy=True, memory_format=torch.contiguous_format) for y in outputs]

    def measure(calibration: _engine.Calibration, few_are_enough: bool) -> float:
        settings.calibration, deviation, images = calibration, _engine.Deviation(), 0
        for batch, wanted in zip(batches, right, strict=True):
            outputs = on_a_new_thread(run, batch)
            if [y.shape for y in outputs] != [y.shape for y in wanted]:
                return float("inf")
            for index, (y, z) in enumerate(zip(outputs, wanted, strict=True)):
                deviation.add(index, y.numpy(), z.numpy())
            images += max((len(y) for y in wanted if y.ndim), default=1)
            if few_are_enough and images >= _FEW_IMAGES:
                break
        return deviation.worst()

    batches, settings.has_warned = list(batches), True
    # The first calls find out which modules keep their Python, and run some layers in PyTorch meanwhile.
    for batch in batches[:1] * 2:
        on_a_new_thread(run, batch)
    right = [on_a_new_thread(run, batch) for batch in batches]
    settings.observations = observations = _engine.Observations()
    for batch in batches:
        on_a_new_thread(run, batch)
    settings.observations = None
    if not (layers := observations.layers()):
        raise ValueError("calibration reached no layer: it needs at least one batch, and a model not in float64")
    prefixes = tuple(f"{name}.".lstrip(".") for name in keep_float)
    return observations.choose(tolerance, [layer for layer in layers if layer.startswith(prefixes)], measure)
