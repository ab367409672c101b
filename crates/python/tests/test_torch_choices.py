"""Inputs whose values choose an element of a constant, or a size."""

import pytest
import torch
from torch.nn import functional as F
from torch.nn.utils import rnn
from torch_models import Net, assert_agree, assert_agree_at

from conv_gemm.torch import optimize

PICKED = {
    "a schedule at a timestep": lambda m, x, t: m.a(x) * m.table[t].sqrt(),
    "weights from a bank": lambda m, x, t: F.conv2d(x, m.bank[t]),
    "a branch on a table": lambda m, x, t: m.a(x) if m.table[t] > 1.5 else m.b(x),
    "a table cut to a length": lambda m, x, t: m.a(x) * len(m.table[: t + 1]),
}


@pytest.mark.parametrize("name", PICKED)
def test_an_input_picks_from_a_table(name):
    model = Net(PICKED[name])
    model.register_buffer("table", torch.tensor([1.0, 2.0, 3.0]))
    model.register_buffer("bank", torch.randn(3, 8, 8, 1, 1))
    fast, x = optimize(model), torch.randn(1, 8, 5, 5)
    for t in 0, 1, 2:
        assert_agree(fast, model, x, t=torch.tensor(t))


def test_the_image_picks_a_gain():
    model = Net(lambda m, x: m.a(x) * m.gain[x.mean((0, 2, 3)).argmax()])
    fast = optimize(model)
    for channel in 0, 3, 5:
        x = torch.randn(1, 8, 5, 5)
        x[:, channel] += 5
        assert_agree(fast, model, x)


EXPANDED = {
    "its sum": lambda m, x: m.a(x) / m.gain.expand_as(x).sum(),
    "its size": lambda m, x: m.a(x) / m.gain.expand_as(x).shape[-1],
}


@pytest.mark.parametrize("name", EXPANDED)
def test_a_weight_is_expanded_as_the_input(name):
    assert_agree_at(Net(EXPANDED[name]), 5, 9)


def test_a_table_may_change_after_an_input_has_picked_from_it():
    def forward(m, x, t):
        images = torch.ones(3, 1, 8, 5, 5)
        y = m.a(images[t])
        images.mul_(2)
        return y + m.b(images[0])

    assert_agree(optimize(model := Net(forward)), model, torch.randn(1, 8, 5, 5), t=torch.tensor(1))


def with_positive_columns(count):
    x = torch.randn(1, 8, 5, 12)
    x[0, 0] = -1
    x[0, 0, 0, :count] = 1
    return x


MASKED = {
    "at most six detections": lambda m, x: m.linear(x.movedim(1, -1)[x[:, 0] > 0])[:6].relu(),
    "a crop after trimming": lambda m, x: m.a(x[..., x[0, 0, 0] > 0])[..., :3].relu(),
    "a recomputed factor": lambda m, x: F.interpolate(
        m.a(x[..., x[0, 0, 0] > 0]), scale_factor=2, recompute_scale_factor=True
    ),
}


@pytest.mark.parametrize("name", MASKED)
def test_a_reader_depends_on_a_size_that_follows_from_values(name):
    fast = optimize(model := Net(MASKED[name]))
    for count in 4, 10:
        assert_agree(fast, model, with_positive_columns(count))


def test_packed_sequences_have_their_own_longest_length():
    def forward(m, x, lengths):
        packed = rnn.pack_padded_sequence(m.a(x).mean(2).transpose(1, 2), lengths, batch_first=True)
        return rnn.pad_packed_sequence(packed._replace(data=packed.data.tanh()), batch_first=True)[0]

    fast, x = optimize(model := Net(forward)), torch.randn(2, 8, 5, 9)
    for lengths in [9, 4], [6, 3]:
        assert_agree(fast, model, x, lengths=torch.tensor(lengths))


def test_a_split_at_places_that_an_input_gives():
    def forward(m, x, places):
        first = x.tensor_split(places, dim=-1)[0]
        return m.a(first) / first.shape[-1]

    fast, x = optimize(model := Net(forward)), torch.randn(1, 8, 5, 9)
    for place in 3, 6:
        assert_agree(fast, model, x, places=torch.tensor([place]))
