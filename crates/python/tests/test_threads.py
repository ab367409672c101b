import _thread
import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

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


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="this system cannot fork")
@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_child_may_use_the_arrays_of_a_call_that_was_under_way():
    layer, x, out = conv_gemm.Conv(np.ones((1, 1, 1000)), strict=True), np.ones((1, 200_999)), np.zeros((1, 200_000))
    has_forked = threading.Event()

    def keep_calling():
        while not has_forked.is_set():
            layer(x, out=out)

    caller = threading.Thread(target=keep_calling)
    caller.start()
    # The caller gives up the GIL when it enters the engine.
    while not out[0, 0]:
        time.sleep(0.001)
    child = multiprocessing.get_context("fork").Process(target=layer, args=[x], kwargs={"out": out})
    child.start()
    has_forked.set()
    caller.join()
    child.join(60)
    assert child.exitcode == 0


@contextlib.contextmanager
def interrupted_when(condition, handler=signal.default_int_handler):
    def interrupt():
        # This thread only gets on if the call has released the GIL.
        while not condition():
            time.sleep(0.001)
        _thread.interrupt_main()

    # A process that was started in the background ignores the signal.
    signal.signal(signal.SIGINT, handler)
    threading.Thread(target=interrupt, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        yield
    signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.mark.parametrize(
    ("shape", "taps", "dtype"),
    [((200, 60_000), (1, 60_001), "f4"), ((3_000_000,), (200_001,), "f4"), ((3000, 3000), (301, 301), "u1")],
)
def test_ctrl_c_ends_a_batch_or_a_single_image(shape, taps, dtype):
    out = np.zeros(shape, np.float32)
    with interrupted_when(lambda: out.flat[0]):
        conv_gemm.convolve(np.ones(shape, dtype), np.ones(taps), "same", out=out, strict=True)
    assert out.flat[0] and not out.all()


@pytest.mark.parametrize("threads", [1, 2])
def test_no_thread_goes_on_after_ctrl_c(threads):
    conv_gemm.set_num_threads(threads)
    # The outputs of one task would take seconds, and there are dozens.
    data, kernel, out = np.ones(6_000_000), np.ones(5_800_001), np.zeros(200_000)
    layer = conv_gemm.Conv(kernel[None, None], strict=True)
    start = time.process_time()
    with (
        interrupted_when(lambda: time.process_time() > start + 0.5),
        mock.patch.object(threading.Thread, "start", side_effect=AssertionError("the call started a thread")),
    ):
        layer(data[None], out=out[None])
    assert not out.all()


def test_ctrl_c_ends_a_call_that_waits_behind_another_threads():
    data, kernel, out = np.ones(400_000, np.float32), np.ones(200_001), np.zeros(400_000, np.float32)
    wanted, is_waiting = output_bytes(), threading.Event()
    layer = conv_gemm.Conv(kernel[None, None], padding="same", strict=True)
    other = threading.Thread(target=layer, args=[data[None]], kwargs={"out": out[None]})
    other.start()
    while not out.any():
        time.sleep(0.001)
    assert output_bytes() == wanted
    with interrupted_when(is_waiting.is_set):
        is_waiting.set()
        layer(data[None])
    assert not out.all()
    other.join()


def test_a_signal_handler_may_call_the_package():
    conv_gemm.set_num_threads(1)
    out, results = np.zeros(3_000_000, np.float32), []

    def handler(*_):
        results.append(output_bytes())
        raise KeyboardInterrupt

    with interrupted_when(lambda: out[0], handler):
        conv_gemm.convolve(np.ones_like(out), np.ones(200_001), "same", out=out, strict=True)
    assert results == [output_bytes()] and not out.all()


def in_a_new_process(program, **environment):
    others = {name: value for name, value in os.environ.items() if not name.endswith("_NUM_THREADS")}
    return subprocess.check_output([sys.executable, "-c", program], env=others | environment, text=True, timeout=100)


@pytest.mark.parametrize(
    ("environment", "wanted"),
    [
        ({"RAYON_NUM_THREADS": "5", "OMP_NUM_THREADS": "3"}, 5),
        ({"RAYON_NUM_THREADS": "0", "OMP_NUM_THREADS": "3,2"}, 3),
    ],
)
def test_the_environment_sets_the_first_number_of_threads(environment, wanted):
    assert int(in_a_new_process("import conv_gemm; print(conv_gemm.get_num_threads())", **environment)) == wanted


UNDER_CAPS = """
import os, resource, numpy as np, conv_gemm
layer, images = conv_gemm.Conv(np.ones((16, 16, 3, 3))), np.ones((2, 16, 26, 26), np.float32)
conv_gemm.set_num_threads(8)
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
# The first caps are a page apart where the stack of a thread just fits.
for room in [*range(2 << 20, 9 << 18, 4096), *range(4 << 20, 300 << 20, 7 << 20), 4 << 30]:
    if not os.fork():
        resource.setrlimit(resource.RLIMIT_AS, (used + room, used + room))
        try:
            os._exit(0 if np.allclose(layer(images), 144) else 1)
        except MemoryError:
            os._exit(77)
    print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on the address space")
def test_a_pool_that_does_not_fit_is_a_memory_error():
    assert set(in_a_new_process(UNDER_CAPS, OPENBLAS_NUM_THREADS="1").split()) == {"0", "77"}
