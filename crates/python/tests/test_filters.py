import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from references import NUMPY_MODES, assert_close, numbers, padding_modes
from scipy import signal

import conv_gemm

names = st.sampled_from(["convolve", "correlate"])
modes = st.sampled_from(["full", "same", "valid"])
shapes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 7)), min_size=1, max_size=3)


@given(names, modes, shapes)
def test_filters_are_those_of_scipy(name, mode, shapes):
    data, kernel = (numbers(*shape) for shape in zip(*shapes, strict=True))
    try:
        wanted = getattr(signal, name)(data.astype(float), kernel.astype(float), mode, method="direct")
    except ValueError:
        with pytest.raises(ValueError, match="valid"):
            getattr(conv_gemm, name)(data, kernel, mode)
    else:
        assert_close(getattr(conv_gemm, name)(data, kernel, mode), wanted, max(data.size, kernel.size))


@given(shapes, padding_modes)
def test_boundaries_are_those_of_numpy(shapes, boundary):
    data, kernel = (numbers(*shape) for shape in zip(*shapes, strict=True))
    padded = np.pad(data.astype(float), [(taps - 1, taps - 1) for taps in kernel.shape], NUMPY_MODES[boundary])
    wanted = signal.convolve(padded, kernel.astype(float), "valid")
    assert_close(conv_gemm.convolve(data, kernel, boundary=boundary), wanted, kernel.size)


@given(st.lists(st.sampled_from([1, 2, 3, 5, 18]), min_size=1, max_size=5), padding_modes, st.data())
def test_other_axes_are_independent(shape, boundary, draws):
    assume(np.prod(shape) < 3000)
    axes = draws.draw(st.lists(st.integers(0, len(shape) - 1), min_size=1, max_size=3, unique=True))
    data, kernel = numbers(*shape), numbers(*[2, 3, 4][: len(axes)])
    spread = np.moveaxis(kernel.reshape(kernel.shape + (1,) * (data.ndim - kernel.ndim)), range(len(axes)), axes)
    padded = np.pad(data.astype(float), [(taps // 2, (taps - 1) // 2) for taps in spread.shape], NUMPY_MODES[boundary])
    got = conv_gemm.convolve(data, kernel, "same", boundary=boundary, axes=[axis - data.ndim for axis in axes])
    assert_close(got, signal.convolve(padded, spread.astype(float), "valid"), kernel.size)


def test_a_long_filter_keeps_a_nan_to_its_windows():
    data, kernel = numbers(9000), numbers(300)
    wanted = np.convolve(data.astype(float), kernel)
    data[4000], wanted[4000:4300] = np.nan, np.nan
    assert_close(conv_gemm.convolve(data, kernel), wanted, kernel.size)


def test_a_nan_in_data_shorter_than_the_kernel_keeps_to_its_windows():
    got = conv_gemm.convolve(np.float32([1, np.nan, 1]), np.ones(5))
    np.testing.assert_array_equal(got, [1, *[np.nan] * 5, 1])


def test_a_wrong_boundary_is_refused_even_where_no_output_reads_it():
    with pytest.raises(ValueError, match="mirror"):
        conv_gemm.convolve(numbers(3), numbers(5), "valid", boundary="mirror")


def test_any_view_gives_the_same_bits():
    photo, kernel = np.arange(60, dtype=np.uint8).reshape(4, 5, 3), numbers(3, 3)
    floats = photo.astype(np.float32)
    unaligned = np.frombuffer(b"." + floats.tobytes(), np.float32, offset=1).reshape(photo.shape)
    views = [photo, np.asfortranarray(floats), photo.astype(">f4"), photo.astype(">i2"), photo.astype(np.float16)]
    for view in [*views, floats[::-1].copy()[::-1], unaligned]:
        got, wanted = (conv_gemm.convolve(data, kernel, axes=(0, 1)) for data in (view, floats))
        np.testing.assert_array_equal(got, wanted, strict=True)


@pytest.mark.parametrize("data", [np.ones(3), np.ones(3, np.int32), [1, 1, 1]])
def test_wide_data_warns_at_the_callers_line(data):
    with pytest.warns(conv_gemm.PrecisionWarning) as caught:
        assert conv_gemm.convolve(data, [2.0]).tolist() == [2, 2, 2]
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize(
    ("kind", "words", "arguments"),
    [
        (ValueError, "mode 'middle'", {"mode": "middle"}),
        (ValueError, "mirror", {"boundary": "mirror"}),
        (ValueError, "axes", {"axes": (0, 0)}),
        (ValueError, "axes", {"axes": (0, 2)}),
        (ValueError, "kernel has shape", {"kernel": [1, 2]}),
        (ValueError, "empty", {"kernel": [[]]}),
        (TypeError, "complex", {"kernel": [[1j]]}),
        (TypeError, "data has type", {"data": [["a"]]}),
    ],
)
def test_bad_arguments_are_named(kind, words, arguments):
    with pytest.raises(kind, match=words):
        conv_gemm.convolve(**{"data": numbers(4, 4), "kernel": numbers(2, 2), **arguments})
