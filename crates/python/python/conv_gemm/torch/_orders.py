"""The order in which a tensor's axes lie in memory, as a running graph asks for it and restores it."""

from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

# From the outermost axis. `None` if it cannot be told, or makes no difference.
Order: TypeAlias = tuple[int, ...] | None


def _channels_last(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def order_of(value: Any) -> Order:
    if not isinstance(value, Tensor) or value.ndim < 3 or value.layout != torch.strided:
        return None
    shape, strides, rank = value.shape, value.stride(), value.ndim
    telling = [axis for axis in range(rank) if shape[axis] > 1 and strides[axis]]
    telling.sort(key=lambda axis: -strides[axis])
    usual = tuple(range(rank)), _channels_last(rank)
    fitting = [order for order in usual if telling == [axis for axis in order if axis in telling]]
    if fitting:
        return fitting[0] if len(fitting) == 1 else None
    return (*(axis for axis in range(rank) if axis not in telling), *telling)


def forced_by(weight: Tensor) -> Order:
    """Weights that are stored channels last give such an output, whatever the input."""
    return _channels_last(weight.ndim) if suggest_memory_format(weight) != torch.contiguous_format else None


def as_image(order: Order) -> Order:
    """What an operator on images makes of it: channels last stays, except on signals, and all else is contiguous."""
    return order and (order if len(order) > 3 and order == _channels_last(len(order)) else tuple(range(len(order))))


def first_known(*orders: Order) -> Order:
    return next((order for order in orders if order), None)


def common(*orders: Order) -> Order:
    """That of a join, which is contiguous unless its parts agree."""
    first = first_known(*orders)
    return first if not first or all(order in (first, None) for order in orders) else tuple(range(len(first)))


def restored(value: Any, order: Order) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not order or len(order) != value.ndim or order == tuple(sorted(order)):
        return value.contiguous()
    return value.permute(order).contiguous().permute([order.index(axis) for axis in range(value.ndim)])
