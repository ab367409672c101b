"""Turns a filter into a layer of the engine.

Data, kernel and result first get two more axes, for the parts of complex numbers. Each axis then has one role:

=======  ===================================================  ======================
role     along it                                             in the layer
=======  ===================================================  ======================
shared   all the data meets the same kernel                   images
paired   each signal has a kernel of its own                  groups
bank     one signal meets many kernels                        the filters of a group
summed   products are added up, as for two complex operands   the channels of a group
spatial  the window slides                                    spatial axes
=======  ===================================================  ======================
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ._arrays import Array, DType, Shape, contiguous
from ._engine import Layer, Plan
from ._slabs import Arrangement
from ._windows import Windows

# The engine takes up to so many signals that are interleaved in memory as fast as planes.
_FEW_SIGNALS = 16
# More can be groups, each with a copy of the kernel. That is faster than transposing them under so few taps.
_FEW_TAPS = 128
_MOST_COPIED_WEIGHTS = 1 << 20
# A last axis shorter than this fills no vector, so that it pays to move a long one there.
_SHORT_LINE = 16
# Starting an image takes about as long as filtering a signal of this length.
_SHORT_SIGNAL = 256

_PLAIN_LAYER: dict[str, Any] = {
    "bias": None,
    "stride": [1],
    "dilation": [1],
    "transposed": False,
    "output_padding": [0],
    "activation": None,
    "clamp": (-math.inf, math.inf),
    "residual_last": False,
    "reproducible": False,
    "integers": None,
}


class _Roles(NamedTuple):
    """The axes of each role. The summed one is always the last."""

    shared: list[int]
    paired: list[int]
    bank: list[int]
    spatial: list[int]
    # Shared axes that stay behind the spatial ones. Together they make a last spatial axis, of one tap.
    trailing: list[int]
    channels_last: bool


def _find_roles(windows: Windows, data: Shape, kernel: Shape, result: Shape) -> _Roles:
    # The engine needs a spatial axis, even if it has a single tap.
    spatial = [axis for axis in windows.axes if kernel[axis] > 1] or [windows.axes[0]]
    others = [axis for axis in range(len(data) - 1) if axis not in spatial]
    shared = [axis for axis in others if kernel[axis] == 1]
    paired = [axis for axis in others if kernel[axis] > 1 and data[axis] > 1]
    bank = [axis for axis in others if kernel[axis] > 1 and data[axis] == 1]

    longest = max(spatial, key=result.__getitem__)
    if math.prod(result[spatial[-1] :]) < _SHORT_LINE <= result[longest] // 4:
        return _Roles(shared, paired, bank, sorted(spatial, key=result.__getitem__), [], False)

    # Axes that follow the spatial ones in memory stay there if they can, which saves transposing copies.
    channels_last = max(kernel[spatial[-1] + 1 :]) > 1
    trailing = [axis for axis in shared if axis > spatial[-1] and data[axis] > 1]
    leading = [axis for axis in shared if axis not in trailing]
    signals = math.prod(data[axis] for axis in trailing)
    are_few = signals <= _FEW_SIGNALS
    if not channels_last and (len(spatial) < 3 and not paired if are_few else len(spatial) == 1):
        if len(spatial) == 1 and signals * result[spatial[0]] < _SHORT_SIGNAL and not paired + bank:
            # Short signals become the rows of an image.
            spatial = [axis for axis in leading if axis < spatial[0] and data[axis] > 1][-1:] + spatial
        return _Roles([axis for axis in leading if axis not in spatial], paired, bank, spatial, trailing, False)
    as_groups = channels_last or (not are_few and math.prod(kernel[axis] for axis in spatial) <= _FEW_TAPS)
    if as_groups and signals * math.prod(kernel) <= _MOST_COPIED_WEIGHTS:
        return _Roles(leading, sorted(paired + trailing), bank, spatial, [], True)
    return _Roles(shared, paired, bank, spatial, [], channels_last)


class Lowering:
    def __init__(self, windows: Windows, complex_data: bool, complex_kernel: bool) -> None:
        self._multiplies_parts = complex_data and complex_kernel
        self._taps, pads = _taps_in_use(windows)
        data = windows.data_shape + ((1, 2) if self._multiplies_parts else (1 + complex_data, 1))
        kernel = (*(cut.stop - cut.start for cut in self._taps), 1 + complex_kernel, 1 + self._multiplies_parts)
        result = (*windows.result_shape, 1 + (complex_data or complex_kernel), 1)
        shared, paired, bank, spatial, trailing, channels_last = _find_roles(windows, data, kernel, result)

        channels = [*paired, *bank, len(data) - 1]
        interleaved = math.prod(data[axis] for axis in trailing[1:])
        self._order = shared + (spatial + channels if channels_last else channels + spatial + trailing)
        self.arrangement = Arrangement(len(shared), self._order.index(spatial[0]), interleaved)
        self.images = math.prod(data[axis] for axis in shared)
        long_axes = [axis for axis in self._order if max(data[axis], result[axis]) > 1]
        self.keeps_order = long_axes == sorted(long_axes)

        self._kernel_shape = tuple(data[axis] if axis in paired else taps for axis, taps in enumerate(kernel))
        self._kernel_order = shared + channels + spatial + trailing
        spatial = spatial + trailing[:1]
        self._weight_shape = [-1, kernel[-1]] + [kernel[axis] for axis in spatial]
        self._size = [data[axis] for axis in spatial]
        self._size[-1] *= interleaved
        before = [pads.get(axis, 0) for axis in spatial]
        after = [result[axis] + kernel[axis] - 1 - data[axis] - pads.get(axis, 0) for axis in spatial]
        self._options = _PLAIN_LAYER | {
            "padding": before + after,
            "padding_mode": windows.boundary,
            "groups": math.prod(data[axis] for axis in paired),
            "layout": "nhwc" if channels_last else "nchw",
            "expected_batch": max(self.images, 1),
        }

    def weights(self, kernel: Array) -> Array:
        """The layer's weights, for a kernel that is applied as a correlation."""
        kernel = kernel[self._taps]
        if self._multiplies_parts:
            parts = [kernel.real, -kernel.imag, kernel.imag, kernel.real]
            kernel = np.stack(parts, -1).reshape(*kernel.shape, 2, 2)
        else:
            kernel = _with_parts(kernel)
        if kernel.shape != self._kernel_shape:
            kernel = np.broadcast_to(kernel, self._kernel_shape)
        return kernel.transpose(self._kernel_order).reshape(self._weight_shape)

    def input(self, data: Array) -> Array:
        """A view of the data, as `arrangement` describes it."""
        parts = _with_parts(data)
        return (parts.swapaxes(-1, -2) if self._multiplies_parts else parts).transpose(self._order)

    def output(self, result: Array) -> Array:
        return _with_parts(result).transpose(self._order)

    def plan(self, weights: Array, dtype: DType, method: str) -> Plan:
        options = self._options | {"strict": method == "direct", "algorithm": method}
        try:
            return Layer(dtype.char, contiguous(weights, dtype), options).plan(self._size)
        except ValueError:
            if method != "fft":
                raise
            # The FFT refuses some weights, and the result is the same without it.
            return self.plan(weights, dtype, "auto")


def _taps_in_use(windows: Windows) -> tuple[tuple[slice, ...], dict[int, int]]:
    """Leaves out the taps that meet only the zeros outside the data, and shortens the pads by them."""
    taps = [slice(0, length) for length in windows.kernel_shape]
    pads = dict(enumerate(windows.pads))
    for axis in windows.axes if windows.boundary == "zeros" else ():
        first = max(pads[axis] - (windows.result_shape[axis] - 1), 0)
        taps[axis] = slice(first, min(taps[axis].stop, pads[axis] + windows.data_shape[axis]))
        pads[axis] -= first
    return tuple(taps), pads


def _with_parts(array: Array) -> Array:
    """A view with two more axes. The first holds the real and the imaginary part, if there are two."""
    if type(array) is not np.ndarray:
        parts = _with_parts(np.ma.getdata(array))
        return np.ma.array(parts, mask=np.broadcast_to(np.ma.getmaskarray(array)[..., None, None], parts.shape))
    return array[..., None].view(array.real.dtype)[..., None]
