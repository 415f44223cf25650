"""The worker for text generation. It converts between protocol messages and the engine's types."""

import functools
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ...engine.engine import Engine, SpecDecodeStats
from ...engine.kv_prefault import KVCachePrefaulter
from ...engine.sampling.structured_output import StructuredOutputMatcher, build_matcher
from ...engine.scheduling.request import ConstraintError, Request
from ...engine.scheduling.scheduler import ScheduledRequest
from ..processing.grammar_compiler import build_llguidance_tokenizer
from ..processing.tokenizer import copy_backend_tokenizer, get_eos_token_ids
from ..protocol import (
    AbortRequest,
    Command,
    EngineOutput,
    EngineReady,
    GenerateRequest,
    SchedulerStats,
    TokenOutput,
)
from .base import Worker, build_error_output

SAMPLING_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass
class _RequestState:
    id: int
    first_scheduled_time: float = 0.0


class GenerationWorker(Worker):
    def __init__(
        self,
        engine: Engine,
        generation_config: Any,
        description: str,
        get_tokenizer: Callable[[], Any],
        prefaulter: KVCachePrefaulter | None,
    ) -> None:
        self.engine, self._get_tokenizer, self._prefaulter = engine, get_tokenizer, prefaulter
        eos_token_id, scheduler_config = (
            generation_config.eos_token_id,
            engine.runner.scheduler_config,
        )
        defaults = {name: getattr(generation_config, name) for name in SAMPLING_DEFAULTS}
        self.engine_info = EngineReady(
            "generate",
            engine.runner.dimensions.vocab_size,
            scheduler_config.max_model_len,
            description,
            eos_token_ids=(eos_token_id,)
            if isinstance(eos_token_id, int)
            else tuple(eos_token_id or ()),
            sampling_defaults={
                name: value for name, value in defaults.items() if value is not None
            },
            cache_config={
                "block_size": scheduler_config.block_size,
                "num_gpu_blocks": scheduler_config.num_blocks,
            },
        )
        self._requests: dict[int, Request] = {}
        self._states: dict[Request, _RequestState] = {}
        self._scheduled: list[ScheduledRequest] = []
        self._rejections: list[EngineOutput] = []
        self._step_tokens: list[int] = []
        self._reported_preemptions = 0
        # The sequences of a request, and an agent's successive requests, share one compilation.
        self._get_matcher = functools.lru_cache(8)(
            lambda grammar: build_matcher(self._llguidance_tokenizer, grammar)
        )

    @functools.cached_property
    def _llguidance_tokenizer(self) -> Any:
        tokenizer = self._get_tokenizer()
        backend = copy_backend_tokenizer(tokenizer)
        vocab_size = max(self.engine_info.vocab_size, backend.get_vocab_size())
        eos_token_ids = get_eos_token_ids(self.engine_info, tokenizer)
        return build_llguidance_tokenizer(backend.to_str(), vocab_size, eos_token_ids)

    def prepare_command(self, command: Command) -> Callable[[], None]:
        if isinstance(command, AbortRequest):
            return lambda: self._remove_request(command.id)
        if not isinstance(command, GenerateRequest):
            return lambda: self.engine.scheduler.block_pool.reset_prefix_cache()
        try:
            request = self._build_request(command)
        except Exception as error:
            rejection = build_error_output(command.id, error)
            return lambda: self._rejections.append(rejection)

        def add_request() -> None:
            self._requests[command.id], self._states[request] = request, _RequestState(command.id)
            self.engine.add_request(request)

        return add_request

    def _build_request(self, message: GenerateRequest) -> Request:
        request = Request(message.prompt_token_ids, message.params, message.cache_salt)
        request.priority, request.adapter = message.priority, message.adapter
        request.num_isolated_tokens, request.owner = message.num_isolated_tokens, message.owner
        self.engine.check_request(request)
        request.token_ids.extend(message.output_token_ids)
        if message.grammar or message.reasoning:
            matcher, answer_matcher = (
                self._get_matcher(grammar).deep_copy() if grammar else None
                for grammar in (message.grammar, message.answer_grammar)
            )
            request.constraint = StructuredOutputMatcher(matcher, message.reasoning, answer_matcher)
            for token in message.output_token_ids:
                request.constraint.accept_token(token)
        return request

    def _remove_request(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            del self._states[request]
            self.engine.abort_request(request)

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._rejections)

    @property
    def has_pending_prefill(self) -> bool:
        scheduler = self.engine.scheduler
        has_free_slot = len(scheduler.running) < scheduler.config.max_num_seqs
        return has_free_slot and bool(scheduler.waiting)

    def run_idle_task(self) -> bool:
        return self._prefaulter is not None and self._prefaulter.prefault_next_slice()

    def is_first_token(self, output: TokenOutput) -> bool:
        return output.id in self._requests and self._requests[output.id].num_output_tokens == 1

    def schedule(self) -> list[int]:
        self._scheduled = self.engine.schedule()
        states = [self._states[item.request] for item in self._scheduled]
        for state in states:
            state.first_scheduled_time = state.first_scheduled_time or time.monotonic()
        if states:
            self._step_tokens.append(sum(item.stop - item.start for item in self._scheduled))
        return [state.id for state in states]

    def execute(self) -> list[EngineOutput]:
        outputs, self._rejections = self._rejections, []
        scheduled, self._scheduled = self._scheduled, []
        step_outputs, now = self.engine.update(self.engine.execute(scheduled)), time.monotonic()
        for request, token, logprobs, finish_reason in step_outputs:
            state = self._states[request]
            if token is None:
                assert request.error
                status = 400 if isinstance(request.error, ConstraintError) else 500
                outputs.append(build_error_output(state.id, request.error, status))
            else:
                prompt_logprobs = None
                if request.params.prompt_logprobs is not None and request.num_output_tokens == 1:
                    prompt_logprobs = request.prompt_logprobs
                num_cached_tokens = min(request.num_cached_tokens or 0, request.num_prompt_tokens)
                outputs.append(
                    TokenOutput(
                        state.id,
                        token,
                        logprobs,
                        finish_reason,
                        num_cached_tokens,
                        state.first_scheduled_time,
                        now,
                        prompt_logprobs,
                    )
                )
            if finish_reason:
                self._remove_request(state.id)
        return outputs

    def collect_stats(self) -> SchedulerStats:
        engine, scheduler = self.engine, self.engine.scheduler
        spec_decode_stats, engine.spec_decode_stats = engine.spec_decode_stats, SpecDecodeStats()
        counts = Counter(
            num_preemptions=scheduler.num_preemptions - self._reported_preemptions,
            spec_decode_num_drafts=spec_decode_stats.num_drafts,
            spec_decode_num_draft_tokens=spec_decode_stats.num_draft_tokens,
            spec_decode_num_accepted_tokens=spec_decode_stats.num_accepted_tokens,
        )
        step_tokens, self._step_tokens = self._step_tokens, []
        self._reported_preemptions = scheduler.num_preemptions
        kv_usage = 1 - scheduler.block_pool.num_free_blocks / scheduler.block_pool.num_blocks
        return SchedulerStats(
            len(scheduler.running), len(scheduler.waiting), kv_usage, step_tokens, dict(+counts)
        )
