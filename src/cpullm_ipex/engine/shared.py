"""One engine for many calling threads."""

import contextlib
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator

from .. import forking
from .engine import Engine
from .program.step_program import StepProgram
from .scheduling.request import Request
from .spec_decode import DraftProposer

IDLE_KV_BYTES = 128 << 20  # stay mapped between calls, unless the OS reclaims them


class SharedEngine:
    """One of the waiting caller threads runs the steps for all of them.

    A dedicated thread would get a second OpenMP team, which would compete with the caller's.
    """

    def __init__(self, runner: StepProgram, draft_proposer: DraftProposer | None) -> None:
        # The caller may modify the weights undetected, so no prefix is cached past its request.
        self.engine = Engine(runner, enable_prefix_caching=False, draft_proposer=draft_proposer)
        self._condition = threading.Condition()
        self._is_stepping = False
        self._pending_actions: deque[tuple[Callable[[Request], None], Request]] = deque()
        self._program = runner
        self._spare_programs: list[StepProgram] = []
        self._is_inconsistent = False
        forking.call_in_child(self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """Only a call that forked from a callback, such as a streamer, still uses this engine."""
        if self._is_stepping or not self._condition.acquire(blocking=False):
            self._is_inconsistent = self._is_stepping = True
        self._condition = threading.Condition()

    @contextlib.contextmanager
    def acquire_program(self) -> Iterator[StepProgram]:
        """Yield a program for exclusive use outside the scheduler. One is kept for reuse."""
        with self._condition:
            spare_programs, self._spare_programs = self._spare_programs, []
        program = spare_programs[0] if spare_programs else self._program.clone_with_new_cache()
        try:
            yield program
        finally:
            program.cache.release_memory(keep_bytes=IDLE_KV_BYTES)
            self._spare_programs = [program]

    def add_requests(self, requests: list[Request]) -> None:
        for request in requests:
            # Validate here, so that an error is raised in the caller's thread.
            self.engine.check_request(request)
        self._enqueue_actions(self.engine.enqueue_request, requests)

    def abort_requests(self, requests: Iterable[Request]) -> None:
        self._enqueue_actions(self.engine.abort_request, requests)

    def run_until(self, is_done: Callable[[], bool]) -> None:
        """Run steps, or wait for another thread's steps, until `is_done()` returns True."""
        while True:
            with self._condition:
                if self._is_inconsistent:
                    raise RuntimeError(
                        "the process forked during this generate() call while another thread was "
                        "using the engine; call generate() again in the child"
                    )
                self._condition.wait_for(lambda: is_done() or not self._is_stepping)
                if is_done():
                    return
                self._is_stepping = True
            try:
                self.engine.step()
            finally:
                with self._condition:
                    self._is_stepping = False
                    self._run_pending_actions()
                    self._condition.notify_all()

    def _enqueue_actions(
        self, action: Callable[[Request], None], requests: Iterable[Request]
    ) -> None:
        with self._condition:
            self._pending_actions.extend((action, request) for request in requests)
            if not self._is_stepping:
                self._run_pending_actions()

    def _run_pending_actions(self) -> None:
        while self._pending_actions:
            action, request = self._pending_actions.popleft()
            action(request)
        if not self.engine.scheduler.has_unfinished_requests:
            self._program.cache.release_memory(keep_bytes=IDLE_KV_BYTES)
            proposer = self.engine.draft_proposer
            if proposer and proposer.draft_runner:
                proposer.draft_runner.cache.release_memory(keep_bytes=IDLE_KV_BYTES)
