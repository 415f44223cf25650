"""`Emitter.parallel_for_dynamic`, with selected threads of a team called one at a time."""

import ctypes

import pytest
import torch
from support import needs_kernels

from cpullm_ipex.ops.hardware import host
from cpullm_ipex.ops.jit import compiler
from cpullm_ipex.ops.jit.emitter import Emitter

pytestmark = needs_kernels
TASKS_PER_THREAD = 5


def count_runs_kernel(e: Emitter, run_counts, task_count):
    for task in e.parallel_for_dynamic(task_count):
        e.atomic_increment(run_counts + task)


def run_threads(thread_indices, thread_count):
    """Return each task's run count and each thread's claim counter. Other threads never run."""
    specialization = compiler.KernelSpecialization(
        count_runs_kernel, host.get_isa(), (torch.int64, "int")
    )
    kernel = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 5)(
        compiler.get_kernel_address(specialization)
    )
    run_counts = torch.zeros(thread_count, TASKS_PER_THREAD, dtype=torch.int64)
    claims = torch.zeros(thread_count, dtype=torch.int64)
    arguments = torch.tensor([run_counts.data_ptr(), run_counts.numel()])
    for thread in thread_indices:
        kernel(arguments.data_ptr(), thread, thread_count, claims.data_ptr(), 1)
    return run_counts, claims


@pytest.mark.parametrize(("fast_count", "slow_count"), [(8, 16), (8, 12), (6, 8), (4, 4), (1, 1)])
def test_fast_threads_steal_from_every_slow_thread(fast_count, slow_count):
    run_counts, _ = run_threads(range(fast_count), fast_count + slow_count)
    assert run_counts.eq(1).all()


@pytest.mark.parametrize(("thread_count", "expected"), [(1, 1), (2, 2), (24, 6), (128, 8)])
def test_visited_partition_count_is_logarithmic(thread_count, expected):
    _, claims = run_threads([thread_count - 1], thread_count)
    assert claims.count_nonzero() == expected
