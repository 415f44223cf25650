"""The OpenMP runtime that torch calls, and the CPUs on which it places threads.

Under OMP_PROC_BIND, OMP_PLACES, GOMP_CPU_AFFINITY or KMP_AFFINITY, the runtime pins the thread that
initializes it to the first place. That thread's affinity mask then no longer describes the process.

This module does not import torch.
"""

import contextlib
import ctypes
import os
import sys
from collections.abc import Iterator
from pathlib import Path

PROC_BIND_FALSE, PROC_BIND_PRIMARY = 0, 2  # values of omp_proc_bind_t


def find_symbol(name: str) -> "ctypes._NamedFuncPointer | None":
    """Resolve `name` in the dynamic linker's order for libtorch_cpu's own calls.

    The global scope, which holds LD_PRELOAD, precedes libtorch_cpu and its dependencies.
    """
    if sys.platform != "linux":
        return None
    if function := getattr(ctypes.CDLL(None), name, None):
        return function
    if torch_path := getattr(sys.modules.get("torch"), "__file__", None):
        return getattr(ctypes.CDLL(Path(torch_path).parent / "lib/libtorch_cpu.so"), name, None)
    return None


def _call_runtime(name: str, *arguments: object) -> int:
    """Call an OpenMP function. Return 0 if no runtime is loaded."""
    function = find_symbol(name)
    return function(*arguments) if function else 0


def initialize_preloaded_runtime() -> None:
    """Let a runtime in LD_PRELOAD read the affinity mask before `import torch` narrows it.

    torch's bundled libgomp is loaded even then, and applies OMP_PROC_BIND to the importing thread.
    """
    if "torch" not in sys.modules:
        _call_runtime("omp_get_num_procs")


def get_bound_cpus() -> set[int]:
    """Return the CPUs of the places that a team is bound to, or an empty set if it is unbound."""
    if (policy := _call_runtime("omp_get_proc_bind")) == PROC_BIND_FALSE:
        return set()
    places = range(_call_runtime("omp_get_num_places"))
    cpus: set[int] = set()
    for place in places[:1] if policy == PROC_BIND_PRIMARY else places:
        cpu_ids = (ctypes.c_int * _call_runtime("omp_get_place_num_procs", place))()
        _call_runtime("omp_get_place_proc_ids", place, cpu_ids)
        cpus.update(cpu_ids)
    return cpus


def get_allowed_cpus() -> set[int]:
    """Return the CPUs that a team can run on: its places if bound, else the affinity mask."""
    return get_bound_cpus() or set(os.sched_getaffinity(0))


@contextlib.contextmanager
def unpin_thread() -> Iterator[None]:
    """Widen this thread's affinity mask to all places, for a child process to inherit."""
    if not (cpus := get_bound_cpus()):
        yield
        return
    pinned_cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, pinned_cpus)
