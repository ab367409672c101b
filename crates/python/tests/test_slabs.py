"""Large arrays go through the engine in slabs, which changes no bit."""

import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import numbers, padding_modes, slabs_of

import conv_gemm

# How an operand is stored.
forms = st.sampled_from(
    [
        np.copy,
        np.asfortranarray,
        lambda array: array.astype(array.dtype.newbyteorder()),
        lambda array: np.flip(np.flip(array).copy()),
    ]
)
limits = st.sampled_from([300, 5000])
filters = st.sampled_from(
    [
        ((5000,), (40,)),
        ((3000, 3), (70, 1)),
        ((60, 9, 7), (11, 1, 1)),
        ((20, 25, 18), (3, 4, 1)),
        ((90, 100), (7, 4)),
        ((60, 70, 2), (5, 6, 1)),
        ((3, 50, 4, 60), (1, 3, 1, 5)),
        ((20, 30, 25), (3, 2, 5)),
    ]
)


@given(
    filters,
    st.sampled_from(["f4", "c8", "i4"]),
    padding_modes,
    st.sampled_from(["direct", "fft"]),
    forms,
    forms,
    limits,
)
def test_no_cut_changes_a_filter(shapes, dtype, boundary, method, data_form, out_form, limit):
    data, kernel = ((1000 * numbers(*shape)).astype(dtype) for shape in shapes)
    kernel = kernel.real if boundary in ("zeros", "circular") else kernel
    wanted = conv_gemm.convolve(data, kernel, "full", method, boundary=boundary)
    with slabs_of(limit):
        got = conv_gemm.convolve(data_form(data), kernel, "full", method, boundary=boundary, out=out_form(0 * wanted))
    np.testing.assert_array_equal(got, wanted)


@given(
    st.sampled_from(
        [{"stride": 2}, {"padding_mode": "circular"}, {"transposed": True, "stride": 2}, {"algorithm": "fft"}]
    ),
    st.sampled_from(["nchw", "nhwc"]),
    st.sampled_from([(), (3,)]),
    forms,
    st.booleans(),
    limits,
)
def test_no_cut_changes_a_layer(options, layout, batch, form, out_is_residual, limit):
    x = numbers(*batch, *((4, 40, 37) if layout == "nchw" else (40, 37, 4)))
    options = {**options, "padding": 1, "layout": layout}
    residual = conv_gemm.conv(x, numbers(4, 4, 3, 3), **options)
    wanted = conv_gemm.conv(x, numbers(4, 4, 3, 3), residual=residual, **options)
    residual = form(residual)
    with slabs_of(limit):
        out = residual if out_is_residual else None
        got = conv_gemm.conv(form(x), numbers(4, 4, 3, 3), residual=residual, out=out, **options)
    np.testing.assert_array_equal(got, wanted)


def peak_of(call):
    """The most that NumPy holds during the call."""
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_contiguous_arrays_are_not_copied():
    x, out = numbers(2, 300, 300), np.empty((2, 300, 300), np.float32)
    with slabs_of(5000):
        assert peak_of(lambda: conv_gemm.conv(x, numbers(2, 2, 3, 3), padding=1, out=out)) < x.nbytes / 20
    assert peak_of(lambda: conv_gemm.convolve(x, numbers(1, 3, 3), "same", out=out)) < x.nbytes / 20


@pytest.mark.parametrize("kernel", [np.ones((3, 5, 5)), np.ones((5, 1, 1), int)])
def test_a_memory_map_is_filtered_into_another_in_little_memory(kernel, tmp_path):
    shape = (100, 200, 200)
    data = np.memmap(tmp_path / "data", ">u2", "w+", shape=shape)
    out = np.memmap(tmp_path / "out", kernel.dtype, "w+", shape=shape)
    data[...] = 7
    with slabs_of(20_000):
        assert peak_of(lambda: conv_gemm.convolve(data, kernel, "same", boundary="reflect", out=out)) < out.nbytes / 4
    np.testing.assert_allclose(out[::9], 7 * kernel.size)
