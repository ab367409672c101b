"""Prints the table of whole models. It needs torch, torchvision, onnx, onnxruntime and openvino."""

import argparse
import copy
import io
import sys
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torchvision import models

from conv_gemm.torch import optimize

IMAGE, CLIP = (1, 3, 224, 224), (1, 3, 16, 112, 112)
MODELS: dict[str, tuple[Callable[[], torch.nn.Module], tuple[int, ...]]] = {
    "VGG-16's convolutions": (lambda: models.vgg16().features, IMAGE),
    "3-D ResNet-18": (models.video.r3d_18, CLIP),
    "ResNet-18": (models.resnet18, IMAGE),
    "ResNet-50": (models.resnet50, IMAGE),
    "DenseNet-121": (models.densenet121, IMAGE),
    "ConvNeXt-T": (models.convnext_tiny, IMAGE),
    "EfficientNet-B0": (models.efficientnet_b0, IMAGE),
    "MobileNetV2": (models.mobilenet_v2, IMAGE),
}
COLUMNS = ("f32", "int8", "PyTorch", "ONNX Runtime", "OpenVINO")


def with_fitted_norms(model: torch.nn.Module, x: torch.Tensor) -> torch.nn.Module:
    """Without that, the values in a random network fade to subnormal numbers."""
    for module in model.modules():
        if hasattr(module, "momentum"):
            vars(module)["momentum"] = 1.0
    model.train()(torch.cat([x, -x]))
    return model.eval()


def sides(model: torch.nn.Module, x: torch.Tensor, threads: int) -> list[tuple[str, Callable[[], Any]]]:
    # Without this module, OpenVINO reports nothing to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import onnxruntime
    import openvino

    file: Any = io.BytesIO()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(model, (x,), file, input_names=["x"], dynamo=False)
    options, core = onnxruntime.SessionOptions(), openvino.Core()
    options.intra_op_num_threads = threads
    hints = {"INFERENCE_NUM_THREADS": threads, "INFERENCE_PRECISION_HINT": "f32", "PERFORMANCE_HINT": "LATENCY"}
    order = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    turned: Any = copy.deepcopy(model)
    return [
        ("f32", partial(optimize(model), x)),
        ("int8", partial(optimize(model, calibration=[x]), x)),
        ("PyTorch", partial(model, x)),
        ("PyTorch", partial(turned.to(memory_format=order), x.contiguous(memory_format=order))),
        ("ONNX Runtime", partial(onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"x": x.numpy()})),
        ("OpenVINO", partial(core.compile_model(core.read_model(file.getvalue()), "CPU", hints), x.numpy())),
    ]


def milliseconds(calls: list[tuple[str, Callable[[], Any]]], rounds: int) -> dict[str, float]:
    best = dict.fromkeys(COLUMNS, float("inf"))
    for name, call in rounds * calls:
        # The threads of the side before have to stop spinning.
        time.sleep(0.05)
        first = timeit.timeit(call, number=1)
        best[name] = min(best[name], *timeit.repeat(call, number=1, repeat=max(1, round(0.15 / first))), first)
    return {name: 1e3 * seconds for name, seconds in best.items()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=4)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    print("| model |", " | ".join(COLUMNS), "|\n| --- |" + " ---: |" * len(COLUMNS))
    for title, (make, shape) in MODELS.items():
        image = torch.randn(shape)
        times = milliseconds(sides(with_fitted_norms(make(), image), image, arguments.threads), arguments.rounds)
        print(f"| {title} |", " | ".join(f"{times[name]:.3g}" for name in COLUMNS), "|", flush=True)
