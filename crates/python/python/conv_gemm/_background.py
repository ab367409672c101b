"""Keeps Ctrl-C prompt during work that cannot be cut short."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

import numpy as np

T = TypeVar("T")

_ROOM_FOR_A_THREAD = 48 << 20


def in_background(work: Callable[[], T]) -> T:
    """Waits for work on another thread. After Ctrl-C that runs on to its end, so it must write to no user's array."""
    outcome: Future[T] = Future()

    def report() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    # A thread that runs out of memory while it starts would leave this one waiting, so fail here instead.
    np.empty(_ROOM_FOR_A_THREAD, np.uint8)
    thread = threading.Thread(target=report, daemon=True)
    try:
        thread.start()
    except RuntimeError as error:
        raise MemoryError(str(error)) from None
    # Not every system ends a wait for a signal.
    while thread.is_alive():
        thread.join(0.05)
    return outcome.result()
