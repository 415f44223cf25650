"""Logits for a caller that selects tokens itself, such as beam search or logits processors."""

from collections.abc import Iterator

import numpy as np
import torch
from torch.nn import functional

from ..attention.metadata import BLOCK_SIZE, Chunk, count_blocks
from .runner import ModelInput, PagedModelRunner
from .scheduling.block_pool import BlockPool

TokenSequence = tuple[int, ...]


class BeamCacheManager:
    """Share KV blocks between a row and the row of the previous call that it extends by one token.

    Requires exclusive use of the runner and, per row, one block more than the longest row fills.
    """

    def __init__(self, runner: PagedModelRunner) -> None:
        self._runner = runner
        self._block_pool = BlockPool(
            runner.scheduler_config.num_blocks, enable_prefix_caching=False
        )
        self._block_tables: dict[TokenSequence, list[int]] = {}

    def compute_logits(self, rows: list[TokenSequence]) -> torch.Tensor:
        """Return the next-token logits of each row, with shape `[rows, vocab_size]`."""
        chunks = self._fork_block_tables(list(dict.fromkeys(rows)))
        logits = np.concatenate(
            [
                self._runner.run(model_input).copy()
                for model_input in self._iter_model_inputs(chunks)
            ]
        )
        row_indices = {token_ids: index for index, token_ids in enumerate(chunks)}
        return torch.from_numpy(logits[[row_indices[token_ids] for token_ids in rows]])

    def read_layer_cache(
        self, layer: int, rows: list[TokenSequence], width: int
    ) -> list[torch.Tensor]:
        """Return keys and values, each `[rows, kv_heads, width, head_dim]`, left-padded with 0."""
        padded_rows = []
        for token_ids in rows:
            keys, values = self._runner.cache.layers[layer].read_blocks(
                self._block_tables[token_ids]
            )
            keys_and_values = torch.stack([keys.mT, values])[:, :, : len(token_ids)]
            padded_rows.append(functional.pad(keys_and_values, (0, 0, width - len(token_ids), 0)))
        return list(torch.stack(padded_rows, dim=1))

    def _fork_block_tables(self, rows: list[TokenSequence]) -> dict[TokenSequence, Chunk]:
        """Replace the block tables with those of `rows`, and return each row's uncomputed chunk."""
        chunks, inherited_blocks = {}, set()
        for token_ids in rows:
            parent_table = self._block_tables.get(token_ids[:-1], [])
            start = len(token_ids) - 1 if parent_table else 0
            # The first child inherits the parent's partial block; the others get copies.
            needs_copy = bool(start % BLOCK_SIZE) and parent_table[-1] in inherited_blocks
            shared_blocks = parent_table[:-1] if needs_copy else parent_table
            block_table = self._block_pool.allocate_blocks(
                count_blocks(len(token_ids)) - len(shared_blocks), shared_blocks
            )
            if block_table is None:
                raise MemoryError(
                    f"the KV cache has too few free blocks for {len(rows)} rows: "
                    f"num_blocks={self._block_pool.num_blocks}"
                )
            if needs_copy:
                self._runner.cache.copy_block(parent_table[-1], block_table[-1])
            inherited_blocks.update(parent_table[-1:])
            chunks[token_ids] = Chunk(start, len(token_ids), block_table)
        for block_table in self._block_tables.values():
            self._block_pool.free_blocks(block_table)
        self._block_tables = {
            token_ids: list(chunk.block_table) for token_ids, chunk in chunks.items()
        }
        return chunks

    def _iter_model_inputs(self, chunks: dict[TokenSequence, Chunk]) -> Iterator[ModelInput]:
        config, model_input = self._runner.scheduler_config, ModelInput([], [], [])
        for token_ids, (start, stop, block_table) in chunks.items():
            while start < stop:
                token_budget = config.max_num_batched_tokens - len(model_input.token_ids)
                if not token_budget or len(model_input.chunks) == config.max_num_seqs:
                    yield model_input
                    model_input = ModelInput([], [], [])
                    continue
                end = min(stop, start + token_budget)
                model_input.add_chunk(
                    token_ids[start:end], Chunk(start, end, block_table), int(end == stop)
                )
                start = end
        yield model_input
