"""Times layers on data that the transforms' guard has to work on, as a share of the time that plain sums take."""

import functools
import timeit
from typing import Any

import numpy as np
from numpy.typing import NDArray

import conv_gemm

# The shape of the weights, and the size of the image.
LAYERS = {
    "3x3, 64 channels, 112x112": ((64, 64, 3, 3), (112, 112)),
    "3x3, 256 channels, 28x28": ((256, 256, 3, 3), (28, 28)),
    "3x3, 16 channels, 200x200": ((16, 16, 3, 3), (200, 200)),
    "7x7, 32 channels, 80x80": ((32, 32, 7, 7), (80, 80)),
    "15x15, grey, 1024x1024": ((1, 1, 15, 15), (1024, 1024)),
    "31x31, grey, 1024x1024": ((1, 1, 31, 31), (1024, 1024)),
    "101x101, grey, 1024x1024": ((1, 1, 101, 101), (1024, 1024)),
}
TURNS = 5

rng = np.random.default_rng(0)


def images(size: tuple[int, ...], channels: int) -> dict[str, NDArray[Any]]:
    noise = rng.standard_normal((*size, channels))
    squares = np.add.outer(*(np.linspace(-1, 1, side) ** 2 for side in size))[..., None]
    return {
        "noise": noise,
        "99% zeros": np.maximum(noise - 2.3, 0),
        "log-normal pixels": noise * np.exp(2 * noise[..., :1]),
        "a glow": noise * np.exp(-80 * squares),
        "0.1% infinite pixels": np.where(rng.random(squares.shape) < 0.001, np.inf, noise),
    }


def seconds(layer: conv_gemm.Conv, image: NDArray[Any]) -> float:
    image = image.astype(np.float32)
    return min(timeit.repeat(functools.partial(layer, image, out=layer(image)), number=1, repeat=TURNS))


def main() -> None:
    conv_gemm.set_num_threads(1)
    for name, (shape, size) in LAYERS.items():
        weight = rng.standard_normal(shape, np.float32)
        auto, strict = (conv_gemm.Conv(weight, padding="same", layout="nhwc", strict=each) for each in (False, True))
        data = images(size, shape[1])
        plain = seconds(strict, data["noise"])
        shares = ", ".join(f"{kind} {seconds(auto, image) / plain:.2f}" for kind, image in data.items())
        print(f"{name}: strict {plain * 1e3:.1f} ms; {shares}")


if __name__ == "__main__":
    main()
