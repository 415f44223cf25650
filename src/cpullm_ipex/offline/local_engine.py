"""An engine in the caller's process, for `LLM` and the terminal chat."""

import itertools
import threading
from collections.abc import Callable, Sequence

import torch
from tqdm.auto import tqdm

from .. import forking
from ..options import ChatOptions, EngineOptions, RankInfo
from ..serving.processing.input_processor import InputProcessor
from ..serving.processing.output_processor import GenerationJob, OutputDelta, OutputRouter
from ..serving.processing.tokenizer import load_tokenizer
from ..serving.protocol import AbortRequest, Command
from ..serving.worker.factory import build_worker

MAX_SUBMITTED_SEQUENCES = 256  # bounds memory use for large batches


class LocalEngine:
    """Thread-safe: calls from several threads are serialized."""

    def __init__(self, engine: EngineOptions, chat: ChatOptions, owns_process: bool) -> None:
        self.worker = build_worker(engine, RankInfo(), owns_process)
        self.input_processor = InputProcessor(load_tokenizer(engine), self.worker.engine_info, chat)
        self._router = OutputRouter(
            self.input_processor.decoder,
            itertools.count(),
            submit=self._send_command,
            abort=lambda request_id: self._send_command(AbortRequest(request_id)),
        )
        self._call_lock = threading.Lock()
        self._step_lock = threading.RLock()  # held while the worker's state changes
        forking.hold_during_fork(self._step_lock)
        forking.call_in_child(self._reset_after_fork)

    def _reset_after_fork(self) -> None:
        """Cancel the call of a thread that does not exist in the child."""
        torch.set_num_threads(1)  # libgomp would wait forever for the parent's worker threads
        if self._call_lock.locked():
            self._call_lock = threading.Lock()
            tqdm.set_lock(threading.RLock())  # that thread may also hold the progress bars' lock
            self._abort_unfinished()

    def _send_command(self, command: Command) -> None:
        self.worker.prepare_command(command)()

    def run_jobs(
        self, jobs: Sequence[GenerationJob], on_delta: Callable[[int, OutputDelta], object]
    ) -> None:
        """Call `on_delta(job_index, delta)` for each token. Raise ApiError if a sequence fails."""
        pending = (
            (job_index, choice_index)
            for job_index, job in enumerate(jobs)
            for choice_index in range(job.num_choices)
        )
        job_indices: dict[int, int] = {}  # by request id
        with self._call_lock:
            try:
                while True:
                    with self._step_lock:
                        free_count = MAX_SUBMITTED_SEQUENCES - len(self._router)
                        for job_index, choice_index in itertools.islice(pending, free_count):
                            request = self._router.submit_choice(jobs[job_index], choice_index)
                            job_indices[request.id] = job_index
                        if not self._router:
                            return
                        self.worker.schedule()
                        for output in self.worker.execute():
                            if delta := self._router.route_output(output):
                                on_delta(job_indices[output.id], delta)
            finally:
                self._abort_unfinished()

    def _abort_unfinished(self) -> None:
        with self._step_lock:
            self._router.abort_all()
            self.worker.collect_stats()  # reading the stats resets them
