"""Speculative decoding: propose draft tokens, so that one forward pass can verify several.

A draft token is accepted only if the sampler, with that position's random numbers, selects the same
token. Drafts therefore change the number of steps that a request takes, never its output.
"""

import copy
import heapq
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from weakref import WeakKeyDictionary

import numpy as np

from ..attention.metadata import MAX_DECODE_TOKENS, Chunk
from .runner import ModelInput, ModelRunner, PagedModelRunner
from .sampling.sampler import sample_token
from .scheduling.request import ConstraintError, Request
from .scheduling.scheduler import ScheduledRequest, SchedulerConfig

# With the token before them, this many still take the decode path.
MAX_DRAFT_TOKENS = MAX_DECODE_TOKENS - 1

# A request's initial acceptance rates, keyed by the length of the n-gram match that the draft
# token continues. Key 0 is for a draft model.
PRIOR_ACCEPTANCE_RATES = {12: 0.85, 6: 0.6, 3: 0.35, 2: 0.2, 0: 0.65}
RATE_DECAY = 0.9  # of the exponential moving average of an acceptance rate, per observation

# The cost model of a step, in passes over the weights. Constant, so that no step depends on timing.
ROW_COST = 0.1  # per additional row, while the step is memory-bound
ROWS_PER_PASS = 3.2  # once the step is compute-bound
KV_COST = 1.5  # per byte of KV cache, relative to a byte of weights


def find_ngram_match(token_ids: array) -> tuple[int, list[int]]:
    """Return the length of the longest repeated suffix, and the tokens that followed it earlier.

    Only the lengths in `PRIOR_ACCEPTANCE_RATES` are tried.
    """
    data, item_size = token_ids.tobytes(), token_ids.itemsize
    longest_match: tuple[int, list[int]] = 0, []
    for length in sorted(PRIOR_ACCEPTANCE_RATES)[1:]:
        offset = data.rfind(data[-length * item_size :], 0, len(data) - item_size)
        if offset < 0 or offset % item_size:
            break
        continuation = token_ids[offset // item_size + length :][:MAX_DRAFT_TOKENS].tolist()
        # A continuation shorter than MAX_DRAFT_TOKENS is periodic, so repeat it.
        longest_match = length, (continuation * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS]
    return longest_match


@dataclass
class AcceptanceStats:
    """One request's acceptance rates. Drafts that were not verified also count, at no cost."""

    rates: dict[int, float] = field(default_factory=PRIOR_ACCEPTANCE_RATES.copy)
    draft_position: int = 0
    match_length: int = 0
    draft_token_ids: list[int] = field(default_factory=list)

    def get_rate_key(self, depth: int) -> int:
        return self.match_length and next(
            length for length in PRIOR_ACCEPTANCE_RATES if length <= self.match_length + depth
        )

    def update_rates(self, token_ids: array) -> None:
        pairs = zip(self.draft_token_ids, token_ids[self.draft_position :], strict=False)
        for depth, (draft_token_id, token_id) in enumerate(pairs):
            key = self.get_rate_key(depth)
            self.rates[key] += (1 - RATE_DECAY) * ((draft_token_id == token_id) - self.rates[key])
            if draft_token_id != token_id:
                break
        self.draft_position, self.draft_token_ids = len(token_ids), []


class DraftProposer:
    """Propose drafts by n-gram lookup, or with a draft model that uses the same block tables."""

    def __init__(self, runner: ModelRunner, draft_runner: PagedModelRunner | None = None) -> None:
        self._config, self.draft_runner = runner.scheduler_config, draft_runner
        self._vocab_size = runner.dimensions.vocab_size
        self._row_cost = ROW_COST + runner.expert_bytes / runner.weight_bytes
        self._key_cost = KV_COST * runner.dimensions.kv_bytes_per_token / runner.weight_bytes
        self._draft_cost = draft_runner.weight_bytes / runner.weight_bytes if draft_runner else 0.0
        self._acceptance_stats: WeakKeyDictionary[Request, AcceptanceStats] = WeakKeyDictionary()

    @staticmethod
    def build_draft_config(config: SchedulerConfig) -> SchedulerConfig:
        return replace(
            config, max_num_batched_tokens=config.max_num_batched_tokens + config.max_num_seqs
        )

    def propose_draft_tokens(
        self,
        scheduled_requests: list[ScheduledRequest],
        reserve_blocks: Callable[[Request, int], bool],
    ) -> list[list[int]]:
        """Return the draft token ids of each scheduled request.

        `reserve_blocks(request, length)` allocates their blocks, and returns False if it cannot.
        """
        stats_by_index = {}
        is_decoding = all(
            scheduled.samples_token and scheduled.stop - scheduled.start == 1
            for scheduled in scheduled_requests
        )
        can_draft = is_decoding and len(scheduled_requests) < MAX_DRAFT_TOKENS
        for index, (request, *_) in enumerate(scheduled_requests if can_draft else []):
            if request not in self._acceptance_stats:
                self._acceptance_stats[request] = AcceptanceStats()
            stats = self._acceptance_stats[request]
            stats.update_rates(request.token_ids)
            if not self.draft_runner:
                stats.match_length, stats.draft_token_ids = find_ngram_match(request.token_ids)
            if self.draft_runner or stats.draft_token_ids:
                stats_by_index[index] = stats
        draft_lengths = self._select_draft_lengths(
            scheduled_requests, stats_by_index, reserve_blocks
        )
        if self.draft_runner:
            self._run_draft_model(
                self.draft_runner, scheduled_requests, stats_by_index, draft_lengths
            )
        return [
            stats_by_index[i].draft_token_ids[:draft_length] if draft_length else []
            for i, draft_length in enumerate(draft_lengths)
        ]

    def _select_draft_lengths(
        self,
        scheduled_requests: list[ScheduledRequest],
        stats_by_index: dict[int, AcceptanceStats],
        reserve_blocks: Callable[[Request, int], bool],
    ) -> list[int]:
        """Add the most probable draft token while that raises the expected tokens per cost."""
        draft_lengths, num_rows = [0] * len(scheduled_requests), len(scheduled_requests)
        num_keys = sum(scheduled.stop for scheduled in scheduled_requests)
        expected_tokens = float(num_rows)
        best_throughput = expected_tokens / self._estimate_cost(num_rows, num_keys, 1)
        queue = sorted(
            (-stats.rates[stats.get_rate_key(0)], index) for index, stats in stats_by_index.items()
        )
        max_rows = min(self._config.max_num_seqs, self._config.max_num_batched_tokens)
        while queue and num_rows < max_rows:
            negative_probability, index = heapq.heappop(queue)
            request, _, stop, *_ = scheduled_requests[index]
            draft_length = draft_lengths[index] + 1
            cost = self._estimate_cost(
                num_rows + 1, num_keys + stop, max(draft_length, *draft_lengths)
            )
            if (expected_tokens - negative_probability) / cost <= best_throughput:
                break
            max_tokens = (
                request.params.max_tokens or self._config.max_model_len - request.num_prompt_tokens
            )
            is_within_limit = request.num_output_tokens + draft_length < max_tokens
            if is_within_limit and reserve_blocks(request, stop + draft_length):
                draft_lengths[index] = draft_length
                num_rows, num_keys = num_rows + 1, num_keys + stop
                expected_tokens -= negative_probability
                best_throughput = expected_tokens / cost
                if draft_length < MAX_DRAFT_TOKENS:
                    stats = stats_by_index[index]
                    rate = stats.rates[stats.get_rate_key(draft_length)]
                    heapq.heappush(queue, (negative_probability * rate, index))
        return draft_lengths

    def _estimate_cost(self, num_rows: int, num_keys: int, depth: int) -> float:
        gemm_cost = max(1 + self._row_cost * (num_rows - 1), num_rows / ROWS_PER_PASS)
        return gemm_cost + num_keys * self._key_cost + depth * self._draft_cost

    def _run_draft_model(
        self,
        draft_runner: ModelRunner,
        scheduled_requests: list[ScheduledRequest],
        stats_by_index: dict[int, AcceptanceStats],
        draft_lengths: list[int],
    ) -> None:
        """Run the draft model on every scheduled request, which keeps its KV cache up to date."""
        request_copies = {
            index: copy.copy(scheduled_requests[index].request) for index in stats_by_index
        }
        for request_copy in request_copies.values():
            # Other threads read the original array.
            request_copy.token_ids = copy.copy(request_copy.token_ids)
            request_copy.constraint = None
        # Start one token early: the last token of a fully accepted draft is not in this cache yet.
        pending = {
            index: (request_copies.get(index, request), max(start - 1, 0), stop)
            for index, (request, start, stop, *_) in enumerate(scheduled_requests)
        }
        # The two vocabularies may be padded differently.
        common_vocab_size = min(self._vocab_size, draft_runner.dimensions.vocab_size)
        scores = np.full(self._vocab_size, -np.inf, dtype=np.float32)
        while pending:
            model_input = ModelInput([], [], [])
            for index, (request, start, stop) in pending.items():
                token_ids = [
                    min(token_id, common_vocab_size - 1)
                    for token_id in request.token_ids[start:stop]
                ]
                model_input.add_chunk(
                    token_ids, Chunk(start, stop, request.block_table), index in stats_by_index
                )
            logits = draft_runner.run(model_input)
            for index, row in zip([i for i in pending if i in stats_by_index], logits, strict=True):
                scores[:common_vocab_size] = row[:common_vocab_size]
                try:  # the request's own random numbers make the two models agree more often
                    token_id = sample_token(scores, request_copies[index])[0]
                except (ConstraintError, FloatingPointError):  # only lowers the acceptance rate
                    token_id = 0
                request_copies[index].token_ids.append(token_id)
                stats_by_index[index].draft_token_ids.append(token_id)
            pending = {
                index: (request_copy, len(request_copy.token_ids) - 1, len(request_copy.token_ids))
                for index, request_copy in request_copies.items()
                if len(stats_by_index[index].draft_token_ids) < draft_lengths[index]
            }
