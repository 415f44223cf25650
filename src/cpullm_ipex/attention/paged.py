"""The paged attention op, on the generated kernels or an eager backend."""

import math
from dataclasses import dataclass

import torch

from ..ops.eager_registry import get_eager_backend
from ..ops.gemm import bf16, brgemm
from ..ops.runtime.plan import FLOAT_DTYPES, Plan, check_tensor
from . import softmax
from .decode import merge_splits_kernel, split_kv_decode_kernel
from .kv_cache import KERNEL_BACKENDS, LayerCache
from .metadata import BLOCK_SIZE, AttentionMetadata, count_blocks
from .prefill import prefill_kernel

BF16_BRGEMM = "brgemm-bfloat16"  # the backend whose prefill multiplies in bfloat16
MAX_KERNEL_HEAD_DIM = 512  # scratch is on the stack; larger heads run on torch


@dataclass(frozen=True)
class AttentionParams:
    """The parameters that turn one layer's query-key dot products into attention weights."""

    scale: float
    window: int | None = None  # keys that a query attends to, including the one at its position
    softcap: float | None = None
    sinks: torch.Tensor | None = None  # [num_heads]

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"sliding_window must be at least 1, not {self.window}")
        if self.softcap is not None and not 0 < self.softcap < math.inf:
            raise ValueError(f"softcap must be a positive number, not {self.softcap}")


def paged_attention(
    plan: Plan,
    query: torch.Tensor,
    cache: LayerCache,
    metadata: AttentionMetadata,
    params: AttentionParams,
    out: torch.Tensor,
) -> None:
    """Add attention to `plan`. `query` and `out` are `[capacity, num_heads, head_dim]`.

    The keys and values of the current step must be in `cache` when it runs.
    """
    cache.check_metadata(metadata)
    num_heads, head_dim = cache.num_kv_heads * metadata.queries_per_kv, cache.head_dim
    for name, tensor in (("query", query), ("the output of attention", out)):
        check_tensor(name, tensor, (metadata.row_count.capacity, num_heads, head_dim))
    check_tensor("sinks", params.sinks, (num_heads,), FLOAT_DTYPES)

    backend = plan.backends["attention"]
    if backend not in KERNEL_BACKENDS or head_dim > MAX_KERNEL_HEAD_DIM:
        plan.add_torch_call(lambda: _run_eager(backend, query, cache, metadata, params, out))
        return
    uses_bfloat16 = backend == BF16_BRGEMM and cache.keys.dtype == torch.bfloat16
    uses_bfloat16 &= head_dim % bf16.K_MULTIPLE == 0
    brgemm_addresses: tuple[int | None, int | None] = (None, None)
    if backend != "jit":
        brgemm_addresses = (
            brgemm.get_bfloat16_addresses()
            if uses_bfloat16
            else (brgemm.get_float32_address(), None)
        )
    inputs = (query, cache.keys, cache.values, metadata.block_tables.tensor)
    scalars = (cache.num_kv_heads, cache.keys.stride(0), float(params.scale))
    window_and_softcap = (
        min(params.window or 1 << 40, 1 << 40),
        params.softcap and float(params.softcap),
    )
    tiles, splits = ((table.tensor, table.row_count) for table in (metadata.tiles, metadata.splits))
    states = plan.get_workspace(
        "states", splits[1].capacity * num_heads * softmax.get_state_size(head_dim)
    )
    plan.add_kernel(
        "attention",
        prefill_kernel,
        *inputs,
        *tiles,
        *scalars,
        *window_and_softcap,
        params.sinks,
        out,
        *brgemm_addresses,
        head_dim=head_dim,
        queries_per_kv=metadata.queries_per_kv,
        barrier=False,
    )
    plan.add_kernel(
        "attention",
        split_kv_decode_kernel,
        *inputs,
        *splits,
        *scalars,
        *window_and_softcap,
        states,
        head_dim=head_dim,
        queries_per_kv=metadata.queries_per_kv,
    )
    plan.add_kernel(
        "attention",
        merge_splits_kernel,
        states,
        *splits,
        num_heads,
        params.sinks,
        out,
        serial_row_count=splits[1],
        head_dim=head_dim,
    )


def _run_eager(
    backend: str,
    query: torch.Tensor,
    cache: LayerCache,
    metadata: AttentionMetadata,
    params: AttentionParams,
    out: torch.Tensor,
) -> None:
    row = 0
    for index, (start, stop, block_table) in enumerate(metadata.chunks):
        if start == stop:
            continue
        kv_len = metadata.kv_lens[index] if metadata.kv_lens else 0
        keys, values = cache.read_blocks(list(block_table[: count_blocks(kv_len or stop)]))
        rows = slice(row, row + stop - start)
        out[rows] = get_eager_backend(backend).attention(
            query[rows],
            keys,
            values,
            start=start,
            kv_len=kv_len,
            block_size=BLOCK_SIZE,
            scale=params.scale,
            window=params.window,
            softcap=params.softcap,
            sinks=params.sinks,
        )
        row = rows.stop
