"""A record is carried over to new sizes, at which the model may do something else."""

import threading

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_models import Net, assert_agree, assert_agree_at, in_pytorch

from conv_gemm.torch import _records, optimize


def test_each_way_through_a_module_is_followed():
    model = Net(lambda m, x: m.b(m.a(x).relu() if x.shape[-1] % 2 else m.valid(x)))
    fast = optimize(model)
    for width in 5, 6:
        assert in_pytorch(fast, torch.randn(1, 8, 5, width))
    for width in range(7, 30):
        assert not in_pytorch(fast, x := torch.randn(1, 8, 5, width))
        assert_agree(fast, model, x)
        assert "Net: 2 layers in 1 call" in repr(fast)


def test_a_part_that_asks_for_no_size_is_skipped(monkeypatch):
    model = Net(lambda m, x: m.inner(m.a(x)) / x.shape[-1])
    model.inner = Net(lambda m, x: m.b(F.dropout(m.a(x).relu_(), training=False)) + x)
    fast = optimize(model)
    assert_agree(fast, model, torch.randn(1, 8, 5, 5))
    modules = []
    run_module = _records.Recorder.run_module
    monkeypatch.setattr(_records.Recorder, "run_module", lambda *args: modules.append(args[2]) or run_module(*args))
    assert_agree(fast, model, torch.randn(1, 8, 6, 9))
    assert modules == ["a", "inner"]


def lends_an_attribute(m, x):
    y = m.a(x)
    m.inner.calls = x.shape[-1] - 4
    y = m.inner(y)
    m.inner.calls = 0
    return y


def lends_a_constant(m, x):
    y = m.a(x)
    m.inner.memory.last = m.gain * x.shape[-1]
    y = m.inner(y)
    m.inner.memory.last = 1.0
    return y


def lends_a_padding(m, x):
    y = m.a(x)
    m.b.padding = (1, x.shape[-1] % 3)
    y = m.b(y)
    m.b.padding = (1, 1)
    return y


@pytest.mark.parametrize("forward", [lends_an_attribute, lends_a_constant, lends_a_padding])
def test_a_size_may_reach_a_part_through_an_attribute(forward):
    model = Net(forward)
    model.inner = Net(lambda m, x: m.a(x) * m.memory.last + m.calls)
    # At the first width, the attribute may have the value that it has between calls.
    assert_agree_at(model, *range(4, 9))
    assert_agree_at(model, *range(5, 9))


def test_a_write_may_reach_the_input_only_at_a_new_size():
    def forward(m, x):
        y = x if x.shape[-1] > 6 else x.clone()
        z = x[..., :8].contiguous()
        return m.a(y.mul_(2)), m.b(z.add_(1))

    assert_agree_at(Net(forward), 5, 6, 9, 10, 8, 7, 5)


def keeps_a_feature(m, x):
    m.features.append(y := m.a(x))
    return m.b(y)


def returns_the_features(m, x):
    y = m.inner(m.a(x)) / x.shape[-1]
    features = list(m.inner.features)
    m.inner.features.clear()
    return y, features


def adds_the_features(m, x):
    y = m.inner(m.a(x)) / x.shape[-1]
    while m.inner.features:
        y = y + m.inner.features.pop()
    return y


@pytest.mark.parametrize("forward", [returns_the_features, adds_the_features])
def test_a_part_hands_a_tensor_back_in_an_attribute(forward):
    model = Net(forward)
    model.inner = Net(keeps_a_feature)
    model.inner.features = []
    assert_agree_at(model, 5, 6)


def test_two_optimized_parts_are_told_apart():
    model = Net(lambda m, x: (m.odd if x.shape[-1] % 2 else m.even)(m.a(x)))
    model.odd, model.even = (optimize(nn.Conv2d(8, 8, 1).eval()) for _ in range(2))
    assert_agree_at(model, 5, 6)


def test_autocast_for_large_inputs_reaches_a_part():
    def forward(m, x):
        y = m.a(x)
        with torch.autocast("cpu", enabled=x.shape[-1] > 6):
            return m.b(y)

    fast = optimize(model := Net(forward))
    for width in 5, 8:
        assert_agree(fast, model, torch.randn(1, 8, 5, width), 0.05)


def test_a_part_gives_an_empty_pad_of_a_lent_tensor():
    def forward(m, x):
        y = m.a(x)
        m.inner.memory.last = m.b(x)
        z = m.inner(y)
        m.inner.memory.last = 1.0
        return (y + z) / x.shape[-1]

    model = Net(forward)
    model.inner = Net(lambda m, x: F.pad(m.memory.last, (0, 0)))
    assert_agree_at(model, 5, 6)


def test_a_bare_except_does_not_hide_straying():
    def forward(m, x):
        y = m.a(x)
        try:
            if y.shape[-1] % 2:
                y = F.pad(y, (0, 1))
        except:  # noqa: E722
            pass
        return m.b(y)

    assert_agree_at(Net(forward), 6, 7)


@pytest.mark.parametrize("widths", [(6, 7), (7, 6)])
def test_an_empty_pad_keeps_strides_that_another_does_not(widths):
    def forward(m, x):
        signal = m.linear(x.flatten(2).transpose(1, 2)).transpose(1, 2)
        return F.pad(signal, (0, x.shape[-1] % 2))

    assert_agree_at(Net(forward), *widths)


def test_a_pad_that_is_wider_than_the_image_is_an_error():
    fast = optimize(model := Net(lambda m, x: m.b(F.pad(m.a(x), (0, -x.shape[-1] % 8, 0, 0), "reflect"))))
    assert_agree(fast, model, torch.randn(1, 8, 5, 7))
    for module in model, fast:
        with pytest.raises(RuntimeError), torch.no_grad():
            module(torch.randn(1, 8, 5, 3))


def test_only_a_large_input_is_scaled_in_place():
    assert_agree_at(Net(lambda m, x: m.a(torch.mul(x, 2, out=x if x.shape[-1] > 6 else None))), 5, 8)


def test_a_random_crop_of_larger_inputs_stays_random():
    def forward(m, x):
        spare = x.shape[-1] - 6
        start = int(np.random.randint(spare)) if spare else 0
        return m.a(x)[..., start : start + 6]

    fast, x = optimize(Net(forward)), torch.randn(1, 8, 5, 40)
    np.random.seed(1)
    fast(torch.randn(1, 8, 5, 6))
    assert len({round(fast(x).sum().item(), 2) for _ in range(10)}) > 1


def test_a_print_for_odd_sizes_is_printed_each_time(capsys):
    fast = optimize(Net(lambda m, x: (x.shape[-1] % 2 and print("odd size")) or m.a(x)))
    for width in 6, 7, 7, 7:
        fast(torch.randn(1, 8, 5, width))
    assert capsys.readouterr().out.count("odd size") == 3


def test_a_count_in_an_array_is_undone_after_straying():
    def forward(m, x):
        m.large[0] += x.shape[-1] > 6
        return m.a(x)

    model = Net(forward)
    model.large = np.zeros(1)
    fast = optimize(model)
    for width in 5, 8:
        assert_agree(fast, model, torch.randn(1, 8, 5, width))
    assert fast.large[0] == model.large[0] == 1


PAUSES = []


class Pausing(list):
    """Lets another thread run after `clear`, as a switch of the GIL may for any list."""

    def clear(self):
        super().clear()
        if PAUSES:
            thread = threading.Thread(target=PAUSES.pop(), daemon=True)
            thread.start()
            thread.join(10)


def test_two_threads_that_stray_leave_the_models_lists_alone():
    def forward(m, x):
        y = m.a(x).relu() if x.shape[-1] % 2 else m.valid(x)
        for gain in m.gains:
            y = y * gain
        return y

    model = Net(forward)
    model.gains = Pausing([2.0])
    fast = optimize(model)
    assert_agree(fast, model, torch.randn(1, 8, 5, 5))
    PAUSES[:] = [lambda: fast(torch.ones(1, 8, 5, 8))]
    assert_agree(fast, model, torch.randn(1, 8, 5, 6))
    assert fast.gains == [2.0]
