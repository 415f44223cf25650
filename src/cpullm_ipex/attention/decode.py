"""Decode attention. It is memory-bound, so the KV cache is read once, in place."""

import itertools
from collections.abc import Iterator

import torch

from ..ops.jit.emitter import CACHE_LINE, Emitter
from ..ops.jit.values import F32, Pointer, Value, concatenate
from ..ops.rowwise.activation import exp
from . import softmax
from .kv_cache import get_key_scales, get_stored_dim, get_value_scale
from .metadata import BLOCK_SIZE, KV_TILE_SIZE

MAX_TASK_QUERY_HEADS = 32  # unless one KV head has more query heads
TASKS_PER_THREAD = 8  # with fewer tasks, heads are partitioned to balance the load
PREFETCH_BYTES = 8192  # prefetch distance for whole pages
TLB_PREFETCH_PAGES = 8  # distance at which one line of a page is prefetched, to hide the TLB miss


def _emit_gemv(
    e: Emitter,
    vectors: list[Pointer],
    matrix: Pointer,
    shape: tuple[Value | int, int],
    stride: int,
    prefetch_page: Pointer,
) -> list[Value]:
    """Multiply each of `vectors` by `matrix`, which has at most BLOCK_SIZE columns.

    The same number of elements is prefetched from `prefetch_page`.
    """
    row_count, width = shape
    lanes = e.lanes if width == BLOCK_SIZE else width
    accumulators = [[e.variable(0.0, lanes) for _ in range(0, width, lanes)] for _ in vectors]
    for i in e.range(0, row_count):
        for line in range(0, width, CACHE_LINE // matrix.dtype.itemsize):
            e.prefetch(prefetch_page + i * width + line)
        multipliers = [vector[i].broadcast(lanes) for vector in vectors]
        for register in range(width // lanes):
            source = matrix + i * stride + register // 2 * 2 * lanes
            values = source.load_half(lanes, register % 2) if lanes < width else source.load(lanes)
            for multiplier, row_accumulators in zip(multipliers, accumulators, strict=True):
                row_accumulators[register].value = e.fma(
                    values.to(F32), multiplier, row_accumulators[register].value
                )
            e.compiler_fence()  # one register at a time, or the accumulators spill
    results = [
        [accumulator.value for accumulator in row_accumulators] for row_accumulators in accumulators
    ]
    if lanes < width:
        results = [list(map(matrix.join_halves, r[::2], r[1::2])) for r in results]
    return list(map(concatenate, results))


def split_kv_decode_kernel(
    e: Emitter,
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    block_tables: Pointer,
    splits: Pointer,
    num_splits: Value,
    num_kv_heads: Value,
    block_stride: Value,
    scale: Value,
    window: Value,
    softcap: Value | None,
    states: Pointer,
    *,
    head_dim: int,
    queries_per_kv: int,
) -> None:
    """Write a softmax state to `states` for each split and query head.

    A task is a range of KV heads over one split of a token's context. A block stores its heads
    contiguously, and longer contiguous ranges are read faster.
    """
    state_size, stored_dim = softmax.get_state_size(head_dim), get_stored_dim(head_dim, keys.dtype)
    max_kv_heads = max(1, MAX_TASK_QUERY_HEADS // queries_per_kv)
    prefetch_distance = min(
        -(-PREFETCH_BYTES // (stored_dim * BLOCK_SIZE * keys.dtype.itemsize)), TLB_PREFETCH_PAGES
    )
    scores = e.allocate_scratch(max_kv_heads * queries_per_kv * KV_TILE_SIZE)
    page_addresses = e.allocate_scratch(
        2 * max_kv_heads * KV_TILE_SIZE // BLOCK_SIZE + TLB_PREFETCH_PAGES, torch.int64
    )
    max_bundle_size = (
        e.isa.registers * 3 // 4 * e.lanes // BLOCK_SIZE
    )  # query heads that fit in registers
    bundles = [
        range(g, min(g + max_bundle_size, queries_per_kv))
        for g in range(0, queries_per_kv, max_bundle_size)
    ]
    # With many threads the heads are always partitioned, so that each stays on its NUMA node.
    num_head_partitions = (
        (e.thread_count * TASKS_PER_THREAD).ceil_div(num_splits.max(1)).max(e.thread_count // 4)
    )
    num_head_partitions = num_head_partitions.max(num_kv_heads.ceil_div(max_kv_heads)).min(
        num_kv_heads
    )

    def list_pages(start: Value, stop: Value) -> None:
        """List pages in read order: the tile's keys, its values, and the next tile's first keys."""
        page_count = e.variable(0)
        for cache in (keys, values):
            for key_position in e.range(start, stop, BLOCK_SIZE):
                for head in e.range(0, num_heads):
                    page_addresses[page_count.value] = e.get_address(
                        get_page(cache, key_position, head)
                    )
                    page_count.value += 1
        for i in e.range(0, TLB_PREFETCH_PAGES):
            key_position = (stop + i // num_heads * BLOCK_SIZE).min(position)
            page_addresses[page_count.value + i] = e.get_address(
                get_page(keys, key_position, i % num_heads)
            )

    def get_page(cache: Pointer, token_offset: Value, head: Value) -> Pointer:
        block = block_tables[table_offset + token_offset // BLOCK_SIZE]
        return cache + block * block_stride + (first_head + head) * stored_dim * BLOCK_SIZE

    def process_kv_tile(start: Value, stop: Value) -> None:
        page_index = e.variable(0)

        def iter_pages() -> Iterator[tuple[Value, Value, Pointer, Pointer]]:
            """Yield (token offset in the tile, first query head, page, page to prefetch)."""
            for token_offset in e.range(0, stop - start, BLOCK_SIZE):
                for head in e.range(0, num_heads):
                    page, prefetch_page, tlb_page = (
                        e.pointer(page_addresses[page_index.value + lookahead], keys.dtype)
                        for lookahead in (0, prefetch_distance, TLB_PREFETCH_PAGES)
                    )
                    e.prefetch(tlb_page)
                    yield token_offset, head * queries_per_kv, page, prefetch_page
                    page_index.value += 1

        list_pages(start, stop)
        for token_offset, first_query_head, page, prefetch_page in iter_pages():
            for bundle in bundles:
                vectors = [queries + (first_query_head + g) * head_dim for g in bundle]
                accumulators = _emit_gemv(
                    e, vectors, page, (head_dim, BLOCK_SIZE), BLOCK_SIZE, prefetch_page
                )
                for g, accumulator in zip(bundle, accumulators, strict=True):
                    if stored_dim > head_dim:
                        accumulator *= get_key_scales(page, head_dim).load(BLOCK_SIZE)
                    (scores + (first_query_head + g) * KV_TILE_SIZE + token_offset).store(
                        accumulator
                    )
        score_count = (stop - start).ceil_div(BLOCK_SIZE) * BLOCK_SIZE
        for h in e.range(0, num_heads * queries_per_kv):
            key_range, head_scores = (
                (window_start - start, position - start),
                scores + h * KV_TILE_SIZE,
            )
            softmax.compute_weights(
                e,
                state + h * state_size,
                head_dim,
                head_scores,
                score_count,
                key_range,
                scale,
                softcap,
                head_scores,
            )
        for token_offset, first_query_head, page, prefetch_page in iter_pages():
            weights, token_count = (
                scores + first_query_head * KV_TILE_SIZE + token_offset,
                (stop - start - token_offset).min(BLOCK_SIZE),
            )
            if stored_dim > head_dim:  # fold the int8 value scales into the weights
                for i in e.range(0, token_count):
                    multiplier = get_value_scale(page, head_dim, i).load()
                    for g in range(queries_per_kv):
                        weights[g * KV_TILE_SIZE + i] *= multiplier
            for bundle, column in itertools.product(bundles, range(0, head_dim, BLOCK_SIZE)):
                vectors = [weights + g * KV_TILE_SIZE for g in bundle]
                shape = (token_count, min(BLOCK_SIZE, head_dim - column))
                prefetch_address = prefetch_page + column * BLOCK_SIZE
                accumulators = _emit_gemv(
                    e, vectors, page + column, shape, stored_dim, prefetch_address
                )
                for g, accumulator in zip(bundle, accumulators, strict=True):
                    target = state + (first_query_head + g) * state_size + column
                    target.store(target.load(accumulator.lanes) + accumulator)

    for task in e.parallel_for_dynamic(num_splits * num_head_partitions):
        head_partition, entry = task // num_splits, task % num_splits
        first_head = num_kv_heads * head_partition // num_head_partitions
        num_heads = num_kv_heads * (head_partition + 1) // num_head_partitions - first_head
        row, position, table_offset, split, split_count = (splits[entry * 5 + i] for i in range(5))
        state = states + (entry * num_kv_heads + first_head) * queries_per_kv * state_size
        queries = query + (row * num_kv_heads + first_head) * queries_per_kv * head_dim
        window_start = (position - window + 1).max(0)
        first_block, stop_block = window_start // BLOCK_SIZE, position // BLOCK_SIZE + 1
        split_start, split_stop = (
            (first_block + (stop_block - first_block) * i // split_count) * BLOCK_SIZE
            for i in (split, split + 1)
        )
        for h in e.range(0, num_heads * queries_per_kv):
            softmax.reset_state(e, state + h * state_size, head_dim)
        for start in e.range(split_start, split_stop, KV_TILE_SIZE):
            process_kv_tile(start, (start + KV_TILE_SIZE).min(split_stop).min(position + 1))


def merge_splits_kernel(
    e: Emitter,
    states: Pointer,
    splits: Pointer,
    num_splits: Value,
    num_heads: Value,
    sinks: Pointer | None,
    out: Pointer,
    *,
    head_dim: int,
) -> None:
    """Merge the softmax states of each token's splits into the first, and write `out`."""
    state_size = softmax.get_state_size(head_dim)
    for index in e.parallel_for_static(num_heads * num_splits):
        head, entry = index // num_splits, index % num_splits
        row, split, split_count = (splits[entry * 5 + i] for i in (0, 3, 4))
        with e.if_then(split.equals(0)):
            state = states + (entry * num_heads + head) * state_size
            for split_index in e.range(1, split_count):
                split_state = state + split_index * num_heads * state_size
                max_score = softmax.update_max_score(e, state, head_dim, split_state[head_dim])
                multiplier = exp(e, split_state[head_dim] - max_score)
                state.store(e.fma(split_state.load(head_dim), multiplier, state.load(head_dim)))
                state[head_dim + 1] += split_state[head_dim + 1] * multiplier
            sink = None if sinks is None else sinks + head
            softmax.store_output(
                e, state, head_dim, sink, out + (row * num_heads + head) * head_dim
            )
