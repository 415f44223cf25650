"""Ragged batches in shuffled pages, with an unpaged float64 reference implementation."""

import itertools

import torch

BLOCK_SIZE = 32


class AttentionCase:
    def __init__(self, lengths, num_kv_heads=2, queries_per_kv=3, head_dim=64, dtype=torch.float32):
        """`lengths` holds (tokens already cached, new tokens) for each sequence."""
        self.lengths, self.queries_per_kv = lengths, queries_per_kv
        seq_lens = [cached_count + query_count for cached_count, query_count in lengths]
        max_blocks = max(seq_lens) // BLOCK_SIZE + 1
        self.block_tables = torch.randperm(len(lengths) * max_blocks).view(-1, max_blocks)
        self.keys = [torch.randn(n, num_kv_heads, head_dim).to(dtype) for n in seq_lens]
        self.values = [torch.randn(n, num_kv_heads, head_dim).to(dtype) for n in seq_lens]
        self.query_start_loc = [0, *itertools.accumulate(query_count for _, query_count in lengths)]
        self.query = torch.randn(self.query_start_loc[-1], num_kv_heads * queries_per_kv, head_dim)
        # Unwritten slots hold NaN, so that reading one fails the comparison.
        pages = torch.full(
            (2, self.block_tables.numel(), BLOCK_SIZE, num_kv_heads, head_dim),
            torch.nan,
            dtype=dtype,
        )
        for table, keys, values in zip(self.block_tables, self.keys, self.values, strict=True):
            positions = torch.arange(len(keys))
            pages[:, table[positions // BLOCK_SIZE], positions % BLOCK_SIZE] = torch.stack(
                [keys, values]
            )
        self.key_cache = pages[0].permute(0, 2, 3, 1).contiguous()
        self.value_cache = pages[1].permute(0, 2, 1, 3).contiguous()
        self.arguments = (
            self.query,
            self.key_cache,
            self.value_cache,
            self.block_tables,
            torch.tensor(self.query_start_loc),
            torch.tensor(seq_lens),
        )

    def compute_expected(self, scale, window=None, softcap=None, sinks=None):
        rows, queries = [], iter(self.query.double())
        for (cached_count, query_count), *cached in zip(
            self.lengths, self.keys, self.values, strict=True
        ):
            keys, values = (x.double().repeat_interleave(self.queries_per_kv, 1) for x in cached)
            for position in range(cached_count, cached_count + query_count):
                key_range = slice(max(0, position + 1 - window) if window else 0, position + 1)
                scores = (keys[key_range] * next(queries)).sum(-1) * scale
                weights = (softcap * (scores / softcap).tanh() if softcap else scores).exp()
                weight_sum = weights.sum(0) + (0 if sinks is None else sinks.double().exp())
                rows.append(((weights / weight_sum)[..., None] * values[key_range]).sum(0))
        return torch.stack(rows)
