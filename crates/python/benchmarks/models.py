"""Prints the tables of whole models: `speed` beside the peers, and `int8` beside ONNX Runtime's quantizer.

It needs torch, timm, scikit-image, onnx, onnxruntime and openvino, and downloads trained weights.
"""

import argparse
import copy
import logging
import sys
import tempfile
import time
import timeit
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import timm
import torch
from skimage import data
from torch import Tensor, nn

from conv_gemm.torch import optimize

MODELS = {
    "ResNet-18": "resnet18.a1_in1k",
    "ResNet-50": "resnet50.a1_in1k",
    "EfficientNet-B0": "efficientnet_b0.ra_in1k",
    "MobileNetV2": "mobilenetv2_100.ra_in1k",
    "ConvNeXt-T": "convnext_tiny.fb_in1k",
    "VGG-16": "vgg16.tv_in1k",
}
# The table for int8 has the first so many of them.
INT8_MODELS = 4
CALIBRATION_IMAGES = 32

Side = Callable[[Tensor], Any]


class Outcome(NamedTuple):
    milliseconds: float
    # The root mean square error of the logits, over their spread within an image.
    error: float
    same_answers: float


def crops(count: int, seed: int) -> Tensor:
    """Random squares of scikit-image's photos, as an ImageNet classifier takes them."""
    photos = [data.chelsea(), data.coffee(), data.astronaut(), data.rocket(), data.stereo_motorcycle()[0]]
    generator, found = torch.Generator().manual_seed(seed), []
    for index in range(count):
        photo = torch.tensor(photos[index % len(photos)]).permute(2, 0, 1)[None] / 255
        share, down, across = torch.rand(3, generator=generator).tolist()
        side = int(min(photo.shape[2:]) * (0.5 + 0.5 * share))
        square = photo.narrow(2, int(down * (photo.shape[2] - side)), side)
        square = square.narrow(3, int(across * (photo.shape[3] - side)), side)
        found.append(nn.functional.interpolate(square, 224, mode="bilinear", antialias=True))
    return (torch.cat(found) - 0.45) / 0.225


def exported(model: nn.Module, folder: str) -> str:
    torch.onnx.export(model, (crops(1, 0),), path := f"{folder}/model.onnx", input_names=["x"], dynamo=False)
    return path


def onnx_runtime(path: str) -> Side:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x.numpy()})[0]


def open_vino(path: str, **hints: str) -> Side:
    # Without this module, OpenVINO reports nothing to its makers.
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]
    import openvino

    settings = {"INFERENCE_NUM_THREADS": torch.get_num_threads(), "PERFORMANCE_HINT": "LATENCY", **hints}
    compiled = openvino.Core().compile_model(path, "CPU", settings)
    return lambda x: compiled(x.numpy())[0]


def speed_sides(model: nn.Module, path: str) -> dict[str, Side]:
    turned: Any = copy.deepcopy(model)
    return {
        "f32": optimize(model),
        "fast": optimize(model, precision="fast"),
        "PyTorch": turned.to(memory_format=torch.channels_last),
        "ONNX Runtime": onnx_runtime(path),
        "OpenVINO, f32": open_vino(path, INFERENCE_PRECISION_HINT="f32"),
        "OpenVINO, default": open_vino(path),
    }


def int8_sides(model: nn.Module, path: str) -> dict[str, Side]:
    from onnxruntime import quantization

    images = crops(CALIBRATION_IMAGES, 1)
    feeds = ({"x": image.numpy()} for image in images.split(1))
    reader = type("Reader", (quantization.CalibrationDataReader,), {"get_next": lambda _: next(feeds, None)})
    unsigned = quantization.QuantType.QUInt8
    # Without VNNI, its sums saturate unless the weights are cut to 7 bits.
    has_vnni = torch.cpu._is_vnni_supported()
    quantization.quantize_static(
        path, f"{path}.int8", reader(), per_channel=True, reduce_range=not has_vnni, activation_type=unsigned
    )
    return {
        "f32": optimize(model),
        "int8": optimize(model, calibration=images.split(4)),
        "all in int8": optimize(model, calibration=images.split(4), tolerance=float("inf")),
        "ONNX Runtime": onnx_runtime(f"{path}.int8"),
    }


def outcomes(sides: dict[str, Side], model: nn.Module, images: Tensor, rounds: int) -> dict[str, Outcome]:
    seconds = dict.fromkeys(sides, float("inf"))
    for name in rounds * list(sides):
        # The threads of the side before have to stop spinning.
        time.sleep(0.05)
        call = partial(sides[name], images[:1])
        first = timeit.timeit(call, number=1)
        seconds[name] = min(seconds[name], first, *timeit.repeat(call, number=1, repeat=max(2, round(0.15 / first))))
    right = copy.deepcopy(model).double()(images.double())
    spread = (right - right.mean(1, keepdim=True)).norm()
    found = {}
    for name, side in sides.items():
        logits = torch.cat([torch.as_tensor(side(image)) for image in images.split(1)])
        same_answers = (logits.argmax(1) == right.argmax(1)).double().mean().item()
        found[name] = Outcome(1e3 * seconds[name], ((logits - right).norm() / spread).item(), same_answers)
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["speed", "int8"])
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=4)
    parser.add_argument("--only", default="", help="take the models whose name contains this")
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    torch.set_grad_enabled(False)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    is_int8 = arguments.table == "int8"
    titles = list(MODELS)[: INT8_MODELS if is_int8 else None]
    for row, title in enumerate(title for title in titles if arguments.only in title):
        model = timm.create_model(MODELS[title], pretrained=True).eval()
        with tempfile.TemporaryDirectory() as folder:
            sides = (int8_sides if is_int8 else speed_sides)(model, exported(model, folder))
        found = outcomes(sides, model, crops(60 if is_int8 else 5, 2), arguments.rounds)
        if not row:
            print("| model |", " | ".join(found), "|\n| --- |" + " ---: |" * len(found))
        form = "{0:.3g} ({1:.2f}, {2:.0%})" if is_int8 else "{0:.3g} ({1:.0e})"
        print(
            f"| {title} |", " | ".join(form.format(*it).replace("e-0", "e-") for it in found.values()), "|", flush=True
        )
