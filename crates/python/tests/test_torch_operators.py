"""Each operator of the engine against PyTorch's own, over its options, and what is fused."""

import math

import pytest
import torch
from hypothesis import assume, given, reject, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F
from torch_models import LAST, Net, assert_agree, in_pytorch, quietly

from conv_gemm.torch import _replay, optimize


def drawn_pool(draw, axes):
    kernel = draw(per_axis(axes, 1, 4))
    options = {"stride": draw(st.none() | per_axis(axes, 1, 3)), "ceil_mode": draw(st.booleans())}
    options["padding"] = [draw(st.integers(0, size // 2)) for size in kernel]
    if draw(st.booleans()):
        return f"max_pool{axes}d", (kernel,), {**options, "dilation": draw(per_axis(axes, 1, 2))}
    return f"avg_pool{axes}d", (kernel,), {**options, "count_include_pad": draw(st.booleans())}


def drawn_adaptive_pool(draw, axes):
    return f"adaptive_{draw(st.sampled_from(['max', 'avg']))}_pool{axes}d", (draw(per_axis(axes, 1, 7)),), {}


def drawn_resize(draw, axes):
    options = {
        "mode": draw(st.sampled_from(["nearest", "nearest-exact", ["linear", "bilinear", "trilinear"][axes - 1]]))
    }
    if "linear" in options["mode"]:
        options["align_corners"] = draw(st.booleans())
    if draw(st.booleans()):
        return "interpolate", (), {**options, "size": draw(per_axis(axes, 1, 30))}
    factors = st.lists(st.sampled_from([0.3, 0.5, 0.77, 1.0, 1.5, 1.9, 2.0, 2.7, 3.0]), min_size=axes, max_size=axes)
    return "interpolate", (), {**options, "scale_factor": draw(factors), "recompute_scale_factor": draw(st.booleans())}


def drawn_pad(draw, axes):
    mode = draw(st.sampled_from(["constant", "reflect", "replicate", "circular"]))
    value = draw(st.sampled_from([None, 2.5, -math.inf])) if mode == "constant" else None
    return "pad", (draw(per_axis(2 * axes, -1 if mode == "constant" else 0, 3)), mode, value), {}


def per_axis(axes, least, most):
    return st.lists(st.integers(least, most), min_size=axes, max_size=axes)


class Call(nn.Module):
    """A function after a layer that changes no value."""

    def __init__(self, function, channels, axes, dtype):
        super().__init__()
        self.function = function
        self.register_buffer("ones", torch.ones(channels, 1, *[1] * axes, dtype=dtype))
        self.register_buffer("numbers", torch.randn(2, channels, dtype=dtype))
        self.eval()

    def forward(self, x):
        layer = getattr(F, f"conv{x.ndim - 2}d")
        return self.function(layer(x, self.ones, groups=len(self.ones)), *self.numbers)


def assert_moved_and_right(function, x):
    model = Call(function, x.shape[1], x.ndim - 2, x.dtype)
    try:
        wanted = model(x)
    except (RuntimeError, ValueError):
        reject()
    assume(wanted.numel())
    fast = optimize(model)
    tolerance = 2e-5 if x.dtype == torch.float32 else 1e-12
    torch.testing.assert_close(fast(x), wanted, rtol=tolerance, atol=tolerance)
    assert "in 1 call of the engine" in repr(fast) and "stays in PyTorch" not in repr(fast)
    assert len(repr(fast).splitlines()) > 4 or " + " in repr(fast)


@st.composite
def images(draw):
    axes = draw(st.integers(1, 3))
    size = draw(per_axis(axes, 1, [0, 60, 14, 7][axes]))
    shape = draw(st.integers(1, 2)), draw(st.sampled_from([1, 4, 12, 44])), *size
    torch.manual_seed(1)
    x = torch.randn(shape, dtype=draw(st.sampled_from([torch.float32, torch.float64])))
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if draw(st.booleans()) else x


@pytest.mark.parametrize("drawn", [drawn_pool, drawn_adaptive_pool, drawn_resize, drawn_pad])
@given(x=images(), data=st.data())
def test_pools_resizes_and_pads(drawn, x, data):
    name, args, options = drawn(data.draw, x.ndim - 2)
    assume(name != "pad" or any(args[0]))
    assert_moved_and_right(lambda x, *_: getattr(F, name)(x, *args, **options), x)


def test_an_empty_pad_is_no_pass_but_gives_a_new_tensor():
    def forward(m, x):
        y = m.a(x)
        same = F.pad(y, (0, 0))
        return y, same, F.pad(x, (0, 0)).relu_(), F.pad(x, (0, 0))

    fast = optimize(model := Net(forward))
    assert_agree(fast, model, x := torch.randn(2, 8, 4, 4))
    assert "pad" not in repr(fast)
    assert len({y.data_ptr() for y in (x, *fast(x))}) == 5


@pytest.mark.parametrize("is_changed", [False, True])
def test_a_tensor_goes_from_network_to_network_in_the_engines_layout(is_changed):
    def forward(m, x):
        skip = m.a(x)
        y = m.b(skip).sin()
        if is_changed:
            skip[:, 1].zero_()
        return m.b(y) + skip

    fast = optimize(model := Net(forward))
    for width in 5, 9:
        assert_agree(fast, model, x := torch.randn(2, 8, 4, width))
    passes = fast._model.forward.records.latest.steps.profile([x], fast._settings, _replay.POOL)
    # They are for the input, both sides of the sine, the result, and `skip` on its way out and perhaps back in.
    assert sum("conversion" in description for description, _ in passes) == 5 + is_changed


OTHERS = {
    "group_norm": lambda x, gain, shift: F.group_norm(x, math.gcd(len(gain), 4), gain, shift, 0.01),
    "instance_norm": lambda x, gain, shift: F.instance_norm(x, weight=gain, bias=shift, eps=0.01),
    "instance_norm with statistics": lambda x, gain, shift: F.instance_norm(
        x, shift, gain.abs(), use_input_stats=False
    ),
    "batch_norm": lambda x, gain, shift: F.batch_norm(x, shift, gain.abs(), eps=0.1),
    "layer_norm": lambda x, gain, shift: F.layer_norm(x.movedim(1, -1), gain.shape, gain, shift, 0.01),
    "linear": lambda x, gain, shift: F.linear(x.flatten(2).transpose(1, 2), torch.stack([gain, shift])),
    "linear on vectors": lambda x, gain, shift: F.linear(x.flatten(1), gain.repeat(2, x.shape[2:].numel()) / 9),
    "mean": lambda x, *_: x.mean(list(range(2, x.ndim))),
    "pixel_shuffle": lambda x, *_: F.pixel_shuffle(x, 2) if x.ndim == 4 else x.relu(),
    "slices": lambda x, *_: torch.cat([x[:, -1:], *x.chunk(2, 1)[::-1], x], 1),
    "crops": lambda x, *_: (x + 1)[..., 1:].relu() + x[:, :, ..., :-1],
    "prelu": lambda x, gain, _: F.prelu(F.max_pool1d(x.flatten(2), 1), gain),
    "arithmetic": lambda x, gain, _: (
        torch.sub(2 - x / 3, x * gain.view(-1, *[1] * (x.ndim - 2)), alpha=0.3) * -x[:, :1]
    ),
    "expand": lambda x, *_: torch.cat([x, x[..., :1].expand_as(x), x[:, :, :1].expand(x.shape)], 1).relu(),
    "squares": lambda x, *_: torch.pow(x.relu() ** 2 - x.square(), 2.0).add(1).pow_(2),
    **{
        name: lambda x, *_, name=name: getattr(F, name)(x) + getattr(F, name)(-x * 9)
        for name in "relu relu6 hardtanh leaky_relu elu gelu sigmoid tanh silu mish hardswish hardsigmoid".split()
    },
}


@pytest.mark.parametrize("name", OTHERS)
@settings(max_examples=10)
@given(x=images())
def test_norms_channels_and_arithmetic(name, x):
    assert_moved_and_right(OTHERS[name], x)


def test_a_square_moves_and_other_powers_stay():
    model, x = Net(lambda m, x: m.b(m.a(x).relu() ** 2)), torch.randn(2, 8, 6, 6)
    assert_agree(fast := optimize(model), model, x)
    assert "2 layers in 1 call" in repr(fast)
    for power in (lambda y: y**3, lambda y: 2**y, lambda y: torch.pow(2, y), lambda y: y ** y.sigmoid()):
        model = Net(lambda m, x, power=power: m.b(power(m.a(x).relu())))
        assert_agree(optimize(model), model, x)


def test_an_expanded_gate_ends_no_network():
    model = Net(lambda m, x: m.b(x * m.a(x).mean((2, 3), keepdim=True).sigmoid().expand_as(x)))
    assert_agree(fast := optimize(model), model, torch.randn(2, 8, 6, 6))
    assert "2 layers in 1 call" in repr(fast)


@pytest.mark.parametrize("shape", [(3, 8, 4, 5), (1, 8, 4, 5), (2, 1, 8, 4, 5), (1, 8, 0, 5)])
@pytest.mark.parametrize("channels", [1, 8])
def test_an_expanded_result_is_right_along_any_axis(shape, channels):
    def forward(m, x):
        expanded = m.a(x)[:, :channels].expand(shape)
        return expanded, expanded.relu() + 1

    fast, x = optimize(model := Net(forward)), torch.randn(1, 8, 1, 5)
    for _ in range(2):
        torch.testing.assert_close(fast(x), model(x), check_stride=True)


@pytest.mark.parametrize(
    "after", [nn.GroupNorm(16, 16), nn.BatchNorm2d(16, track_running_stats=False), nn.Upsample(scale_factor=1.01)]
)
def test_operators_that_mind_the_layout_are_right_on_a_nearly_blank_page(after):
    model = nn.Sequential(nn.Conv2d(3, 16, 3), after).eval()
    assert_agree(optimize(model), model, 0.9 + 0.01 * torch.randn(1, 3, 512, 83), 1e-3)


FOLDED = {
    "conv2d + batch_norm + add + relu": lambda m, x: F.relu(m.norm(m.a(x)).add_(x), inplace=True),
    "conv2d + silu + add": lambda m, x: x + F.silu(m.a(x)),
    "conv2d + affine + affine + mish + clamp": lambda m, x: F.mish(1 - m.a(x) * m.gain).clamp(max=0.5),
    "pad + conv2d + prelu": lambda m, x: m.prelu(m.valid(F.pad(x, (1, 2, 0, 3), "reflect"))),
    "pad + conv2d + hardsigmoid": lambda m, x: F.hardsigmoid(F.dropout(m.a(F.pad(x, (1, 0))), training=False)),
    "conv_transpose2d + batch_norm + gelu_tanh": lambda m, x: F.gelu(m.norm(m.up(x)), approximate="tanh"),
    "linear + affine + elu": lambda m, x: F.elu(m.linear(m.a(x).permute(0, 2, 3, 1)) / 3, 0.5),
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


# Each function has arguments that it takes for an image of 4 channels. `C` stands for a number for each channel.
C = "channels"
ORDINARY = {
    F.conv2d: [torch.ones(4, 2, 3, 3), C, 1, 1, 1, 2],
    F.conv_transpose2d: [torch.ones(4, 2, 3, 3), C, 2, 1, 1, 2, 1],
    F.linear: [torch.ones(4, 6), C],
    F.batch_norm: [C, C, C, C, False, 0.1, 0.1],
    torch.batch_norm: [C, C, C, C, False, 0.1, 0.1, False],
    F.instance_norm: [None, None, C, C, True, 0.1, 0.1],
    F.group_norm: [2, C, C, 0.1],
    F.layer_norm: [[6], torch.ones(6), None, 0.1],
    F.prelu: [C],
    F.pad: [(1, 2), "constant", 1.0],
    F.max_pool2d: [2, 2, 1, 1, False],
    F.avg_pool2d: [2, 2, 1, False, True, None],
    F.adaptive_avg_pool2d: [(2, 3)],
    F.adaptive_max_pool2d: [(2, 3)],
    F.interpolate: [None, 2, "bilinear", False, True],
    F.pixel_shuffle: [2],
    F.hardtanh: [-1, 1],
    F.leaky_relu: [0.1],
    torch.clamp: [0, 1],
    torch.mean: [(2, 3), True],
    torch.div: [2],
    torch.permute: [(0, 2, 3, 1)],
    torch.flatten: [1, -1],
    torch.reshape: [(2, 4, -1)],
    torch.split: [2, 1],
    torch.Tensor.__getitem__: [(..., slice(1, 3))],
}
NUMBERS = [None, True, 0, 1, -1, 3, 7, 0.5, -2.0, math.nan, math.inf, 1j]
SEQUENCES = [(), (0,), (1,), (1, 2), (2, None), (0, 0), (-1, 1), (1, 1, 1), (-9, -9), (3, 3, 3, 3)]
WORDS = ["same", "valid", "reflect", "circular", "nearest", "area"]
TENSORS = [torch.ones(shape) for shape in [(), (0,), (1,), (3,), (4,), (4, 1), (4, 1, 1), (4, 4, 0, 1), (2, 4, 9, 9)]]


@pytest.mark.parametrize("function", ORDINARY, ids=lambda function: function.__name__)
@settings(max_examples=25)
@given(data=st.data())
def test_an_odd_argument_gives_pytorchs_result_or_its_error(function, data):
    args = [torch.arange(1.0, 5.0) if it is C else it for it in ORDINARY[function]]
    place = data.draw(st.integers(0, len(args) - 1))
    args[place] = data.draw(st.sampled_from(NUMBERS + SEQUENCES + WORDS + TENSORS))
    assert_same_outcome(function, args)


def test_a_layer_norm_without_weights_refuses_another_width():
    assert_same_outcome(F.layer_norm, [[6]])


def assert_same_outcome(function, args):
    model = Call(lambda x, *_: function(x, *args), 4, 2, torch.float32)
    fast = optimize(model)
    for width in 6, 7:
        x = torch.randn(2, 4, 5, width)
        with quietly():
            try:
                wanted = model(x)
            except Exception as error:
                with pytest.raises(type(error)):
                    fast(x)
            else:
                torch.testing.assert_close(fast(x), wanted, rtol=1e-4, atol=1e-4, equal_nan=True)
