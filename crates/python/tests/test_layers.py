import pickle
import tracemalloc
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import NUMPY_MODES, assert_close, numbers, padding_modes
from scipy import signal

from conv_gemm import Conv, conv

small = st.integers(1, 3)
# The size, taps, stride, dilation and pad of each axis.
axes = st.lists(
    st.tuples(st.integers(5, 8), small, small, st.integers(1, 2), st.integers(0, 2)), min_size=1, max_size=3
)


def spread(array, steps):
    """With zeros between the elements of the last axes."""
    sizes = [(size - 1) * step + 1 for size, step in zip(array.shape[-len(steps) :], steps, strict=True)]
    result = np.zeros(array.shape[: -len(steps)] + tuple(sizes))
    result[(..., *(slice(None, None, step) for step in steps))] = array
    return result


@given(axes, small, small, small, padding_modes, st.booleans(), st.sampled_from([np.float32, np.float64]))
def test_a_layer_is_a_sum_of_correlations(axes, groups, channels, filters, mode, channels_last, dtype):
    size, taps, stride, dilation, pads = zip(*axes, strict=True)
    # A third has more digits than float32 holds.
    x = numbers(groups * channels, *size).astype(dtype) / 3
    weight = numbers(groups * filters, channels, *taps).astype(float) / 3
    bias = numbers(len(weight)).astype(float) / 3
    padded = np.pad(x.astype(float), [(0, 0), *zip(pads, pads, strict=True)], NUMPY_MODES[mode])
    inputs = padded.reshape(groups, channels, *padded.shape[1:]).repeat(filters, 0)
    sums = [
        signal.correlate(*pair, "valid")[0] + b for *pair, b in zip(inputs, spread(weight, dilation), bias, strict=True)
    ]
    wanted = np.array(sums)[(..., *(slice(None, None, step) for step in stride))]

    options = {"stride": stride, "dilation": dilation, "padding": pads, "groups": groups, "padding_mode": mode}
    if channels_last:
        x, wanted, options["layout"] = np.moveaxis(x, 0, -1), np.moveaxis(wanted, 0, -1), "nhwc"
    assert_close(conv(x, weight, bias, **options), wanted, weight[0].size + 1, dtype)


@given(axes, small, small)
def test_a_transposed_layer_is_a_sum_of_convolutions(axes, channels, filters):
    size, taps, stride, dilation, pads = zip(*axes, strict=True)
    x, weight = numbers(channels, *size), numbers(channels, filters, *taps)
    pairs = list(zip(spread(x, stride), spread(weight, dilation), strict=True))
    whole = np.array([sum(signal.convolve(plane, kernels[k]) for plane, kernels in pairs) for k in range(filters)])
    got = conv(x[None], weight, stride=stride, dilation=dilation, padding=pads, transposed=True)
    assert_close(got[0], whole[(..., *(slice(pad, -pad or None) for pad in pads))], weight.size)


def test_the_order_of_the_stages():
    x, residual = np.float32([[-4, 1, 9]]), np.float32([[1, 1, 1]])
    options = {"bias": [1], "activation": "leaky-relu:0.5", "clamp": (None, 6), "residual": residual}
    assert conv(x, [[[1]]], **options).tolist() == [[-1, 3, 6]]
    assert conv(x, [[[1]]], **options, residual_last=True).tolist() == [[-0.5, 3, 7]]
    assert conv(x, [[[1]]], activation="relu").tolist() == [[0, 1, 9]]


def test_options_take_the_spellings_of_pytorch_and_show_as_attributes():
    x = np.float32([[-8, 8]])
    layer = Conv(np.ones((2, 1, 1)), stride=1, padding="same", padding_mode="constant", activation="ReLU6")
    assert layer(x).tolist() == [[0, 6]] * 2
    assert (layer.stride, layer.padding, layer.padding_mode, layer.activation) == ((1,), "same", "zeros", "relu6")
    assert (layer.clamp, layer.bias, layer.weight.shape, layer.weight.flags.writeable) == (None, None, (2, 1, 1), False)
    with pytest.raises(AttributeError):
        layer.stride = 2
    assert conv(x, [[[1]]], activation="leaky_relu:0.25").tolist() == [[-2, 8]]
    assert conv(x, np.ones((2, 1, 1)), slopes=[0.5, -1]).tolist() == [[-4, 8], [8, 8]]


def test_an_input_that_is_stored_channels_last_is_not_copied():
    x = np.moveaxis(numbers(300, 200, 16), -1, 0)
    layer, residual = Conv(numbers(2, 16, 3, 3)), numbers(2, 298, 198)
    wanted = layer(x.copy(), residual=residual)
    assert_close(layer(x, residual=residual), wanted, 145)
    tracemalloc.start()
    y = layer(x)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < x.nbytes / 4 and np.moveaxis(y, 0, -1).flags.c_contiguous


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_integers_are_exact(dtype):
    x, weight, bias = (100 * abs(numbers(1, 2, 9))).astype(dtype), (127 * numbers(3, 2, 2)).astype(np.int8), [5, -7, 9]
    sums = np.array(
        [[signal.correlate(x[0] - 3.0, w - 1.0, "valid")[0] + b for w, b in zip(weight, bias, strict=True)]]
    )
    options = {"input_zero_point": 3, "weight_zero_point": 1}
    np.testing.assert_array_equal(conv(x, weight, bias, **options), sums.astype(np.int32), strict=True)
    options |= {"input_scale": 0.5, "weight_scale": [1, 2, 4]}
    reals = sums * [[0.5], [1], [2]]
    np.testing.assert_array_equal(conv(x, weight, bias, **options), reals.astype(np.float32), strict=True)
    wanted = np.clip(np.round(reals / 64) + 9, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)
    np.testing.assert_array_equal(
        conv(x, weight, bias, **options, output_scale=64, output_zero_point=9), wanted, strict=True
    )


def test_the_type_follows_the_input():
    layer = Conv(np.int8([[[2]]]))
    floats = [("f2", "f2"), (">f2", "f2"), ("f4", "f4"), ("f8", "f8")]
    for given_type, wanted in [*floats, ("?", "f4"), ("i2", "f4"), ("i4", "f8"), ("u8", "f8"), ("u1", "i4")]:
        np.testing.assert_array_equal(layer(np.ones((1, 3), given_type)), np.full((1, 3), 2, wanted), strict=True)


def test_the_numbers_of_the_stages_keep_their_digits_in_float64():
    x = np.array([[-1.0, 1.0]])
    assert conv(x, [[[1]]], activation="leaky-relu", clamp=(None, 0.1)).tolist() == [[-0.01, 0.1]]
    assert conv(x, [[[1]]], activation="leaky-relu:0.1234567890123").tolist() == [[-0.1234567890123, 1]]


def test_weights_past_the_range_of_float32_keep_their_products():
    np.testing.assert_array_equal(
        conv(np.float32([[2.0**100]]), [[[2.0**-200]]]), np.float32([[2.0**-100]]), strict=True
    )


def test_a_masked_operand_is_refused():
    masked = np.ma.masked_equal([[[1.0, 9.0]]], 9)
    for operands in [(masked, [[[1]]]), (np.ones((1, 1, 2)), masked)]:
        with pytest.raises(ValueError, match="masked"):
            conv(*operands)


def test_the_pickles_of_the_first_release_open():
    floats, integers = pickle.loads((Path(__file__).parent / "stored/layers-0.1.0.pickle").read_bytes())
    for dtype in (np.float32, np.float64):
        wanted = np.array([[-0.875, -1.625, -7.375, 3]], dtype)
        np.testing.assert_array_equal(floats(np.array([[1, 2, 8]], dtype)), wanted, strict=True)
    assert integers(np.uint8([[10, 12, 14, 16]])).tolist() == [[106, 108, 111, 98]]


def test_the_pickles_of_the_second_release_open():
    layer = pickle.loads((Path(__file__).parent / "stored/layer-0.2.0.pickle").read_bytes())
    assert layer.precision == "full"
    assert layer(np.float32([[1, 2, -8]])).tolist() == [[5.5, -3.375]]


def test_the_fast_precision_is_close_and_is_stored():
    rng = np.random.default_rng(1)
    weight, x = rng.standard_normal((128, 128, 1), np.float32), rng.standard_normal((128, 200), np.float32)
    layer = pickle.loads(pickle.dumps(Conv(weight, precision="fast", layout="nhwc")))
    assert layer.precision == "fast"
    wanted = conv(x.T, weight, layout="nhwc")
    error = np.linalg.norm(layer(x.T) - wanted) / np.linalg.norm(wanted)
    assert error < 1.5e-3
    # The engine names the plans that multiply in fixed point, which not every CPU has.
    assert (error > 0) == ("fast" in layer._layer(x.dtype, "nhwc").plan([200]).name)
    assert conv(np.float32([[1e30]]), [[[1e-50]]], precision="fast").item() == pytest.approx(1e-20, 1e-6, 0)


@pytest.mark.parametrize(
    ("x", "options", "cause"),
    [
        (np.float32([[1]]), {"precision": "half"}, "full, fast"),
        (np.float32([[1]]), {"precision": "fast", "strict": True}, "strict"),
        (np.float64([[1]]), {"precision": "fast"}, "f64"),
        (np.uint8([[1]]), {"precision": "fast"}, "u8"),
    ],
)
def test_the_fast_precision_is_refused_where_it_cannot_be_had(x, options, cause):
    with pytest.raises(ValueError, match=cause):
        conv(x, np.int8([[[1]]]), **options)


def test_a_layer_owns_its_weights_takes_any_size_and_pickles():
    weight = numbers(4, 2, 3)
    layer, original = Conv(weight, padding="same", activation="gelu"), weight.copy()
    weight[...] = 0
    for x in (numbers(size % 3, 2, size) for size in range(1, 20)):
        wanted = conv(x, original, padding=1, activation="gelu")
        np.testing.assert_array_equal(layer(x), wanted)
        np.testing.assert_array_equal(pickle.loads(pickle.dumps(layer))(x), wanted)


def test_out_may_be_strided_or_the_residual():
    layer, x = Conv([[[2]]]), np.float32([[1, 2]])
    wide = np.ones((1, 4), np.float32)
    assert layer(x, out=wide[:, ::2]).base is wide
    assert wide.tolist() == [[2, 1, 4, 1]]
    out = np.float32([[10, 20]])
    assert layer(x, residual=out, out=out) is out
    assert out.tolist() == [[12, 24]]


def test_bad_arrays_leave_out_untouched():
    layer, x, out = Conv(numbers(2, 2, 1)), numbers(1, 2, 5), np.zeros((1, 2, 5), np.float32)
    for kind, words, arguments in [
        (ValueError, "channels", {"x": numbers(2, 1, 5)}),
        (ValueError, "axes", {"x": numbers(5)}),
        (ValueError, "out has shape", {"x": numbers(1, 2, 4)}),
        (TypeError, "out has type float32", {"x": x.astype(np.float16)}),
        (ValueError, "residual has shape", {"x": x, "residual": numbers(1, 5, 2)}),
        (ValueError, "overlaps", {"x": out[:, ::-1]}),
    ]:
        with pytest.raises(kind, match=words):
            layer(**arguments, out=out)
    assert not out.any()


@pytest.mark.parametrize(
    ("kind", "words", "options"),
    [
        (ValueError, "stride -1", {"stride": -1}),
        (ValueError, "stride 1.5", {"stride": 1.5}),
        (ValueError, "dilation", {"dilation": (1, 1, 1)}),
        (ValueError, "padding 'full'", {"padding": "full"}),
        (ValueError, "groups", {"groups": 3}),
        (ValueError, "swish", {"activation": "swish"}),
        (ValueError, "clamp", {"clamp": 6}),
        (ValueError, "bias", {"bias": [1, 2, 3]}),
        (ValueError, "input_scale needs weights", {"input_scale": 1}),
        (TypeError, "strides", {"strides": 1}),
        (MemoryError, "allocate|too large", {"padding": 10**7}),
    ],
)
def test_bad_options_are_named(kind, words, options):
    with pytest.raises(kind, match=words):
        conv(numbers(1, 2, 5, 5), numbers(4, 2, 3, 3), **options)


def test_out_may_have_the_other_byte_order():
    layer, x = Conv(numbers(64, 64, 2)), numbers(1, 64, 3)
    out = np.empty((1, 64, 2), np.dtype(np.float32).newbyteorder())
    np.testing.assert_array_equal(layer(x, out=out), layer(x))


def test_the_extension_refuses_arrays_that_overlap_through_different_bases():
    memory = bytearray(48)
    x, y = (np.frombuffer(memoryview(memory)[first:][:32], np.float32) for first in (0, 16))
    plan = Conv(np.ones((1, 1, 1)))._layer(x.dtype, "nchw").plan([8])
    for arrays in (x, y), (np.ones(8, np.float32), y, x):
        with pytest.raises(ValueError, match="overlaps"):
            plan.run(*arrays)
