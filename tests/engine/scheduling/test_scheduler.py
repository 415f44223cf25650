"""The scheduler, driven by a model whose cache is a dictionary of integers."""

import contextlib
import mmap
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from cpullm_ipex.attention.kv_cache import KVCache
from cpullm_ipex.engine import kv_prefault
from cpullm_ipex.engine.engine import Engine
from cpullm_ipex.engine.runner import ModelDimensions, ModelRunner
from cpullm_ipex.engine.scheduling.request import Request, RequestOwner, SamplingConfig
from cpullm_ipex.engine.scheduling.scheduler import SchedulerConfig
from cpullm_ipex.engine.spec_decode import DraftProposer

VOCAB_SIZE, BLOCK_SIZE, FAILING_ADAPTER = 5, 4, 7


def compute_next_token(history):
    """Usually repeat an earlier token, so that drafts are proposed and some are rejected."""
    history_hash = hash(tuple(history))
    return history[-3] if len(history) > 2 and history_hash % 7 else history_hash % VOCAB_SIZE


def generate_reference(prompt, num_tokens):
    tokens = list(prompt)
    for _ in range(num_tokens):
        tokens.append(compute_next_token(tokens))
    return tokens


def get_slot(block_table, position):
    return block_table[position // BLOCK_SIZE], position % BLOCK_SIZE


class IntegerModel(ModelRunner):
    """Read each history through its block table, so that a wrong block gives a wrong token."""

    def __init__(self, scheduler_config, longrope_threshold=None):
        dimensions = ModelDimensions(VOCAB_SIZE, 1, 1, 1, 1, torch.float32, longrope_threshold)
        super().__init__(dimensions, scheduler_config, weight_bytes=10**9)
        self.slots, self.steps, self.fault = {}, [], None

    def run(self, model_input):
        if self.fault:
            fault, self.fault = self.fault, None
            raise fault
        if any(options.adapter == FAILING_ADAPTER for options in model_input.sequence_options):
            raise RuntimeError("this adapter fails every step")
        assert len(model_input.logits_indices) <= self.scheduler_config.max_num_seqs
        assert 0 < len(model_input.token_ids) <= self.scheduler_config.max_num_batched_tokens
        assert len(model_input.chunks) <= self.scheduler_config.max_num_seqs
        self.steps.append([(chunk.start, chunk.stop) for chunk in model_input.chunks])
        rows = [
            (chunk.block_table, position, options.uses_long_rope)
            for chunk, options in zip(model_input.chunks, model_input.sequence_options, strict=True)
            for position in range(chunk.start, chunk.stop)
        ]
        for (block_table, position, uses_long_rope), token in zip(
            rows, model_input.token_ids, strict=True
        ):
            self.slots[get_slot(block_table, position)] = token, uses_long_rope
        histories = []
        for index in model_input.logits_indices:
            block_table, position, uses_long_rope = rows[index]
            entries = [self.slots[get_slot(block_table, i)] for i in range(position + 1)]
            assert {is_long for _, is_long in entries} == {uses_long_rope}, "mixed RoPE frequencies"
            histories.append([token for token, _ in entries])
        return np.eye(VOCAB_SIZE, dtype=np.float32)[list(map(compute_next_token, histories))]


def build_engine(
    num_blocks=100,
    token_budget=16,
    max_num_seqs=8,
    enable_prefix_caching=True,
    draft_method=None,
    longrope_threshold=None,
):
    runner = IntegerModel(
        SchedulerConfig(num_blocks, BLOCK_SIZE, 40, token_budget, max_num_seqs), longrope_threshold
    )
    draft = IntegerModel(DraftProposer.build_draft_config(runner.scheduler_config))
    draft.weight_bytes = 10**7
    return Engine(
        runner,
        enable_prefix_caching,
        draft_method and DraftProposer(runner, draft if draft_method == "draft" else None),
    )


def submit_request(engine, prompt, max_tokens, cache_salt=b"", **params):
    request = Request(
        prompt, SamplingConfig(temperature=0, max_tokens=max_tokens, **params), cache_salt
    )
    engine.add_request(request)
    return request


def run_until_idle(engine):
    for _ in range(5000):
        if not engine.scheduler.has_unfinished_requests:
            pool = engine.scheduler.block_pool
            assert pool.num_free_blocks == pool.num_blocks
            return
        engine.step()
    raise AssertionError("the scheduler makes no progress")


class SchedulerStateMachine(RuleBasedStateMachine):
    """In any order of events, no block is lost and every output equals the unbatched one."""

    @initialize(
        num_blocks=st.integers(10, 24),
        token_budget=st.integers(3, 30),
        max_num_seqs=st.integers(1, 6),
        enable_prefix_caching=st.booleans(),
        draft_method=st.sampled_from([None, "ngram", "draft"]),
        num_stages=st.integers(1, 3),
    )
    def create_engine(self, num_stages, **engine_options):
        self.engine, self.requests, self.aborted = build_engine(**engine_options), [], set()
        self.engine.runner.num_pipeline_stages = num_stages

    @rule(
        prefix_length=st.integers(1, 20),
        suffix=st.lists(st.integers(0, 1), max_size=6),
        max_tokens=st.integers(1, 14),
        priority=st.integers(-1, 1),
        prompt_logprobs=st.sampled_from([None, None, 0]),
        is_failing=st.sampled_from([False] * 5 + [True]),
        owner=st.none() | st.builds(RequestOwner, st.integers(0, 1), st.integers(0, 1)),
    )
    def add_request(
        self, prefix_length, suffix, max_tokens, priority, prompt_logprobs, is_failing, owner
    ):
        params = SamplingConfig(
            temperature=0, max_tokens=max_tokens, prompt_logprobs=prompt_logprobs
        )
        request = Request([2] * prefix_length + suffix, params)
        request.priority, request.adapter = priority, FAILING_ADAPTER if is_failing else None
        request.owner = owner
        self.engine.add_request(request)
        self.requests.append(request)

    @rule(num_steps=st.integers(1, 6))
    def run_steps(self, num_steps):
        for _ in range(num_steps):
            self.engine.step()

    @rule()
    def interrupt_step(self):
        self.engine.runner.fault = KeyboardInterrupt()
        with contextlib.suppress(KeyboardInterrupt):
            self.engine.step()
        self.engine.runner.fault = None

    @rule()
    def interrupt_after_scheduling(self):
        self.engine.schedule()

    @rule()
    def reset_prefix_cache(self):
        self.engine.scheduler.block_pool.reset_prefix_cache()

    @rule(index=st.integers(0, 9))
    def abort_request(self, index):
        for request in self.requests[index : index + 1]:
            self.aborted.add(request)
            self.engine.abort_request(request)

    @invariant()
    def check_block_accounting(self):
        pool = self.engine.scheduler.block_pool
        assert (
            Counter(block for request in self.requests for block in request.block_table)
            == pool._ref_counts
        )
        all_blocks = [
            *pool._ref_counts,
            *pool._evictable_blocks,
            *pool._empty_blocks,
            *range(pool.high_water_mark, pool.num_blocks),
        ]
        assert sorted(all_blocks) == list(range(pool.num_blocks))
        assert {
            block: block_hash for block_hash, block in pool._hash_to_block.items()
        } == pool._block_to_hash

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        run_until_idle(self.engine)
        for request in self.requests:
            prompt = request.token_ids[: request.num_prompt_tokens]
            assert list(request.token_ids) == generate_reference(prompt, request.num_output_tokens)
            if request in self.aborted:
                continue
            assert request.finish_reason == ("error" if request.adapter else "length")
            if request.params.prompt_logprobs is not None and not request.adapter:
                ranks = [
                    1 + (compute_next_token(prompt[:i]) != prompt[i]) for i in range(1, len(prompt))
                ]
                assert [score.rank for score in request.prompt_logprobs] == ranks


TestSchedulerStateMachine = SchedulerStateMachine.TestCase
TestSchedulerStateMachine.settings = settings(max_examples=300, stateful_step_count=30)


def test_lower_priority_value_is_scheduled_first():
    engine, requests = build_engine(max_num_seqs=1), []
    for priority in (0, 5, -1, 0):
        requests.append(request := Request([1], SamplingConfig(max_tokens=1)))
        request.priority = priority
        engine.add_request(request)
    assert [requests.index(engine.step()[0].request) for _ in requests] == [2, 0, 3, 1]


def submit_group(engine, owner, size, prompt_length=1, priority=0, max_tokens=30):
    params, requests = SamplingConfig(temperature=0, max_tokens=max_tokens), []
    for index in range(size):
        requests.append(request := Request([index % VOCAB_SIZE] * prompt_length, params))
        request.owner, request.priority = owner, priority
        engine.add_request(request)
    return requests


@pytest.mark.parametrize("priority", [-1, 0, 1])
@pytest.mark.parametrize(("num_blocks", "size"), [(100, 8), (10, 5)], ids=["slots", "blocks"])
def test_new_request_runs_immediately_when_group_fills_engine(priority, num_blocks, size):
    engine = build_engine(num_blocks, token_budget=40)
    group = submit_group(engine, RequestOwner(0, 0), size, prompt_length=5)
    engine.step()
    assert len(engine.scheduler.running) == size
    [single] = submit_group(engine, RequestOwner(0, 1), 1, 9, priority, max_tokens=1)
    engine.step()
    assert single.finish_reason == "length"
    run_until_idle(engine)
    assert all(
        list(request.token_ids) == generate_reference(request.token_ids[:5], 30)
        for request in group
    )


@pytest.mark.parametrize(
    ("first_owners", "priority", "expected"),
    [
        ([RequestOwner(0, 0)] * 8, 0, 4),
        ([RequestOwner(0, 0)] * 8, -1, 7),
        ([RequestOwner(0, 0)] * 8, 1, 1),
        ([RequestOwner(1, group_id) for group_id in range(8)], 0, 1),
        ([RequestOwner(0, group_id) for group_id in range(8)], 0, 0),
    ],
    ids=["equal", "better priority", "worse priority", "other client", "first come"],
)
def test_slot_shares_converge_without_further_preemption(first_owners, priority, expected):
    engine = build_engine()
    for owner in first_owners:
        submit_group(engine, owner, 1)
    engine.step()
    submit_group(engine, second := RequestOwner(0, 99), 8, priority=priority)
    for _ in range(20):
        engine.step()
    actual = sum(request.owner == second for request in engine.scheduler.running)
    assert (actual, engine.scheduler.num_preemptions) == (expected, expected)


def test_pipeline_keeps_one_step_in_flight_per_stage():
    engine = build_engine()
    engine.runner.num_pipeline_stages = 2
    for token in range(4):
        submit_request(engine, [token], 9)
    assert engine.step() == []
    for num_launched in range(2, 8):
        assert (len(engine.step()), len(engine.runner.steps)) == (2, num_launched)


def test_perfect_draft_is_always_accepted():
    engine = build_engine(draft_method="draft")
    request = submit_request(engine, [1, 2, 3, 4, 0], 35)
    run_until_idle(engine)
    assert list(request.token_ids) == generate_reference([1, 2, 3, 4, 0], 35)
    assert sum(stop - start for [(start, stop)] in engine.runner.steps) == 39
    assert len(engine.runner.steps) < 15


def test_long_prompt_is_chunked_with_decoding_request():
    engine = build_engine(token_budget=8)
    submit_request(engine, [1], 9)
    engine.step()
    submit_request(engine, [2] * 10, 1)
    run_until_idle(engine)
    assert engine.runner.steps[:3] == [[(0, 1)], [(1, 2), (0, 7)], [(2, 3), (7, 10)]]


@pytest.mark.parametrize(
    ("enable_prefix_caching", "cache_salt", "expected"),
    [(True, b"", 8), (False, b"", 0), (True, b"other", 0)],
)
def test_cached_prefix_is_reused_except_last_token(enable_prefix_caching, cache_salt, expected):
    engine = build_engine(enable_prefix_caching=enable_prefix_caching)
    submit_request(engine, [3] * 12, 2)
    run_until_idle(engine)
    repeated_request = submit_request(engine, [3] * 12, 2, cache_salt)
    run_until_idle(engine)
    assert repeated_request.num_cached_tokens == expected


def test_equal_prompts_share_blocks_within_one_step():
    engine = build_engine(token_budget=30, enable_prefix_caching=False)
    for _ in range(3):
        submit_request(engine, [3] * 13, 1)
    run_until_idle(engine)
    assert engine.runner.steps == [[(0, 13), (12, 13), (12, 13)]]


def test_preempted_requests_resume():
    engine = build_engine(num_blocks=10)
    requests = [submit_request(engine, [token] * 5, 30) for token in range(3)]
    run_until_idle(engine)
    assert engine.scheduler.num_preemptions > 0
    assert [list(request.token_ids) for request in requests] == [
        generate_reference([token] * 5, 30) for token in range(3)
    ]


def test_block_pool_reuses_lowest_blocks():
    engine = build_engine(enable_prefix_caching=False)
    for token in range(VOCAB_SIZE):
        submit_request(engine, [token] * 9, 3)
        run_until_idle(engine)
    assert {block for block, _ in engine.runner.slots} == {0, 1, 2}


@pytest.mark.parametrize(
    ("enable_prefix_caching", "num_blocks", "max_prefault_blocks", "expected"),
    [
        (True, 100, 100, [[6, 7, 8, 9, 10, 11], [12], []]),
        (True, 100, 2, [[6, 7], [8], []]),
        (True, 10, 100, [[6, 7, 8, 9], [], []]),
        (False, 100, 100, [[], [], []]),
    ],
)
def test_prefaulter_maps_largest_growth_beyond_used_blocks(
    enable_prefix_caching, num_blocks, max_prefault_blocks, expected, monkeypatch
):
    engine = build_engine(num_blocks, enable_prefix_caching=enable_prefix_caching)
    cache = KVCache(num_blocks, 1, 1, mmap.PAGESIZE // 64, torch.float32)
    monkeypatch.setattr(kv_prefault, "MAX_PREFAULT_BYTES", max_prefault_blocks * cache.block_bytes)
    monkeypatch.setattr(kv_prefault, "SLICE_BYTES", mmap.PAGESIZE)
    prefaulter, keys = kv_prefault.KVCachePrefaulter(engine.scheduler, cache), cache.layers[0].keys
    for prompt, expected_blocks in zip(([1] * 23, [2] * 7, [3]), expected, strict=True):
        # The prompts take six new blocks; one reused and one new; and one reused.
        submit_request(engine, prompt, 1)
        run_until_idle(engine)
        keys.fill_(torch.pi)
        while prefaulter.prefault_next_slice():
            pass
        assert (keys != torch.pi).flatten(1).any(1).nonzero().flatten().tolist() == expected_blocks


def test_request_finishes_at_stop_token_or_max_model_len():
    engine, stop = build_engine(), generate_reference([1], 3)[-1]
    stopped, unbounded = (
        submit_request(engine, [1], 30, stop_token_ids=(stop,)),
        submit_request(engine, [1], None),
    )
    run_until_idle(engine)
    assert (stopped.finish_reason, stopped.token_ids[-1]) == ("stop", stop)
    assert (unbounded.finish_reason, len(unbounded.token_ids)) == ("length", 40)


def test_failed_step_leaves_no_uncomputed_prefix_cached():
    engine = build_engine()
    failed = submit_request(engine, [3] * 12, 2)
    engine.runner.fault = RuntimeError("boom")
    engine.step()
    later = submit_request(engine, [3] * 12, 2)
    run_until_idle(engine)
    assert (failed.finish_reason, str(failed.error)) == ("error", "boom")
    assert list(later.token_ids) == generate_reference([3] * 12, 2)


@pytest.mark.parametrize(
    ("prompt", "params", "message"),
    [
        ([], {}, "empty"),
        ([1] * 40, {}, "context length of 40"),
        ([VOCAB_SIZE], {}, "token id 5"),
        ([1], {"logit_bias": {-1: 1.0}}, "logit_bias token id -1"),
        ([1], {"top_p": 1.5}, "top_p must be"),
        ([1], {"min_tokens": 2}, "min_tokens must be"),
    ],
)
def test_invalid_request_is_rejected(prompt, params, message):
    with pytest.raises((ValueError, IndexError), match=message):
        submit_request(build_engine(), prompt, 1, **params)


def test_request_crossing_longrope_threshold_is_recomputed():
    engine = build_engine(longrope_threshold=10)
    request = submit_request(engine, [1] * 9, 4)
    engine.step()
    assert (len(request.token_ids), request.uses_long_rope) == (10, False)
    engine.step()
    assert (len(request.token_ids), request.uses_long_rope) == (11, True)
    run_until_idle(engine)
    assert engine.runner.steps == [[(0, 9)], [(9, 10)], [(0, 11)], [(11, 12)]]
    assert list(request.token_ids) == generate_reference([1] * 9, 4)


@pytest.mark.parametrize(
    ("first_length", "second_length", "expected"), [(9, 9, 8), (9, 11, 0), (11, 9, 0), (11, 11, 8)]
)
def test_cached_blocks_are_not_shared_across_longrope_threshold(
    first_length, second_length, expected
):
    engine = build_engine(longrope_threshold=10)
    for length in (first_length, second_length):
        request = submit_request(engine, [3] * length, 1)
        run_until_idle(engine)
    assert (request.num_cached_tokens, request.finish_reason) == (expected, "length")


@pytest.mark.parametrize("draft_method", ["ngram", "draft"])
def test_draft_tokens_do_not_cross_longrope_threshold(draft_method):
    generator, num_drafts = np.random.default_rng(0), 0
    for threshold in range(10, 26):
        engine = build_engine(
            token_budget=40, draft_method=draft_method, longrope_threshold=threshold
        )
        prompt = generator.integers(VOCAB_SIZE, size=6).tolist()
        request = submit_request(engine, prompt, 30)
        run_until_idle(engine)
        chunks = [chunk for [chunk] in engine.runner.steps]
        recompute_index = chunks.index((0, threshold + 1))
        assert max(stop for _, stop in chunks[:recompute_index]) == threshold
        assert list(request.token_ids) == generate_reference(prompt, 30)
        num_drafts += sum(stop - start > 1 for start, stop in chunks[1:recompute_index])
    assert num_drafts > 0
