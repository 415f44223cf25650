"""The interface between the API adapters and the engine: submit a job, and stream its deltas."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Sequence
from typing import Any, Self

from .. import package_conflicts
from ..engine.scheduling.request import RequestOwner
from ..options import ChatOptions, EngineOptions, ServiceOptions
from .errors import ApiError
from .metrics import Metrics, SequenceMetrics
from .processing.input_processor import InputProcessor
from .processing.output_processor import GenerationJob, OutputDelta, OutputRouter, merge_deltas
from .processing.tokenizer import load_tokenizer
from .protocol import ErrorOutput, GenerateRequest, PoolingOutput, PoolingRequest, TokenOutput
from .supervision.supervisor import OutputQueue, Supervisor

logger = logging.getLogger("cpullm_ipex")

# A pooling request keeps only this much in the engine's queue, so that others are interleaved.
POOLING_WINDOW_TOKENS = 12288
POOLING_WINDOW_INPUTS = 256

DeltaStream = AsyncGenerator[list[OutputDelta]]


class Service:
    def __init__(
        self, options: ServiceOptions, input_processor: InputProcessor, supervisor: Supervisor
    ) -> None:
        self.input_processor, self.supervisor, self.engine_info = (
            input_processor,
            supervisor,
            input_processor.engine_info,
        )
        self.options, self.created = options, int(time.time())
        self._client_id = 0
        self.model_name = options.served_model_names[0]
        self.adapters = {name: index for index, name in enumerate(supervisor.options.adapters)}
        self.metrics = Metrics(self.model_name, self.engine_info)
        supervisor.on_stats, supervisor.on_restart = (
            self.metrics.record_stats,
            self.metrics.restarts.inc,
        )

    def bind_client(self, client_id: int) -> Self:
        """Return a view of this service for the holder of one API key."""
        view = copy.copy(self)
        view._client_id = client_id
        return view

    def resolve_adapter(self, model: str | None) -> int | None:
        """Return the adapter's index, or None for the base model. Raise 404 for an unknown name."""
        if model is not None and model not in (*self.options.served_model_names, *self.adapters):
            raise ApiError(
                404, f"the served model is {self.model_name!r}, not {model[:200]!r}", "model"
            )
        return self.adapters.get(model or "")

    def _check_queue_capacity(self, count: int) -> None:
        """Raise 429 if the queue is full. An empty one accepts any size, so a retry can succeed."""
        if (
            self.supervisor.num_pending_requests
            and self.supervisor.num_pending_requests + count > self.options.max_queued
        ):
            raise ApiError(
                429, f"the queue is full: --max-queued is {self.options.max_queued} sequences"
            )

    def stream_outputs(self, job: GenerationJob) -> DeltaStream:
        """Yield the deltas received so far, repeatedly. Closing the generator aborts the job."""
        self._check_queue_capacity(job.num_choices)
        owner = RequestOwner(self._client_id, next(self.supervisor.request_ids))
        namespace = 0 if self.options.share_prefix_cache else self._client_id
        request = copy.replace(
            job.request_template,
            owner=owner,
            cache_salt=b"%d:%b" % (namespace, job.request_template.cache_salt),
        )
        return self._stream_deltas(copy.replace(job, request_template=request))

    async def collect_outputs(self, job: GenerationJob) -> list[OutputDelta]:
        """Run the job to completion, and return one merged delta per choice."""
        async with contextlib.aclosing(self.stream_outputs(job)) as stream:
            return merge_deltas([delta async for deltas in stream for delta in deltas])

    async def _stream_deltas(self, job: GenerationJob) -> DeltaStream:
        output_queue: OutputQueue = asyncio.Queue()
        supervisor = self.supervisor

        def submit(request: GenerateRequest) -> None:
            supervisor.submit_request(request, output_queue)

        router = OutputRouter(
            self.input_processor.decoder, supervisor.request_ids, submit, supervisor.abort_request
        )
        timings: dict[int, SequenceMetrics] = {}  # of unfinished sequences
        max_output_tokens, finish_reason = 0, "abort"
        try:
            for index in range(job.num_choices):
                request = router.submit_choice(job, index)
                timings[request.id] = SequenceMetrics(
                    self.metrics, job, len(request.prompt_token_ids)
                )
            deltas: list[OutputDelta] = []
            while router or deltas:
                if deltas and (output_queue.empty() or not router):
                    yield deltas
                    deltas = []
                elif delta := router.route_output(output := await output_queue.get()):
                    assert isinstance(output, TokenOutput)
                    deltas.append(delta)
                    timings[output.id].record_token(output)
                    max_output_tokens = max(max_output_tokens, timings[output.id].num_tokens)
                    if delta.finish_reason:
                        timings.pop(output.id).record_finish(delta.finish_reason)
            self.metrics.observe_histograms(
                request_params_n=job.n, request_max_num_generation_tokens=max_output_tokens
            )
        except ApiError:
            finish_reason = "error"
            self.metrics.series["corrupted_requests"].inc()
            raise
        finally:
            router.abort_all()
            for timing in timings.values():
                timing.record_finish(finish_reason)

    async def run_pooling(self, inputs: Sequence[tuple[list[int], list[int]]]) -> list[bytes]:
        """Return the float32 embedding or score of each (token ids, token type ids)."""
        self._check_queue_capacity(min(len(inputs), POOLING_WINDOW_INPUTS))
        output_queue: OutputQueue = asyncio.Queue()
        requests = [PoolingRequest(next(self.supervisor.request_ids), *pair) for pair in inputs]
        results: dict[int, bytes] = {}
        start_time = time.monotonic()
        try:
            unsubmitted = sorted(
                requests, key=lambda request: -len(request.token_ids)
            )  # for less padding
            in_flight: dict[int, int] = {}  # id -> token count
            while unsubmitted or in_flight:
                while (
                    unsubmitted
                    and len(in_flight) < POOLING_WINDOW_INPUTS
                    and sum(in_flight.values()) < POOLING_WINDOW_TOKENS
                ):
                    self.supervisor.submit_request(request := unsubmitted.pop(), output_queue)
                    in_flight[request.id] = len(request.token_ids)
                if isinstance(output := await output_queue.get(), ErrorOutput):
                    raise ApiError(output.status, output.reason)
                assert isinstance(output, PoolingOutput)
                results[output.id] = output.values
                del in_flight[output.id]
        finally:
            for request in requests:
                self.supervisor.abort_request(request.id)
        self.metrics.series["prompt_tokens"].inc(
            sum(len(request.token_ids) for request in requests)
        )
        self.metrics.get_success_counter("stop").inc(len(requests))
        self.metrics.observe_histograms(e2e_request_latency_seconds=time.monotonic() - start_time)
        return [results[request.id] for request in requests]


@contextlib.asynccontextmanager
async def start_service(
    engine_options: EngineOptions, chat_options: ChatOptions, options: ServiceOptions
) -> AsyncIterator[Service]:
    """Yield a service whose engine has completed a warm-up request, or raise EngineError."""

    def load_server_tokenizer() -> Any:
        package_conflicts.disable_conflicting_packages()
        return load_tokenizer(engine_options)

    async with Supervisor(engine_options, options.hang_timeout) as supervisor:
        engine_info, tokenizer = await asyncio.gather(
            supervisor.wait_until_ready(),
            asyncio.to_thread(load_server_tokenizer),
            return_exceptions=True,
        )
        if isinstance(engine_info, BaseException):  # the model's error is the more specific one
            raise engine_info
        if isinstance(tokenizer, BaseException):
            raise tokenizer
        logger.info(
            "%s\n  context     %d tokens", engine_info.description, engine_info.max_model_len
        )
        yield Service(
            options,
            await asyncio.to_thread(InputProcessor, tokenizer, engine_info, chat_options),
            supervisor,
        )
