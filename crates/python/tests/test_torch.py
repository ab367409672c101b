import contextlib
import copy
import io
import random
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch.utils._pytree import tree_flatten

from conv_gemm import Conv, convolve
from conv_gemm.torch import _programs, optimize

LAST = torch.channels_last


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(1)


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


def assert_agree(fast, model, x, share=1e-4, **options):
    """In the results, their layouts, and what becomes of the input."""
    outcomes = []
    for module in (fast, model):
        torch.manual_seed(2)
        with torch.no_grad():
            outcomes.append(tree_flatten((module(own := x.clone(), **options), own)))
    (got, structure), (wanted, wanted_structure) = outcomes
    assert structure == wanted_structure
    for y, z in zip(got, wanted, strict=True):
        torch.testing.assert_close(y, z, rtol=0, atol=share * z.abs().max().item())
        assert y.is_contiguous() or not z.is_contiguous()


def in_pytorch(fast, x, operator="aten::convolution"):
    with torch.no_grad(), torch.autograd.profiler.profile() as profile:
        fast(x.clone())
    return sum(event.name == operator for event in profile.function_events)


FOLDED = {
    "conv2d + batch_norm + add + relu": lambda m, x: F.relu(m.norm(m.a(x)).add_(x), inplace=True),
    "conv2d + silu + add": lambda m, x: x + F.silu(m.a(x)),
    "conv2d + mul + sub + mish + clamp": lambda m, x: F.mish(1 - m.a(x) * m.gain).clamp(max=0.5),
    "pad + conv2d + prelu": lambda m, x: m.prelu(m.valid(F.pad(x, (1, 2, 0, 3), "reflect"))),
    "pad + conv2d + hardsigmoid": lambda m, x: F.hardsigmoid(F.dropout(m.a(F.pad(x, (1, 0))), training=False)),
    "conv_transpose2d + batch_norm + gelu": lambda m, x: F.gelu(m.norm(m.up(x)), approximate="tanh"),
    "linear + truediv + elu": lambda m, x: F.elu(m.linear(m.a(x).permute(0, 2, 3, 1)) / 3, 0.5),
    "batch_norm + leaky_relu": lambda m, x: m.b(F.leaky_relu(m.norm(F.relu(m.a(x))), 0.3)),
    "cat": lambda m, x: m.wide(torch.cat([x, m.a(x)], 1)),
}


@pytest.mark.parametrize("folded", FOLDED)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_neighbours_are_folded(folded, dtype):
    model, x = Net(FOLDED[folded]).to(dtype), torch.randn(2, 8, 9, 11, dtype=dtype)
    fast = optimize(model)
    for images in (x, x.contiguous(memory_format=LAST), x[:1, :, 2:, ::2]):
        assert_agree(fast, model, images, 1e-4 if dtype == torch.float32 else 1e-12)
    assert f": {folded}\n" in repr(fast)
    assert not in_pytorch(fast, x)


def added_to_an_alias(m, x):
    alias = y = m.a(x)
    y += x
    return m.b(alias)


def input_changed_before_the_sum(m, x):
    y = m.a(x)
    x *= 2
    return y + x


def changed_through_a_reshape(m, x):
    y = m.a(x)
    y.flatten(1)[:, ::3] = 0
    return m.b(y)


def counted(m, x):
    m.calls += 1
    return m.a(x) * m.calls


def summed_in_a_buffer(m, x):
    m.total += 1
    return m.a(x) * m.total


def summed_in_a_new_tensor(m, x):
    total = torch.zeros(2, 8, 10, 10)
    total += m.a(x)
    return total


def sets_an_attribute_of_a_part(m, x):
    m.a.padding = (int(x.sum() > 0),) * 2
    return m.a(x)


def pads_by_the_size(m, x):
    size = first = x.shape[-1]
    size += 1
    return m.a(F.pad(x, (0, size - first)))


def changed_through_a_property(m, x):
    y = m.a(x)
    turned = y.mT
    turned *= 2
    return y


def remembers(m, x):
    before, m.memory.last = m.memory.last, x.mean()
    m.memory.counts[0] += 1
    return m.a(x) * before + m.memory.counts[0] * m.memory.dice.random()


def asks_for_a_rank(m, x):
    y = m.a(x[0])
    return y[None] if y.dim() == 3 else -y


TRAPS = {
    "a changed property": changed_through_a_property,
    "a memory": remembers,
    "a rank": asks_for_a_rank,
    "a closure": lambda m, x: m.through(x),
    "a size in a set": lambda m, x: m.a(x) if x.shape[-1] in {10, 12} else m.b(x),
    "a type by identity": lambda m, x: m.a(x) if x.sort()[0].dtype is torch.float32 else m.b(x),
    "a bare assertion": lambda m, x: m.a(x) + np.sqrt(2) * (torch._assert(x.dim() == 4, "") or x),
    "cast weights": lambda m, x: F.conv2d(m.a(x).relu(), m.b.weight.to(x.dtype).type_as(x)),
    "a turned residual": lambda m, x: (x.transpose(2, 3) + m.a(x)).transpose(2, 3).contiguous().view(-1),
    "attention": lambda m, x: m.encoder(m.a(x).flatten(2).transpose(1, 2)),
    "an alias": added_to_an_alias,
    "a changed input": input_changed_before_the_sum,
    "a changed view": changed_through_a_reshape,
    "a counter": counted,
    "a buffer": summed_in_a_buffer,
    "a new tensor": summed_in_a_new_tensor,
    "a changed part": sets_an_attribute_of_a_part,
    "a size": pads_by_the_size,
    "noise": lambda m, x: m.a(x) + torch.randn(10),
    "a type": lambda m, x: m.a(x) if isinstance(x, torch.Tensor) else m.b(x),
    "a branch": lambda m, x: m.a(x) if x.sum() > 0 else m.b(x),
    "a branch with its own call": lambda m, x: F.conv2d(x, m.a.weight.flip(0)) if x.shape[0] > 1 else x,
    "two readers": lambda m, x: {"both": [F.relu(y := m.a(x)), y]},
    "a view": lambda m, x: F.max_pool2d(m.b(m.a(x.contiguous())), 2).view(-1, 5),
    "a view of pixels": lambda m, x: m.b(m.a(x.contiguous(memory_format=LAST))).permute(0, 2, 3, 1).view(-1, 8),
    "a small residual": lambda m, x: m.b(m.a(x) + x.mean((2, 3), keepdim=True)),
    "a large residual": lambda m, x: m.a(F.adaptive_avg_pool2d(x, 1)) + x,
    "a wider residual": lambda m, x: m.a(x) + x.double(),
    "a weighted residual": lambda m, x: torch.add(m.a(x), x, alpha=0.5),
    "a number as residual": lambda m, x: m.a(x) + x.shape[1] / x.amax().item(),
    "a gain along the width": lambda m, x: m.valid(x) * m.gain.flatten(),
    "a module that reads sizes": lambda m, x: m.b(m.instance_norm(m.a(x))),
    "no batch": lambda m, x: F.relu(m.b(m.a(x[0]))),
}


@pytest.mark.parametrize("trap", TRAPS)
def test_a_forward_pass_keeps_its_meaning_and_its_layers_still_move(trap):
    model, x = Net(TRAPS[trap]), torch.randn(2, 8, 10, 10)
    fast = optimize(model)
    assert_agree(fast, model, x)
    assert not in_pytorch(fast, x) and in_pytorch(model, x)
    for images in (-x, x.contiguous(memory_format=LAST), -x, x):
        assert_agree(fast, model, images)


@pytest.mark.parametrize("is_traceable", [True, False])
def test_weights_from_the_data_stay_in_pytorch(is_traceable):
    model = Net(lambda m, x: F.conv2d(x, m.a.weight * (x.mean() if is_traceable else float(x.mean()))))
    fast = optimize(model)
    for _ in range(3):
        assert_agree(fast, model, torch.randn(1, 8, 5, 5))
    assert ("its weights depend on the input" if is_traceable else "runs part by part") in repr(fast)


STEPS = [
    lambda m, x, y: m.a(x),
    lambda m, x, y: m.b(x) + y,
    lambda m, x, y: y + torch.tanh(m.norm(m.a(x))),
    lambda m, x, y: F.leaky_relu(x),
    lambda m, x, y: x + y,
    lambda m, x, y: x * y.sigmoid(),
    lambda m, x, y: m.wide(torch.cat([x, y], 1)),
    lambda m, x, y: m.wide(torch.cat([(both := torch.cat([x, y], 1)), m.wide(both)], 1)[:, 8:]),
    lambda m, x, y: F.conv2d(
        torch.cat([x, y, m.wide(torch.cat([x, y], 1))], 1), m.a.weight.repeat(1, 3, 1, 1), padding=1
    ),
    lambda m, x, y: x.relu_(),
    lambda m, x, y: F.avg_pool2d(x, 3, 1, 1),
]
earlier = st.integers(1, 4)
programs = st.lists(st.tuples(st.sampled_from(range(len(STEPS))), earlier, earlier), min_size=2, max_size=9)


@settings(max_examples=60)
@given(programs, earlier, st.booleans(), st.integers(1, 5))
def test_any_graph_of_layers_shares_its_buffers_safely(program, also, quantizes, threads):
    def forward(m, x):
        values = [x, m.b(x)]
        for step, first, second in program:
            values.append(STEPS[step](m, values[-first % len(values)], values[-second % len(values)]))
        return values[-1], values[-also % len(values)]

    torch.manual_seed(1)
    model, x, before = Net(forward), torch.randn(2, 8, 12, 13), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        fast = optimize(model, calibration=[x.clone()] if quantizes else None)
        assert_agree(fast, model, x, 0.15 if quantizes else 1e-4)
    finally:
        torch.set_num_threads(before)


def classifier():
    layers = [nn.Conv2d(3, 16, 3, 2), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 3, groups=16), nn.Hardswish()]
    return nn.Sequential(*layers, nn.Conv2d(16, 8, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 4)).eval()


GATES = [
    lambda m, y: m.b(F.adaptive_avg_pool2d(y, 1)).sigmoid() * y,
    lambda m, y: y.mul_(F.hardsigmoid(m.b(y.mean((2, 3), keepdim=True)))),
    lambda m, y: torch.cat([y * (gate := y.mean([-1, -2], True)), y, m.b(y) * gate], 1),
    lambda m, y: F.relu(y * m.b(F.adaptive_avg_pool2d(y, (1, 1))) + y),
    lambda m, y: y + m.b(y.mean((2, 3), True)),
    lambda m, y: F.interpolate(y.mean((2, 3), True), (3, 3)).view(y.size(0), -1),
]


@pytest.mark.parametrize("gate", GATES)
@pytest.mark.parametrize("last", [nn.Identity(), nn.ReLU()])
def test_squeeze_and_excitation_stays_in_the_chain(gate, last):
    model, x = Net(lambda m, x: last(gate(m, m.a(x)))), torch.randn(3, 8, 23, 31)
    fast = optimize(model)
    for images in (x, x.contiguous(memory_format=LAST), x[:1, :, :1, :1]):
        assert_agree(fast, model, images)
    assert_agree(optimize(model, calibration=[x]), model, x, 0.05)
    assert not any(in_pytorch(fast, x, f"aten::{name}") for name in ("convolution", "mean", "mul", "mul_"))
    assert_agree(optimize(model.double()), model, x.double(), 1e-12)


def test_the_report_tells_what_runs_where():
    assert repr(optimize(classifier())).splitlines()[1:-1] == [
        "  Sequential: 3 layers in 1 call of the engine",
        "    0: conv2d + batch_norm + relu",
        "    3: conv2d + hardswish",
        "    5: conv2d",
        "    6: adaptive_avg_pool2d",
        "    8: linear stays in PyTorch: its input is no image",
    ]


class Volume(nn.Conv3d):
    def forward(self, x):
        return self._conv_forward(x, self.weight - self.weight.mean(), self.bias)


def test_computed_weights_subclasses_and_other_ranks():
    with quietly():
        old_norms = nn.utils.weight_norm(nn.Conv1d(4, 4, 4, padding="same")), nn.utils.spectral_norm(nn.Conv1d(4, 2, 1))
    signal = nn.Sequential(nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 4, 8, 4)), *old_norms).eval()
    volume = nn.Sequential(Volume(2, 5, 3, padding=1, padding_mode="circular")).eval()
    for model, x in [(signal, torch.randn(2, 2, 30)), (volume, torch.randn(1, 2, 4, 5, 6))]:
        fast = stored(optimize(model))
        with quietly():
            assert_agree(fast, model, x)
        assert not in_pytorch(fast, x)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(dtype):
    model = classifier().to(dtype)
    assert_agree(fast := optimize(model), model, x := torch.randn(2, 3, 20, 20).to(dtype), 0.05)
    assert not in_pytorch(fast, x)


def test_each_kind_of_arguments_has_its_graph():
    def forward(m, x, extra=None, twice=False):
        y = m.a(x) if extra is None else m.a(x) + extra["skip"][0]
        return m.b(y) if twice else y

    model, x = Net(forward), torch.randn(1, 8, 6, 6)
    fast = optimize(model)
    for options in ({}, {"twice": True}, {"extra": {"skip": [x * 3]}}, {"extra": {"skip": range(2, 4)}}, {}):
        assert_agree(fast, model, x, **options)


def test_a_list_outside_the_model_gets_each_value():
    seen = []
    fast = optimize(Net(lambda m, x: seen.append(y := m.a(x)) or y))
    results = [fast(torch.randn(1, 8, 4, 4)) for _ in range(2)]
    assert torch.equal(torch.cat(seen), torch.cat(results))


def test_weights_that_are_stored_channels_last_give_such_results():
    model = nn.Sequential(nn.Conv2d(4, 6, 1)).eval().to(memory_format=LAST)
    x = torch.randn(2, 4, 5, 5)
    assert optimize(model)(x).stride() == model(x).stride()


@pytest.mark.parametrize(
    "after", [nn.GroupNorm(16, 16), nn.BatchNorm2d(16, track_running_stats=False), nn.Upsample(scale_factor=1.01)]
)
def test_operators_that_mind_the_layout_are_right_on_a_nearly_blank_page(after):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), after).eval()
    assert_agree(optimize(model), model, 0.9 + 0.01 * torch.randn(1, 3, 512, 83), 1e-3)


def test_hooks_still_run():
    model, seen = classifier(), []
    model[3].register_forward_hook(lambda module, inputs, y: seen.append(y.shape) or -y)
    assert_agree(fast := optimize(model), model, x := torch.randn(1, 3, 9, 9))
    assert seen == [(1, 16, 2, 2)] * 2 and "3 has a hook" in repr(fast) and not in_pytorch(fast, x)


def test_the_original_and_the_result_do_not_reach_each_other():
    model, x = classifier(), torch.randn(1, 3, 9, 9)
    before, fast = copy.deepcopy(model), optimize(model)
    assert "forward" not in vars(model) and all(parameter.requires_grad for parameter in model.parameters())
    nn.init.zeros_(model[0].weight)
    assert_agree(fast, before, x)
    nn.init.zeros_(next(fast.parameters()))
    assert_agree(fast, model, x)
    assert_agree(fast.double(), model.double(), x.double(), 1e-12)


def stored(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_int8_is_near_and_survives_copies():
    model, x = classifier()[:6].eval(), torch.randn(4, 3, 20, 20)
    small = optimize(model, calibration=iter([x[:2], (x[2:],)]))
    assert 1e-4 < (small(x) - model(x)).norm() / model(x).norm() < 0.05
    assert repr(small).count("in int8") == 3
    for twin in (stored(small), copy.deepcopy(small)):
        assert torch.equal(twin(input=x), small(x))


def test_a_layer_that_8_bits_would_spoil_stays_in_floats():
    model, x = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1)).eval(),
        torch.randn(2, 4, 9, 9),
    )
    model[0].weight.data[0] *= 1000
    model[1].weight.data[0] /= 1000
    small = optimize(model, calibration=[x])
    assert_agree(small, model, x, 0.05)
    assert "1: conv2d, in float32" in repr(small) and repr(small).count("in int8") == 2


def test_a_model_of_the_first_format_opens():
    small, x, wanted = torch.load(Path(__file__).parent / "stored/model-0.2.0.pt", weights_only=False)
    assert "in int8" in repr(small)
    torch.testing.assert_close(small(x), wanted)


def test_threads_share_a_model_over_many_sizes():
    model = classifier()
    fast, inputs = optimize(model), [torch.randn(1, 3, 20, width) for width in range(8, 50)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(fast, inputs), strict=True):
            torch.testing.assert_close(y, model(x).detach())


def test_layers_run_on_the_threads_of_pytorch_or_else_on_their_own(monkeypatch):
    assert _programs.POOL is not None
    model, x = classifier(), torch.randn(2, 3, 64, 64)
    wanted = optimize(model)(x)
    monkeypatch.setattr(_programs, "POOL", None)
    assert torch.equal(optimize(model)(x), wanted)


def test_what_cannot_be_done_says_so():
    fast, x = optimize(classifier()), torch.randn(1, 3, 9, 9)
    for kind, words, call in [
        (ValueError, "eval", lambda: optimize(classifier().train())),
        (ValueError, "at least one batch", lambda: optimize(classifier(), calibration=[])),
        (ValueError, "not finite", lambda: optimize(classifier(), calibration=[x / 0])),
        (RuntimeError, "no gradient", lambda: fast(x.clone().requires_grad_()).sum().backward()),
        (RuntimeError, "3 channels", lambda: fast(x[:, :2])),
        (RuntimeError, "original model", lambda: torch.export.export(fast, (x,))),
    ]:
        with pytest.raises(kind, match=words), quietly():
            call()


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no TorchScript")
def test_torchscript_is_refused():
    fast = optimize(classifier())
    for call in (lambda: torch.jit.trace(fast, torch.randn(1, 3, 9, 9)), lambda: torch.jit.script(fast)):
        with pytest.raises(RuntimeError, match="original model"), quietly():
            call()


def test_a_compiled_model_is_right():
    model = classifier()
    with quietly():
        compiled = torch.compile(optimize(model), backend="eager")
        for _ in range(2):
            assert_agree(compiled, model, torch.randn(1, 3, 9, 9))


def test_the_package_alone_does_not_import_pytorch():
    subprocess.run([sys.executable, "-c", "import sys, conv_gemm; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("order", [torch.contiguous_format, LAST])
def test_a_layer_takes_tensors(dtype, order):
    weight, x = torch.randn(4, 3, 3, 3).to(dtype), torch.randn(2, 3, 7, 9).to(dtype).contiguous(memory_format=order)
    layer, wanted = Conv(weight, activation="Hardswish"), F.hardswish(F.conv2d(x.float(), weight.float()))
    y = torch.from_numpy(layer(x))
    torch.testing.assert_close(y, wanted, atol=1e-4, rtol=0)
    assert y.is_contiguous(memory_format=order)
    assert layer(x, out=(out := torch.empty(wanted.shape))) is out and torch.equal(out, y)


def test_a_filter_writes_to_a_tensor():
    out = torch.empty(3)
    assert convolve(torch.ones(2).bfloat16(), [1.0, 2.0], out=out) is out and out.tolist() == [1, 3, 2]
    with pytest.raises(ValueError, match="expanded"):
        convolve(torch.ones(2), [1.0, 2.0], out=torch.empty(1).expand(3))
