"""Times 300 seeded filters beside the fastest of SciPy's, and plots the ratios. It needs scipy and matplotlib."""

import math
import sys
import timeit
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from matplotlib import pyplot
from numpy.typing import NDArray
from scipy import ndimage, signal

import conv_gemm

CALLS = 300
TURNS = 3
TYPES = ["float32", "float64", "uint8"]
# ndimage has only plain sums, and no hope beyond this.
MOST_TAPS_FOR_NDIMAGE = 100


class Call(NamedTuple):
    shape: tuple[int, ...]
    taps: tuple[int, ...]
    axes: tuple[int, ...]
    dtype: str
    mode: Any


class Timing(NamedTuple):
    call: Call
    ours: float
    peer: float

    @property
    def ratio(self) -> float:
        return self.peer / self.ours


def draw(rng: np.random.Generator) -> Call:
    """Data of 10,000 to 2 million elements. Every length is even on a logarithmic scale."""
    filtered = rng.integers(1, 4)
    others = [round(16 ** rng.random()) for _ in range(rng.integers(3))]
    elements = 1e4 * 200 ** rng.random() / math.prod(others)
    sizes = [max(round(elements**share), 2) for share in rng.dirichlet([4] * filtered)]
    lengths = [(size, round(size ** rng.random())) for size in sizes] + [(size, 1) for size in others]
    order = rng.permutation(len(lengths)).tolist()
    shape, taps = zip(*(lengths[axis] for axis in order), strict=True)
    axes = tuple(place for place, axis in enumerate(order) if axis < filtered)
    return Call(shape, taps, axes, str(rng.choice(TYPES)), str(rng.choice(["full", "same", "valid"])))


def peers(call: Call, data: NDArray[Any], kernel: NDArray[Any]) -> list[Callable[[], Any]]:
    found: list[Callable[[], Any]] = [
        lambda: signal.fftconvolve(data, kernel, call.mode, call.axes),
        lambda: signal.oaconvolve(data, kernel, call.mode, call.axes),
    ]
    # Its result holds that of "valid".
    if call.mode != "full" and kernel.size <= MOST_TAPS_FOR_NDIMAGE:
        found.append(lambda: ndimage.convolve(data, kernel, kernel.dtype, "constant"))
        if kernel.size == max(call.taps):
            axis = call.axes[0] if kernel.size == 1 else call.taps.index(kernel.size)
            found.append(lambda: ndimage.convolve1d(data, kernel.ravel(), axis, kernel.dtype, "constant"))
    return found


def measure(call: Call, rng: np.random.Generator) -> Timing:
    data = (255 * rng.random(call.shape)).astype(call.dtype)

    def turn() -> list[float]:
        # A new kernel, so that no plan is kept from the last turn.
        kernel = rng.random(call.taps, np.float64 if call.dtype == "float64" else np.float32)
        sides = [lambda: conv_gemm.convolve(data, kernel, call.mode, axes=call.axes), *peers(call, data, kernel)]
        return [timeit.timeit(side, number=1) for side in sides]

    ours, *others = np.min([turn() for _ in range(TURNS)], axis=0)
    return Timing(call, ours, min(others))


def plot(timings: list[Timing], path: str) -> None:
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for dtype, marker in zip(TYPES, "os^", strict=True):
        own = [timing for timing in timings if timing.call.dtype == dtype]
        axes.loglog([1e3 * each.peer for each in own], [each.ratio for each in own], marker, markersize=3, label=dtype)
    axes.axhline(1, color="grey", linewidth=1)
    axes.set(xlabel="milliseconds of SciPy's fastest", ylabel="its time over conv_gemm's")
    axes.legend()
    figure.savefig(path, dpi=100)


def report(timings: list[Timing]) -> None:
    long = sorted((each for each in timings if max(each.ours, each.peer) > 1e-3), key=lambda each: each.ratio)
    wins = sum(each.ratio > 1 for each in long)
    median = long[len(long) // 2].ratio
    print(f"Of {len(long)} calls over a millisecond, {wins} are faster. The median ratio is {median:.2f}.")
    for each in long[: len(long) - wins]:
        print(f"{each.ratio:.2f}: {1e3 * each.ours:.1f} ms for {each.call}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("usage: random_calls.py PLOT.png")
    conv_gemm.set_num_threads(1)
    shapes, values = np.random.default_rng(1), np.random.default_rng(2)
    measured = [measure(draw(shapes), values) for _ in range(CALLS)]
    report(measured)
    plot(measured, sys.argv[1])
