"""Turns what users pass into the arrays and numbers that the engine takes."""

import operator
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
PerAxis: TypeAlias = int | Sequence[int]
Shape: TypeAlias = tuple[int, ...]


def as_array(name: str, value: ArrayLike, may_be_complex: bool = False) -> Array:
    """A view of anything that holds numbers."""
    if type(value) is not np.ndarray:
        if isinstance(value, np.ndarray) and np.ma.is_masked(value):
            raise ValueError(f"{name} has masked elements: fill them first")
        if hasattr(value, "detach"):
            # PyTorch does not lend a tensor that has a gradient, and NumPy lacks bfloat16.
            value = value.detach().float() if is_bfloat16(value) else value.detach()
            if hasattr(value, "resolve_conj"):
                # Nor does it lend one that is only marked as conjugated or negated.
                value = value.resolve_conj().resolve_neg()
        value = np.asarray(value)
    if value.dtype.kind not in ("fiubc" if may_be_complex else "fiub"):
        raise TypeError(f"{name} has type {value.dtype}: expected {'' if may_be_complex else 'real '}numbers")
    return value


def is_bfloat16(value: Any) -> bool:
    return str(getattr(value, "dtype", None)) == "torch.bfloat16"


def bits_of_bfloat16(tensor: Any) -> Array:
    """A view as uint16."""
    bits: Array = tensor.detach().view(sys.modules["torch"].int16).numpy()
    return bits.view(np.uint16)


def is_ready(array: Array, dtype: DType) -> bool:
    """Whether the engine can use the array in place."""
    flags = array.flags
    return flags.c_contiguous and flags.aligned and array.dtype == dtype


def contiguous(array: Array, dtype: DTypeLike) -> Array:
    """The array itself if the engine can read it in place, and else a copy."""
    array = np.asarray(array, dtype, order="C")
    return array if array.flags.aligned else array.copy()


def check_out(out: Any, **operands: Array) -> Array:
    """A view of where a result should go."""
    if hasattr(out, "detach") and not is_bfloat16(out):
        if out.requires_grad:
            raise ValueError("out needs a gradient, which this package cannot give")
        # Autograd has to know, if it has kept the tensor for a gradient.
        sys.modules["torch"].autograd.graph.increment_version(out)
        out = out.numpy()
        if any(size > 1 and not stride for size, stride in zip(out.shape, out.strides, strict=True)):
            raise ValueError("out is expanded, so its elements share their memory")
    if not isinstance(out, np.ndarray):
        raise TypeError(f"out is a {type(out).__name__}: expected a NumPy array, or a tensor that NumPy can view")
    if not out.flags.writeable:
        raise ValueError("out is read-only")
    for name, operand in operands.items():
        if np.may_share_memory(out, operand) and np.shares_memory(out, operand):
            raise ValueError(f"out overlaps the {name}")
    return out


def check_shape(name: str, array: Array, shape: Shape) -> None:
    if array.shape != shape:
        raise ValueError(f"{name} has shape {array.shape}, but the output has {shape}")


def whole_numbers(name: str, value: Any, least: int = 0, most: int = sys.maxsize) -> list[int]:
    """One whole number or several, as a list."""
    if type(value) is int and least <= value <= most:
        return [value]
    try:
        numbers = list(map(operator.index, np.asarray(value, object).flat))
    except TypeError:
        raise ValueError(f"{name} {value!r}: expected whole numbers") from None
    if numbers and not least <= min(numbers) <= max(numbers) <= most:
        raise ValueError(f"{name} {value!r}: expected {least} to {most}")
    return numbers


def whole_number(name: str, value: Any, least: int = 0, most: int = sys.maxsize) -> int:
    numbers = whole_numbers(name, value, least, most)
    if len(numbers) != 1:
        raise ValueError(f"{name} {value!r}: expected one number")
    return numbers[0]
