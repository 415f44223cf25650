"""Call Python functions in a child process, so that a crash in native code cannot end the caller.

Each call and each result is one line of JSON. This module does not import torch.
"""

import contextlib
import faulthandler
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import weakref
from collections.abc import Callable, Mapping
from typing import Any, Self

from . import openmp


class ChildCallError(Exception):
    """The function raised an exception in the child, which is still usable."""


class ChildExitError(Exception):
    """The child exited during a call."""

    def __init__(self, returncode: int, stderr: str) -> None:
        self.returncode = returncode
        self.timed_out = "Timeout (" in stderr  # printed by faulthandler
        self.last_line = "timeout" if self.timed_out else stderr.strip().rpartition("\n")[2]
        super().__init__(f"the child process exited with status {returncode}. {self.last_line}")


class ChildProcess:
    """A child interpreter with the parent's `sys.path`. It runs one call at a time."""

    def __init__(self, cwd: str | None = None, env: Mapping[str, str] | None = None) -> None:
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with contextlib.ExitStack() as resources:
            self._stderr = resources.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            with openmp.unpin_thread():
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=self._stderr,
                    cwd=cwd,
                    env={**os.environ, **(env or {}), "PYTHONPATH": import_path},
                    bufsize=1,
                    text=True,
                )
            resources.callback(_stop_process, self._process)
            self.close = weakref.finalize(self, resources.pop_all().close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def is_running(self) -> bool:
        """Whether the child is alive. False in a forked process, which is not its parent."""
        return self._process.poll() is None

    def call(self, function: Callable[..., Any], *arguments: Any, timeout: float) -> Any:
        """Return `function(*arguments)`. The child exits if it runs for `timeout` seconds."""
        stdin, stdout = self._process.stdin, self._process.stdout
        assert stdin
        assert stdout
        name = f"{function.__module__}:{function.__qualname__}"
        try:
            with contextlib.suppress(BrokenPipeError):  # the read then reports the exit
                stdin.write(json.dumps([name, arguments, timeout]) + "\n")
            line = stdout.readline()
        except BaseException:  # after an interrupt, the next call would read this one's result
            self.close()
            raise
        if not line.endswith("\n"):
            returncode = self._process.wait()
            self._stderr.seek(0)
            raise ChildExitError(returncode, self._stderr.read())
        result, error = json.loads(line)
        if error is not None:
            raise ChildCallError(error)
        return result


def _stop_process(process: subprocess.Popen[str]) -> None:
    process.kill()
    with contextlib.suppress(BrokenPipeError), process:  # closes the pipes and waits
        pass


def _serve_calls() -> None:
    for signal_number in (
        signal.SIGINT,
        signal.SIGTERM,
    ):  # the child exits when the parent closes stdin
        signal.signal(signal_number, signal.SIG_IGN)
    result_pipe = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # native libraries print to stdout
    for line in sys.stdin:
        name, arguments, timeout = json.loads(line)
        faulthandler.dump_traceback_later(timeout, exit=True)  # works without the GIL
        try:
            reply = [pkgutil.resolve_name(name)(*arguments), None]
        except Exception as error:
            reply = [None, str(error) or type(error).__name__]
        faulthandler.cancel_dump_traceback_later()
        print(json.dumps(reply), file=result_pipe, flush=True)


if __name__ == "__main__":
    _serve_calls()
