from typing import Any

from numpy.typing import NDArray

VERSION: str

class Layer:
    def __init__(self, input_type: str, weight: NDArray[Any], options: dict[str, Any]) -> None: ...
    def run(
        self, input: NDArray[Any], residual: NDArray[Any] | None, out: NDArray[Any] | None, channels_last: bool
    ) -> NDArray[Any]: ...

def set_num_threads(n: int) -> None: ...
def get_num_threads() -> int: ...
