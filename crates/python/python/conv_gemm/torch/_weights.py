"""The model's weights as the engine holds them, and a watch on the tensors that they came from."""

import os
import re
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _engine

# A tensor of the model that gives more weights than this, of one shape, is taken to give new ones for ever.
_MOST_VARIANTS = 64

# Where a tensor's data lies. `data_ptr` would count as a write.
_address = getattr(Tensor, "const_data_ptr", None) or torch._C._data_address  # type: ignore[attr-defined]


def _place(tensor: Tensor) -> Any:
    return _address(tensor), tensor.shape, tensor.stride(), tensor.storage_offset()


def _is_pytorchs(tensor: Tensor) -> bool:
    """Memory that is shared with NumPy or with other processes can be written without PyTorch's knowledge."""
    return tensor.untyped_storage().resizable() and not tensor.untyped_storage().is_shared()


class Frozen:
    """The values that a tensor had.

    It shares their memory, which PyTorch copies as soon as anything could write to the tensor: a function, an alias, or
    NumPy. So an unchanged address proves unchanged values.
    """

    def __init__(self, tensor: Tensor) -> None:
        self.copy = torch._lazy_clone(tensor.detach()) if _is_pytorchs(tensor) else tensor.detach().clone()

    def matches(self, tensor: Tensor) -> bool:
        copy = self.copy
        if (tensor.shape, tensor.dtype, tensor.device) != (copy.shape, copy.dtype, copy.device):
            return False
        # A NaN is unequal to itself, and is no change.
        return (
            _place(tensor) == _place(copy)
            or torch.equal(tensor, copy)
            or bool(copy.isnan().any() and torch.allclose(tensor, copy, 0, 0, True))
        )


class Watch:
    """Tells whether any of some tensors has changed."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor for tensor in tensors if tensor.is_cpu and tensor.layout == torch.strided]
        self._frozen = list(map(Frozen, self._tensors))
        self._places = [_place(frozen.copy) for frozen in self._frozen]

    def holds(self) -> bool:
        if list(map(_place, self._tensors)) == self._places:
            return True
        if not all(map(Frozen.matches, self._frozen, self._tensors)):
            return False
        # Something has only looked at a tensor. Sharing its memory again makes the next test quick.
        for index, tensor in enumerate(self._tensors):
            if _place(tensor) != self._places[index] and _is_pytorchs(tensor):
                self._frozen[index] = Frozen(tensor)
                self._places[index] = _place(self._frozen[index].copy)
        return True


class Geometry(NamedTuple):
    stride: tuple[int, ...]
    # `None` stands for "same".
    padding: tuple[int, ...] | None
    dilation: tuple[int, ...]
    groups: int
    # `None` unless the layer is transposed.
    output_padding: tuple[int, ...] | None


class Layer(NamedTuple):
    # What its calibration is kept under: the name that the model has for its weights, and their shape.
    name: str
    weights: _engine.Weights
    geometry: Geometry
    weight: Frozen
    bias: Frozen | None


class Layers:
    """Makes each layer once, however many records and calls use it."""

    def __init__(self) -> None:
        self._made: dict[tuple[str, Geometry], list[Layer]] = {}
        self._process = os.getpid()

    def forget_after_fork(self) -> None:
        if self._process != os.getpid():
            self._made, self._process = {}, os.getpid()

    def forget(self, origins: Iterable[str]) -> None:
        """Drops the layers of some tensors that may have changed."""
        names = set(map(_plain_name, origins))
        self._made = {key: made for key, made in list(self._made.items()) if key[0].rpartition(" [")[0] not in names}

    def get(self, origins: tuple[str, ...], weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Layer | None:
        name = f"{_plain_name(origins[0])} {list(weight.shape)}"
        name += f" in {geometry.groups} groups" * (geometry.groups > 1) + " transposed" * bool(geometry.output_padding)
        made = self._made.setdefault((name, geometry), [])
        for layer in made:
            if layer.weight.matches(weight) and (
                layer.bias.matches(bias) if layer.bias and bias is not None else not layer.bias and bias is None
            ):
                return layer
        if len(made) >= _MOST_VARIANTS or not weight.is_floating_point():
            return None
        real = torch.float64 if weight.dtype == torch.float64 else torch.float32
        filters = weight.shape[1] * geometry.groups if geometry.output_padding else len(weight)
        lists = (
            weight[..., None] if weight.ndim == 2 else weight,
            torch.zeros(filters) if bias is None else bias.expand(filters),
        )
        arrays = (it.detach().to("cpu", real, copy=True, memory_format=torch.contiguous_format).numpy() for it in lists)
        weights = _engine.Weights(name, next(arrays), next(arrays), geometry)
        made.append(Layer(name, weights, geometry, Frozen(weight), None if bias is None else Frozen(bias)))
        return made[-1]


def _plain_name(name: str) -> str:
    """A tensor's name, or that of the weights which a parametrization makes of it."""
    return re.sub(r"\bparametrizations\.(\w+)\..*", r"\1", name)
