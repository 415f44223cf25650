"""The worker for embedding and rerank models. It batches their inputs."""

import dataclasses
from collections.abc import Callable

from ...plugin.runners.pooling import PoolingModelRunner
from ..protocol import (
    AbortRequest,
    Command,
    EngineOutput,
    EngineReady,
    PoolingOutput,
    PoolingRequest,
    SchedulerStats,
)
from .base import Worker, build_error_output

MAX_STEP_TOKENS = 4096  # including padding


class PoolingWorker(Worker):
    def __init__(self, runner: PoolingModelRunner, description: str) -> None:
        self._runner = runner
        sizes = (runner.vocab_size, runner.max_model_len)
        self.engine_info = EngineReady(
            runner.task, *sizes, description, lower_case=runner.lower_case
        )
        self._waiting: dict[int, PoolingRequest] = {}
        self._scheduled: list[PoolingRequest] = []
        self._step_tokens: list[int] = []

    def prepare_command(self, command: Command) -> Callable[[], None]:
        def apply_command() -> None:
            if isinstance(command, PoolingRequest):
                self._waiting[command.id] = command
            elif isinstance(command, AbortRequest):
                self._waiting.pop(command.id, None)

        return apply_command

    @property
    def has_work(self) -> bool:
        return bool(self._waiting)

    def schedule(self) -> list[int]:
        batch: list[PoolingRequest] = []
        max_length = 0
        for request in self._waiting.values():
            max_length = max(max_length, len(request.token_ids))
            is_full = max_length * (len(batch) + 1) > MAX_STEP_TOKENS
            if batch and (is_full or request.num_isolated_tokens or batch[0].num_isolated_tokens):
                break
            batch.append(request)
        for request in batch:
            del self._waiting[request.id]
        self._scheduled = batch
        return [request.id for request in batch]

    def execute(self) -> list[EngineOutput]:
        if not (batch := self._scheduled):
            return []
        self._step_tokens.append(sum(len(request.token_ids) for request in batch))
        try:
            rows = self._runner.run(
                [request.token_ids for request in batch],
                [request.token_type_ids for request in batch],
            )
        except Exception as error:
            if len(batch) == 1:
                return [build_error_output(batch[0].id, error)]
            isolated = {
                request.id: dataclasses.replace(request, num_isolated_tokens=1) for request in batch
            }
            self._waiting = isolated | self._waiting  # to find the input at fault
            return []
        return [
            PoolingOutput(request.id, row.tobytes())
            for request, row in zip(batch, rows, strict=True)
        ]

    def collect_stats(self) -> SchedulerStats:
        step_tokens, self._step_tokens = self._step_tokens, []
        return SchedulerStats(waiting=len(self._waiting), step_tokens=step_tokens)
