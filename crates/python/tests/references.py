from unittest import mock

import numpy as np
from hypothesis import strategies as st
from scipy import ndimage

from conv_gemm import _slabs

NUMPY_MODES = {
    "zeros": "constant",
    "reflect": "reflect",
    "symmetric": "symmetric",
    "replicate": "edge",
    "circular": "wrap",
}
padding_modes = st.sampled_from(list(NUMPY_MODES))


def numbers(*shape):
    return np.random.default_rng(shape).uniform(-1, 1, shape).astype(np.float32)


def slabs_of(elements):
    """Makes small arrays take the cuts of large ones."""
    return mock.patch.multiple(_slabs, _SLAB_ELEMENTS=elements, _TILES_AT_ONCE=1)


def in_units_of_float32(result):
    return np.finfo(result.dtype).eps / np.finfo(np.float32).eps


def assert_close(got, wanted, scale, dtype=np.float32):
    assert (got.dtype, got.shape) == (dtype, wanted.shape)
    np.testing.assert_allclose(got, wanted, rtol=0, atol=1e-5 * in_units_of_float32(got) * scale)


def full_convolution(data, kernel):
    """Plain sums in the operands' own type, which may be Python's integers. No tap meets anything outside the data."""
    full = np.zeros(np.add(data.shape, kernel.shape) - 1, np.result_type(data, kernel))
    with np.errstate(invalid="ignore"):
        for tap, weight in np.ndenumerate(kernel):
            full[tuple(slice(at, at + size) for at, size in zip(tap, data.shape, strict=True))] += weight * data
    return full


def assert_within_windows(got, data, kernel):
    """Holds each output of a full convolution to the bound of its own window."""
    wanted = full_convolution(data.astype(np.longdouble), kernel.astype(np.longdouble))
    padded = np.pad(abs(data), [((taps - 1) // 2, taps // 2) for taps in kernel.shape])
    scale = ndimage.maximum_filter(padded.astype(float), kernel.shape, mode="constant") * abs(kernel).sum()
    assert (abs(got - wanted) <= 1e-4 * in_units_of_float32(got) * scale).all()
