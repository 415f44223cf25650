"""The paged KV cache: its layout, its memory, and the op that writes to it."""

import contextlib
import mmap
from collections.abc import Callable
from typing import Any

import torch

from ..ops.jit.emitter import Emitter
from ..ops.jit.values import I32, Pointer, Value
from ..ops.runtime.plan import FLOAT_DTYPES, Plan, check_tensor
from .metadata import BLOCK_SIZE, AttentionMetadata

# Attention backends that run as generated code. They differ only in the GEMM that prefill uses.
KERNEL_BACKENDS = ("jit", "brgemm", "brgemm-bfloat16")


def get_stored_dim(head_dim: Any, dtype: torch.dtype) -> Any:
    """Return `head_dim` plus the bytes of an int8 scale. It may be an int or a kernel `Value`."""
    return head_dim + 4 if dtype == torch.int8 else head_dim


def get_key_scales(page: Pointer, head_dim: Value | int) -> Pointer:
    return (page + head_dim * BLOCK_SIZE).view(torch.float32)


def get_value_scale(page: Pointer, head_dim: Value | int, token: Value) -> Pointer:
    return (page + token * (head_dim + 4) + head_dim).view(torch.float32)


class LayerCache:
    """One layer's blocks. Keys are stored transposed, so that scores need no horizontal sum.

    An int8 cache has a float32 scale for each token and head, in 4 extra bytes of `head_dim`. A
    page of keys ends with its 32 scales, and each row of values ends with its scale.
    """

    def __init__(self, keys: torch.Tensor, values: torch.Tensor) -> None:
        if keys.ndim != 4 or 0 in keys.shape or keys.shape[2] <= get_stored_dim(0, keys.dtype):
            raise ValueError(f"key_cache must be [blocks, kv_heads, head_dim, {BLOCK_SIZE}]")
        self.keys, self.values = keys, values
        self.num_blocks, self.num_kv_heads, stored_dim, _ = keys.shape
        self.head_dim = stored_dim - get_stored_dim(0, keys.dtype)
        check_tensor(
            "a key block",
            keys[0],
            (self.num_kv_heads, stored_dim, BLOCK_SIZE),
            (*FLOAT_DTYPES, torch.int8),
        )
        if values.shape[:1] != keys.shape[:1] or values.stride(0) != keys.stride(0):
            raise ValueError("key_cache and value_cache must have the same blocks and stride")
        shape = (self.num_kv_heads, BLOCK_SIZE, stored_dim)
        check_tensor("a value block", values[0], shape, (keys.dtype,))

    def read_blocks(self, blocks: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        """Return float32 copies of the keys and values in `blocks`.

        Their shapes are `[num_kv_heads, head_dim, tokens]` and `[num_kv_heads, tokens, head_dim]`.
        """
        head_dim, block_ids = self.head_dim, torch.tensor(blocks)
        # Index_select may copy every block.
        keys, values = self.keys[block_ids], self.values[block_ids]
        if keys.dtype == torch.int8:
            keys = (
                keys[:, :, :head_dim]
                * keys[:, :, head_dim:].flatten(2).view(torch.float32)[:, :, None]
            )
            values = values[..., :head_dim] * values[..., head_dim:].contiguous().view(
                torch.float32
            )
        keys, values = keys.permute(1, 2, 0, 3).flatten(2), values.transpose(0, 1).flatten(1, 2)
        return keys.float(), values.float()

    def write_slots(
        self, slot_mapping: torch.Tensor, key: torch.Tensor, value: torch.Tensor
    ) -> None:
        blocks, offsets, head_dim = (
            slot_mapping // BLOCK_SIZE,
            slot_mapping % BLOCK_SIZE,
            self.head_dim,
        )
        if self.keys.dtype == torch.int8:
            scales = [x.abs().amax(-1, keepdim=True) * (1 / 127) for x in (key, value)]
            key, value = (
                (x / s).nan_to_num().round() for x, s in zip((key, value), scales, strict=True)
            )
            stored_scales = self.keys[:, :, head_dim:].flatten(2).view(torch.float32)
            stored_scales[blocks, :, offsets] = scales[0][..., 0]
            self.values[blocks, :, offsets, head_dim:] = scales[1].view(torch.int8)
        self.keys[blocks, :, :head_dim, offsets] = key.to(self.keys.dtype)
        self.values[blocks, :, offsets, :head_dim] = value.to(self.keys.dtype)

    def check_metadata(self, metadata: AttentionMetadata) -> None:
        if metadata.num_blocks > self.num_blocks:
            raise ValueError(
                f"num_blocks={metadata.num_blocks} exceeds cache size {self.num_blocks}"
            )


class KVCache:
    """Blocks for all layers. The operating system allocates a page on its first write."""

    def __init__(
        self, num_blocks: int, num_layers: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> None:
        self.block_bytes = self.compute_block_bytes(num_layers, num_kv_heads, head_dim, dtype)
        self._memory = mmap.mmap(-1, num_blocks * self.block_bytes, access=mmap.ACCESS_COPY)
        self._madvise("MADV_HUGEPAGE")
        # Block-major: the block pool prefers low block ids, so used memory is one dense range.
        storage = torch.frombuffer(self._memory, dtype=dtype)
        blocks = storage.view(num_blocks, num_layers, 2, num_kv_heads, -1)
        self.layers = [
            LayerCache(
                blocks[:, layer, 0].unflatten(-1, (-1, BLOCK_SIZE)),
                blocks[:, layer, 1].unflatten(-1, (BLOCK_SIZE, -1)),
            )
            for layer in range(num_layers)
        ]

    @staticmethod
    def compute_block_bytes(
        num_layers: int, num_kv_heads: int, head_dim: int, dtype: torch.dtype
    ) -> int:
        return (
            num_layers
            * 2
            * num_kv_heads
            * get_stored_dim(head_dim, dtype)
            * BLOCK_SIZE
            * dtype.itemsize
        )

    def copy_block(self, source: int, target: int) -> None:
        size = self.block_bytes
        self._memory.move(target * size, source * size, size)

    def prefault_pages(self, start: int, stop: int) -> None:
        """Fault in bytes `start` to `stop`. Their contents become undefined."""
        torch.frombuffer(self._memory, dtype=torch.uint8)[start : stop : mmap.PAGESIZE] = 0

    def enable_first_touch_placement(self) -> None:
        """Disable huge pages, so that each head's pages go to the NUMA node of their writer."""
        self._madvise("MADV_NOHUGEPAGE")

    def release_memory(self, keep_bytes: int) -> None:
        """Return the memory to the operating system. All contents become undefined.

        The first `keep_bytes` are reclaimed only under memory pressure. On a virtual machine that
        returns free pages to its host, a megabyte can take milliseconds to fault in again.
        """
        keep_bytes = min(keep_bytes - keep_bytes % mmap.PAGESIZE, len(self._memory))
        self._madvise("MADV_FREE", 0, keep_bytes)
        if keep_bytes < len(self._memory):
            self._madvise("MADV_DONTNEED", keep_bytes)

    def _madvise(self, advice: str, *byte_range: int) -> None:
        with contextlib.suppress(AttributeError, OSError):  # not every system supports it
            self._memory.madvise(getattr(mmap, advice), *byte_range)


def write_cache(
    plan: Plan,
    key: torch.Tensor,
    value: torch.Tensor,
    cache: LayerCache,
    metadata: AttentionMetadata,
) -> None:
    """Store `key` and `value`, each `[capacity, num_kv_heads, head_dim]`, in their slots."""
    cache.check_metadata(metadata)
    for name, tensor in (("key", key), ("value", value)):
        check_tensor(
            name, tensor, (metadata.row_count.capacity, cache.num_kv_heads, cache.head_dim)
        )
    if plan.backends["attention"] in KERNEL_BACKENDS:
        plan.add_kernel(
            "attention",
            reshape_and_cache_kernel,
            key,
            value,
            cache.keys,
            cache.values,
            metadata.slot_mapping,
            metadata.row_count,
            cache.num_kv_heads,
            cache.head_dim,
            cache.keys.stride(0),
        )
        return

    row_count = metadata.row_count
    plan.add_torch_call(
        lambda: cache.write_slots(
            *(x[: row_count.value] for x in (metadata.slot_mapping, key, value))
        )
    )


def reshape_and_cache_kernel(
    e: Emitter,
    key: Pointer,
    value: Pointer,
    keys: Pointer,
    values: Pointer,
    slot_mapping: Pointer,
    row_count: Value,
    num_kv_heads: Value,
    head_dim: Value,
    block_stride: Value,
) -> None:
    stored_dim = get_stored_dim(head_dim, keys.dtype)

    def build_encoder(source: Pointer, scale: Pointer) -> Callable[[Value], Value]:
        if keys.dtype != torch.int8:
            return lambda x: x
        abs_max = e.variable(0.0)
        for i, lanes in e.vectorized_range(head_dim):
            abs_max.value = abs_max.value.max(
                e.call_math("fabs", (source + i).load(lanes)).reduce(Value.max)
            )
        # A NaN or an infinity propagates to the scale, and from there to the scores.
        scale.store(
            abs_max.value * (1 / 127)
            + e.reduce_sum(head_dim, lambda i, n: (source + i).load(n) * 0.0)
        )
        inverse_scale = (abs_max.value > 1e-35).select(127.0 / abs_max.value, 0.0)
        return lambda x: e.constant(-127.0).max(e.call_math("rint", x * inverse_scale)).to(I32)

    def locate_token(index: Value) -> tuple[Value, Value, Value]:
        """Return the head, the row and the page offset of work item `index`."""
        head, row = index // row_count, index % row_count
        return (
            head,
            row,
            slot_mapping[row] // BLOCK_SIZE * block_stride + head * stored_dim * BLOCK_SIZE,
        )

    # Partition by head, even for one row: a page is allocated on the NUMA node that writes it
    # first, and the keys of adjacent tokens share cache lines.
    for index in e.parallel_for_static(num_kv_heads * row_count):
        head, row, page = locate_token(index)
        *_, next_page = locate_token((index + 1).min(num_kv_heads * row_count - 1))
        offset, source = slot_mapping[row] % BLOCK_SIZE, (row * num_kv_heads + head) * head_dim
        encode = build_encoder(key + source, get_key_scales(keys + page, head_dim) + offset)
        for i in e.range(0, head_dim):
            e.prefetch(keys + next_page + i * BLOCK_SIZE)
            keys[page + i * BLOCK_SIZE + offset] = encode(key[source + i])
        encode = build_encoder(value + source, get_value_scale(values + page, head_dim, offset))
        for i, lanes in e.vectorized_range(head_dim):
            (values + page + offset * stored_dim + i).store(
                encode((value + source + i).load(lanes))
            )
