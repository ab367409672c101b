"""The module that `optimize` gives: its state, its copies, its threads and its reports."""

import collections
import copy
import dataclasses
import gc
import math
import multiprocessing
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn import functional as F
from torch_models import LAST, Net, assert_agree, classifier, in_pytorch, quietly, stored

from conv_gemm import Conv, convolve
from conv_gemm.torch import _replay, optimize


def test_the_report_tells_what_runs_where():
    assert repr(optimize(classifier())).splitlines()[1:-1] == [
        "  Sequential: 4 layers in 1 call of the engine",
        "    0: conv2d + batch_norm + relu",
        "    3: conv2d + hardswish",
        "    5: conv2d",
        "    6: global_avg_pool",
        "    7: flatten",
        "    8: linear",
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


def test_hooks_still_run():
    model, seen = classifier(), []
    model[3].register_forward_hook(lambda module, inputs, y: seen.append(y.shape) or -y)
    assert_agree(fast := optimize(model), model, x := torch.randn(1, 3, 9, 9))
    assert (
        seen == [(1, 16, 2, 2)] * 2
        and "3 has the hook <lambda> of " + __file__ in repr(fast)
        and not in_pytorch(fast, x)
    )


def test_the_original_and_the_result_do_not_reach_each_other():
    model, x = classifier(), torch.randn(1, 3, 9, 9)
    before, fast = copy.deepcopy(model), optimize(model)
    assert "forward" not in vars(model) and all(parameter.requires_grad for parameter in model.parameters())
    nn.init.zeros_(model[0].weight)
    assert_agree(fast, before, x)
    nn.init.zeros_(next(fast.parameters()))
    assert_agree(fast, model, x)
    assert_agree(fast.double(), model.double(), x.double(), 1e-12)


def test_threads_share_a_model_over_many_sizes():
    model = classifier()
    fast, inputs = optimize(model), [torch.randn(1, 3, 20, width) for width in range(8, 50)]
    with ThreadPoolExecutor(4) as pool:
        for x, y in zip(inputs, pool.map(fast, inputs), strict=True):
            torch.testing.assert_close(y, model(x).detach())


def test_what_cannot_be_done_says_so():
    fast, x = optimize(classifier()), torch.randn(1, 3, 9, 9)
    for kind, words, call in [
        (ValueError, "eval", lambda: optimize(classifier().train())),
        (ValueError, "at least one batch", lambda: optimize(classifier(), calibration=[])),
        (ValueError, "precision", lambda: optimize(classifier(), precision="half")),
        (ValueError, "tolerance", lambda: optimize(classifier(), calibration=[x], tolerance=-1)),
        (ValueError, "no module 'head'", lambda: optimize(classifier(), calibration=[x], keep_float=["head"])),
        (TypeError, "list of batches", lambda: optimize(classifier(), calibration=x)),
        (RuntimeError, "no gradient", lambda: optimize(classifier()).requires_grad_()(x).sum().backward()),
        (ValueError, "not finite", lambda: optimize(classifier(), calibration=[x / 0])),
        (RuntimeError, "no gradient", lambda: fast(x.clone().requires_grad_()).sum().backward()),
        (RuntimeError, "3 channels", lambda: fast(x[:, :2])),
        (RuntimeError, "original model", lambda: torch.export.export(fast, (x,), strict=False)),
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


def tangent_of(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.flip(0)))).tangent


TRANSFORMS = {
    "dual tensors": tangent_of,
    "jvp": lambda module, x: torch.func.jvp(module, (x,), (x.flip(0),))[1],
    "vmap": lambda module, x: torch.vmap(module)(torch.stack([x, -x])),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_a_transform_around_or_within_the_model_runs_in_pytorch(transform):
    model, x = classifier(), torch.randn(2, 3, 9, 9)
    outer = Net(lambda m, x: transform(m.inner, x))
    outer.inner = model
    fast, fast_outer = optimize(model), optimize(outer)
    with quietly():
        for _ in range(3):
            assert_agree(fast, model, x)
            torch.testing.assert_close(transform(fast, x), transform(model, x))
            assert_agree(fast_outer, outer, x)
    assert not in_pytorch(fast, x)


def test_the_gradient_of_torch_func_is_pytorchs():
    fast, x = optimize(model := classifier()), torch.randn(2, 3, 9, 9)
    fast(x)
    wanted = torch.autograd.grad(model(x.requires_grad_()).square().sum(), x)[0]
    assert wanted.any()
    assert torch.equal(torch.func.grad(lambda x: fast(x).square().sum())(x.detach()), wanted)


def test_a_sequence_gives_its_parts():
    fast, x = optimize(model := classifier()), torch.randn(1, 3, 9, 9)
    fast(x)
    assert_agree(fast[:3], model[:3], x)
    for module in fast, model:
        module[0].weight.data.neg_()
    assert_agree(fast, model, x)
    assert [type(part) for part in fast] == [type(part) for part in model]


def test_an_optimized_part_keeps_its_own_parts_optimized():
    inner = Net(lambda m, x: m.layers(x) if x.sum() != 0 else x)
    inner.layers = classifier()
    fast, x = optimize(nn.Sequential(optimize(inner)).eval()), torch.randn(1, 3, 9, 9)
    for _ in range(3):
        assert_agree(fast, inner, x)
    assert "layers Sequential: 4 layers in 1 call" in repr(fast)


def test_the_report_names_the_line_that_keeps_a_module_in_python():
    def forward(m, x):
        return m.a(x) if x.sum() > 0 else m.b(x)

    fast = optimize(Net(forward))
    fast(torch.ones(1, 8, 4, 4))
    place = f"{__file__}:{forward.__code__.co_firstlineno + 1}"
    assert f"runs part by part, since it branches on values, or takes them out of PyTorch, at {place}" in repr(fast)


WRITES = {
    "data": lambda fast, new: [p.data.copy_(q) for p, q in zip(fast.parameters(), new, strict=True)],
    "the state": lambda fast, new: [
        fast.state_dict()[name].copy_(q) for (name, _), q in zip(fast.named_parameters(), new, strict=True)
    ],
    "a vector": lambda fast, new: nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(new), fast.parameters()),
    "NumPy": lambda fast, new: [np.copyto(p.numpy(), q.numpy()) for p, q in zip(fast.parameters(), new, strict=True)],
    "a parent": lambda fast, new: [p.copy_(q) for p, q in zip(nn.Sequential(fast).parameters(), new, strict=True)],
}


@pytest.mark.parametrize("route", WRITES)
def test_a_write_to_the_weights_takes_effect(route):
    fast, x = optimize(classifier()), torch.randn(1, 3, 9, 9)
    for _ in range(3):
        fast(x)
        other = classifier().requires_grad_(False)
        WRITES[route](fast, list(other.parameters()))
        assert_agree(fast, other, x)


def test_a_write_through_an_alias_that_is_kept_takes_effect():
    fast, x = optimize(model := classifier()), torch.randn(1, 3, 9, 9)
    aliases = fast.get_parameter("0.weight").numpy(), fast.get_parameter("3.weight").data
    for _ in range(3):
        fast(x)
        for alias, original in zip(aliases, (model[0].weight, model[3].weight), strict=True):
            alias[0] += 1
            original.data[0] += 1
            assert_agree(fast, model, x)


def test_checkpoints_are_the_originals():
    def make():
        return nn.Sequential(nn.utils.parametrizations.weight_norm(nn.Conv2d(3, 4, 3)), nn.BatchNorm2d(4)).eval()

    fast, other, x = optimize(make()), make(), torch.randn(1, 3, 9, 9)
    fast(x)
    fast.load_state_dict(other.state_dict())
    assert_agree(fast, other, x)
    assert list(fast.state_dict()) == list(other.state_dict())


GAIN = 1.0


class Amplifier(nn.Conv2d):
    offset = 0.0

    def forward(self, x):
        return super().forward(x) * GAIN * self.gain + self.offset


def test_attributes_classes_and_global_variables_may_change(monkeypatch):
    model, x = Amplifier(3, 4, 1).eval(), torch.randn(1, 3, 4, 4)
    model.gain = 1.0
    fast = optimize(model)
    for holders, name in ([sys.modules[__name__]], "GAIN"), ([Amplifier], "offset"), ([fast, model], "gain"):
        for _ in range(2):
            assert_agree(fast, model, x)
        for holder in holders:
            monkeypatch.setattr(holder, name, 3.0)
        assert_agree(fast, model, x)
    assert "1 layer in 1 call" in repr(fast)


@pytest.mark.parametrize("least_width", [0, 6])
def test_a_module_may_replace_what_its_arguments_hold(least_width):
    def forward(m, batch):
        y = m.a(batch["x"])
        if y.shape[-1] > least_width:
            batch["x"] = y
        return m.b(batch["x"]) + y

    fast = optimize(model := Net(forward))
    for width in 5, 5, 8, 8, 9:
        x = torch.randn(1, 8, 4, width)
        mine, theirs = {"x": x}, {"x": x}
        with torch.no_grad():
            torch.testing.assert_close((fast(mine), mine), (model(theirs), theirs))


@dataclasses.dataclass(slots=True)
class Gain:
    value: float


def test_slots_and_iterators_are_state_too():
    fast, x = optimize(model := Net(lambda m, x: m.a(x) * m.state.value)), torch.randn(1, 8, 4, 4)
    model.state, fast.state = Gain(1), Gain(1)
    for model.state.value in 1, 1, 2:
        fast.state.value = model.state.value
        assert_agree(fast, model, x)
    model = Net(lambda m, x: m.a(x) * next(m.state))
    model.state = iter([1, 2, 3])
    fast = optimize(model)
    for _ in range(3):
        assert_agree(fast, model, x)


class Registry(dict):
    def __setitem__(self, kind, value):
        super().__setitem__(repr(kind), value)


def test_a_dict_that_changes_what_it_stores_is_not_taken_for_a_change():
    model = Net(lambda m, x: m.a(x))
    model.registry = Registry({Net: 1})
    fast = optimize(model)
    fast(torch.randn(1, 8, 4, 4))
    assert "Net: 1 layer in 1 call" in repr(fast)


def test_the_result_can_be_wrapped_hooked_and_put_back_into_eval():
    fast, x = optimize(model := Net(lambda m, x: m.norm(m.a(x)))), torch.randn(1, 8, 4, 4)
    fast.norm.train()
    assert_agree(fast.eval(), model, x)
    fast.register_forward_hook(lambda module, inputs, y: 2 * y)
    assert torch.equal(copy.deepcopy(fast)(x), wanted := fast(x))
    inner = fast.forward
    fast.forward = lambda x: -inner(x)
    assert torch.equal(fast(x), -wanted)


def test_weights_may_be_viewed_anew():
    fast, x = optimize(model := Net(lambda m, x: m.a(x))), torch.randn(1, 8, 4, 4)
    fast(x)
    for module in fast, model:
        module.a.weight.data = module.a.weight.data.transpose(0, 1)
    assert_agree(fast, model, x)


def test_what_a_module_prints_is_printed_each_time(capsys):
    fast = optimize(Net(lambda m, x: print("called") or m.a(x)))
    for _ in range(6):
        fast(torch.randn(1, 8, 4, 4))
    assert capsys.readouterr().out.count("called") == 6


class Counter:
    calls = 0

    def note(self, *_):
        self.calls += 1


def test_hooks_are_called_on_their_own_objects_whenever_they_were_added():
    model, x = classifier(), torch.randn(1, 3, 9, 9)
    early, late, everywhere = Counter(), Counter(), Counter()
    model[3].register_forward_pre_hook(early.note)
    hooked, plain = optimize(model), optimize(classifier())
    for _ in range(3):
        hooked(x), plain(x)
    with nn.modules.module.register_module_forward_hook(everywhere.note):
        plain(x)
    plain.get_submodule("0").register_forward_hook(late.note)
    plain(x), plain(x)
    assert (early.calls, late.calls, everywhere.calls) == (3, 2, len(model) + 2)


def test_weights_are_given_to_the_engine_once():
    def forward(m, x):
        for _ in range(x.shape[-1]):
            x = torch.tanh(m.a(x) + F.conv2d(x, m.b.weight.flip(0), padding=1))
        return x

    fast = optimize(model := Net(forward))
    for width in (20, 21, 22):
        assert_agree(fast, model, torch.randn(1, 8, 4, width))
    assert len(fast._settings.layers) == 2


class Patched(nn.Sequential):
    forward = lambda self, x: self[0](x)  # noqa: E731


def test_a_padding_that_follows_the_size_makes_only_so_many_layers():
    fast = optimize(model := Net(lambda m, x: F.conv2d(x, m.a.weight, padding=(1, x.shape[-1]))))
    for width in range(2, 80):
        assert_agree(fast, model, torch.randn(1, 8, 2, width))
    assert len(fast._settings.layers) == 64


def test_unusual_modules_can_be_stored():
    for model in Patched(nn.Conv2d(3, 8, 3)).eval(), torch.fx.symbolic_trace(classifier()).eval():
        fast = optimize(model)
        fast(x := torch.randn(1, 3, 9, 9))
        for twin in stored(fast), copy.deepcopy(fast):
            assert_agree(twin, model, x)
            assert not in_pytorch(twin, x)


def test_a_masked_encoder_gives_what_its_fast_path_does():
    model = Net(lambda m, x: m.layers(m.a(x).flatten(2).transpose(1, 2), src_key_padding_mask=m.mask))
    model.layers, model.mask = nn.TransformerEncoder(model.encoder, 2).eval(), torch.arange(9)[None] > 5
    fast = optimize(model)
    with quietly():
        for _ in range(3):
            assert_agree(fast, model, torch.randn(1, 8, 3, 3))


def test_the_fast_precision_and_autocast_are_near():
    layers = [nn.Conv2d(64, 128, 1), nn.ReLU(), nn.Conv2d(128, 64, 1), nn.GroupNorm(4, 64), nn.Conv2d(64, 8, 3)]
    model, x = nn.Sequential(*layers).eval(), torch.randn(1, 64, 30, 30)
    quick = stored(optimize(model, precision="fast"))
    assert_agree(quick, model, x, 2e-3)
    rounded = quick(x).bfloat16()
    with torch.autocast("cpu"):
        assert_agree(fast := optimize(model), model, x, 0.03)
        assert torch.equal(fast(x), rounded) and not in_pytorch(fast, x)


def test_inputs_stay_resizable_and_may_be_misaligned():
    fast, x = optimize(model := classifier()), torch.randn(1, 3, 8, 8)
    odd = torch.frombuffer(bytearray(769), dtype=torch.float32, offset=1).view(x.shape).copy_(x)
    torch.testing.assert_close(fast(x), model(x).detach())
    assert torch.equal(fast(odd), fast(x))
    assert x.resize_(2, 3, 8, 8).numel() == 384 and fast(x).resize_(9, 9).numel() == 81


def thread_times():
    """The clock ticks that each thread of this process has run for."""
    fields = {
        task.name: (task / "stat").read_text().rpartition(")")[2].split() for task in Path("/proc/self/task").iterdir()
    }
    return collections.Counter({thread: int(stat[11]) + int(stat[12]) for thread, stat in fields.items()})


def busy_threads(call):
    """Calls until two threads have worked, or one has for long."""
    before = thread_times()
    while len(busy := {thread for thread, ticks in (thread_times() - before).items() if ticks > 3}) < 2:
        if (thread_times() - before).total() > 500:
            break
        for _ in range(20):
            call()
    return busy


@pytest.mark.skipif(sys.platform != "linux" or torch.__version__ < "2.10", reason="it needs /proc, and PyTorch's pool")
def test_layers_run_on_the_threads_of_pytorch(monkeypatch):
    model, x = nn.Conv2d(32, 32, 3).eval(), torch.randn(1, 32, 200, 200)
    fast, before = optimize(model), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        wanted = fast(x)
        assert busy_threads(lambda: fast(x)) == busy_threads(lambda: x.sin())
    finally:
        torch.set_num_threads(before)
    monkeypatch.setattr(_replay, "POOL", None)
    assert torch.equal(optimize(model)(x), wanted)


FORKING = """
import multiprocessing, torch
from conv_gemm.torch import optimize
model, x = torch.nn.Conv2d(256, 256, 3).eval(), torch.zeros(1, 256, 8, 8)
models = optimize(model), optimize(model, calibration=[x])
worker = multiprocessing.get_context("fork").Process(target=lambda: [it(x) for it in models], daemon=True)
worker.start()
worker.join(60)
raise SystemExit(worker.exitcode != 0)
"""


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
def test_a_worker_can_be_forked_after_optimize():
    subprocess.run([sys.executable, "-c", FORKING], check=True)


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


def test_the_result_has_a_length_where_the_model_has_one():
    single = optimize(nn.Conv2d(1, 1, 1).eval())
    assert len(optimize(nn.Sequential(nn.Conv2d(1, 1, 1), nn.ReLU()).eval())) == 2
    assert single
    with pytest.raises(TypeError, match="Conv2d"):
        len(single)


def test_a_model_is_freed_with_its_records():
    model = Net(lambda m, x: m.stack(m.a(x).flatten(2).transpose(1, 2)))
    model.stack = nn.TransformerEncoder(model.encoder, 1).eval()
    fast = optimize(model)
    assert_agree(fast, model, torch.randn(1, 8, 4, 4))
    assert "1 layer in 1 call" in repr(fast)
    parts = [weakref.ref(part) for part in (fast.a, fast.stack, fast.a.weight)]
    del fast
    gc.collect()
    assert [part() for part in parts] == [None] * 3


def test_zeros_of_either_sign_and_nans_are_arguments_like_others():
    fast = optimize(model := Net(lambda m, x, level: m.a(x) * math.copysign(1, level)))
    x = torch.randn(1, 8, 4, 4)
    for level in 0.0, -0.0, *(float("nan") for _ in range(20)):
        assert_agree(fast, model, x, level=level)
    assert "1 layer in 1 call" in repr(fast).splitlines()[1]
