"""The backend probe's correctness check for attention."""

import functools
from pathlib import Path

import torch

from ..ops.dispatch import checks
from ..ops.gemm import brgemm
from ..ops.runtime.plan import Plan
from .kv_cache import KVCache, write_cache
from .metadata import AttentionMetadata, Chunk
from .paged import BF16_BRGEMM, AttentionParams, paged_attention


def check_attention(backend: str, dtype: torch.dtype) -> float:
    if backend.startswith("brgemm"):
        brgemm.run_gemm(torch.ones(5, 64), torch.ones(64, 5))
        if not brgemm.list_dumped_kernels(Path.cwd()):
            raise RuntimeError("oneDNN has no JIT kernel for brgemm on this instruction set")

    def build_ops(kv_dtype: torch.dtype, plan: Plan) -> torch.Tensor:
        # Two prefills, and a decode token whose context takes two splits.
        chunks = [Chunk(0, 5, [0]), Chunk(0, 299, range(1, 11)), Chunk(299, 300, range(1, 11))]
        metadata = AttentionMetadata(305, 3, 11, 300, queries_per_kv=3)
        cache = KVCache(11, 1, 2, 64, kv_dtype).layers[0]
        metadata.set_chunks(chunks)
        (query, out), (key, value) = torch.randn(2, 305, 6, 64), torch.randn(2, 305, 2, 64)
        write_cache(plan, key, value, cache, metadata)
        paged_attention(plan, query, cache, metadata, AttentionParams(0.125), out)
        return out

    float_tolerance = torch.finfo(dtype).eps if backend == BF16_BRGEMM else 1e-4
    return sum(
        checks.compare_backends(
            "attention", backend, functools.partial(build_ops, kv_dtype), tolerance=tolerance
        )
        for kv_dtype, tolerance in (
            (dtype, float_tolerance),
            (torch.int8, 2e-3),
        )  # a tie may round either way
    )
