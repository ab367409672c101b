"""Sizes that are new: which are recorded, and which run part by part."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_models import Net, assert_agree, in_pytorch

from conv_gemm.torch import _records, optimize


@pytest.mark.parametrize(
    "forward",
    [
        lambda m, x: m.b(m.a(x).relu_()).sin(),
        lambda m, x: m.b(m.a(x).relu_()).sin() * x.shape[-1],
        lambda m, x: m.b(F.pad(m.a(x), (0, x.shape[-1] % 3))[..., : x.shape[-1] - 1] / x.shape[-1]),
        lambda m, x: m.linear(F.interpolate(m.a(x), (3, x.shape[-1] + 1)).flatten(2).transpose(1, 2)),
        lambda m, x: F.conv2d(m.a(x), m.b.weight * x.shape[-1]) + torch.arange(x.shape[-1] - 2),
    ],
)
def test_pytorch_convolves_only_for_the_first_size(forward):
    fast = optimize(model := Net(forward))
    assert in_pytorch(fast, torch.randn(2, 8, 6, 6))
    for width in 7, 6, 8, 11, 7:
        assert not in_pytorch(fast, x := torch.randn(2, 8, 6, width))
        assert_agree(fast, model, x)


@pytest.fixture
def watched(monkeypatch):
    """Gets an item for each call that is recorded or followed."""
    calls = []
    watch = _records.Recorder.watch
    monkeypatch.setattr(_records.Recorder, "watch", lambda *args: calls.append(None) or watch(*args))
    return calls


def repeating(m, x):
    for _ in range(x.shape[-1]):
        x = x.sin()
    return m.b(m.a(x))


# No record of these is worth carrying over to another size.
UNSTEADY = {
    "another way for each size": repeating,
    "a change of the input": lambda m, x: m.b(m.a(x.mul_(0.5))),
    "many questions and little work": lambda m, x: m.b(m.a(x)) / sum(x.shape[-1] for _ in range(100)),
    "sizes as arguments": lambda m, x, width: m.b(m.a(x)).reshape(1, 8, -1, width),
}


@pytest.mark.parametrize("name", UNSTEADY)
def test_new_sizes_run_part_by_part_until_one_comes_often(name, watched):
    fast = optimize(model := Net(UNSTEADY[name]))

    def check(width):
        options = {"width": width} if name == "sizes as arguments" else {}
        assert_agree(fast, model, torch.randn(1, 8, 4, width), **options)

    for width in range(4, 10):
        check(width)
    watched.clear()
    for width in range(10, 40):
        check(width)
    assert not watched
    assert "since its sizes keep changing" in repr(fast)
    assert repr(fast).count("Conv2d: 1 layer in 1 call") == 2
    for _ in range(20):
        check(40)
    assert len(watched) == 1
    assert "Net: 2 layers in 1 call" in repr(fast)


def test_the_parts_of_a_module_with_new_sizes_are_not_followed(watched):
    model = Net(lambda m, x: m.inner(repeating(m, x)))
    model.inner = Net(lambda m, x: F.conv2d(m.a(x), m.b.weight) / x.shape[-1])
    fast = optimize(model)
    for width in range(4, 20):
        if width == 10:
            watched.clear()
        assert_agree(fast, model, torch.randn(1, 8, 4, width))
    assert not in_pytorch(fast, torch.randn(1, 8, 4, 20))
    assert not watched


def test_a_convolution_that_cannot_be_followed_is_not_recorded_for_ever(watched):
    fast = optimize(model := nn.Conv3d(4, 4, 3).eval())
    for width in range(4, 40):
        if width == 20:
            watched.clear()
        assert_agree(fast, model, torch.randn(1, 4, 4, 4, width).contiguous(memory_format=torch.channels_last_3d))
    assert not watched
