"""Models and comparisons for the tests of `optimize`."""

import contextlib
import io
import random
import warnings
from types import SimpleNamespace

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_flatten

from conv_gemm.torch import optimize

LAST = torch.channels_last


@contextlib.contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


class Net(nn.Module):
    """Some modules under any forward pass."""

    def __init__(self, step, channels=8):
        super().__init__()
        self.step, self.calls = step, 0
        self.a, self.b = (nn.Conv2d(channels, channels, 3, padding=1) for _ in range(2))
        self.wide, self.valid = nn.Conv2d(2 * channels, channels, 1), nn.Conv2d(channels, channels, 3)
        self.up, self.linear = (
            nn.ConvTranspose2d(channels, channels, 3, 2, 1, 1, groups=2),
            nn.Linear(channels, channels),
        )
        self.norm, self.instance_norm, self.prelu = (
            nn.BatchNorm2d(channels),
            nn.InstanceNorm2d(channels),
            nn.PReLU(channels),
        )
        self.gain = nn.Parameter(torch.rand(channels, 1, 1))
        self.encoder = nn.TransformerEncoderLayer(channels, 2, 4, batch_first=True)
        self.through = lambda x: self.b(x)
        self.memory = SimpleNamespace(last=1.0, counts=[torch.zeros(())], dice=random.Random(1))
        self.register_buffer("total", torch.zeros(1))
        for tensor in (*self.norm.parameters(), self.norm.running_mean, self.norm.running_var, self.prelu.weight):
            nn.init.uniform_(tensor, 0.3, 1)
        self.eval()

    def forward(self, x, *more, **options):
        return self.step(self, x, *more, **options)


def telling_strides(tensor):
    return [stride for stride, size in zip(tensor.stride(), tensor.shape, strict=True) if size > 1]


def assert_agree(fast, model, x, share=1e-4, **options):
    """In the results, their layouts, and what becomes of the input."""
    outcomes = []
    for module in (fast, model):
        torch.manual_seed(2)
        np.random.seed(2)
        with torch.no_grad():
            outcomes.append(
                tree_flatten(
                    (module(own := torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x), **options), own)
                )
            )
    (got, structure), (wanted, wanted_structure) = outcomes
    assert structure == wanted_structure
    for y, z in zip(got, wanted, strict=True):
        torch.testing.assert_close(y, z, rtol=0, atol=share * z.abs().max().item())
        assert telling_strides(y) == telling_strides(z)


def in_pytorch(fast, x, operator="aten::convolution"):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        fast(x.clone())
    return sum(event.name == operator for event in profile.function_events)


def classifier():
    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish()]
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


def stored(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def assert_agree_at(model, *widths):
    """One optimized copy gets an image of each width in turn."""
    fast = optimize(model)
    for width in widths:
        assert_agree(fast, model, torch.randn(1, 8, 5, width))
