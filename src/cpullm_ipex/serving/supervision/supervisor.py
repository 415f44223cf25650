"""Keep an engine running, and resume unfinished requests on its replacement after a failure."""

import asyncio
import dataclasses
import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Self

from ...engine.scheduling.request import SamplingConfig
from ...options import LOST_PEER_EXIT_CODE, EngineOptions
from ..errors import EngineError
from ..protocol import (
    AbortRequest,
    Command,
    EngineOutput,
    EngineReady,
    EngineRequest,
    ErrorOutput,
    GenerateRequest,
    LoadFailed,
    PoolingRequest,
    SchedulerStats,
    TokenOutput,
)
from .processes import EngineProcesses
from .restart_loop import RestartLoop

OutputQueue = asyncio.Queue[EngineOutput]

NUM_ISOLATION_TOKENS = 8  # generated in isolation after a crash, before the fault score resets
# Fault scores. SIGKILL is weaker evidence than a crash, though a request can exhaust memory.
KILL_SCORE, CRASH_SCORE, MAX_FAULT_SCORE = 1, 2, 4
WARMUP_ID = -1  # a request id


@dataclass
class _PendingRequest:
    request: EngineRequest
    output_queue: OutputQueue
    output: list[int] = field(default_factory=list)
    fault_score: int = 0
    reset_length: int = 0  # the output length at which `fault_score` resets

    def build_resumed_request(self) -> EngineRequest:
        request = dataclasses.replace(
            self.request,
            num_isolated_tokens=NUM_ISOLATION_TOKENS * (self.fault_score >= CRASH_SCORE),
        )
        if isinstance(request, GenerateRequest) and self.output:
            return dataclasses.replace(request, output_token_ids=tuple(self.output))
        return request


class Supervisor(RestartLoop):
    def __init__(self, options: EngineOptions, hang_timeout: float) -> None:
        super().__init__(options)
        self._hang_timeout = hang_timeout
        self.request_ids = itertools.count()
        self.unhealthy_reason: str | None = "the model is loading"  # None while it is healthy
        self.description = ""
        self.on_stats: Callable[[SchedulerStats], None] = lambda stats: None
        self.on_restart: Callable[[], None] = lambda: None
        self._pending: dict[int, _PendingRequest] = {}
        self._engine: EngineProcesses | None = None  # set after its warm-up
        self._first_engine_info: asyncio.Future[EngineReady] = (
            asyncio.get_running_loop().create_future()
        )
        self._has_work = asyncio.Event()

    async def __aenter__(self) -> Self:
        self._restart_task = asyncio.create_task(self._run_until_failed())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._restart_task.cancel()
        await asyncio.gather(self._restart_task, return_exceptions=True)

    async def wait_until_ready(self) -> EngineReady:
        futures: list[asyncio.Future] = [self._first_engine_info, self._restart_task]
        await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        if self._restart_task.done():
            self._restart_task.result()
        return self._first_engine_info.result()

    async def wait_until_failed(self) -> None:
        """Raise EngineError once no engine can be started."""
        await asyncio.shield(self._restart_task)

    @property
    def num_pending_requests(self) -> int:
        return len(self._pending)

    def submit_request(self, request: EngineRequest, output_queue: OutputQueue) -> None:
        """Send the request to the engine, or hold it while the engine restarts."""
        self._pending[request.id] = _PendingRequest(request, output_queue)
        self._has_work.set()
        self.send_command(request)
        if self._restart_task.done():
            self._deliver_output(
                ErrorOutput(request.id, self.unhealthy_reason or "the engine has stopped", 503)
            )

    def abort_request(self, request_id: int) -> None:
        """Abort a request. Do nothing if it has finished."""
        if self._pending.pop(request_id, None):
            self.send_command(AbortRequest(request_id))

    def send_command(self, command: Command) -> None:
        if self._engine:
            self._engine.send(command)

    async def _run_until_failed(self) -> None:
        try:
            await self.run()
        except EngineError as error:
            self.unhealthy_reason = str(error)
            for request_id in list(self._pending):
                self._deliver_output(ErrorOutput(request_id, self.unhealthy_reason, 503))
            raise

    def _handle_restart(self, engine: EngineProcesses, disabled_kernel: bool) -> None:
        self.on_restart()
        self.on_stats(SchedulerStats(waiting=self.num_pending_requests))
        if self._became_ready and not disabled_kernel and engine.exit_code != LOST_PEER_EXIT_CODE:
            fault_score = CRASH_SCORE if engine.has_crashed else KILL_SCORE
            self._attribute_crash(engine, fault_score, engine.exit_reason)

    async def _relay_messages(self, engine: EngineProcesses) -> str | None:
        watchdog = asyncio.create_task(self._run_watchdog(engine))
        try:
            return await self._handle_messages(engine)
        finally:
            watchdog.cancel()
            self._engine = None
            self._pending.pop(WARMUP_ID, None)
            if self._has_been_ready:
                self.unhealthy_reason = "the engine is restarting"

    async def _handle_messages(self, engine: EngineProcesses) -> str | None:
        engine_info = None
        while message := await engine.messages.get():
            if isinstance(message, LoadFailed):
                return message.reason
            if isinstance(message, EngineReady):
                if changed_files := self._find_changed_files(message):
                    raise self._build_load_error(
                        f"{', '.join(changed_files)} changed since the first engine started; "
                        "restart the command to use the new files"
                    )
                engine_info, self.description = message, message.description
                if (
                    self._first_engine_info.done()
                    and message.max_model_len < self._first_engine_info.result().max_model_len
                ):
                    return f"free memory now limits max_model_len to {message.max_model_len}"
                request = _build_warmup_request(message)
                self._pending[WARMUP_ID] = _PendingRequest(request, asyncio.Queue())
                self._has_work.set()
                engine.send(request)
                continue
            for output in message.outputs:
                if output.id == WARMUP_ID and isinstance(output, ErrorOutput):
                    return output.reason
                self._deliver_output(output)
            if self._engine:
                self.on_stats(message.stats)
            elif engine_info and WARMUP_ID not in self._pending:
                self._resume_requests(engine, engine_info)
        return None

    def _find_changed_files(self, engine_info: EngineReady) -> list[str]:
        """Return the files added, removed or modified since the first engine loaded them."""
        first = self._first_engine_info.result() if self._first_engine_info.done() else engine_info
        differences = first.file_digests.items() ^ engine_info.file_digests.items()
        return sorted({name for name, _ in differences})

    def _resume_requests(self, engine: EngineProcesses, engine_info: EngineReady) -> None:
        self._engine, self.unhealthy_reason = engine, None
        self._became_ready = self._has_been_ready = True
        for pending in self._pending.values():
            engine.send(pending.build_resumed_request())
        if not self._first_engine_info.done():
            self._first_engine_info.set_result(engine_info)

    def _deliver_output(self, output: EngineOutput) -> None:
        if (pending := self._pending.get(output.id)) is None:
            return
        pending.output_queue.put_nowait(output)
        if not isinstance(output, TokenOutput) or output.finish_reason:
            del self._pending[output.id]
            return
        pending.output.append(output.token_id)
        if len(pending.output) >= pending.reset_length:
            pending.fault_score = 0

    def _attribute_crash(self, engine: EngineProcesses, fault_score: int, reason: str) -> None:
        status = engine.statuses[0]
        for request_id in (request_ids := status.request_ids[: status.num_request_ids]):
            if pending := self._pending.get(request_id):
                pending.fault_score += fault_score
                pending.reset_length = len(pending.output) + NUM_ISOLATION_TOKENS
                if pending.fault_score >= MAX_FAULT_SCORE and len(request_ids) == 1:
                    self._deliver_output(
                        ErrorOutput(
                            request_id, f"this request repeatedly crashed the engine: {reason}"
                        )
                    )

    async def _run_watchdog(self, engine: EngineProcesses) -> None:
        """Kill a hung engine. A slow step launches kernels or uses CPU time outside of them."""
        progress_time, (launch_count, cpu_seconds) = time.monotonic(), engine.get_progress()
        while True:
            if not self._pending:
                self._has_work.clear()
                await self._has_work.wait()
                progress_time = time.monotonic()
            await asyncio.sleep(interval := min(1.0, self._hang_timeout / 4))
            (previous_count, previous_seconds), (launch_count, cpu_seconds) = (
                (launch_count, cpu_seconds),
                engine.get_progress(),
            )
            in_kernel = any(status.heartbeat.current_op_id for status in engine.statuses)
            is_loading = not self._engine and WARMUP_ID not in self._pending
            if (
                launch_count != previous_count
                or is_loading
                or (cpu_seconds - previous_seconds > interval / 20 and not in_kernel)
            ):
                progress_time = time.monotonic()
            stalled_fraction = (time.monotonic() - progress_time) / self._hang_timeout
            if self._engine:
                self.unhealthy_reason = (
                    "the engine has stalled" if stalled_fraction > 0.5 and self._pending else None
                )
            if stalled_fraction > 1:
                engine.is_hung = True
                engine.kill()


def _build_warmup_request(engine_info: EngineReady) -> EngineRequest:
    """Return a request that exercises prefill, decode and sampling."""
    length = min(40, engine_info.max_model_len - 1)
    prompt = [token % engine_info.vocab_size for token in range(length)]
    if engine_info.task != "generate":
        return PoolingRequest(WARMUP_ID, prompt, [0] * length)
    max_tokens = min(3, engine_info.max_model_len - length)
    return GenerateRequest(
        WARMUP_ID, prompt, SamplingConfig(max_tokens=max_tokens, top_p=0.9, seed=0)
    )
