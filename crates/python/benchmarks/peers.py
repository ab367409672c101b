"""Prints the table of docs/python.md. It needs scipy, opencv-python-headless and torch."""

import re
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from scipy import signal

import conv_gemm

FILTERS = [
    ((2048, 2048), (3, 3)),
    ((2048, 2048), (15, 15)),
    ((2048, 2048), (31, 31)),
    ((2048, 2048), (101, 101)),
    ((1080, 1920, 3), (21, 21)),
    ((128, 128, 128), (5, 5, 5)),
    ((128, 128, 128), (15, 15, 15)),
    ((480_000,), (255,)),
    ((480_000,), (48_000,)),
]
SUITE = Path(__file__).parents[3] / "benches/suites/resnet50.txt"


def numbers(*shape: int) -> Any:
    return np.random.default_rng(1).random(shape, np.float32) - np.float32(0.5)


def milliseconds(sides: dict[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """The best time of each side, taking turns."""
    times = [[timeit.timeit(side, number=1) for side in sides.values()] for _ in range(rounds)]
    return dict(zip(sides, 1e3 * np.min(times, axis=0), strict=True))


def use_threads(threads: int) -> None:
    for set_threads in (conv_gemm.set_num_threads, cv2.setNumThreads, torch.set_num_threads):
        set_threads(threads)


def filters() -> None:
    print("| data | kernel | conv_gemm | SciPy | OpenCV |\n| --- | --- | ---: | ---: | ---: |")
    for shape, taps in FILTERS:
        data, kernel, axes = numbers(*shape), numbers(*taps), tuple(range(len(taps)))
        spread = kernel.reshape(taps + (1,) * (len(shape) - len(taps)))
        sides: dict[str, Callable[[], Any]] = {
            "ours": partial(conv_gemm.convolve, data, kernel, "same", axes=axes),
            "fft": partial(signal.fftconvolve, data, spread, "same", axes=axes),
            "overlap": partial(signal.oaconvolve, data, spread, "same", axes=axes),
        }
        if len(taps) == 2:
            sides["opencv"] = partial(cv2.filter2D, data, -1, kernel, borderType=cv2.BORDER_CONSTANT)
        best = milliseconds(sides, 5)
        times = [best["ours"], min(best["fft"], best["overlap"]), best.get("opencv")]
        sizes = ["x".join(map(str, sizes)) for sizes in (shape, taps)]
        print("|", " | ".join(sizes + [f"{time:.1f}" if time else "" for time in times]), "|")


def resnet50() -> dict[str, float]:
    totals = {"conv_gemm": 0.0, "PyTorch": 0.0}
    for line in re.findall(r"^[^#\n].*", SUITE.read_text(), re.MULTILINE):
        field = {name: int(value) for name, value in re.findall(r"([a-z]+)(\d+)", line.split('n"')[0])}
        x, bias = numbers(1, field["ic"], field["ih"], field["ih"]), numbers(field["oc"])
        weight = numbers(field["oc"], field["ic"], field["kh"], field["kh"])
        options: dict[str, Any] = {"stride": field.get("sh", 1), "padding": field.get("ph", 0)}
        sides: dict[str, Callable[[], Any]] = {
            "conv_gemm": partial(conv_gemm.Conv(weight, bias, **options), x),
            "PyTorch": partial(torch.conv2d, *map(torch.from_numpy, (x, weight, bias)), **options),
        }
        count = re.search(r"\*(\d+)", line)
        # Each side has runs in a row, because the other's idle threads spin for a while.
        for name in 2 * list(sides):
            totals[name] += milliseconds({name: sides[name]}, 20)[name] * (int(count[1]) if count else 1) / 2
    return totals


if __name__ == "__main__":
    all_threads = conv_gemm.get_num_threads()
    use_threads(1)
    filters()
    for threads in sorted({1, all_threads}):
        use_threads(threads)
        print(
            f"ResNet-50's layers on {threads} threads:",
            ", ".join(f"{name} {time:.1f} ms" for name, time in resnet50().items()),
        )
