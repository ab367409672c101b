"""Prints the table of the operators between layers: each alone in a network, beside a plain copy and beside PyTorch."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from conv_gemm import _engine
from conv_gemm.torch._draft import Node
from conv_gemm.torch._replay import POOL

CHANNELS = 64
SIDES = 28, 448
GAINS = torch.rand(CHANNELS)
NUMBERS = GAINS.double().numpy()


class Operator(NamedTuple):
    # The engine's operator and its options, and PyTorch's function.
    name: str
    options: tuple[Any, ...]
    function: Callable[..., Tensor]
    # The side of a second operand, over that of the first. 0 stands for one pixel.
    second: int | None = None
    output_channels_last: bool = True


class Output(NamedTuple):
    node: int
    channels_last: bool


OPERATORS = {
    "max pool, 3x3 at stride 2": Operator(
        "max_pool", ([3], [2], [1], [1], False, True), lambda x: F.max_pool2d(x, 3, 2, 1)
    ),
    "average pool, 2x2": Operator("avg_pool", ([2], [2], [0], [1], False, True), lambda x: F.avg_pool2d(x, 2)),
    "adaptive average pool, to 7x7": Operator("adaptive_avg_pool", ([7],), lambda x: F.adaptive_avg_pool2d(x, 7)),
    "global average pool": Operator("global_avg_pool", (), lambda x: x.mean((2, 3))),
    "nearest resize, by 2": Operator("resize_by", ([2.0], "nearest", False), partial(F.interpolate, scale_factor=2)),
    "linear resize, by 2": Operator(
        "resize_by", ([2.0], "linear", False), partial(F.interpolate, scale_factor=2, mode="bilinear")
    ),
    "reflecting pad": Operator("pad", ([2] * 4, "reflect"), lambda x: F.pad(x, [2] * 4, "reflect")),
    "pixel shuffle": Operator("pixel_shuffle", (2,), lambda x: F.pixel_shuffle(x, 2)),
    "batch norm": Operator("affine", (NUMBERS, NUMBERS), lambda x: F.batch_norm(x, GAINS, GAINS)),
    "group norm": Operator("group_norm", (8, 1e-5), lambda x: F.group_norm(x, 8)),
    "instance norm": Operator("instance_norm", (1e-5,), F.instance_norm),
    "layer norm": Operator("layer_norm", (1e-5,), lambda x: F.layer_norm(x.permute(0, 2, 3, 1), [CHANNELS])),
    "ReLU": Operator("clamp", (0.0, np.inf), F.relu),
    "SiLU": Operator("activation", ("silu", 0.0), F.silu),
    "sum": Operator("add", (), torch.add, 1),
    "gate": Operator("mul", (), torch.mul, 0),
    "concatenation, by copies": Operator("concat", (), lambda *parts: torch.cat(parts, 1), 1),
    "channels last to first": Operator(
        "slice", (0, CHANNELS), lambda x: x.permute(0, 2, 3, 1).contiguous(), None, False
    ),
}


def row(operator: Operator, side: int, rounds: int) -> list[float]:
    """Our microseconds, the copy's time over ours, and PyTorch's."""
    sides = [side] if operator.second is None else [side, max(side * operator.second, 1)]
    inputs = [torch.randn(1, length, length, CHANNELS) for length in sides]
    nodes = [Node("input", [], (True,), "", 0) for _ in inputs]
    nodes.append(Node(operator.name, list(range(len(inputs))), operator.options, "", 0))
    network = _engine.Network(nodes, [Output(len(inputs), operator.output_channels_last)], False, "full", POOL)
    shapes = [list(x.shape) for x in inputs]
    output = torch.zeros(network.plan(shapes)[0][0])
    addresses = [x.data_ptr() for x in inputs], [output.data_ptr()]
    # A copy that reads and writes as many bytes in all.
    source, target = torch.zeros(2, sum(x.numel() for x in [*inputs, output]) // 2)
    last = [x.permute(0, 3, 1, 2) for x in inputs]
    first = [x.contiguous() for x in last]
    calls = [partial(target.copy_, source), partial(operator.function, *first)]
    calls += [partial(operator.function, *last)] * operator.output_channels_last
    number, times = max(2, 20000 // side**2), []
    for _ in range(rounds):
        # The time of its passes leaves out the start of the network, which all its operators share.
        ours = min(sum(seconds for _, seconds in network.profile(shapes, addresses)) for _ in range(number))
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
