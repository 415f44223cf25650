"""The host's physical cores and NUMA nodes, and their assignment to a rank's threads."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from ... import openmp

SYSFS_SYSTEM = Path("/sys/devices/system")


class Core(NamedTuple):
    node: int
    cpus: tuple[int, ...]  # its hardware threads


def parse_cpu_list(text: str) -> list[int]:
    """Parse Linux's list format for CPUs or nodes, such as 0-3,8."""
    if not re.fullmatch(r"(\d{1,4}(-\d{1,4})?(,|$))*", text := "".join(text.split())):
        raise ValueError(f"{text!r} is not a list such as 0-3,8")
    ranges = [[int(end) for end in part.split("-")] for part in text.split(",") if part]
    return [number for bounds in ranges for number in range(bounds[0], bounds[-1] + 1)]


def list_cores() -> list[Core]:
    """Return the cores of the allowed CPUs, sorted by node. Empty if sysfs has no topology."""
    try:
        allowed, cores = openmp.get_allowed_cpus(), set()
        nodes = {
            cpu: int(directory.name.removeprefix("node"))
            for directory in SYSFS_SYSTEM.glob("node/node[0-9]*")
            for cpu in parse_cpu_list((directory / "cpulist").read_text())
        }
        for cpu in allowed:
            siblings = (SYSFS_SYSTEM / f"cpu/cpu{cpu}/topology/thread_siblings_list").read_text()
            cores.add(
                Core(nodes.get(cpu, 0), tuple(c for c in parse_cpu_list(siblings) if c in allowed))
            )
    except (AttributeError, OSError, ValueError):
        return []
    return sorted(cores)


class ThreadAffinity(NamedTuple):
    thread_count: int
    cpus: list[int]  # one per thread; empty if the threads are unbound


def compute_thread_affinity(
    available_cores: list[Core],
    quota: int,
    rank: int,
    local_world_size: int,
    environment: Mapping[str, str],
) -> ThreadAffinity:
    """Assign CPUs to local rank `rank`. `quota` limits the threads of all local ranks together."""
    spec = environment.get("VLLM_CPU_OMP_THREADS_BIND") or "auto"
    try:
        if spec not in ("auto", "nobind", "all"):
            cpu_lists = spec.split("|")
            cpus = (
                list(dict.fromkeys(parse_cpu_list(cpu_lists[rank])))
                if len(cpu_lists) >= local_world_size
                else []
            )
            if not cpus:
                raise ValueError(
                    f"expected {local_world_size} CPU lists separated by |, one per rank"
                )
            if available_cores and (
                disallowed_cpus := set(cpus) - {c for core in available_cores for c in core.cpus}
            ):
                raise ValueError(
                    f"CPU {min(disallowed_cpus)} is not in this process's affinity mask"
                )
            return ThreadAffinity(len(cpus), cpus)
    except ValueError as error:
        raise ValueError(f"VLLM_CPU_OMP_THREADS_BIND is {spec!r}: {error}") from None
    if nodes := environment.get("CPU_VISIBLE_MEMORY_NODES"):
        available_cores = [core for core in available_cores if core.node in parse_cpu_list(nodes)]
        if not available_cores:
            raise ValueError(
                f"CPU_VISIBLE_MEMORY_NODES is {nodes!r}, but those nodes have no allowed CPU"
            )
    rank_cores = available_cores[
        len(available_cores) * rank // local_world_size : len(available_cores)
        * (rank + 1)
        // local_world_size
    ]
    rank_cores = rank_cores[
        : max(1, len(rank_cores) - int(environment.get("VLLM_CPU_NUM_OF_RESERVED_CPU") or 0))
    ]
    requested_threads = environment.get("OMP_NUM_THREADS", "").partition(",")[0]
    thread_count = max(
        1,
        min(
            len(rank_cores) or quota,
            quota // local_world_size,
            int(requested_threads) if requested_threads.isdigit() else quota,
        ),
    )
    # If some cores stay unused, the host is shared and every tenant would bind to the same ones.
    # An OpenMP runtime that binds threads itself would put all ranks on the same first places.
    ranks_overlap = local_world_size > 1 and bool(openmp.get_bound_cpus())
    should_bind = spec == "auto" and (thread_count == len(rank_cores) or ranks_overlap)
    return ThreadAffinity(
        thread_count, [core.cpus[0] for core in rank_cores[:thread_count]] if should_bind else []
    )
