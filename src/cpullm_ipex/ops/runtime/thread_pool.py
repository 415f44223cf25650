"""Run command buffers on torch's OpenMP threads, so that two thread pools never compete."""

import ctypes
import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import torch
from llvmlite import ir

from ... import openmp
from ..hardware import host
from ..jit import compiler
from ..jit.emitter import CACHE_LINE, Emitter
from ..jit.values import I32, Pointer, Value, Variable
from . import heartbeat
from .command_buffer import (
    ARGUMENT_COUNT,
    BARRIER,
    HEADER_WORDS,
    KERNEL,
    OP_ID,
    PREFETCH,
    SERIAL_ROW_COUNT,
)

LINE_WORDS = CACHE_LINE // 8
MASK_WORDS = 128  # the size of a CPU affinity mask
SPINS_PER_CORE_CHECK = 500  # about 10 microseconds; a longer wait suggests a shared core
SPINS_BEFORE_YIELD = 500_000  # longer than the OS leaves a runnable thread waiting
PREFETCH_STEP_BYTES = 1024  # per weight stream, between two polls of a barrier
MAX_PREFETCH_BYTES = 256 << 10  # per thread and GEMM; the data must stay in L2

_is_forked = False
# One row per thread with its CPU and that CPU's mask, then a row with the union of the masks.
_affinity_table: Any = None


def _mark_forked() -> None:
    global _is_forked
    _is_forked = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_mark_forked)


def set_thread_cpus(cpus: Sequence[int]) -> None:
    """Bind thread `i` of every later parallel region to `cpus[i]`."""
    global _affinity_table
    _affinity_table = ((ctypes.c_uint64 * (1 + MASK_WORDS)) * (len(cpus) + 1))()
    for affinity_row, cpu in zip(_affinity_table, cpus, strict=False):
        affinity_row[0] = cpu
        for mask in (affinity_row, _affinity_table[-1]):
            mask[1 + cpu // 64] |= 1 << cpu % 64


def get_thread_count() -> int:
    """Return torch's thread count, capped at the usable cores.

    Return 1 in a forked child, because OpenMP's team does not survive a fork.
    """
    max_threads = len(_affinity_table) - 1 if _affinity_table else host.get_usable_core_count()
    return 1 if _is_forked else min(torch.get_num_threads(), max_threads)


@functools.cache
def get_torch_symbol(name: str) -> int:
    """Return the address that libtorch's own calls to the function `name` resolve to."""
    if (function := openmp.find_symbol(name)) is None:
        raise RuntimeError(f"neither libtorch_cpu nor its dependencies export {name}")
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def interpreter_kernel(
    e: Emitter,
    commands: Value,
    launch_count: Value,
    counters: Value,
    claim_stride: Value,
    get_thread_num: Value,
    get_num_threads: Value,
    get_cpu: Value,
    sched_yield: Value,
    set_affinity: Value,
    heartbeat_address: Value,
    affinity_address: Value,
) -> None:
    """Execute the launches of a `CommandBuffer`. Every thread of the team runs this kernel."""
    thread_index, thread_count = e.call(get_thread_num), e.call(get_num_threads)
    arrivals, heartbeat_words = (
        e.pointer(address, torch.int64) for address in (counters, heartbeat_address)
    )
    # Each thread's CPU id plus 1, stored after its claim counters.
    cpus = arrivals + claim_stride
    offset, expected_arrivals, prefetch_table, prefetched_bytes = (e.variable(0) for _ in range(4))
    # Thread 0 records the running kernel in the heartbeat, but it may be descheduled when another
    # thread crashes. So the last thread to reach a barrier, which is certainly running, records it
    # too, as does every thread for the first launch.
    updates_heartbeat = e.variable(1)

    def is_core_shared() -> Value:
        """Test for another team thread on this CPU. Yielding to other processes wastes time."""
        cpus[thread_index * claim_stride] = current_cpu = e.call(get_cpu) + 1
        colocated_count = e.variable(0)
        for other_thread in e.range(0, thread_count):
            cpu = e.atomic_load(cpus + other_thread * claim_stride)
            may_be_colocated = cpu.equals(current_cpu) | cpu.equals(0)
            colocated_count.value += may_be_colocated.select(e.constant(1), 0)
        return colocated_count.value > 1

    def emit_barrier() -> None:
        """Emit a spin barrier. OpenMP's makes a system call, and a decode step has hundreds."""
        expected_arrivals.value += thread_count
        is_last = e.atomic_increment(arrivals).equals(expected_arrivals.value - 1)
        updates_heartbeat.value, spin_count = is_last.select(e.constant(1), 0), e.variable(0)
        for _ in e.while_loop(lambda: e.atomic_load(arrivals) < expected_arrivals.value):
            with e.if_then(prefetch_table.value.not_equals(0)):
                table = e.pointer(prefetch_table.value, torch.int64)
                _prefetch_weights(e, table, thread_index, thread_count, prefetched_bytes)
            emit_pause(e)
            spin_count.value += 1
            with e.if_then((spin_count.value % SPINS_PER_CORE_CHECK).equals(0)):  # noqa: SIM117
                with e.if_then(is_core_shared() | (spin_count.value > SPINS_BEFORE_YIELD)):
                    e.call(sched_yield)

    # Rebind in every region, since OpenMP may have replaced a thread.
    with e.if_then(affinity_address.not_equals(0)):
        affinity_row, all_cpus_row = (
            e.pointer(affinity_address, torch.int64) + i * (1 + MASK_WORDS)
            for i in (thread_index, thread_count)
        )
        with e.if_then(e.call(get_cpu).not_equals(affinity_row[0])):
            e.call(set_affinity, 0, 8 * MASK_WORDS, affinity_row + 1)
            # Thread 0 stays on its CPU, but threads that it creates must not inherit that mask.
            with e.if_then(thread_index.equals(0)):
                e.call(set_affinity, 0, 8 * MASK_WORDS, all_cpus_row + 1)
    cpus[thread_index * claim_stride] = e.call(get_cpu) + 1
    # Since the last barrier: whether a launch requested one, and whether any ran on all threads.
    barrier_pending, ran_parallel = e.variable(0), e.variable(0)
    for index in e.range(0, launch_count):
        launch, row_count = e.pointer(commands, torch.int64) + offset.value, e.variable(0)
        with e.if_then(launch[SERIAL_ROW_COUNT].not_equals(0)):
            row_count.value = e.pointer(launch[SERIAL_ROW_COUNT], torch.int64)[0]
        team_size = row_count.value.equals(1).select(e.constant(1), thread_count)
        is_same_table = launch[PREFETCH].equals(prefetch_table.value)
        prefetched_bytes.value = is_same_table.select(prefetched_bytes.value, 0)
        prefetch_table.value = launch[PREFETCH]
        ran_parallel.value |= team_size - 1
        with e.if_then(barrier_pending.value.not_equals(0) & ran_parallel.value.not_equals(0)):
            emit_barrier()
            barrier_pending.value, ran_parallel.value = e.constant(0), team_size - 1
        with e.if_then(thread_index < team_size):
            with e.if_then(thread_index.equals(0) | updates_heartbeat.value.equals(1)):
                heartbeat_words[0], heartbeat_words[1] = heartbeat_words[0] + 1, launch[OP_ID]
            claims = arrivals + LINE_WORDS + index
            e.call(
                launch[KERNEL], launch + HEADER_WORDS, thread_index, team_size, claims, claim_stride
            )
        updates_heartbeat.value = e.constant(0)
        barrier_pending.value |= launch[BARRIER]
        offset.value += HEADER_WORDS + launch[ARGUMENT_COUNT]


def _prefetch_weights(
    e: Emitter, table: Pointer, thread_index: Value, thread_count: Value, prefetched_bytes: Variable
) -> None:
    """Prefetch more of this thread's weights for the next GEMM, while the memory bus is idle."""
    task_count, stride, stream_count = (table[i] for i in range(3))
    start, stop = (
        task_count * index // thread_count * stride for index in (thread_index, thread_index + 1)
    )
    with e.if_then(
        (start + prefetched_bytes.value < stop)
        & (prefetched_bytes.value * stream_count < MAX_PREFETCH_BYTES)
    ):
        for offset in e.range(
            start + prefetched_bytes.value,
            start + prefetched_bytes.value + PREFETCH_STEP_BYTES,
            CACHE_LINE,
        ):
            for stream in e.range(0, stream_count):
                e.prefetch(e.pointer(table[3 + stream] + offset, torch.int8))
        prefetched_bytes.value += PREFETCH_STEP_BYTES


def emit_pause(e: Emitter) -> None:
    if e.isa.machine == "x86_64":
        e.call_intrinsic("llvm.x86.sse2.pause", ir.VoidType())
    else:
        e.call_intrinsic("llvm.aarch64.hint", ir.VoidType(), I32(1))


@functools.cache
def _get_entry_points(isa: host.Isa) -> tuple[Callable[..., None], int, list[int]]:
    pointer, unsigned = ctypes.c_void_p, ctypes.c_uint
    prototype = ctypes.CFUNCTYPE(None, pointer, pointer, unsigned, unsigned)
    helpers = (
        "omp_get_thread_num",
        "omp_get_num_threads",
        "sched_getcpu",
        "sched_yield",
        "sched_setaffinity",
    )
    return (
        prototype(get_torch_symbol("GOMP_parallel")),
        compiler.get_kernel_address(
            compiler.KernelSpecialization(interpreter_kernel, isa, ("int",) * 11)
        ),
        [get_torch_symbol(name) for name in helpers],
    )


def run_commands(isa: host.Isa, commands: int, launch_count: int, thread_count: int) -> None:
    """Run the command buffer at address `commands` in one parallel region, without the GIL."""
    parallel, interpreter, helpers = _get_entry_points(isa)
    claim_stride = launch_count + LINE_WORDS  # no two threads' counters share a cache line
    counters = (ctypes.c_int64 * (LINE_WORDS + thread_count * claim_stride))()
    current_heartbeat = heartbeat.current
    affinity_address = (
        ctypes.addressof(_affinity_table)
        if _affinity_table and len(_affinity_table) == thread_count + 1
        else 0
    )
    words = (ctypes.c_int64 * 11)(
        commands,
        launch_count,
        ctypes.addressof(counters),
        claim_stride,
        *helpers,
        ctypes.addressof(current_heartbeat),
        affinity_address,
    )
    parallel(interpreter, words, thread_count, 0)
    current_heartbeat.current_op_id = 0
