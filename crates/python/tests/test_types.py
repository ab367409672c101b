"""The types of results, exact integers and masks."""

import importlib.metadata

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from references import assert_close, full_convolution, numbers
from scipy import ndimage

import conv_gemm
from conv_gemm import convolve

methods = st.sampled_from(["auto", "direct", "fft"])
integer_types = st.sampled_from(["?", "i1", "u1", "i2", ">u2", "i4", "u4", "i8", "u8"])


@pytest.mark.parametrize(
    ("data_types", "kernel_types", "wanted"),
    [
        ("f2 f4", "? i8 f2 f8", "f4"),
        ("? u1 i2 u2", "f2 f4 f8", "f4"),
        ("f8 i4 u4 i8", "f2 f4 f8", "f8"),
        (">f8", "? u1 i8", "f8"),
        ("? u1 i2 i8 u8", "? i1 i8", "i8"),
        ("c8 >c8", "i8 f8 c16", "c8"),
        ("f4 u2", "c8 c16", "c8"),
        ("c16 f8 i4", "c8", "c16"),
    ],
)
def test_the_table_of_types(data_types, kernel_types, wanted):
    for data_type in data_types.split():
        for kernel_type in kernel_types.split():
            got = convolve(np.ones(2, data_type), np.ones(2, kernel_type))
            np.testing.assert_array_equal(got, np.array([1, 2, 1], wanted), strict=True)


@pytest.mark.parametrize("dtype", ["f4", "f8", "c8", "c16", "i8"])
def test_dtype_or_out_overrides_the_type(dtype):
    wanted, out = np.array([3, 10, 8], dtype), np.full(3, 99, dtype)
    np.testing.assert_array_equal(convolve([1, 2], [3, 4], dtype=dtype), wanted, strict=True)
    assert convolve([1, 2], [3, 4], out=out) is out
    np.testing.assert_array_equal(out, wanted)


def test_float64_keeps_its_digits():
    assert convolve([1 + 2.0**-40], [1 + 2.0**-10]).tolist() == [1 + 2.0**-10 + 2.0**-40 + 2.0**-50]


@pytest.mark.parametrize(("value", "weight"), [(1e30, 1e-50), (1e-30, 1e50)])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("taps", [2, 300])
def test_a_kernel_past_the_range_of_float32_keeps_its_products(value, weight, dtype, taps):
    got = convolve(np.full(2, value, dtype), [weight] * taps)
    assert_close(got, value * weight * np.convolve([1, 1], [1] * taps), value * weight, dtype)


@pytest.mark.parametrize("operands", [([2**60 + 1], [0.5]), ([0.5], [-(2**60) - 1])])
def test_rounding_to_float64_warns_at_the_callers_line(operands):
    with pytest.warns(conv_gemm.PrecisionWarning) as caught:
        assert abs(convolve(*operands)).tolist() == [2.0**59]
        conv_gemm.conv(*(np.reshape(operand, (1, 1, 1)) for operand in operands))
    assert [warning.filename for warning in caught] == [__file__] * 2


@pytest.mark.skipif(np.finfo(np.longdouble).bits == 64, reason="a long double is a float64 here")
def test_a_long_double_warns():
    with pytest.warns(conv_gemm.PrecisionWarning):
        assert convolve(np.ones(2, np.longdouble), [1]).dtype == np.float64


def test_an_integer_past_float32_is_exact():
    assert convolve([100_000_007], [3]).tolist() == [300_000_021]


def test_a_box_on_bytes_gives_whole_numbers():
    image, box = (128 + 127 * numbers(200, 200)).astype(np.uint8), np.ones((13, 13), int)
    wanted = ndimage.convolve(image.astype(int), box, mode="constant")
    np.testing.assert_array_equal(convolve(image, box, "same"), wanted, strict=True)


def integers(shape, dtype, bits, is_flat):
    """Flat operands at the end of their range are the hardest for an FFT."""
    if dtype == "?":
        return integers(shape, "u1", 0, is_flat).astype(bool)
    info = np.iinfo(dtype)
    low, high = max(info.min, -(2**bits)), min(info.max, 2**bits)
    native = np.dtype(dtype).newbyteorder("=")
    drawn = np.random.default_rng([*shape, bits]).integers(high if is_flat else low, high, shape, native, endpoint=True)
    return drawn.astype(dtype)


@given(
    st.sampled_from([((7,), (3,)), ((600,), (350,)), ((5,), (400,)), ((25, 20), (19, 18)), ((6, 7, 8), (3, 4, 5))]),
    st.tuples(integer_types, integer_types),
    st.integers(0, 64),
    st.integers(40, 68),
    st.booleans(),
    methods,
)
def test_integers_are_exact_or_overflow(shapes, dtypes, data_bits, product_bits, is_flat, method):
    data, kernel = map(integers, shapes, dtypes, [data_bits, max(product_bits - data_bits, 0)], [is_flat] * 2)
    wanted = full_convolution(data.astype(object), kernel.astype(object))
    out = np.zeros(wanted.shape, np.int64)
    if -(2**63) <= wanted.min() and wanted.max() < 2**63:
        assert convolve(data, kernel, method=method, out=out).tolist() == wanted.tolist()
    else:
        with pytest.raises(OverflowError):
            convolve(data, kernel, method=method, out=out)
        assert not out.any()


@pytest.mark.parametrize("bits", range(8, 48, 3))
def test_large_boxes_on_flat_data_are_exact(bits):
    for size, taps, rank in [(60_000, 9001, 1), (300, 101, 2)]:
        rising = np.minimum(np.arange(1, size + taps), taps)
        line = np.minimum(rising, rising[::-1])
        counts = line if rank == 1 else np.outer(line, line)
        got = convolve(np.full([size] * rank, 2**bits - 1), np.full([taps] * rank, 3))
        np.testing.assert_array_equal(got, counts * 3 * (2**bits - 1))


def test_only_a_result_that_does_not_fit_overflows():
    assert convolve([2**62, 2**62], [4, -4], "valid").tolist() == [0]
    assert convolve([-(2**62), -(2**62)], [1, 1], "valid").tolist() == [-(2**63)]
    assert convolve([2**62, 2**62 - 1], [1, 1], "valid").tolist() == [2**63 - 1]
    with pytest.raises(OverflowError):
        convolve([2**62, 2**62], [1, 1])


def test_an_overflow_in_the_last_slab_leaves_out_untouched(small_slabs):
    out = np.zeros(5001, np.int64)
    with pytest.raises(OverflowError):
        convolve([1] * 4999 + [2**62], [2, 2], out=out)
    assert not out.any()


@pytest.mark.parametrize(("size", "taps"), [(3000, 101), (3000, 2), (20, 500)])
@pytest.mark.parametrize(("dtype", "hidden"), [("f8", 1e9), ("f8", np.nan), ("c16", 1e9), ("i8", 2**63 - 1)])
def test_masked_data_masks_the_windows_that_hold_it(size, taps, dtype, hidden, small_slabs):
    values, mask = (9 * numbers(size)).astype(dtype), np.arange(size) % 700 == 13
    values[mask] = hidden
    kernel = np.arange(taps) % 3
    got = convolve(np.ma.array(values, mask=mask), kernel)
    np.testing.assert_array_equal(got.mask, np.convolve(mask, np.ones(taps)) > 0)
    np.testing.assert_allclose(got.data, np.convolve(np.where(mask, 0, values), kernel), rtol=0, atol=1e-10)


def test_a_mask_follows_the_boundary_and_reaches_out():
    data, out = np.ma.masked_equal([9.0, 1, 1, 1, 1], 9), np.ma.masked_all(5)
    assert convolve(data, np.ones(3), "same", boundary="circular", out=out) is out
    assert out.tolist() == [None, None, 3, 3, None]
    assert convolve(np.ma.array([1, 2]), [1, 1]).mask.tolist() == [False] * 3


def test_the_version_is_the_wheels():
    assert conv_gemm.__version__ == importlib.metadata.version("conv-gemm")


def test_a_tensor_may_be_marked_as_conjugated_or_negated():
    data = torch.tensor([1 + 2j, 3 - 1j]).conj()
    assert conv_gemm.convolve(data, data).tolist() == [-3 - 4j, 10 - 10j, 8 + 6j]
    assert conv_gemm.convolve(data.imag, [1.0, 1.0]).tolist() == [-2, -1, 1]
