"""oneDNN's batch-reduce GEMM, called by address through the copy that libtorch exports."""

import ctypes
from pathlib import Path

import torch

from ..jit.emitter import Emitter
from ..jit.values import Operand, Pointer, Value
from ..runtime import thread_pool
from ..runtime.plan import allocate_float32, check_tensor


def get_float32_address() -> int:
    """Return the address of float32 `at::native::cpublas::brgemm`.

    It generates and caches a kernel for each shape.
    """
    return thread_pool.get_torch_symbol("_ZN2at6native7cpublas6brgemmEllllllbPKfS3_Pfb")


def get_bfloat16_addresses() -> tuple[int, int]:
    """Return the addresses of the bfloat16 brgemm and of the function that frees AMX tiles.

    This brgemm throws on CPUs without AVX-512.
    """
    return (
        thread_pool.get_torch_symbol("_ZN2at6native7cpublas6brgemmEllllllbPKN3c108BFloat16ES5_Pfb"),
        thread_pool.get_torch_symbol("_ZN2at6native7cpublas14brgemm_releaseEb"),
    )


def emit_call(
    e: Emitter,
    function: Value,
    shape: tuple[Operand, Operand, Operand],
    a: tuple[Pointer, Operand],
    b: tuple[Pointer, int],
    c: tuple[Pointer, int],
    accumulate: bool,
) -> None:
    """Emit `c[m, n] (+)= a[m, k] @ b[k, n]` for `shape` (m, n, k).

    Each matrix is (pointer, row stride). A bfloat16 `b` is in VNNI layout: row pairs interleaved.
    """
    is_vnni = int(b[0].dtype == torch.bfloat16)
    e.call(function, *shape, a[1], b[1], c[1], int(accumulate), a[0], b[0], c[0], is_vnni)


def run_gemm(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return `a @ b` from one brgemm call, outside any kernel."""
    (m, k), n = a.shape, b.shape[1]
    check_tensor("a", a, (m, k))
    check_tensor("b", b, (k, n))
    c = allocate_float32(m, n)
    function = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 11)(get_float32_address())
    function(m, n, k, k, n, n, 0, a.data_ptr(), b.data_ptr(), c.data_ptr(), 0)
    return c


def list_dumped_kernels(directory: Path) -> list[Path]:
    """List the brgemm kernels that oneDNN wrote to `directory` under ONEDNN_JIT_DUMP=1.

    Without a JIT kernel torch silently uses an ordinary GEMM, so a correct result is no evidence.
    """
    return list(directory.glob("dnnl_dump_*brgemm*"))
