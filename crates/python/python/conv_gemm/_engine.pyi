from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

VERSION: str

class Layer:
    def __init__(self, input_type: str, weight: NDArray[Any], options: dict[str, Any]) -> None: ...
    def plan(self, size: Sequence[int]) -> Plan: ...
    def run(self, size: Sequence[int], input: NDArray[Any], output: NDArray[Any]) -> None: ...

class Plan:
    algorithm: str
    name: str
    weight_bytes: int
    input_type: np.dtype[Any]
    output_type: np.dtype[Any]
    input_shape: list[int]
    output_shape: list[int]
    output_size: list[int]
    cut_steps: list[int]

    def region(self, output: Sequence[tuple[int, int]]) -> tuple[Plan, list[tuple[int, int]]]: ...
    def run(self, input: NDArray[Any], output: NDArray[Any], residual: NDArray[Any] | None = None) -> None: ...

class TorchPool:
    def __init__(self, parallel_for: int, get_num_threads: int) -> None: ...

class Chain:
    def __init__(self, steps: Sequence[Any], inputs: int, pool: TorchPool | None) -> None: ...
    def run(self, arrays: Sequence[NDArray[np.uint8]]) -> None: ...

def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
