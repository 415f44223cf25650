"""`torch.ops.cpullm_ipex.paged_attention`."""

import itertools

import torch

from .attention.kv_cache import LayerCache
from .attention.metadata import BLOCK_SIZE, AttentionMetadata, Chunk
from .attention.paged import BF16_BRGEMM, AttentionParams
from .attention.paged import paged_attention as add_paged_attention
from .backend_table import get_backends
from .ops.runtime.plan import FLOAT_DTYPES, Plan, allocate_float32


@torch.library.custom_op("cpullm_ipex::paged_attention", mutates_args=(), device_types="cpu")
def paged_attention(
    query: torch.Tensor,
    key_cache: torch.Tensor,
    value_cache: torch.Tensor,
    block_tables: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    scale: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    sinks: torch.Tensor | None = None,
    backend: str = "auto",
) -> torch.Tensor:
    """Return causal attention for a ragged batch whose keys and values are already cached.

    query: [tokens, heads, head_dim]. Sequence i owns rows `query_start_loc[i : i + 2]`, which are
        the last of its `seq_lens[i]` tokens.
    key_cache: [blocks, kv_heads, head_dim, 32]; value_cache: [blocks, kv_heads, 32, head_dim].
    block_tables: [sequences, max_blocks]. Entries past a sequence's length are not read.
    """
    cache = LayerCache(key_cache, value_cache)
    if query.ndim != 3 or query.dtype not in FLOAT_DTYPES:
        raise ValueError("query must be [tokens, heads, head_dim] in float32, bfloat16 or float16")
    if not query.shape[1] or query.shape[1] % cache.num_kv_heads:
        raise ValueError(
            f"num_heads={query.shape[1]} must be a positive multiple of "
            f"num_kv_heads={cache.num_kv_heads}"
        )
    chunks = _build_chunks(block_tables, query_start_loc, seq_lens, len(query))
    max_model_len, queries_per_kv = (
        block_tables.shape[1] * BLOCK_SIZE,
        query.shape[1] // cache.num_kv_heads,
    )
    metadata = AttentionMetadata(
        len(query), len(chunks), cache.num_blocks, max_model_len, queries_per_kv
    )
    metadata.set_chunks(chunks)
    dtype = key_cache.dtype if key_cache.is_floating_point() else query.dtype
    backends = get_backends(dtype, backend).select_for_rows(len(query))
    # Avoid rounding query.
    if backends["attention"] == BF16_BRGEMM and query.dtype != torch.bfloat16:
        backends["attention"] = "brgemm"
    plan, out = Plan(backends), allocate_float32(*query.shape)
    params = AttentionParams(scale, sliding_window, softcap, sinks)
    add_paged_attention(plan, query.float().contiguous(), cache, metadata, params, out)
    plan.run()
    return out.to(query.dtype)


@paged_attention.register_fake
def _(query: torch.Tensor, *args: object, **kwargs: object) -> torch.Tensor:
    return query.new_empty(query.shape)


def _build_chunks(
    block_tables: torch.Tensor,
    query_start_loc: torch.Tensor,
    seq_lens: torch.Tensor,
    token_count: int,
) -> list[Chunk]:
    sequence_count = seq_lens.numel()
    for name, tensor, shape in (
        ("seq_lens", seq_lens, (sequence_count,)),
        ("query_start_loc", query_start_loc, (sequence_count + 1,)),
        ("block_tables", block_tables, (sequence_count, *block_tables.shape[-1:])),
    ):
        if tensor.dtype not in (torch.int32, torch.int64) or tensor.shape != shape:
            raise ValueError(f"{name} must be an int32 or int64 tensor of shape {shape}")
    starts = query_start_loc.tolist()
    if starts[0] != 0 or starts[-1] != token_count or starts != sorted(starts):
        raise ValueError(
            f"query_start_loc must be nondecreasing from 0 to len(query)={token_count}"
        )
    sequences = zip(
        itertools.pairwise(starts), seq_lens.tolist(), block_tables.tolist(), strict=True
    )
    return [
        Chunk(seq_len - (last - first), seq_len, block_table)
        for (first, last), seq_len, block_table in sequences
    ]
