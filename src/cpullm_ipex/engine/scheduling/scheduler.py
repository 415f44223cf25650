"""Select the tokens that the next step computes.

There is no prefill or decode phase. A step computes a request's tokens that are not in the KV
cache, so chunked prefill, prefix cache hits and resuming after preemption share one code path.
"""

import hashlib
from dataclasses import dataclass
from typing import NamedTuple

from .block_pool import BlockPool
from .fair_queue import FairQueue, SlotUsage
from .request import FinishReason, Request


@dataclass(frozen=True)
class SchedulerConfig:
    num_blocks: int
    block_size: int
    max_model_len: int  # prompt and output tokens together
    max_num_batched_tokens: int = 512  # per step
    max_num_seqs: int = 64  # also the maximum number of logits rows per step

    def __post_init__(self) -> None:
        if self.max_model_len > self.num_blocks * self.block_size:
            raise ValueError(
                f"max_model_len={self.max_model_len} exceeds the capacity of "
                f"num_blocks={self.num_blocks} with block_size={self.block_size}"
            )


class ScheduledRequest(NamedTuple):
    """The positions `range(start, stop)` of a request that one step computes."""

    request: Request
    start: int
    stop: int
    num_logits: int  # the number of trailing positions that need logits
    samples_token: bool


class Scheduler:
    def __init__(self, config: SchedulerConfig, enable_prefix_caching: bool) -> None:
        """Unfinished requests always share prefixes; `enable_prefix_caching` adds finished ones."""
        self.config = config
        self.block_pool = BlockPool(config.num_blocks, enable_prefix_caching)
        self.waiting = FairQueue()
        self.running: list[Request] = []  # oldest first
        self.num_preemptions = 0

    @property
    def has_unfinished_requests(self) -> bool:
        return bool(self.running or self.waiting)

    def add_request(self, request: Request) -> None:
        self.waiting.add(request)

    def schedule(self, num_stages: int = 1) -> list[ScheduledRequest]:
        """Spend the token budget on running requests first, then on waiting ones in queue order.

        With pipeline parallelism a step takes `1 / num_stages` of the requests, so that every stage
        has a step to run.
        """
        self._preempt_for_fairness()
        config, running, initial_preemptions = self.config, self.running, self.num_preemptions
        token_budget = config.max_num_batched_tokens // num_stages
        logits_budget = config.max_num_seqs
        max_requests = -(-min(len(running) + len(self.waiting), config.max_num_seqs) // num_stages)
        index = next(
            (
                index
                for index, request in enumerate(running)
                if request.num_isolated_tokens and not request.pending_step
            ),
            0,
        )
        scheduled_requests: list[ScheduledRequest] = []
        while token_budget and logits_budget and len(scheduled_requests) < max_requests:
            has_preempted = initial_preemptions < self.num_preemptions
            if index >= len(running) and (has_preempted or not self._admit_next_request()):
                break
            request = running[index]
            if request.num_isolated_tokens and scheduled_requests:
                break
            if not request.pending_step:
                if not self.reserve_blocks(request, len(request.token_ids)):
                    self._requeue_request(self._select_victim(running[index:]))
                    self.num_preemptions += 1
                    continue
                scheduled = self._schedule_request(request, token_budget, logits_budget)
                scheduled_requests.append(scheduled)
                token_budget -= scheduled.stop - scheduled.start
                logits_budget -= scheduled.num_logits
                if request.num_isolated_tokens:
                    break
            index += 1
        return scheduled_requests

    def _select_victim(self, candidates: list[Request]) -> Request:
        """Return the candidate with the highest sort key, and the newest one on a tie."""
        usage = SlotUsage(self.running)
        return max(
            reversed(candidates), key=lambda request: usage.get_sort_key(request, is_counted=True)
        )

    def _preempt_for_fairness(self) -> None:
        """Preempt requests with higher sort keys until the next waiting request can be admitted."""
        while self.waiting and self.running:
            victim = self._select_victim(self.running)
            usage = SlotUsage(request for request in self.running if request is not victim)
            if usage.get_sort_key(self.waiting.get_next(usage)) >= usage.get_sort_key(victim):
                return
            if self._can_admit(self.waiting.get_next(SlotUsage(self.running))):
                return
            self._requeue_request(victim, to_front=False)
            self.num_preemptions += 1

    def _schedule_request(
        self, request: Request, token_budget: int, logits_budget: int
    ) -> ScheduledRequest:
        start = request.num_computed_tokens
        first_logits_position = max(start, request.first_logits_position)
        stop = min(
            len(request.token_ids), start + token_budget, first_logits_position + logits_budget
        )
        num_logits = max(0, stop - first_logits_position)
        samples_token = stop == len(request.token_ids)
        scheduled = ScheduledRequest(request, start, stop, num_logits, samples_token)
        request.num_computed_tokens = stop
        request.pending_step = scheduled if num_logits else None
        # A layer writes all keys before it reads any, so the blocks are shareable within this step.
        num_full_blocks = stop // self.config.block_size
        for index in range(request.num_cached_blocks, num_full_blocks):
            self.block_pool.cache_full_block(
                request.block_table[index], self._get_block_hash(request, index)
            )
        request.num_cached_blocks = num_full_blocks
        return scheduled

    def complete_request_step(self, scheduled: ScheduledRequest) -> bool:
        """Clear `pending_step`. Return False if the request finished or was preempted since."""
        if is_pending := scheduled.request.pending_step is scheduled:
            scheduled.request.pending_step = None
        return is_pending

    def append_token(self, request: Request, token_id: int, is_complete: bool = False) -> None:
        """Append a token sampled after all current tokens, and finish the request if it stops."""
        request.num_computed_tokens, params = len(request.token_ids), request.params
        request.token_ids.append(token_id)
        request.num_isolated_tokens = max(0, request.num_isolated_tokens - 1)
        if is_complete or token_id in params.stop_token_ids:
            self.finish_request(request, "stop")
        elif (
            request.num_output_tokens == params.max_tokens
            or len(request.token_ids) >= self.config.max_model_len
        ):
            self.finish_request(request, "length")

    def recompute_request(self, request: Request) -> None:
        """Discard a running request's keys and values, after its `cache_key` has changed."""
        request.block_hashes = []
        self._requeue_request(request)

    def finish_request(self, request: Request, reason: FinishReason) -> None:
        """Finish a waiting or running request. Do nothing if it has already finished."""
        if request.finish_reason is None:
            self.waiting.discard(request)
            if request in self.running:
                self.running.remove(request)
            self._free_request_blocks(request)
            request.finish_reason = reason

    def reset_cache(self) -> None:
        """Requeue all running requests and discard the whole cache.

        An interrupted step may have registered blocks in the prefix cache without computing them.
        """
        while self.running:
            self._requeue_request(self.running[-1])
        self.block_pool = BlockPool(self.config.num_blocks, self.block_pool.enable_prefix_caching)

    def _find_blocks(self, request: Request) -> tuple[int, list[int]]:
        """Return how many new blocks a waiting request needs, and its cached prefix."""
        block_size = self.config.block_size
        max_shared_blocks = request.first_logits_position // block_size
        shared_blocks = self.block_pool.find_cached_prefix(
            self._get_block_hash(request, index) for index in range(max_shared_blocks)
        )
        return -(-len(request.token_ids) // block_size) - len(shared_blocks), shared_blocks

    def _can_admit(self, request: Request) -> bool:
        has_slot = len(self.running) < self.config.max_num_seqs
        return has_slot and self.block_pool.can_allocate(*self._find_blocks(request))

    def _admit_next_request(self) -> bool:
        if not self.waiting or len(self.running) == self.config.max_num_seqs:
            return False
        request = self.waiting.get_next(SlotUsage(self.running))
        num_new_blocks, shared_blocks = self._find_blocks(request)
        if (blocks := self.block_pool.allocate_blocks(num_new_blocks, shared_blocks)) is None:
            return False
        request.block_table = blocks
        request.num_computed_tokens = len(shared_blocks) * self.config.block_size
        request.num_cached_blocks = len(shared_blocks)
        if request.num_cached_tokens is None:
            request.num_cached_tokens = request.num_computed_tokens
        self.waiting.discard(request)
        self.running.append(request)
        return True

    def reserve_blocks(self, request: Request, length: int) -> bool:
        """Extend the block table to `length` tokens. Return False if too few blocks are free."""
        num_missing_blocks = -(-length // self.config.block_size) - len(request.block_table)
        if num_missing_blocks <= 0:
            return True
        blocks = self.block_pool.allocate_blocks(num_missing_blocks)
        request.block_table += blocks or []
        return blocks is not None

    def _requeue_request(self, request: Request, to_front: bool = True) -> None:
        """Move a running request to the waiting queue. Its tokens will be recomputed."""
        self.running.remove(request)
        self._free_request_blocks(request)
        self.waiting.add(request, to_front)

    def _free_request_blocks(self, request: Request) -> None:
        self.block_pool.free_blocks(request.block_table)
        request.block_table, request.num_computed_tokens, request.pending_step = [], 0, None

    def _get_block_hash(self, request: Request, index: int) -> bytes:
        """Return the hash of full block `index`, which covers its tokens and all earlier ones."""
        hashes, block_size = request.block_hashes, self.config.block_size
        while len(hashes) <= index:
            cache_key = repr(request.cache_key).encode()
            parent_hash = hashes[-1] if hashes else hashlib.sha256(cache_key).digest()
            token_ids = request.token_ids[len(hashes) * block_size : (len(hashes) + 1) * block_size]
            hashes.append(hashlib.sha256(parent_hash + token_ids.tobytes()).digest())
        return hashes[index]
