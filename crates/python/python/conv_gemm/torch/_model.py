"""The module that stands in for a model."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import nn

from ._copies import deep_copy, frozen_copy, own_tensors
from ._forward import Forward
from ._ranges import Ranges

# The layout of what `torch.save` stores.
_VERSION = 1


def optimize(model: nn.Module, *, calibration: Iterable[Any] | None = None) -> "Optimized":
    """A module that gives what the model does, with its convolutions on this engine. It is for inference.

    The model has to be in ``eval`` mode. It is copied, and left unchanged.

    With ``calibration`` the layers run in int8, on the ranges of values that those batches give. Each is an input, or a
    tuple of arguments.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}: expected a torch.nn.Module")
    if name := next((name or "the model" for name, module in model.named_modules() if module.training), None):
        raise ValueError(f"{name} is in training mode: call model.eval() first")
    copy, ranges = frozen_copy(model), Ranges()
    if calibration is not None:
        if isinstance(calibration, torch.Tensor):
            raise TypeError("calibration is one tensor: expected a list of batches, such as [batch]")
        # Calibrating must not advance a model that has a state.
        observed = Optimized(frozen_copy(copy), ranges)
        with ranges.observing(), torch.no_grad():
            for batch in calibration:
                observed(*batch) if isinstance(batch, tuple) else observed(batch)
        if not ranges.seen:
            raise ValueError("calibration reached no layer: it needs at least one batch, and a model in float32")
    return Optimized(copy, ranges)


class Optimized(nn.Module):
    """What `optimize` gives. It has the model's attributes and methods too, and prints what runs where."""

    def __init__(self, model: nn.Module, ranges: Ranges) -> None:
        super().__init__()
        self.training = False
        self._ranges = ranges
        self.add_module("model", model)
        self._convert()

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._model(*args, **kwargs)

    @property
    def _model(self) -> nn.Module:
        model = self._modules["model"]
        assert model is not None
        return model

    def _convert(self) -> None:
        """Gives each module that may hold a convolution a forward pass of its own. The outermost that traces runs."""
        self._forwards = {
            module: Forward(module, name, self._ranges)
            for name, module in self._model.named_modules()
            if not name or any(3 <= tensor.ndim <= 5 for part in module.modules() for tensor in own_tensors(part))
        }
        for forward in self._forwards.values():
            forward.install()
        # Tracing now keeps it out of the first call.
        list(self._report(self._model))

    def _report(self, module: nn.Module) -> Iterator[str]:
        if forward := self._forwards.get(module):
            lines, is_whole = forward.report()
            yield from lines
            for child in () if is_whole else module.children():
                yield from self._report(child)

    def _watch(self) -> None:
        """The model is about to be handed out, and may be changed."""
        self._forwards[self._model].is_watched = True

    def __repr__(self) -> str:
        return "\n  ".join(["Optimized(", *self._report(self._model)]) + "\n)"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or "_forwards" not in vars(self):
            return super().__getattr__(name)
        value = self._model if name == "model" and not hasattr(self._model, name) else getattr(self._model, name)
        if not isinstance(value, bool | int | float | str | tuple | torch.dtype | torch.device):
            self._watch()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("_") or name == "training" or "_forwards" not in vars(self):
            return super().__setattr__(name, value)
        self._watch()
        setattr(self._model, name, value)

    def named_modules(self, *args: Any, **kwargs: Any) -> Any:
        """This is behind ``modules`` and ``parameters`` too."""
        self._watch()
        return super().named_modules(*args, **kwargs)

    def named_children(self) -> Any:
        self._watch()
        return super().named_children()

    def train(self, mode: bool = True) -> "Optimized":
        """It stays in ``eval`` mode, so that it can be a fixed part of a model that is trained."""
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Optimized":
        """This is behind ``to``, ``double`` and their like."""
        nn.Module._apply(self, *args, **kwargs)
        self._convert()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._watch()
        nn.Module._load_from_state_dict(self, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return {"version": _VERSION, "model": self._model, "ranges": self._ranges.seen}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimized":
        return Optimized(deep_copy(self._model, memo), self._ranges)

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError("the model was saved by a later release of conv_gemm")
        Optimized.__init__(self, state["model"], Ranges(state["ranges"]))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("TorchScript cannot hold this engine's layers: script the original model")
