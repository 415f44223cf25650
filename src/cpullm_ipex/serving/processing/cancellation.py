"""Run blocking work for a request in a thread, and stop it when the request is cancelled."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import CancelledError, ThreadPoolExecutor

# Threads may wait for the grammar compiler, so there are many more than cores.
_executor = ThreadPoolExecutor(64, thread_name_prefix="cpullm-request")
_thread_state = threading.local()


async def run_in_thread[**P, R](function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    cancelled = threading.Event()

    def run_function() -> R:
        _thread_state.cancelled = cancelled
        return function(*args, **kwargs)

    try:
        return await asyncio.get_running_loop().run_in_executor(_executor, run_function)
    finally:
        cancelled.set()


def raise_if_cancelled() -> None:
    """Raise CancelledError if the request was cancelled. A no-op outside `run_in_thread`."""
    if (cancelled := getattr(_thread_state, "cancelled", None)) and cancelled.is_set():
        raise CancelledError
