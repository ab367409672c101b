"""Fast convolution on the CPU: layers as in PyTorch, and filters as in SciPy.

>>> import numpy as np
>>> convolve(np.float32([1, 2, 3]), [1, 1]).tolist()
[1.0, 3.0, 5.0, 3.0]
"""

from ._engine import VERSION, get_num_threads, set_num_threads
from ._filters import convolve, correlate
from ._layers import Conv, conv
from ._precision import PrecisionWarning

__version__ = VERSION
__all__ = ["Conv", "PrecisionWarning", "conv", "convolve", "correlate", "get_num_threads", "set_num_threads"]
