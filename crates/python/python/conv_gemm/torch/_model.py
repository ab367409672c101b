"""The module that stands in for a model."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from .. import _engine
from ._calibration import calibrate, on_a_new_thread
from ._copies import deep_copy, frozen_copy, storable_copy
from ._forward import Forward, reports
from ._replay import Settings
from ._state import WEIGHT_HOOKS, own_tensors

# The layout of what `torch.save` stores.
_VERSION = 2
# The side of the image that a model is tried on, if it is printed before its first call.
_TRIAL_SIDE = 64


def optimize(
    model: nn.Module,
    *,
    precision: str = "full",
    calibration: Iterable[Any] | None = None,
    tolerance: float = 0.1,
    keep_float: Iterable[str] = (),
) -> "Optimized":
    """A module that gives what the model does, with its layers on this engine. It is for inference.

    The model has to be in ``eval`` mode. It is copied, and left unchanged. With ``precision="fast"``, layers may
    multiply in 16-bit fixed point.

    With ``calibration`` the layers run in int8. Each of its batches is an input, a tuple or list of arguments, or a
    dict of keywords. Layers stay in floats until the outputs' error, over their standard deviation, is within
    ``tolerance``, and so do those of the modules that ``keep_float`` names.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model is a {type(model).__name__}: expected a torch.nn.Module")
    if name := next((name or "the model" for name, module in model.named_modules() if module.training), None):
        raise ValueError(f"{name} is in training mode: call model.eval() first")
    if precision not in ("full", "fast"):
        raise ValueError(f"precision {precision!r}: expected 'full' or 'fast'")
    if isinstance(calibration, Tensor | dict):
        raise TypeError(f"calibration is one {type(calibration).__name__}: expected a list of batches, such as [batch]")
    kept = [keep_float] if isinstance(keep_float, str) else list(keep_float)
    if unknown := set(kept) - {name for name, _ in model.named_modules(remove_duplicate=False)}:
        raise ValueError(f"keep_float: the model has no module {unknown.pop()!r}")
    if not tolerance >= 0:
        raise ValueError(f"tolerance {tolerance}: it must not be negative")
    settings = Settings(precision)
    if isinstance(model, Optimized):
        settings, model = dataclasses.replace(model._settings, precision=precision), model._model
    if calibration is not None:
        # Calibrating must not advance a model that has a state.
        scratch = Optimized(on_a_new_thread(frozen_copy, model), Settings(precision))
        settings = Settings(precision, calibrate(scratch, scratch._settings, calibration, tolerance, kept))
    return Optimized(on_a_new_thread(frozen_copy, model), settings)


def _models(name: str) -> Any:
    """A dict of `nn.Module` that is the model's own, so that the result has its parts, weights and checkpoints."""
    return property(lambda self: vars(self._expose())[name])


class Optimized(nn.Module):
    """What `optimize` gives. It has the model's attributes and methods too, and prints what runs where."""

    _modules, _parameters, _buffers = map(_models, ("_modules", "_parameters", "_buffers"))
    _model: nn.Module
    _settings: Settings

    def __init__(self, model: nn.Module, settings: Settings) -> None:
        vars(self).update(vars(nn.Module()), training=False, _model=model, _call=model.__call__, _settings=settings)
        self._convert()

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def _convert(self) -> None:
        """Gives each module a forward pass that knows its name. The outermost that can be recorded runs."""
        seen = set()

        def convert(module: nn.Module, name: str) -> bool:
            """Tells whether the module may hold a convolution."""
            if isinstance(module, Optimized | torch.jit.ScriptModule) or module in seen:
                return True
            seen.add(module)
            parts = [convert(part, f"{name}.{own}".lstrip(".")) for own, part in module.named_children()]
            convolves = not name or any(parts) or any(3 <= it.ndim <= 5 for it in own_tensors(module).values())
            if type(module).forward is not nn.Module.forward or "forward" in vars(module):
                vars(module)["forward"] = Forward(module, name, self._settings, convolves)
            return convolves

        convert(self._model, "")
        if self._model._forward_hooks or self._model._forward_pre_hooks:
            self._expose()

    def _expose(self) -> nn.Module:
        """The model, which is about to be handed out, and may be changed from now on."""
        if isinstance(forward := vars(self._model).get("forward"), Forward):
            forward.records.is_exposed = True
        return self._model

    def __repr__(self) -> str:
        lines = list(reports([self._model])) or self._trial_report() or ["it has not been called yet"]
        calibration = self._settings.calibration
        if calibration and calibration.error is not None:
            error = f"{calibration.error:.3f} of their standard deviation"
            lines.insert(0, f"on the calibration, the outputs' error is {error}")
        return "\n  ".join(["Optimized(", *lines]) + "\n)"

    def _trial_report(self) -> list[str]:
        """The report of a copy without hooks, on an image that suits its first convolution."""
        first = next((it for it in self._model.modules() if isinstance(it, nn.modules.conv._ConvNd)), None)
        trial = self.__deepcopy__({})
        for module in trial.modules():
            for hooks in module._forward_hooks, module._forward_pre_hooks:
                hooks.update({key: lambda *_: None for key in hooks if not isinstance(hooks[key], WEIGHT_HOOKS)})
        trial._settings.has_warned = True
        with (
            contextlib.suppress(Exception),
            warnings.catch_warnings(),
            torch.no_grad(),
            torch.random.fork_rng(devices=[]),
        ):
            assert first
            for _ in range(2):
                trial(first.weight.new_zeros(1, first.in_channels, *[_TRIAL_SIDE] * len(first.kernel_size)))
        return list(reports([trial._model]))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "_model" not in vars(self):
            raise AttributeError(name)
        value = self._model if name == "model" and not hasattr(self._model, name) else getattr(self._model, name)
        if not isinstance(value, bool | int | float | str | torch.dtype | torch.device):
            self._expose()
        return value

    def __setattr__(self, name: str, value: Any) -> None:
        # The compiler of PyTorch 2.4 gives an empty twin this module's `__dict__`.
        if name == "__dict__":
            object.__setattr__(self, name, value)
        elif name in vars(self) or name == "forward" or (name.startswith("_") and not hasattr(self._model, name)):
            vars(self)[name] = value
        else:
            setattr(self._expose(), name, value)

    def __delattr__(self, name: str) -> None:
        vars(self).pop(name) if name in vars(self) else delattr(self._expose(), name)

    def __getitem__(self, index: Any) -> Any:
        return self._expose()[index]  # type: ignore[index]

    def __len__(self) -> int:
        return len(self._model)  # type: ignore[arg-type]

    def __bool__(self) -> bool:
        return bool(self._model)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self._expose().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._expose()._load_from_state_dict(*args, **kwargs)

    def train(self, mode: bool = True) -> "Optimized":
        """It stays in ``eval`` mode, so that it can be a fixed part of a model that is trained."""
        if any(module.training for module in self._model.modules()):
            self._expose().eval()
        return self

    def _apply(self, *args: Any, **kwargs: Any) -> "Optimized":
        """This is behind ``to``, ``double`` and their like."""
        self._expose()._apply(*args, **kwargs)
        return self

    def __getstate__(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "version": _VERSION,
            "precision": settings.precision,
            "calibration": settings.calibration and settings.calibration.to_bytes(),
            "ranges": settings.old_ranges,
            "model": storable_copy(self._model),
            "hooks": self._hooks(),
        }

    def __deepcopy__(self, memo: dict[int, Any]) -> "Optimized":
        twin = Optimized(deep_copy(self._model, memo), dataclasses.replace(self._settings))
        vars(twin).update(self._hooks())
        return twin

    def _hooks(self) -> dict[str, Any]:
        """The hooks on this module itself."""
        return {name: hooks.copy() for name, hooks in vars(self).items() if name.startswith("_forward_")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        if state["version"] > _VERSION:
            raise ValueError("the model was saved by a later release of conv_gemm")
        is_calibrated = state.get("calibration") or state["ranges"]
        calibration = _engine.Calibration(state.get("calibration")) if is_calibrated else None
        settings = Settings(state.get("precision", "full"), calibration, state["ranges"])
        # Tensors from a file cannot share their memory with a watch on it, and their copies can.
        Optimized.__init__(self, on_a_new_thread(frozen_copy, state["model"]), settings)
        vars(self).update(state.get("hooks", {}))

    def __prepare_scriptable__(self) -> None:
        raise RuntimeError("TorchScript cannot hold this engine's layers: script the original model")
