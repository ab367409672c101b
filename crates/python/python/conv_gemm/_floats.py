"""The sums of filters in floats."""

import numpy as np

from ._arrays import Array, DType
from ._lowering import Lowering
from ._precision import FLOAT32, FLOAT64, fits_float32
from ._slabs import run, slabs, sums


class FloatSums:
    def __init__(self, lowering: Lowering, weights: Array, dtype: DType, method: str) -> None:
        self._arrangement = lowering.arrangement
        # A kernel of 1e-50 is 0 in float32, though its products with the data need not be.
        self.plan = lowering.plan(weights, FLOAT32 if dtype == FLOAT32 and fits_float32(weights) else FLOAT64, method)

    def fill(self, x: Array, y: Array) -> None:
        run(self.plan, self._arrangement, x, y)


class NonFiniteSums:
    """For weights with a NaN or an infinity, which in the engine would meet the zeros outside the data.

    Such a tap makes its sum non-finite wherever it meets data. The sum is an infinity if all such products have the
    same sign, and otherwise a NaN. So one filter counts those products, and another adds up their signs.
    """

    def __init__(self, lowering: Lowering, weights: Array, method: str) -> None:
        self._arrangement = lowering.arrangement
        is_finite = np.isfinite(weights)
        signs = np.where(np.isinf(weights), np.sign(weights), 0)
        # With an infinity in the data, a stand-in of the same sign gives the same product.
        stand_ins = signs * (abs(weights[is_finite]).max(initial=0) or 1)
        self.plan = lowering.plan(np.where(is_finite, weights, stand_ins), FLOAT64, method)
        self._count = lowering.plan(~is_finite, FLOAT64, method)
        self._signs = lowering.plan(signs, FLOAT64, method)

    def fill(self, x: Array, y: Array) -> None:
        for slab in slabs(self.plan, self._arrangement, y):
            target = slab.of(y)
            plan, part = slab.under(self._count, x)
            count = np.rint(sums(plan, np.ones(part.shape), target))
            plan, part = slab.under(self._signs, x)
            signs = np.rint(sums(plan, np.subtract(part > 0, part < 0, dtype=FLOAT64), target))
            result = sums(*slab.under(self.plan, x), target)
            with np.errstate(invalid="ignore"):
                np.add(result, np.where(abs(signs) == count, signs * np.inf, np.nan), out=result, where=count > 0)
            target[...] = result
