import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from references import NUMPY_MODES, assert_close, numbers, padding_modes
from scipy import signal

import conv_gemm

names = st.sampled_from(["convolve", "correlate"])
modes = st.sampled_from(["full", "same", "valid"])
methods = st.sampled_from(["auto", "direct", "fft"])
types = st.sampled_from(["f4", "f8", "c8", "c16"])
shapes = st.lists(st.tuples(st.integers(1, 12), st.integers(1, 7)), min_size=1, max_size=3)
SQUARE = numbers(4, 4)


def typed_numbers(shape, dtype):
    real, imaginary = np.random.default_rng(shape).uniform(-1, 1, (2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def type_of_result(data, kernel):
    return np.result_type(data, np.complex64 if kernel.dtype.kind == "c" else np.float32)


@given(names, modes, methods, shapes, types, types)
def test_filters_are_those_of_scipy(name, mode, method, shapes, data_type, kernel_type):
    data, kernel = map(typed_numbers, zip(*shapes, strict=True), [data_type, kernel_type])
    try:
        wanted = getattr(signal, name)(data * np.float64(1), kernel * np.float64(1), mode, method="direct")
    except ValueError:
        with pytest.raises(ValueError, match="valid"):
            getattr(conv_gemm, name)(data, kernel, mode, method)
    else:
        got = getattr(conv_gemm, name)(data, kernel, mode, method)
        assert_close(got, wanted, max(data.size, kernel.size), type_of_result(data, kernel))


@given(
    names, modes, methods, st.sampled_from([((9,), (700,)), ((3, 4), (30, 21)), ((2, 1, 3), (9, 8, 7))]), types, types
)
def test_the_kernel_may_be_far_larger_than_the_data(name, mode, method, shapes, data_type, kernel_type):
    data, kernel = map(typed_numbers, shapes, [data_type, kernel_type])
    wanted = getattr(signal, name)(data * np.float64(1), kernel * np.float64(1), mode, method="direct")
    assert_close(getattr(conv_gemm, name)(data, kernel, mode, method), wanted, data.size, type_of_result(data, kernel))


@given(shapes, padding_modes)
def test_boundaries_are_those_of_numpy(shapes, boundary):
    data, kernel = (numbers(*shape) for shape in zip(*shapes, strict=True))
    padded = np.pad(data.astype(float), [(taps - 1, taps - 1) for taps in kernel.shape], NUMPY_MODES[boundary])
    wanted = signal.convolve(padded, kernel.astype(float), "valid")
    assert_close(conv_gemm.convolve(data, kernel, boundary=boundary), wanted, kernel.size)


@given(shapes, padding_modes, st.data())
def test_the_origin_moves_the_result_within_the_full_one(shapes, boundary, draws):
    data, kernel = (numbers(*shape) for shape in zip(*shapes, strict=True))
    starts = [draws.draw(st.integers(0, taps - 1)) for taps in kernel.shape]
    origin = [start - (taps - 1) // 2 for start, taps in zip(starts, kernel.shape, strict=True)]
    full = conv_gemm.convolve(data, kernel, boundary=boundary)
    wanted = full[tuple(slice(start, start + size) for start, size in zip(starts, data.shape, strict=True))]
    # Each origin belongs to the axis that stands at its place.
    got = conv_gemm.convolve(data, kernel, "same", boundary=boundary, axes=range(data.ndim)[::-1], origin=origin[::-1])
    assert_close(got, wanted, kernel.size)


# The lengths of data and kernel along an axis, and whether it is filtered.
any_axis = st.sampled_from(
    [
        (7, 3, True),
        (18, 4, True),
        (70, 2, True),
        (5, 1, True),
        (3, 1, False),
        (17, 1, False),
        (2, 2, False),
        (1, 3, False),
    ]
)


@given(names, st.lists(any_axis, min_size=1, max_size=5), padding_modes, methods, types, types)
def test_other_axes_broadcast(name, lengths, boundary, method, data_type, kernel_type):
    shape, taps, are_filtered = zip(*lengths, strict=True)
    axes = np.flatnonzero(are_filtered).tolist()
    assume(axes and sum(taps[axis] > 1 for axis in axes) <= 3 and np.prod(shape) < 20_000)
    data, kernel = typed_numbers(shape, data_type), typed_numbers(taps, kernel_type)
    widths = [(length // 2, (length - 1) // 2) if is_filtered else (0, 0) for _, length, is_filtered in lengths]
    padded = np.pad(data.astype(np.clongdouble), widths, NUMPY_MODES[boundary])
    turned = kernel if name == "convolve" else np.flip(kernel, axes).conj()
    wanted = signal.fftconvolve(padded, turned.astype(np.clongdouble), "valid", axes)
    got = getattr(conv_gemm, name)(data, kernel, "same", method, boundary=boundary, axes=np.subtract(axes, data.ndim))
    assert_close(got, wanted, kernel.size, type_of_result(data, kernel))


def test_the_order_of_the_axes_does_not_transpose_the_kernel():
    photo, kernel = numbers(6, 7, 3), numbers(2, 4)
    wanted = signal.fftconvolve(photo, kernel[..., None], axes=(1, 0))
    assert_close(conv_gemm.convolve(photo, kernel, axes=(1, 0)), wanted, kernel.size)
    assert_close(conv_gemm.convolve(photo[..., 0], kernel, axes=(1, 0)), wanted[..., 0], kernel.size)


def test_no_signals_give_an_empty_result():
    assert conv_gemm.convolve(np.ones((0, 5)), [1, 1], axes=1).shape == (0, 6)
    assert conv_gemm.convolve(np.ones((5, 0), int), [1, 1], axes=0).shape == (6, 0)


def test_a_kernel_that_changes_is_never_served_stale():
    data, kernel = np.float32([1, 2]), np.float32([1, 1])
    assert conv_gemm.convolve(data, kernel).tolist() == [1, 3, 2]
    kernel[0] = 5
    assert conv_gemm.convolve(data, kernel).tolist() == [5, 11, 2]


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


@pytest.mark.parametrize(
    ("kind", "words", "arguments"),
    [
        (ValueError, "mode 'middle'", {"mode": "middle"}),
        (ValueError, "mirror", {"boundary": "mirror"}),
        (ValueError, "axes", {"axes": (0, 0)}),
        (ValueError, "axes", {"axes": (0, 2)}),
        (ValueError, "kernel has shape", {"kernel": [1, 2]}),
        (ValueError, "empty", {"kernel": [[]]}),
        (ValueError, "broadcast", {"axes": 1}),
        (ValueError, "at most 3", {"data": numbers(2, 2, 2, 2), "kernel": numbers(2, 2, 2, 2)}),
        (ValueError, "method 'winograd'", {"method": "winograd"}),
        (ValueError, "strict", {"method": "fft", "strict": True}),
        (ValueError, "origin", {"origin": 1}),
        (ValueError, "origin 2", {"origin": 2, "mode": "same"}),
        (ValueError, "dtype float16", {"dtype": np.float16}),
        (ValueError, "int64", {"dtype": int}),
        (ValueError, "float64 cannot hold", {"kernel": [[1j]], "dtype": float}),
        (ValueError, "out has shape", {"out": np.empty((4, 4))}),
        (ValueError, "overlaps", {"data": SQUARE, "mode": "same", "out": SQUARE.T}),
        (ValueError, "masked", {"kernel": np.ma.masked_equal([[1.0, 9]], 9)}),
        (TypeError, "out has type uint8", {"out": np.empty((5, 5), np.uint8)}),
        (TypeError, "data has type", {"data": [["a"]]}),
        (MemoryError, "allocate", {"data": np.broadcast_to(1, (10**8, 10**8))}),
        (MemoryError, "too large", {"data": np.broadcast_to(True, (2**31, 2**31))}),
    ],
)
def test_bad_arguments_are_named(kind, words, arguments):
    with pytest.raises(kind, match=words):
        conv_gemm.convolve(**{"data": SQUARE, "kernel": numbers(2, 2), **arguments})


def test_a_single_tap_scales():
    data = np.ma.array(np.float32([[2.0**100, 2, 3]]), mask=[[False, True, False]])
    got = conv_gemm.convolve(data, [[2.0**-170], [-2]], axes=1)
    assert got.dtype == np.float32
    assert got.mask.tolist() == [[False, True, False]] * 2
    assert got.data.tolist() == [[2.0**-70, 0, 0], [-(2.0**101), 0, -6]]
    assert conv_gemm.correlate(np.uint8([[1, 200]]), [[0.5]], "same").tolist() == [[0.5, 100]]
