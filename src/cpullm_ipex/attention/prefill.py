"""Prefill attention: flash-style tiles, with two GEMMs for each tile of keys."""

import functools
from collections.abc import Callable

import torch

from ..ops.gemm import brgemm
from ..ops.jit.emitter import Emitter
from ..ops.jit.values import F32, I32, Pointer, Value
from . import softmax
from .gemm import ROW_MULTIPLE, emit_gemm
from .kv_cache import get_key_scales, get_stored_dim, get_value_scale
from .metadata import BLOCK_SIZE, KV_TILE_SIZE, get_tile_token_count

ROW_STRIDE = KV_TILE_SIZE + 32  # not a power of two, which would put a column in one cache set


def _store_rows(target: Pointer, rows: list[Value]) -> None:
    """Store one row of brgemm's B operand.

    In bfloat16 this interleaves two `rows`, whose values are exact in that dtype.
    """
    if len(rows) == 1:
        target.store(rows[0])
    else:
        target.view(torch.int32).store(rows[0].view(I32) >> 16 | rows[1].view(I32))


def prefill_kernel(
    e: Emitter,
    query: Pointer,
    keys: Pointer,
    values: Pointer,
    block_tables: Pointer,
    tiles: Pointer,
    num_tiles: Value,
    num_kv_heads: Value,
    block_stride: Value,
    scale: Value,
    window: Value,
    softcap: Value | None,
    sinks: Pointer | None,
    out: Pointer,
    brgemm_address: Value | None,
    release_address: Value | None,
    *,
    head_dim: int,
    queries_per_kv: int,
) -> None:
    """Compute prefill tiles. A task is one KV head of one tile, with all its query heads.

    `brgemm_address` is oneDNN's brgemm, or None to emit the register tile of `emit_gemm`. With
    `release_address` the GEMMs run in bfloat16: queries and weights are rounded, as in the
    unpatched model.
    """
    dtype, vnni_factor = (torch.float32, 1) if release_address is None else (torch.bfloat16, 2)
    state_size, max_rows = (
        softmax.get_state_size(head_dim),
        get_tile_token_count(queries_per_kv) * queries_per_kv + ROW_MULTIPLE,
    )
    states, scores = (e.allocate_scratch(max_rows * width) for width in (state_size, ROW_STRIDE))
    queries, tile_keys, tile_values = (
        e.allocate_scratch(n * head_dim, dtype) for n in (max_rows, ROW_STRIDE, KV_TILE_SIZE)
    )
    weights = (
        scores if release_address is None else e.allocate_scratch(max_rows * ROW_STRIDE, dtype)
    )
    stored_dim = get_stored_dim(head_dim, keys.dtype)
    emit_tile_gemm: Callable[..., None] = functools.partial(emit_gemm, e)
    if brgemm_address is not None:
        emit_tile_gemm = functools.partial(brgemm.emit_call, e, brgemm_address)

    def load_key_row(page: Pointer, i: Value) -> Value:
        key = (page + i * BLOCK_SIZE).load(BLOCK_SIZE).to(F32)
        return (
            key * get_key_scales(page, head_dim).load(BLOCK_SIZE) if stored_dim > head_dim else key
        )

    def load_value_row(page: Pointer, i: Value, valid_count: Value) -> Value:
        value = (page + i * stored_dim).load(head_dim).to(F32)
        if stored_dim > head_dim:
            value *= get_value_scale(page, head_dim, i).load()
        # A NaN in an unwritten slot would propagate despite its zero weight.
        return (i < valid_count).select(value, 0.0)

    for task in e.parallel_for_dynamic(num_tiles * num_kv_heads):
        head = task // num_tiles
        row, position, table_offset, token_count, kv_len = (
            tiles[task % num_tiles * 5 + i] for i in range(5)
        )
        row_count, end = (
            token_count * queries_per_kv,
            (kv_len > 0).select(kv_len, position + token_count),
        )
        m = row_count.ceil_div(ROW_MULTIPLE) * ROW_MULTIPLE

        for r in e.range(0, m):
            source_row = r.min(row_count - 1)
            source = (
                (row + source_row // queries_per_kv) * num_kv_heads + head
            ) * queries_per_kv + source_row % queries_per_kv
            (queries + r * head_dim).store((query + source * head_dim).load(head_dim))
            softmax.reset_state(e, states + r * state_size, head_dim)

        for start in e.range(
            (position - window + 1).max(0) // BLOCK_SIZE * BLOCK_SIZE, end, KV_TILE_SIZE
        ):
            n = ((end - start).ceil_div(BLOCK_SIZE) * BLOCK_SIZE).min(KV_TILE_SIZE)
            for token_offset in e.range(0, n, BLOCK_SIZE):
                block = block_tables[table_offset + (start + token_offset) // BLOCK_SIZE]
                page = block * block_stride + head * stored_dim * BLOCK_SIZE
                for i in e.range(0, head_dim, vnni_factor):
                    vnni_rows = [load_key_row(keys + page, i + j) for j in range(vnni_factor)]
                    _store_rows(tile_keys + i * ROW_STRIDE + token_offset * vnni_factor, vnni_rows)
                for i in e.range(0, BLOCK_SIZE, vnni_factor):
                    vnni_rows = [
                        load_value_row(values + page, i + j, end - start - token_offset)
                        for j in range(vnni_factor)
                    ]
                    _store_rows(tile_values + (token_offset + i) * head_dim, vnni_rows)

            matrices = (queries, head_dim), (tile_keys, ROW_STRIDE), (scores, ROW_STRIDE)
            emit_tile_gemm((m, n, head_dim), *matrices, accumulate=False)
            for r in e.range(0, m):
                last_key = (kv_len > 0).select(
                    kv_len - 1, position + r.min(row_count - 1) // queries_per_kv
                ) - start
                key_range = (last_key - window + 1, last_key)
                state, row_scores, target = (
                    states + r * state_size,
                    scores + r * ROW_STRIDE,
                    weights + r * ROW_STRIDE,
                )
                softmax.compute_weights(
                    e, state, head_dim, row_scores, n, key_range, scale, softcap, target
                )
            matrices = (weights, ROW_STRIDE), (tile_values, head_dim), (states, state_size)
            emit_tile_gemm((m, head_dim, n), *matrices, accumulate=True)

        for r in e.range(0, row_count):
            query_head = head * queries_per_kv + r % queries_per_kv
            target = (
                out
                + ((row + r // queries_per_kv) * num_kv_heads * queries_per_kv + query_head)
                * head_dim
            )
            sink = None if sinks is None else sinks + query_head
            softmax.store_output(e, states + r * state_size, head_dim, sink, target)
    if release_address is not None:
        e.call(release_address, 1)
