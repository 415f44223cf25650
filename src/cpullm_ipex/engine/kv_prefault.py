"""Fault in the KV cache's next pages while the engine is idle.

With prefix caching, each request gets new memory until the cache is full. On a virtual machine that
returns free pages to its host, faulting in one megabyte can take milliseconds.
"""

from ..attention.kv_cache import KVCache
from .scheduling.scheduler import Scheduler

MAX_PREFAULT_BYTES = 256 << 20
SLICE_BYTES = 2 << 20  # one huge page; a new request waits for at most one slice


class KVCachePrefaulter:
    """Prefault up to the largest growth between idle periods, or `MAX_PREFAULT_BYTES`.

    The prefaulted range never extends past the end of the cache.
    """

    def __init__(self, scheduler: Scheduler, cache: KVCache) -> None:
        self._scheduler, self._cache = scheduler, cache
        self._used_bytes = self._max_growth_bytes = self._prefaulted_bytes = 0

    def prefault_next_slice(self) -> bool:
        """Prefault up to `SLICE_BYTES` more. Return False if there was nothing to prefault."""
        pool, block_bytes = self._scheduler.block_pool, self._cache.block_bytes
        used_bytes = pool.high_water_mark * block_bytes
        growth_bytes, self._used_bytes = used_bytes - self._used_bytes, used_bytes
        self._max_growth_bytes = min(max(self._max_growth_bytes, growth_bytes), MAX_PREFAULT_BYTES)
        start = max(self._prefaulted_bytes, used_bytes)
        stop = min(used_bytes + self._max_growth_bytes, pool.num_blocks * block_bytes)
        if start >= stop or not pool.enable_prefix_caching:
            return False
        self._prefaulted_bytes = min(start + SLICE_BYTES, stop)
        self._cache.prefault_pages(start, self._prefaulted_bytes)
        return True
