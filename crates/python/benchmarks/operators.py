"""Prints the table of the operators between layers: each alone in a network, beside a plain copy and beside PyTorch."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from conv_gemm.torch import optimize
from conv_gemm.torch._replay import POOL

CHANNELS = 64
SIDES = 28, 448
GAINS = torch.rand(CHANNELS)


class Operator(NamedTuple):
    function: Callable[..., Tensor]
    # The side of a second operand, over that of the first. 0 stands for one pixel.
    second: int | None = None


OPERATORS = {
    "max pool, 3x3 at stride 2": Operator(lambda x: F.max_pool2d(x, 3, 2, 1)),
    "average pool, 2x2": Operator(lambda x: F.avg_pool2d(x, 2)),
    "adaptive average pool, to 7x7": Operator(lambda x: F.adaptive_avg_pool2d(x, 7)),
    "global average pool": Operator(lambda x: x.mean((2, 3))),
    "nearest resize, by 2": Operator(partial(F.interpolate, scale_factor=2)),
    "linear resize, by 2": Operator(partial(F.interpolate, scale_factor=2, mode="bilinear")),
    "reflecting pad": Operator(lambda x: F.pad(x, [2] * 4, "reflect")),
    "pixel shuffle": Operator(lambda x: F.pixel_shuffle(x, 2)),
    "batch norm": Operator(lambda x: F.batch_norm(x, GAINS, GAINS)),
    "group norm": Operator(lambda x: F.group_norm(x, 8)),
    # The result has the layout that PyTorch gives it, which takes one more pass.
    "instance norm, to channels first": Operator(F.instance_norm),
    "layer norm": Operator(lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [CHANNELS])),
    "ReLU": Operator(F.relu),
    "SiLU": Operator(F.silu),
    "sum": Operator(torch.add, 1),
    "gate": Operator(torch.mul, 0),
    "concatenation, by copies": Operator(lambda *parts: torch.cat(parts, 1), 1),
}


class Alone(nn.Module):
    def __init__(self, operator: Operator) -> None:
        super().__init__()
        self.function = operator.function

    def forward(self, *inputs: Tensor) -> Tensor:
        # A light operator only moves after another one, and the engine makes no pass for this pad.
        return self.function(*(F.pad(x, [0] * 4) for x in inputs))


def row(operator: Operator, side: int, rounds: int) -> list[float]:
    """Our microseconds, the copy's time over ours, and PyTorch's."""
    sides = [side] if operator.second is None else [side, max(side * operator.second, 1)]
    last = [torch.randn(1, length, length, CHANNELS).permute(0, 3, 1, 2) for length in sides]
    first = [x.contiguous() for x in last]
    fast: Any = optimize(Alone(operator).eval())
    output = fast(*last)
    profile = partial(fast._model.forward.records.latest.steps.profile, last, fast._settings, POOL)
    # A copy that reads and writes as many bytes in all.
    source, target = torch.zeros(2, sum(x.numel() for x in [*last, output]) // 2)
    calls = [partial(target.copy_, source), partial(operator.function, *first), partial(operator.function, *last)]
    number, times = max(2, 20000 // side**2), []
    for _ in range(rounds):
        # The time of its passes leaves out the start of the network, which all its operators share.
        ours = min(sum(seconds for _, seconds in profile()) for _ in range(number))
        times.append([ours, *(min(timeit.repeat(call, number=1, repeat=number)) for call in calls)])
    ours, copy, *theirs = np.min(times, 0)
    return [1e6 * ours, copy / ours, min(theirs) / ours]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    print("| operator |", " | ".join(f"{side}x{side}, µs | of a copy's speed | of PyTorch's" for side in SIDES), "|")
    print("| --- |" + " ---: |" * 3 * len(SIDES))
    for title, operator in OPERATORS.items():
        cells = ("{:.0f} | {:.2f} | {:.1f}".format(*row(operator, side, rounds)) for side in SIDES)
        print(f"| {title} |", " | ".join(cells), "|", flush=True)
