"""Reads the calibration of a model that was stored in version 1 of the format.

Its ranges are keyed by the module that was traced, the kind of its arguments, and the name that `torch.fx` gave a node:
that of its function, and a count. Each is the least and the greatest value, the sum of the squares, and how many values
were not 0 and how many there were. A layer ran in int8 unless that was estimated to cost too much.
"""

import collections
import math
import re
from typing import Any

import numpy as np

from ._replay import Settings
from ._values import Call, Value

_MOST_ERROR = 0.08
_SPELLINGS = {"div": "truediv", "div_": "truediv_", "__rsub__": "sub", "__rdiv__": "truediv", "__getitem__": "getitem"}
# No result of these lies outside the range of the operand. Sizes took up names of the first, so its counts are not
# known.
_WITHIN_RANGE = "__getitem__ view reshape flatten permute transpose contiguous chunk split pad".split()


def adopt(settings: Settings, calls: list[Call]) -> None:
    """Adds the layers of a record to the calibration."""
    assert settings.calibration
    by_module: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, seen in settings.old_ranges.items():
        module, kind, *_, node = key.split(" ")
        # A convolution that a module called itself, between its parts, had the number of that call in its kind.
        number = re.fullmatch(r"\((\d+),", kind)
        by_module[f"{module} {number[1]}" if number else module].setdefault(node, seen)
    traced: dict[str, list[Call]] = collections.defaultdict(list)
    own_calls: dict[str, int] = collections.Counter()
    for call in calls:
        module = next((module for module in call.modules if module in by_module), "?")
        if module == "?" and any(node.operator == "conv" for node in call.nodes):
            caller, _, count = f".{call.modules[-1]}".partition(".call ")
            own_calls[caller] += 1
            module = f"{caller[1:]} {count or own_calls[caller]}"
        if module in by_module and any(value.memory.varies for value in call.operands):
            traced[module].append(call)
    ranges = [layer for module, own in traced.items() for layer in _layers_in_int8(own, by_module[module])]
    settings.calibration = settings.calibration.with_input_ranges(ranges)


def _layers_in_int8(calls: list[Call], ranges: dict[str, Any]) -> list[tuple[str, float, float]]:
    seen: dict[Value, Any] = {}
    readers: dict[Value, Call] = {}
    counts: dict[str, int] = collections.Counter()
    for call in calls:
        for value in call.operands:
            readers.setdefault(value, call)
            if value.memory.varies and value not in seen:
                seen[value] = ranges.get(f"input_{counts['input']}")
                counts["input"] += 1
        name = _SPELLINGS.get(call.name, call.name)
        own = ranges.get(f"{name}_{counts[name]}" if counts[name] else name) if name != "getitem" else None
        counts[name] += 1
        is_within = call.name in _WITHIN_RANGE
        seen.update(dict.fromkeys(call.results, own or (seen.get(call.operands[0]) if is_within else None)))

    layers = []
    for call in calls:
        layer = next((node.options[0] for node in call.nodes if node.operator in ("conv", "linear")), None)
        if not layer or not (input := seen.get(call.operands[0])):
            continue
        # The layer had a range only after all that was folded into it.
        weight, result = layer.weight.copy.double(), call.results[0]
        squares = weight.square().sum().item() / result.shape[1 if weight.ndim > 2 else -1]
        squares /= math.prod(layer.geometry.stride) if layer.geometry.output_padding else 1
        while not seen[result] and (after := readers.get(result)) and after.nodes:
            if after.nodes[-1].operator == "batch_norm" and not layer.geometry.output_padding:
                _, variance, gain, _, epsilon = after.nodes[-1].options
                squares = float(np.mean(weight.square().flatten(1).sum(1).numpy() * gain**2 / (variance + epsilon)))
            elif after.nodes[-1].operator == "affine":
                squares *= float(np.mean(after.nodes[-1].options[0] ** 2))
            result = after.results[0]
        if output := seen[result]:
            low, high, _, live_inputs, all_inputs = input
            errors = ((high - low) / 255) ** 2 / 12 * squares * live_inputs / all_inputs * output[3]
            layers += [(layer.name, low, high)] if errors <= _MOST_ERROR**2 * (output[2] or math.inf) else []
    return layers
