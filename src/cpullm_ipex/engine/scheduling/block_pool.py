"""Reference counts, allocation and prefix caching for the blocks of the KV cache."""

import heapq
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


class BlockPool:
    """A block is referenced by requests, evictable (unreferenced but cached), or empty.

    Empty blocks are allocated lowest index first and before any never-used block, so that the
    cache's resident memory grows only on demand. Evictable blocks are allocated last, in LRU order.
    """

    def __init__(self, num_blocks: int, enable_prefix_caching: bool) -> None:
        self.num_blocks = num_blocks
        self.enable_prefix_caching = enable_prefix_caching
        self._ref_counts: Counter[int] = Counter()
        self._evictable_blocks: OrderedDict[int, None] = OrderedDict()
        self._empty_blocks: list[int] = []  # a heap
        self.high_water_mark = 0  # blocks from this index on were never allocated
        self._hash_to_block: dict[bytes, int] = {}
        self._block_to_hash: dict[int, bytes] = {}

    @property
    def num_free_blocks(self) -> int:
        return self.num_blocks - len(self._ref_counts)

    def reset_prefix_cache(self) -> None:
        """Remove all block hashes, so that later requests reuse nothing computed so far."""
        for block in self._evictable_blocks:
            heapq.heappush(self._empty_blocks, block)
        self._evictable_blocks, self._hash_to_block, self._block_to_hash = OrderedDict(), {}, {}

    def find_cached_prefix(self, hashes: Iterable[bytes]) -> list[int]:
        """Return the blocks of the longest cached prefix of `hashes`."""
        blocks = []
        for block_hash in hashes:
            if block_hash not in self._hash_to_block:
                break
            blocks.append(self._hash_to_block[block_hash])
        return blocks

    def can_allocate(self, count: int, shared_blocks: Sequence[int]) -> bool:
        return (
            count + sum(block in self._evictable_blocks for block in shared_blocks)
            <= self.num_free_blocks
        )

    def allocate_blocks(self, count: int, shared_blocks: Sequence[int] = ()) -> list[int] | None:
        """Reference `shared_blocks` and `count` new blocks. Return None if too few are free."""
        if not self.can_allocate(count, shared_blocks):
            return None
        for block in shared_blocks:
            self._evictable_blocks.pop(block, None)
        blocks = [*shared_blocks, *(self._pop_free_block() for _ in range(count))]
        self._ref_counts.update(blocks)
        return blocks

    def _pop_free_block(self) -> int:
        if self._empty_blocks:
            return heapq.heappop(self._empty_blocks)
        if self.high_water_mark < self.num_blocks:
            self.high_water_mark += 1
            return self.high_water_mark - 1
        block, _ = self._evictable_blocks.popitem(last=False)
        self._uncache_block(block)
        return block

    def cache_full_block(self, block: int, block_hash: bytes) -> None:
        """Register a full block under `block_hash`, so that other requests can share it."""
        if self._hash_to_block.setdefault(block_hash, block) == block:
            self._block_to_hash[block] = block_hash

    def _uncache_block(self, block: int) -> None:
        if block in self._block_to_hash:
            del self._hash_to_block[self._block_to_hash.pop(block)]

    def free_blocks(self, blocks: Sequence[int]) -> None:
        # In reverse, so that a block is evicted before the earlier blocks that it depends on.
        for block in reversed(blocks):
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if self.enable_prefix_caching and block in self._block_to_hash:
                self._evictable_blocks[block] = None
            else:
                self._uncache_block(block)
                heapq.heappush(self._empty_blocks, block)
