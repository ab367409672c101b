import _thread
import multiprocessing
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from references import numbers

import conv_gemm

# Large enough for the pool.
LAYER, IMAGES = conv_gemm.Conv(numbers(16, 16, 3, 3)), numbers(2, 16, 26, 26)


@pytest.fixture(autouse=True)
def two_threads():
    before = conv_gemm.get_num_threads()
    conv_gemm.set_num_threads(2)
    yield
    conv_gemm.set_num_threads(before)


def output_bytes(_=None):
    return LAYER(IMAGES).tobytes()


def test_threads_change_no_bit():
    wanted = output_bytes()
    with ThreadPoolExecutor(3) as callers:
        assert set(callers.map(output_bytes, range(6))) == {wanted}
    for threads in (1, 3):
        conv_gemm.set_num_threads(threads)
        assert (conv_gemm.get_num_threads(), output_bytes()) == (threads, wanted)
    for threads in (0, 2**70):
        with pytest.raises(ValueError, match=f"{threads} threads"):
            conv_gemm.set_num_threads(threads)


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_starts_its_own_pool():
    wanted = output_bytes()
    with multiprocessing.get_context("fork").Pool(1) as child:
        assert child.apply_async(output_bytes).get(60) == wanted


def test_ctrl_c_ends_a_long_batch_between_its_images():
    conv_gemm.set_num_threads(1)
    # Each image counts as a step, but is quick because nearly all of its taps lie in the padding.
    layer = conv_gemm.Conv(np.ones((1, 1, 60_000)), padding=59_999, strict=True)
    out = np.zeros((2000, 1, 60_000), np.float32)

    def interrupt():
        # This thread only gets here if the call has released the GIL.
        while not out[0, 0, 0]:
            pass
        _thread.interrupt_main()

    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        layer(np.ones((2000, 1, 1), np.float32), out=out)
    assert out[0].all() and not out[-1].any()
