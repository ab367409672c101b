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

_MOST_ERROR = 0.08
_SPELLINGS = {"div": "truediv", "div_": "truediv_", "__rsub__": "sub", "__rdiv__": "truediv", "__getitem__": "getitem"}
# No result of these lies outside the range of the operand. Sizes took up names of the first, so its counts are not
# known.
_WITHIN_RANGE = "__getitem__ view reshape flatten permute transpose contiguous chunk split pad".split()


def adopt(settings: Settings, calls: list[Any]) -> None:
    """Adds the layers of a record to the calibration. `calls` are the summaries of its tape."""
    assert settings.calibration
    by_module: dict[str, dict[str, Any]] = collections.defaultdict(dict)
    for key, seen in settings.old_ranges.items():
        module, kind, *_, node = key.split(" ")
        # A convolution that a module called itself, between its parts, had the number of that call in its kind.
        number = re.fullmatch(r"\((\d+),", kind)
        by_module[f"{module} {number[1]}" if number else module].setdefault(node, seen)
    traced: dict[str, list[Any]] = collections.defaultdict(list)
    own_calls: dict[str, int] = collections.Counter()
    for call in calls:
        module = next((module for module in call.modules if module in by_module), "?")
        if module == "?" and call.layer and call.name != "linear":
            caller, _, count = f".{call.modules[-1]}".partition(".call ")
            own_calls[caller] += 1
            module = f"{caller[1:]} {count or own_calls[caller]}"
        if module in by_module:
            traced[module].append(call)
    ranges = [layer for module, own in traced.items() for layer in _layers_in_int8(own, by_module[module])]
    settings.calibration = settings.calibration.with_input_ranges(ranges)


def _layers_in_int8(calls: list[Any], ranges: dict[str, Any]) -> list[tuple[str, float, float]]:
    seen: dict[int, Any] = {}
    readers: dict[int, Any] = {}
    counts: dict[str, int] = collections.Counter()
    for call in calls:
        for value in call.operands:
            readers.setdefault(value, call)
            if value not in seen:
                seen[value] = ranges.get(f"input_{counts['input']}")
                counts["input"] += 1
        name = _SPELLINGS.get(call.name, call.name)
        own = ranges.get(f"{name}_{counts[name]}" if counts[name] else name) if name != "getitem" else None
        counts[name] += 1
        is_within = call.name in _WITHIN_RANGE
        seen.update(dict.fromkeys(call.results, own or (seen.get(call.operands[0]) if is_within else None)))

    layers = []
    for call in calls:
        if not (layer := call.layer) or not (input := seen.get(call.operands[0])):
            continue
        # The layer had a range only after all that was folded into it.
        weight, result = layer.weight.double(), call.results[0]
        squares = weight.square().sum().item() / layer.filters / math.prod(layer.transposed_stride or ())
        while not seen[result] and (after := readers.get(result)) and after.is_moved:
            if after.scale and after.name == "batch_norm" and not layer.transposed_stride:
                squares = float(np.mean(weight.square().flatten(1).sum(1).numpy() * np.square(after.scale)))
            elif after.scale and after.name != "batch_norm":
                squares *= float(np.mean(np.square(after.scale)))
            result = after.results[0]
        if output := seen[result]:
            low, high, _, live_inputs, all_inputs = input
            errors = ((high - low) / 255) ** 2 / 12 * squares * live_inputs / all_inputs * output[3]
            layers += [(layer.name, low, high)] if errors <= _MOST_ERROR**2 * (output[2] or math.inf) else []
    return layers
