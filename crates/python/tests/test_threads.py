import _thread
import multiprocessing
import os
import signal
import subprocess
import sys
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
