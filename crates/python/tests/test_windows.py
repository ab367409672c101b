"""Under default settings, an output depends on its own window alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from references import assert_within_windows, full_convolution, numbers

from conv_gemm import conv, convolve


def bell(taps):
    line = np.exp(-(np.linspace(-2.5, 2.5, taps) ** 2))
    return np.outer(line, line)


def test_fill_values_leave_other_windows_untouched():
    image = numbers(120, 130)
    image[40:44, 70:90] = 1e10
    assert_within_windows(convolve(image, bell(31)), image, bell(31))


def test_data_that_decays_steeply_keeps_its_digits():
    image = np.exp(-0.25 * np.add.outer(np.arange(120), np.arange(130))).astype(np.float32)
    assert_within_windows(convolve(image, bell(31)), image, bell(31))


def test_a_huge_value_leaves_other_windows_of_winograd_untouched():
    x, weight = numbers(16, 20, 20), numbers(16, 16, 3, 3)
    wanted = conv(x, weight, strict=True)
    x[:, 0, 0] = 1e11
    np.testing.assert_allclose(conv(x, weight, algorithm="winograd")[:, 1:], wanted[:, 1:], rtol=0, atol=1e-2)


def test_a_spike_leaves_other_windows_untouched():
    noise = numbers(20_000)
    noise[7000] = 1e7
    assert_within_windows(convolve(noise, numbers(400)), noise, numbers(400))


@pytest.mark.parametrize("method", ["auto", "fft"])
def test_point_sources_leave_zeros_and_nothing_negative(method):
    sky = np.where(numbers(150, 150) > 0.998, 1000, 0).astype(np.float32)
    kernel = bell(17) ** 8 * (2 + numbers(17, 17))
    got = convolve(sky, kernel, method=method)
    assert got.min() == 0
    assert_within_windows(got, sky, kernel)


def test_one_negative_element_keeps_its_outputs():
    data = np.zeros(200_000, np.float32)
    data[-1] = -1
    assert convolve(data, np.ones(500), method="fft")[-500:].max() < -0.99


@given(
    st.sampled_from([((3000,), (200,)), ((40,), (900,)), ((50, 60), (13, 12)), ((6, 5), (20, 21))]),
    st.sampled_from([np.float32, np.float64]),
    st.sampled_from(["auto", "fft"]),
    st.integers(0, 1000),
)
def test_data_over_thirty_orders_of_magnitude(shapes, dtype, method, seed):
    rng = np.random.default_rng(seed)
    # Stretches of like magnitude, so that some windows hold only faint values.
    levels = np.resize(rng.uniform(-15, 15, 8).repeat(np.prod(shapes[0]) // 8), shapes[0])
    data, kernel = (rng.normal(size=shapes[0]) * 10**levels).astype(dtype), rng.normal(size=shapes[1])
    assert_within_windows(convolve(data, kernel, method=method), data, kernel)


def test_an_infinite_tap_does_not_meet_the_zeros_outside():
    assert convolve([1.0, 2, 3, 4], [np.inf, 1, 1]).tolist() == [np.inf] * 4 + [7, 4]


odd_values = st.lists(st.tuples(st.integers(0, 999), st.sampled_from([np.inf, -np.inf, np.nan, 0])), max_size=3)


@given(st.sampled_from([((9,), (4,)), ((500,), (300,)), ((3,), (300,)), ((9, 8), (5, 6))]), odd_values, odd_values)
def test_nans_and_infinities_are_those_of_plain_sums(shapes, in_data, in_kernel):
    data, kernel = (numbers(*shape) for shape in shapes)
    for operand, changes in [(data, in_data), (kernel, in_kernel)]:
        for place, value in changes:
            operand.flat[place % operand.size] = value
    np.testing.assert_allclose(convolve(data, kernel), full_convolution(data, kernel), rtol=0, atol=1e-3)
