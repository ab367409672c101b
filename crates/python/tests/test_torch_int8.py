"""Models in int8."""

import copy
import math
from pathlib import Path

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional as F
from torch_models import Net, assert_agree, classifier, stored

from conv_gemm.torch import optimize

STORED = Path(__file__).parent / "stored"


def error(y, wanted):
    return ((y - wanted).square().mean().sqrt() / wanted.std()).item()


def test_int8_is_near_and_survives_copies():
    model, x = classifier()[:6].eval(), torch.randn(4, 3, 20, 20)
    small = optimize(model, calibration=iter([x[:2], (x[2:],)]))
    assert 1e-4 < (small(x) - model(x)).norm() / model(x).norm() < 0.05
    assert repr(small).count("in int8") == 3
    for twin in (stored(small), copy.deepcopy(small)):
        assert torch.equal(twin(input=x), small(x))


def test_channels_of_very_different_sizes_stay_in_int8():
    model, x = (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3, groups=4), nn.Conv2d(4, 4, 1)).eval(),
        torch.randn(2, 4, 9, 9),
    )
    model[0].weight.data[0] *= 1000
    model[1].weight.data[0] /= 1000
    small = optimize(model, calibration=[x])
    assert_agree(small, model, x, 0.05)
    assert repr(small).count(", in int8") == 3


def test_a_model_of_the_first_format_opens():
    small, x, wanted = torch.load(STORED / "model-0.2.0.pt", weights_only=False)
    assert "in int8" in repr(small)
    torch.testing.assert_close(small(x), wanted)


CONVOLUTIONS = {"timm_resnet": 14, "tf_efficientnet": 36, "transformers_resnet": 12, "shufflenet": 23}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_real_architectures_of_the_first_format_keep_their_layers_in_int8(name, monkeypatch):
    # Version 4 of transformers reads an option that version 5, which made the file, no longer stores.
    monkeypatch.setattr(transformers.ResNetConfig, "torchscript", False, raising=False)
    small, x, wanted, _ = torch.load(STORED / f"{name}-0.2.0.pt", weights_only=False)
    for model in small, stored(small):
        y = model(x)
        assert repr(model).count(", in int8") == CONVOLUTIONS[name]
        assert error(y if isinstance(y, torch.Tensor) else y[0], wanted) < 0.1


def test_a_model_of_the_second_format_opens():
    small, x, wanted = torch.load(STORED / "model-0.3.0.pt", weights_only=False)
    assert repr(small).count(", in int8") == 3 and "as asked" in repr(small)
    assert error(small(x), wanted) < 0.01


class Detector(nn.Module):
    """Boxes in pixels beside scores below 1, with a second method and a keyword."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3), nn.ReLU(), nn.Conv2d(16, 16, 3), nn.ReLU())
        self.boxes, self.scores = nn.Conv2d(16, 4, 1), nn.Conv2d(16, 4, 1)
        self.eval()

    def features(self, x):
        return self.stem(x)

    def forward(self, x, scale=640):
        y = self.features(x)
        return torch.cat([scale * self.boxes(y).abs(), (9 * self.scores(y)).sigmoid()], 1).clamp(0, 640)


@pytest.mark.parametrize("tolerance", [0, 0.02, 0.1, math.inf])
def test_each_channel_holds_the_tolerance_that_is_printed(tolerance):
    model, x = Detector(), torch.randn(4, 3, 20, 20)
    small = optimize(model, calibration=[x], tolerance=tolerance)
    worst = max(error(y, wanted) for y, wanted in zip(small(x).unbind(1), model(x).unbind(1), strict=True))
    assert worst <= tolerance + 1e-4
    assert float(repr(small).split("error is ")[1].split()[0]) == pytest.approx(worst, abs=1e-3)
    assert ("in float32: in int8 it alone causes" in repr(small)) == (tolerance < 0.1)
    assert (", in int8" in repr(small)) == (tolerance > 0)


def test_a_calibration_follows_its_layers_however_they_are_called():
    model, x = Detector(), torch.randn(4, 3, 20, 20)
    small = optimize(model, calibration=[x])
    outer = optimize(nn.Sequential(small).eval())
    pairs = [
        (small(x, scale=9), model(x, scale=9)),
        (small.features(x), model.features(x)),
        (small.stem[0](x), model.stem[0](x)),
    ]
    for y, wanted in [*pairs, (outer(x), model(x)), (optimize(small)(x), model(x))]:
        assert 1e-3 < error(y, wanted) < 0.05


def test_batches_come_in_any_form():
    model, x = Detector(), torch.randn(4, 3, 20, 20)
    loader = torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), 4)
    wanted = optimize(model, calibration=[x])(x)
    for batches in loader, [{"x": x}], [[x, 640]], (batch for batch in [(x,)]):
        assert torch.equal(optimize(model, calibration=batches)(x), wanted)


def test_modules_can_be_kept_in_floats():
    lines = repr(
        optimize(Detector(), calibration=[torch.randn(4, 3, 20, 20)], keep_float=["stem", "boxes"])
    ).splitlines()
    assert [line.split(":")[0].strip() for line in lines if "as asked" in line] == ["stem.0", "stem.2", "boxes"]


@pytest.mark.parametrize("spoil", [lambda x: x * 255, lambda x: x / 20, lambda x: torch.where(x > 3, math.nan, x)])
def test_an_input_unlike_the_calibration_runs_in_floats_and_warns_once(spoil):
    model, x = Detector(), torch.randn(1, 3, 40, 40)
    small, wanted = optimize(model, calibration=[x]), optimize(model)(spoil(x))
    with pytest.warns(RuntimeWarning, match="unlike the calibration"):
        small(spoil(x))
    torch.testing.assert_close(small(spoil(x)), wanted, rtol=0, atol=0, equal_nan=True)


def test_layers_are_calibrated_where_a_module_keeps_its_python():
    model = Net(lambda m, x: F.conv2d(m.a(x), m.b.weight) if x.sum() != 0 else x)
    small = optimize(model, calibration=[x := torch.randn(2, 8, 12, 12)])
    for _ in range(3):
        assert_agree(small, model, x, 0.05)
    assert repr(small).count(", in int8") == 2


def test_layers_stay_in_int8_at_sizes_that_keep_changing():
    model = Net(lambda m, x: m.linear(F.conv2d(m.a(x.mul_(0.5)), m.b.weight).movedim(1, -1)))
    inputs = [torch.randn(2, 8, 12, width) for width in range(12, 24)]
    small = optimize(model, calibration=inputs[:6])
    layers = set()
    for x in inputs:
        assert torch.equal(small(x.clone()), small(x.clone()))
        assert "Net: 3 layers in 1 call" in repr(small)
        layers.add(repr(small).count(", in int8"))
    assert layers in ({2}, {3})
