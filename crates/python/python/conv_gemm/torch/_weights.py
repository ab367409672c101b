"""The model's weights as the engine holds them, and a watch on the tensors that they came from."""

import re
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from .. import _engine
from ._values import dense_copy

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
        self._tensor = tensor
        self.copy = torch._lazy_clone(tensor.detach()) if _is_pytorchs(tensor) else tensor.detach().clone()
        self._place = _place(self.copy)

    def matches(self, tensor: Tensor) -> bool:
        copy = self.copy
        if (tensor.shape, tensor.dtype, tensor.device) != (copy.shape, copy.dtype, copy.device):
            return False
        if _place(tensor) == _place(copy) or torch.equal(tensor, copy):
            return True
        # A NaN is unequal to itself, and is no change.
        return bool(copy.isnan().any() and torch.allclose(tensor, copy, 0, 0, True))

    def holds(self) -> bool:
        """Whether the tensor still has these values."""
        if _place(self._tensor) == self._place:
            return True
        if not self.matches(self._tensor):
            return False
        # Something has only looked at it. Sharing its memory again makes the next test quick.
        if _is_pytorchs(self._tensor):
            Frozen.__init__(self, self._tensor)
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
    bias: Frozen


# The layers that a model has so far, by their names and geometries.
Layers: TypeAlias = dict[tuple[str, Geometry], list[Layer]]


def layer_of(layers: Layers, origin: str, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Layer | None:
    """Makes each layer once, however many records and calls use it. `origin` names the tensor behind its weights."""
    # The weights that a parametrization gives have their own name, and not that of its tensors.
    name = re.sub(r"\bparametrizations\.(\w+)\..*", r"\1", origin) + f" {list(weight.shape)}"
    name += f" in {geometry.groups} groups" * (geometry.groups > 1) + " transposed" * bool(geometry.output_padding)
    filters = weight.shape[1] * geometry.groups if geometry.output_padding else len(weight)
    bias = weight.new_zeros(filters) if bias is None else bias.expand(filters)
    made = layers.setdefault((name, geometry), [])
    for layer in made:
        if layer.weight.matches(weight) and layer.bias.matches(bias):
            return layer
    if len(made) >= _MOST_VARIANTS or not weight.is_floating_point():
        return None
    real = torch.float64 if weight.dtype == torch.float64 else torch.float32
    kernel = weight[..., None] if weight.ndim == 2 else weight
    kernel_array, bias_array = (dense_copy(tensor.detach(), real).numpy() for tensor in (kernel, bias))
    weights = _engine.Weights(name, kernel_array, bias_array, geometry)
    made.append(layer := Layer(name, weights, geometry, Frozen(weight), Frozen(bias)))
    return layer
