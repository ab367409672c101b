"""Runs each row of the manual's table of other libraries' calls."""

import re
from pathlib import Path

import cv2
import numpy as np
import pytest
from references import numbers
from scipy import ndimage, signal

from conv_gemm import convolve, correlate

MANUAL = (Path(__file__).parents[3] / "docs/python.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| `((?:signal|ndimage|cv2)\.[^`]+)` \| `([^`]+)` \|$", MANUAL, re.MULTILINE)


def test_the_table_covers_each_library():
    assert {theirs.split(".")[0] for theirs, _ in ROWS} == {"signal", "ndimage", "cv2"}


@pytest.mark.parametrize(("theirs", "ours"), ROWS)
@pytest.mark.parametrize("taps", [(3, 5), (4, 6), (4, 3)])
def test_a_row_gives_what_the_other_library_does(theirs, ours, taps):
    names = {"signal": signal, "ndimage": ndimage, "cv2": cv2, "convolve": convolve, "correlate": correlate}
    names |= {"x": numbers(20, 23), "photo": numbers(20, 23, 3), "k": numbers(*taps), "line": numbers(taps[0])}
    names |= {"even": [1 - length % 2 for length in taps]}
    np.testing.assert_allclose(eval(ours, names), eval(theirs, names), rtol=0, atol=1e-4)
