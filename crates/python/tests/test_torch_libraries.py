"""Real architectures as their libraries ship them, in small sizes."""

import pytest
import timm
import torch
import transformers
from torch import nn
from torch_models import assert_agree, in_pytorch, quietly

from conv_gemm.torch import optimize


def of_transformers(kind, config, part="", **options):
    return lambda: getattr(transformers, kind)(getattr(transformers, config)(**options)).get_submodule(part)


IMAGE = (1, 3, 64, 64)
# How to make each, the shape of its input, and how many calls of the engine it takes.
MODELS = {
    "resnet": (lambda: timm.create_model("test_resnet"), IMAGE, 1),
    "tf_efficientnet": (lambda: timm.create_model("tf_efficientnet_b0"), IMAGE, 1),
    "convnext": (lambda: timm.create_model("test_convnext"), IMAGE, 1),
    "nfnet": (lambda: timm.create_model("test_nfnet"), IMAGE, 1),
    "mobilevit": (lambda: timm.create_model("mobilevit_xxs"), IMAGE, None),
    "hf_resnet": (of_transformers("ResNetModel", "ResNetConfig", hidden_sizes=[16, 32], depths=[1, 2]), IMAGE, 1),
    "wav2vec2": (
        of_transformers("Wav2Vec2Model", "Wav2Vec2Config", conv_dim=[16] * 7, hidden_size=48, num_hidden_layers=1),
        (1, 4000),
        None,
    ),
    "hifigan": (
        of_transformers("SpeechT5HifiGan", "SpeechT5HifiGanConfig", upsample_initial_channel=32),
        (1, 9, 80),
        1,
    ),
    "encodec": (of_transformers("EncodecModel", "EncodecConfig", "decoder", num_filters=2), (1, 128, 9), 2),
    "segformer": (
        of_transformers("SegformerForSemanticSegmentation", "SegformerConfig", depths=[1] * 4, decoder_hidden_size=16),
        IMAGE,
        None,
    ),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_model_is_right_at_any_size_and_its_layers_move(name):
    make, shape, calls = MODELS[name]
    with quietly():
        model, x = make(), torch.randn(shape)
    # The libraries' own first weights make outputs vanish.
    for module in model.modules():
        if isinstance(module, nn.modules.conv._ConvNd) and not hasattr(module, "parametrizations"):
            module.reset_parameters()
        if isinstance(module, nn.BatchNorm2d):
            nn.init.uniform_(module.weight, 0.5, 1.5)
    fast = optimize(model.eval())
    longest = max(range(len(shape)), key=lambda axis: shape[axis] * (shape[axis] not in (80, 128)))
    for images in x, torch.cat([x, -x]), torch.cat([x, x], longest).narrow(longest, 0, shape[longest] * 3 // 2 + 1), x:
        assert_agree(fast, model, images)
    # In version 4 of transformers wav2vec2 draws random numbers deep within. Each call records one more level of parts.
    if "draws random numbers" in repr(fast):
        for _ in range(2):
            assert_agree(fast, model, x)
    assert not in_pytorch(fast, x)
    assert not calls or f"in {calls} call" in repr(fast).splitlines()[1]
