"""The candidate backends of every op, and the selection among them for this host."""

import functools
import platform

import torch

from .attention.checks import check_attention
from .attention.paged import BF16_BRGEMM
from .ops.dispatch import backends, checks
from .ops.dispatch.probe import Candidate
from .ops.gemm import bf16

_TORCH_LINEARS = ("torch", "torch-float32")
CANDIDATES = [  # for each op, the preferred one first
    *(
        Candidate("linear_few_rows", backend, checks.check_few_rows)
        for backend in ("jit", *_TORCH_LINEARS)
    ),
    Candidate("linear_many_rows", "jit", checks.check_many_rows),
    *(
        Candidate("linear_many_rows", backend, checks.check_many_rows, checks.supports_bf16_gemm)
        for backend in bf16.FORMATS
    ),
    *(Candidate("linear_many_rows", backend, checks.check_many_rows) for backend in _TORCH_LINEARS),
    Candidate("linear_many_rows", "ipex", checks.check_many_rows),
    Candidate("quantized", "jit", checks.check_quantized),
    *(
        Candidate("quantized", backend, checks.check_torch_layout)
        for backend in ("torch", "torch-int4")
    ),
    Candidate("experts", "jit", checks.check_experts),
    Candidate("elementwise", "jit", checks.check_elementwise),
    Candidate("norm", "jit", checks.check_norm),
    Candidate("norm", "ipex", checks.check_norm),
    Candidate("rope", "jit", checks.check_rope),
    Candidate("rope", "ipex", checks.check_rope),
    Candidate("gather", "jit", checks.check_gather),
    Candidate("attention", BF16_BRGEMM, check_attention, checks.supports_bf16_gemm),
    Candidate("attention", "brgemm", check_attention, lambda dtype: platform.machine() == "x86_64"),
    Candidate("attention", "jit", check_attention, is_fallback=True),
    Candidate("attention", "ipex", check_attention),
]


@functools.cache
def get_backends(dtype: torch.dtype, backend: backends.BackendOption) -> backends.BackendTable:
    """Return the selection for weights and a KV cache of `dtype`."""
    return backends.select_backends(CANDIDATES, dtype, backend)
