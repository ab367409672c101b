"""What takes the place of a module's `forward`: its records, or else the original, whose parts have records in turn."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from .._engine import Arguments, Frozen, Lost
from ._recorder import CONVOLUTIONS, aside, is_transformed, name_of
from ._records import Records, Unsteady
from ._replay import THREAD, Settings

# So many weights of one kind are remembered for a module that keeps its Python.
_MOST_WEIGHTS = 64

# Not every release of PyTorch has it.
_is_tracing = getattr(torch.jit, "is_tracing", bool)


def _is_exporting() -> bool:
    if hasattr(torch.compiler, "is_exporting"):
        return torch.compiler.is_exporting()
    return torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling()


class _NoGradient(torch.autograd.Function):
    """Ties an output to tensors that want a gradient, so that asking for it is an error and not a silent zero."""

    @staticmethod
    def forward(context: Any, outputs: list[Tensor], *sources: Tensor) -> Tensor:
        return outputs.pop().detach()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> NoReturn:
        raise RuntimeError("an optimized model is for inference, and has no gradient: train the original")


class Forward:
    def __init__(self, module: nn.Module, name: str, settings: Settings, convolves: bool) -> None:
        """A module that `convolves` may hold a convolution. Only such a one is worth records of its own."""
        self._module, self._name, self._settings, self._convolves = module, name, settings, convolves
        self._original: Callable[..., Any] = module.forward
        # Under a mode it would leave its fast path, which gives other values where its input is masked.
        self._is_opaque = type(module).forward is nn.TransformerEncoder.forward
        self.records = Records(module, name, settings)
        self._calls: dict[Any, list[_Call]] = {}

    @functools.cached_property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self._original)

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._original

    def __reduce__(self) -> Any:
        """A copy of the module, or a stored one, has its original again."""
        return next, (iter([self._original]),)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() and not _is_exporting():
            return torch.compiler.disable(self._run)(*args, **kwargs)
        recorder = THREAD.recorder
        settings = self._settings
        if recorder and recorder.settings is not settings and (settings.calibration or settings.precision != "full"):
            recorder.lose("a part has been optimized with options of its own")
        if recorder and (recorder.is_following or not recorder.loss):
            is_one_call = self._is_opaque and not recorder.is_busy
            forward = functools.partial(aside, self._original) if is_one_call else self._original
            return recorder.run_module(self._module, self._name, forward, args, kwargs)
        if not (self._convolves or self._is_opaque):
            return self._original(*args, **kwargs)
        return aside(self._run, *args, **kwargs) if THREAD.is_intercepting else self._run(*args, **kwargs)

    def _run(self, /, *args: Any, **kwargs: Any) -> Any:
        if _is_tracing() or _is_exporting():
            raise RuntimeError("a traced or exported graph cannot hold this engine's layers: use the original model")
        if not self._convolves or is_transformed():
            return self._original(*args, **kwargs)
        if THREAD.is_unfamiliar is None:
            with THREAD.having("is_unfamiliar", False):
                return self._run(*args, **kwargs)
        if torch.is_grad_enabled() and (sources := self._wanting_gradients(args, kwargs)):
            with torch.no_grad():
                result = self._run(*args, **kwargs)
            return pytree.tree_map_only(
                Tensor, lambda y: _NoGradient.apply([y], *sources) if y.is_floating_point() else y, result
            )
        try:
            return self.records.run(lambda: self._original(*args, **kwargs), (args, kwargs))
        except Lost as reason:
            self.records.latest, self.records.is_exposed = str(reason), True
            is_unsteady = THREAD.is_unsteady or isinstance(reason, Unsteady)
        # A single convolution has no part to move.
        if isinstance(self._module, _Call):
            return self._original(*args, **kwargs)
        with THREAD.having("is_unsteady", is_unsteady), THREAD.having("is_intercepting", True), _Interception(self):
            return self._original(*args, **kwargs)

    def _wanting_gradients(self, args: Any, kwargs: Any) -> list[Tensor]:
        leaves = pytree.tree_leaves((args, kwargs)) + self.records.exposed_tensors()
        return [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]

    def convolve(self, function: Callable[..., Any], x: Tensor, *args: Any, **kwargs: Any) -> Any:
        """A convolution that the module's own Python calls. It moves once it has come twice with the same weights."""
        with contextlib.suppress(Lost):
            rest = Arguments((args, kwargs))
            key = function, rest.kind
            has_room = key in self._calls or len(self._calls) < _MOST_WEIGHTS
            if has_room and all(weight.is_cpu and not weight.requires_grad for weight in rest.tensors):
                calls = self._calls.setdefault(key, [])
                for call in calls:
                    if all(map(Frozen.matches, call.frozen, rest.tensors)):
                        return call.stand_in(x)
                if len(calls) < _MOST_WEIGHTS:
                    name = f"{self._name}.call {sum(map(len, self._calls.values())) + 1}".lstrip(".")
                    calls.append(_Call(function, rest, name, self._settings))
        return function(x, *args, **kwargs)

    def report(self) -> Iterator[str]:
        """What became of the module in its last call, and of its parts if they ran on their own."""
        latest = self.records.latest
        title = f"{self._name} {type(self._module).__name__}".lstrip()
        if isinstance(latest, str):
            yield f"{title}: runs part by part, since {latest}"
            yield from (line for calls in self._calls.values() for call in calls for line in call.stand_in.report())
            yield from reports(self._module.children())
        elif latest:
            head, *lines = latest.steps.report(self._settings.calibration)
            yield f"{title}: {head}"
            yield from (f"  {line}" for line in lines)


def reports(modules: Iterable[nn.Module]) -> Iterator[str]:
    for module in modules:
        forward = vars(module).get("forward")
        is_called = isinstance(forward, Forward) and forward.records.latest
        yield from forward.report() if forward and is_called else reports(module.children())


class _Call(nn.Module):
    """A convolution with all but its input."""

    def __init__(self, function: Callable[..., Any], rest: Arguments, name: str, settings: Settings) -> None:
        super().__init__()
        self.frozen = list(map(Frozen, rest.tensors))
        copies = {id(weight): frozen.copy for weight, frozen in zip(rest.tensors, self.frozen, strict=True)}
        self.function, self.rest = function, pytree.tree_map_only(Tensor, lambda it: copies[id(it)], rest.given)
        self.weight = self.frozen[0].copy
        self.stand_in = Forward(self, name, settings, convolves=True)

    def forward(self, x: Tensor) -> Any:
        return self.function(x, *self.rest[0], **self.rest[1])


class _Interception(TorchFunctionMode):
    """Moves the convolutions that a module calls itself, while its own Python runs."""

    def __init__(self, forward: Forward) -> None:
        super().__init__()
        self._forward = forward

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        THREAD.is_intercepting = False
        try:
            if name_of(func) in CONVOLUTIONS and args and type(args[0]) is Tensor and not is_transformed():
                return self._forward.convolve(func, *args, **kwargs or {})
            return func(*args, **kwargs or {})
        finally:
            THREAD.is_intercepting = True
