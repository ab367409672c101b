"""Exact sums of integers, computed in floats.

A plan is exact while every product stays below a bound, which the engine proves. Larger operands are split into
*limbs* of fewer bits. The sums of each pair of limbs are then shifted and added up in int64.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from ._arrays import Array, DType
from ._boxes import holds_any
from ._engine import Plan
from ._lowering import Lowering
from ._precision import FLOAT32, FLOAT64
from ._slabs import slabs, sums

# Up to so many taps, plain sums in float32 are faster than an FFT in float64.
_FEW_TAPS = 300


class _Limb(NamedTuple):
    """A limb of the weights."""

    shift: int
    plan: Plan
    # How many bits of the data it can take at once.
    data_bits: int


class ExactSums:
    def __init__(self, lowering: Lowering, weights: Array, data_type: DType, method: str) -> None:
        self._arrangement = lowering.arrangement
        self._type_bits = 0 if data_type.kind == "b" else 8 * data_type.itemsize - (data_type.kind == "i")
        bits = _bits(weights)
        taps = weights[0].size
        # No sum of data up to this magnitude can leave int64.
        self._safe_magnitude = (2**63 - 1) // (taps << bits)
        if method != "fft" and taps <= _FEW_TAPS and taps << (bits + self._type_bits) <= 2**24:
            self._limbs = [_Limb(0, lowering.plan(weights, FLOAT32, "direct"), self._type_bits)]
        else:
            self._limbs = self._plan_limbs(lowering, weights, method)
        self.plan = self._limbs[0].plan

    def _plan_limbs(self, lowering: Lowering, weights: Array, method: str) -> list[_Limb]:
        bits = _bits(weights)
        # The FFT refuses huge weights, but would take their limbs.
        plan = lowering.plan(weights if bits <= 53 else np.sign(weights), FLOAT64, method)
        if plan.algorithm != "fft" and method != "direct":
            # Of the engine's shortcuts, only the FFT has a proved bound.
            return self._plan_limbs(lowering, weights, "direct")
        room = _product_bits(plan)
        if bits + max(min(bits, self._type_bits), 1) <= room:
            return [_Limb(0, plan, room - bits)]
        width = max(room - max(self._type_bits, 1), room // 2, 1)
        method = "direct" if method == "direct" else "fft"
        plans = [(shift, lowering.plan(limb, FLOAT64, method)) for shift, limb in _split(weights, width)]
        limbs = [_Limb(shift, plan, _product_bits(plan) - width) for shift, plan in plans]
        return limbs if all(limb.data_bits > 0 for limb in limbs) else self._plan_limbs(lowering, weights, "direct")

    def may_overflow(self, data: Array) -> bool:
        limit = self._safe_magnitude
        return 1 << self._type_bits > limit and holds_any(data, lambda part: (part > limit) | (part < -limit))

    def fill(self, x: Array, y: Array) -> None:
        for slab in slabs(self.plan, self._arrangement, y):
            target = slab.of(y)
            terms = []
            for limb in self._limbs:
                plan, part = slab.under(limb.plan, x)
                parts = [(0, part)] if self._type_bits <= limb.data_bits else _split(part, limb.data_bits)
                terms += [(limb.shift + shift, sums(plan, each, target)) for shift, each in parts]
            if len(terms) == 1:
                np.rint(terms[0][1], out=target, casting="unsafe")
            else:
                target[...] = _total(terms)


def _product_bits(plan: Plan) -> int:
    """Rounding the plan's float64 output gives the exact sum if no product passes 2 to this power."""
    return max(math.ceil(plan.exact_products_below) - 1, 0).bit_length() - 1


def _bits(integers: Array) -> int:
    """No magnitude passes 2 to this power."""
    return (max(int(integers.max()), -int(integers.min()), 1) - 1).bit_length()


def _split(integers: Array, width: int) -> Iterator[tuple[int, Array]]:
    """The shift and the value of each limb. The last has the sign."""
    *lower, top = range(0, max(_bits(integers), 1), width)
    for shift in lower:
        yield shift, (integers >> shift) & ((1 << width) - 1)
    yield top, integers >> top if lower else integers


def _total(terms: list[tuple[int, Array]]) -> Array:
    """Horner's rule. The terms that are still to come are too small to bring back a total that has left int64."""
    (last_shift, first), *others = sorted(terms, key=lambda term: -term[0])
    total: Array = np.rint(first).astype(np.int64)
    for shift, term in others:
        estimate = total * 2.0 ** (last_shift - shift) + term
        total = (total << (last_shift - shift)) + np.rint(term).astype(np.int64)
        # A sum that has wrapped around is off by 2^64 or more.
        if (abs(estimate - total) > 2.0**62).any():
            raise OverflowError("a result does not fit in int64: pass dtype=float to round it")
        last_shift = shift
    return total
