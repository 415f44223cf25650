"""The instruction set, cores and memory available to this process."""

import contextlib
import ctypes
import functools
import os
import platform
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import psutil
from llvmlite import binding

from ... import openmp
from . import topology

CGROUP, PROCESS_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
# Above memory.high, the kernel throttles the cgroup and reclaims its pages.
MEMORY_LIMIT_FILES = ("memory.max", "memory.high", "memory.limit_in_bytes")
AT_HWCAP = 16  # the auxiliary vector's entry for CPU features
ARM_HWCAP_BITS = {"neon": 1, "dotprod": 20}  # HWCAP_ASIMD and HWCAP_ASIMDDP


@dataclass(frozen=True)
class Isa:
    """A compilation target. Kernels shape their register tiles from `lanes` and `registers`."""

    name: str
    machine: str
    cpu: str  # LLVM's name for the baseline
    features: tuple[str, ...]
    lanes: int  # float32 values in a register
    registers: int


_AVX2 = ("avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_AVX512_BF16 = (*_AVX512, "avx512vnni", "avx512bf16")
ISAS = {  # narrowest first
    isa.name: isa
    for isa in (
        Isa("neon", "aarch64", "generic", ("neon",), lanes=4, registers=32),
        Isa("neon_dot", "aarch64", "generic", ("neon", "dotprod"), lanes=4, registers=32),
        Isa("avx2", "x86_64", "x86-64-v3", _AVX2, lanes=8, registers=16),
        Isa("avx_vnni", "x86_64", "x86-64-v3", (*_AVX2, "avxvnni"), lanes=8, registers=16),
        Isa("avx512", "x86_64", "x86-64-v4", _AVX512, lanes=16, registers=32),
        Isa("avx512_vnni", "x86_64", "x86-64-v4", (*_AVX512, "avx512vnni"), lanes=16, registers=32),
        Isa("avx512_bf16", "x86_64", "x86-64-v4", _AVX512_BF16, lanes=16, registers=32),  # AMX too
    )
}


def _read_hwcap() -> int:
    return ctypes.CDLL(None).getauxval(ctypes.c_ulong(AT_HWCAP))


def _detect_cpu_features() -> Mapping[str, bool]:
    """Return the host's features by LLVM name. On Arm Linux, LLVM's own list omits dotprod."""
    if platform.machine() != "aarch64":
        return binding.get_host_cpu_features()
    hwcap = _read_hwcap()
    return {name: bool(hwcap >> bit & 1) for name, bit in ARM_HWCAP_BITS.items()}


@functools.cache
def get_isa() -> Isa | None:
    """Return the widest ISA that the CPU has and `CPULLM_MAX_ISA` allows, or None if none."""
    names = ["none", *ISAS]
    cap = os.environ.get("CPULLM_MAX_ISA", "").lower() or names[-1]
    if cap not in names:
        raise ValueError(f"CPULLM_MAX_ISA is {cap!r}; choose one of {', '.join(names)}")
    if sys.platform != "linux":
        return None
    cpu_features = _detect_cpu_features()
    for name in reversed(names[1 : names.index(cap) + 1]):
        target = ISAS[name]
        if target.machine == platform.machine() and all(map(cpu_features.get, target.features)):
            return target
    return None


def get_cpu_name() -> str:
    return binding.get_host_cpu_name()


def _list_cgroups(controller: str) -> list[Path]:
    """Return this process's v2 and v1 cgroups and their ancestors. Any may set a limit."""
    # In a container, the roots are the container's cgroups.
    directories = [CGROUP, CGROUP / controller]
    with contextlib.suppress(OSError):
        for line in PROCESS_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative_path, root = Path(path.lstrip("/")), directories[bool(controllers)]
                directories += [
                    root / ancestor for ancestor in (relative_path, *relative_path.parents)
                ]
    return directories


def _read_integers(directory: Path, *names: str) -> list[int]:
    """Return the integers in the files `names`, or [] if one is absent or sets no limit."""
    try:
        numbers = [int(word) for name in names for word in (directory / name).read_text().split()]
    except (OSError, ValueError):  # cgroup v2 writes "no limit" as "max"
        return []
    return numbers if min(numbers, default=0) >= 0 else []  # and v1 as -1


@functools.cache
def get_core_limit() -> tuple[int, str]:
    """Return the number of usable physical cores, and a description of what limits it."""
    limits = [(psutil.cpu_count(logical=False) or os.cpu_count() or 1, "the host")]
    with contextlib.suppress(AttributeError, OSError):
        limits.append(
            (len(topology.list_cores() or openmp.get_allowed_cpus()), "the affinity mask")
        )
    for directory in _list_cgroups("cpu"):
        v1_files = ("cpu.cfs_quota_us", "cpu.cfs_period_us")
        if quota := _read_integers(directory, "cpu.max") or _read_integers(directory, *v1_files):
            limits.append((max(1, quota[0] // quota[1]), "the cgroup's CPU quota"))
    return min(limits, key=lambda limit: limit[0])


def get_usable_core_count() -> int:
    return get_core_limit()[0]


def trim_heap() -> None:
    """Return free heap pages to the OS. glibc retains the gaps between long-lived tensors."""
    with contextlib.suppress(AttributeError, TypeError):  # other C libraries
        ctypes.CDLL(None).malloc_trim(0)


def get_available_memory() -> int:
    """Return the bytes that this process can still allocate, within its cgroups' limits."""
    available = psutil.virtual_memory().available
    for directory in _list_cgroups("memory"):
        if limits := [
            limit for name in MEMORY_LIMIT_FILES for limit in _read_integers(directory, name)
        ]:
            used_bytes = [psutil.Process().memory_info().rss]
            # Includes other processes, but not the page cache.
            with contextlib.suppress(OSError):
                stat = dict(map(str.split, (directory / "memory.stat").read_text().splitlines()))
                used_bytes.append(int(stat.get("anon") or stat.get("total_rss") or 0))
            available = min(available, min(limits) - max(used_bytes))
    return max(available, 0)
