"""Attention metadata of a ragged batch: slot mapping, block tables and kernel tasks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from ..ops.runtime.bounds import check_indices
from ..ops.runtime.plan import RowCount

BLOCK_SIZE = 32  # tokens in a block
KV_TILE_SIZE = 256  # keys scored at a time
TILE_ROWS = 96  # query heads times tokens in a prefill tile
MAX_DECODE_TOKENS = 8  # a chunk this short runs token by token on the decode kernel
MAX_SPLITS = 16  # tasks over the context of one decode token


class Chunk(NamedTuple):
    """The tokens of one sequence in a step: positions `start` up to `stop`."""

    start: int
    stop: int
    block_table: Sequence[int]


class _IndexTable:
    """A fixed-capacity table of integers that kernels read, and its current row count."""

    def __init__(self, capacity: int, *columns: int) -> None:
        self.row_count = RowCount(capacity)
        self.row_count.value = 0
        self.tensor = torch.empty(capacity, *columns, dtype=torch.int64, device="cpu")
        self._array = self.tensor.numpy()

    def set_rows(self, rows: Sequence[object]) -> None:
        self.row_count.value = len(rows)
        if rows:
            self._array[: len(rows)] = rows


class AttentionMetadata:
    """Fixed-capacity tables that are refilled for each step and shared by all layers."""

    def __init__(
        self,
        max_tokens: int,
        max_chunks: int,
        num_blocks: int,
        max_model_len: int,
        queries_per_kv: int,
    ) -> None:
        self.num_blocks = num_blocks
        self.queries_per_kv = queries_per_kv  # query heads that share a KV head
        self.chunks: Sequence[Chunk] = ()
        self.kv_lens: Sequence[int] = ()
        self._slots = _IndexTable(max_tokens)
        self.slot_mapping, self.row_count = self._slots.tensor, self._slots.row_count
        self.block_tables = _IndexTable(max_chunks * count_blocks(max_model_len))
        # A task is (first row, its position, offset into `block_tables`), followed by (split index,
        # split count) for a decode token or (token count, kv_len or 0) for a prefill tile.
        self.splits = _IndexTable(min(max_tokens, MAX_DECODE_TOKENS * max_chunks) * MAX_SPLITS, 5)
        self.tiles = _IndexTable(max_tokens, 5)

    def set_chunks(self, chunks: Sequence[Chunk], kv_lens: Sequence[int] = ()) -> None:
        """Fill the tables for `chunks`.

        Attention is causal, unless `kv_lens` gives the number of keys that every row of each chunk
        attends to.
        """
        slots: list[int] = []
        blocks: list[int] = []
        splits, tiles = [], []
        for (start, stop, block_table), kv_len in zip(
            chunks, kv_lens or [0] * len(chunks), strict=True
        ):
            if not (0 <= start <= stop <= len(block_table) * BLOCK_SIZE and 0 <= kv_len <= stop):
                raise ValueError(
                    f"positions {start} to {stop} with kv_len={kv_len} are out of range "
                    f"for a block table of {len(block_table)} blocks"
                )
            row_offset = len(slots) - start
            if stop - start <= MAX_DECODE_TOKENS and not kv_len:
                for position in range(start, stop):
                    split_count = min(position // KV_TILE_SIZE + 1, MAX_SPLITS)
                    splits += [
                        (row_offset + position, position, len(blocks), i, split_count)
                        for i in range(split_count)
                    ]
            else:
                tile_token_count = get_tile_token_count(self.queries_per_kv)
                for position in range(start, stop, tile_token_count):
                    tiles.append(
                        (
                            row_offset + position,
                            position,
                            len(blocks),
                            min(tile_token_count, stop - position),
                            kv_len,
                        )
                    )
            slots += [
                block_table[position // BLOCK_SIZE] * BLOCK_SIZE + position % BLOCK_SIZE
                for position in range(start, stop)
            ]
            blocks += block_table[: count_blocks(stop)]
        check_indices("block", blocks, self.num_blocks)
        self._slots.set_rows(slots)
        self.block_tables.set_rows(blocks)
        self.splits.set_rows(splits)
        self.tiles.set_rows(tiles)
        self.chunks, self.kv_lens = chunks, kv_lens


def count_blocks(token_count: int) -> int:
    return -(-token_count // BLOCK_SIZE)


def get_tile_token_count(queries_per_kv: int) -> int:
    return max(1, TILE_ROWS // queries_per_kv)
