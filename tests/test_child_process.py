"""Calls in a child process: results, exceptions, crashes and timeouts."""

import math
import os
import signal
import time

import pytest

from cpullm_ipex.child_process import ChildCallError, ChildExitError, ChildProcess

TIMEOUT = 60


@pytest.fixture
def child():
    with ChildProcess() as child:
        yield child


def test_call_returns_result_from_child(child):
    assert child.call(divmod, 7, 2, timeout=TIMEOUT) == [3, 1]
    assert child.call(os.getpid, timeout=TIMEOUT) != os.getpid()


def test_exception_leaves_child_usable(child):
    with pytest.raises(ChildCallError, match="invalid literal for int"):
        child.call(int, "x", timeout=TIMEOUT)
    assert child.call(math.sqrt, 4, timeout=TIMEOUT) == 2


def test_crash_reports_signal(child):
    with pytest.raises(ChildExitError) as error:
        child.call(signal.raise_signal, signal.SIGKILL, timeout=TIMEOUT)
    assert (error.value.returncode, error.value.timed_out) == (-signal.SIGKILL, False)
    assert not child.is_running


def test_timeout_ends_child(child):
    with pytest.raises(ChildExitError, match="timeout") as error:
        child.call(time.sleep, TIMEOUT, timeout=0.1)
    assert error.value.timed_out
    assert not child.is_running
