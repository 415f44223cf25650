"""The engine's step: schedule, execute, update."""

import secrets
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ..attention.metadata import Chunk
from .runner import ModelInput, ModelRunner, SequenceOptions
from .sampling.sampler import LogitsRow, compute_logprobs, sample_token
from .scheduling.request import FinishReason, Logprobs, Request, check_request
from .scheduling.scheduler import ScheduledRequest, Scheduler
from .spec_decode import DraftProposer


class RequestStepOutput(NamedTuple):
    """One new token of a request. `token_id` is None if the request failed."""

    request: Request
    token_id: int | None
    logprobs: Logprobs | None
    finish_reason: FinishReason | None


@dataclass
class SpecDecodeStats:
    num_drafts: int = 0
    num_draft_tokens: int = 0
    num_accepted_tokens: int = 0


class InFlightBatch(NamedTuple):
    scheduled_requests: list[ScheduledRequest]
    drafts: list[list[int]]
    wait_for_logits: Callable[[], LogitsRow]


class StepResult(NamedTuple):
    """The logits of a completed step, or the exception that it raised."""

    scheduled_requests: list[ScheduledRequest]
    drafts: list[list[int]]
    logits: LogitsRow | BaseException


class Engine:
    """Not thread-safe: only one thread may use it at a time."""

    def __init__(
        self,
        runner: ModelRunner,
        enable_prefix_caching: bool,
        draft_proposer: DraftProposer | None = None,
    ) -> None:
        self.runner, self.draft_proposer = runner, draft_proposer
        self.scheduler = Scheduler(runner.scheduler_config, enable_prefix_caching)
        self.spec_decode_stats = SpecDecodeStats()
        self._has_unexecuted_step = False
        self._in_flight_batches: deque[InFlightBatch] = deque()  # at most one per pipeline stage

    def check_request(self, request: Request) -> None:
        check_request(
            request.token_ids[: request.num_prompt_tokens],
            request.params,
            self.runner.dimensions.vocab_size,
            self.runner.scheduler_config.max_model_len,
        )

    def add_request(self, request: Request) -> None:
        self.check_request(request)
        self.enqueue_request(request)

    def enqueue_request(self, request: Request) -> None:
        """Add a request that has passed `check_request`."""
        request.uses_long_rope = self._needs_long_rope(len(request.token_ids))
        if not self.runner.supports_prefix_caching:
            request.cache_salt = secrets.token_bytes(16)
        self.scheduler.add_request(request)

    def abort_request(self, request: Request) -> None:
        self.scheduler.finish_request(request, "abort")

    def step(self) -> list[RequestStepOutput]:
        return self.update(self.execute(self.schedule()))

    def schedule(self) -> list[ScheduledRequest]:
        if self._has_unexecuted_step:  # an interrupt left its blocks cached but not computed
            self._discard_steps()
        self._has_unexecuted_step = True
        return self.scheduler.schedule(self.runner.num_pipeline_stages)

    def execute(self, scheduled_requests: list[ScheduledRequest]) -> StepResult | None:
        """Launch a step, and wait for the oldest in-flight one unless a pipeline stage is idle."""
        try:
            self._has_unexecuted_step = False
            if scheduled_requests:
                self._launch_step(scheduled_requests)
            has_idle_stage = len(self._in_flight_batches) < self.runner.num_pipeline_stages
            if not self._in_flight_batches or (scheduled_requests and has_idle_stage):
                return None
            scheduled_requests, drafts, wait_for_logits = self._in_flight_batches.popleft()
            return StepResult(scheduled_requests, drafts, wait_for_logits())
        except BaseException as error:
            return StepResult(scheduled_requests, [], error)

    def update(self, result: StepResult | None) -> list[RequestStepOutput]:
        """Sample and record the tokens of a completed step."""
        if result is None:
            return []
        scheduled_requests, drafts, logits = result
        if isinstance(logits, BaseException):
            return self._recover_from_error(scheduled_requests, logits)
        outputs: list[RequestStepOutput] = []
        for scheduled, draft_token_ids in zip(scheduled_requests, drafts, strict=True):
            row_count = scheduled.num_logits + len(draft_token_ids)
            request_logits, logits = logits[:row_count], logits[row_count:]
            if self.scheduler.complete_request_step(scheduled):
                try:
                    outputs += self._sample_tokens(scheduled, request_logits, draft_token_ids)
                except Exception as error:
                    outputs.append(self._fail_request(scheduled.request, error))
        return outputs

    def _launch_step(self, scheduled_requests: list[ScheduledRequest]) -> None:
        self.runner.retain_sequences(request.block_table[0] for request in self.scheduler.running)
        drafts: list[list[int]] = [[] for _ in scheduled_requests]
        if self.draft_proposer:
            drafts = self.draft_proposer.propose_draft_tokens(
                scheduled_requests, self._reserve_draft_blocks
            )
        model_input = ModelInput([], [], [], [])
        for scheduled, draft_token_ids in zip(scheduled_requests, drafts, strict=True):
            request, start, stop = scheduled.request, scheduled.start, scheduled.stop
            model_input.add_chunk(
                [*request.token_ids[start:stop], *draft_token_ids],
                Chunk(start, stop + len(draft_token_ids), request.block_table),
                scheduled.num_logits + len(draft_token_ids),
                SequenceOptions(request.adapter, request.uses_long_rope),
            )
        self._in_flight_batches.append(
            InFlightBatch(scheduled_requests, drafts, self.runner.submit(model_input))
        )

    def _needs_long_rope(self, length: int) -> bool:
        return length > (self.runner.dimensions.original_max_position_embeddings or length)

    def _reserve_draft_blocks(self, request: Request, length: int) -> bool:
        """Draft tokens must not cross the length at which longrope changes frequencies."""
        crosses_boundary = self._needs_long_rope(length) != request.uses_long_rope
        return not crosses_boundary and self.scheduler.reserve_blocks(request, length)

    def _discard_steps(self) -> None:
        self._in_flight_batches.clear()
        self.scheduler.reset_cache()

    def _recover_from_error(
        self, scheduled_requests: list[ScheduledRequest], error: BaseException
    ) -> list[RequestStepOutput]:
        """Handle a failed step. Retry its requests one at a time to find the one that caused it."""
        self._discard_steps()
        # No request is the cause of a KeyboardInterrupt or the like.
        if not isinstance(error, Exception):
            raise error
        if len(scheduled_requests) == 1:
            return [self._fail_request(scheduled_requests[0].request, error)]
        for scheduled in scheduled_requests:
            scheduled.request.num_isolated_tokens = max(scheduled.request.num_isolated_tokens, 1)
        return []

    def _sample_tokens(
        self, scheduled: ScheduledRequest, logits: LogitsRow, draft_token_ids: list[int]
    ) -> Iterator[RequestStepOutput]:
        """Sample one token, and one more after each accepted draft token."""
        request, num_prompt_rows = scheduled.request, scheduled.num_logits - scheduled.samples_token
        for row in logits[:num_prompt_rows]:
            next_token_id = request.token_ids[len(request.prompt_logprobs) + 1]
            num_top_logprobs = request.params.prompt_logprobs or 0
            request.prompt_logprobs.append(compute_logprobs(row, next_token_id, num_top_logprobs))
        self.spec_decode_stats.num_drafts += bool(draft_token_ids)
        self.spec_decode_stats.num_draft_tokens += len(draft_token_ids)
        constraint, output_rows = request.constraint, logits[num_prompt_rows:]
        for row, draft_token_id in zip(output_rows, [*draft_token_ids, None], strict=False):
            token_id, token_logprobs = sample_token(row, request)
            is_complete = constraint is not None and constraint.accept_token(token_id)
            self.scheduler.append_token(request, token_id, is_complete)
            uses_long_rope = self._needs_long_rope(len(request.token_ids))
            if uses_long_rope != request.uses_long_rope and not request.finish_reason:
                request.uses_long_rope = uses_long_rope
                self.scheduler.recompute_request(request)
            self.spec_decode_stats.num_accepted_tokens += token_id == draft_token_id
            yield RequestStepOutput(request, token_id, token_logprobs, request.finish_reason)
            if token_id != draft_token_id or not request.block_table:
                return

    def _fail_request(self, request: Request, error: Exception) -> RequestStepOutput:
        request.error = error
        self.scheduler.finish_request(request, "error")
        return RequestStepOutput(request, None, None, "error")
