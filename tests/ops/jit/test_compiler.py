"""The emitter's primitives, the thread pool and the disk cache."""

import os
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import needs_kernels, run_python

import cpullm_ipex
from cpullm_ipex.ops.gemm.bf16 import Bf16VnniFormat
from cpullm_ipex.ops.gemm.dense import FloatFormat
from cpullm_ipex.ops.gemm.linear import gemm_kernel
from cpullm_ipex.ops.gemm.quantized import IntegerFormat
from cpullm_ipex.ops.gemm.weight_layout import WeightLayout
from cpullm_ipex.ops.hardware import host
from cpullm_ipex.ops.jit import compiler, disk_cache
from cpullm_ipex.ops.jit.emitter import Emitter
from cpullm_ipex.ops.rowwise import activation
from cpullm_ipex.ops.runtime.command_buffer import PrefetchDescriptor
from cpullm_ipex.ops.runtime.plan import Plan, RowCount

RUN_LINEAR = """
import torch
from cpullm_ipex.ops.jit import compiler
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.runtime.plan import Plan, RowCount
compiled, optimize = [], compiler._build_optimized_module
compiler._build_optimized_module = lambda *args: compiled.append(args) or optimize(*args)
plan, out = Plan({"linear": "jit"}), torch.empty(2, 3)
linear(plan, torch.ones(2, 64), RowCount(2), [(DenseWeight(torch.ones(3, 64)), out)])
plan.run()
assert out.eq(64).all()
print(len(compiled))
"""


def copy_kernel(e: Emitter, source, target, count):
    for task in e.parallel_for_dynamic(count):
        target[task] = source[task]


def exp_kernel(e: Emitter, source, target, count):
    for task in e.parallel_for_static(count):
        target[task] = activation.exp(e, source[task])


def count_runs_kernel(e: Emitter, counts, count):
    for task in e.parallel_for_dynamic(count):
        e.atomic_increment(counts + task)


def record_order_kernel(e: Emitter, finished_counts, observed_counts, team_sizes, index):
    """Record how many threads finished each earlier launch. Higher threads are delayed more."""
    for earlier in e.range(0, index):
        observed_counts[(index * 8 + e.thread_index) * 16 + earlier] = e.atomic_load(
            finished_counts + earlier
        )
    for _ in e.range(0, e.thread_index * 2000):
        e.atomic_load(finished_counts)
    team_sizes[index] = e.thread_count
    e.atomic_increment(finished_counts + index)


@needs_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_store_rounding_matches_torch(dtype):
    source = torch.randint(-(2**31), 2**31, (50_000,), dtype=torch.int32)
    source[:1000] = source[:1000] & -0x10000 | 0x8000  # ties
    source, plan, target = source.view(torch.float32), Plan({}), torch.empty(50_000, dtype=dtype)
    plan.add_kernel("other", copy_kernel, source, target, len(source))
    plan.run()
    torch.testing.assert_close(target, source.to(dtype), rtol=0, atol=0, equal_nan=True)


@needs_kernels
def test_exp_matches_torch():
    source = torch.cat([torch.linspace(-86, 86, 9999), torch.tensor([-torch.inf, torch.nan])])
    plan, target = Plan({}), torch.empty_like(source)
    plan.add_kernel("other", exp_kernel, source, target, len(source))
    plan.run()
    torch.testing.assert_close(target, source.exp(), rtol=4e-7, atol=0, equal_nan=True)


@needs_kernels
@pytest.mark.parametrize("thread_count", [1, 2, 3, 7, 16])
@pytest.mark.parametrize("count", [0, 1, 5, 1000])
def test_each_task_runs_exactly_once(thread_count, count):
    plan, counts = Plan({}), torch.zeros(count + 1, dtype=torch.int64)
    for barrier in (True, False, True):
        plan.add_kernel("other", count_runs_kernel, counts, count, barrier=barrier)
    plan.run(thread_count)
    assert counts.tolist() == [3] * count + [0]


@needs_kernels
@given(
    launches=st.lists(st.tuples(st.sampled_from([None, 1, 1, 2]), st.booleans()), max_size=16),
    thread_count=st.integers(1, 4),
)
def test_serial_launches_use_one_thread_and_respect_barriers(launches, thread_count):
    plan, (finished_counts, team_sizes) = Plan({}), torch.zeros(2, 16, dtype=torch.int64)
    observed_counts = torch.zeros(16, 8, 16, dtype=torch.int64)
    for index, (count, barrier) in enumerate(launches):
        # A prefetch of an invalid address does not fault.
        weights = None if count else PrefetchDescriptor(9, 4096, [0, 1 << 60])
        options = {
            "barrier": barrier,
            "serial_row_count": count and RowCount(count),
            "weights": weights,
        }
        plan.add_kernel(
            "other",
            record_order_kernel,
            finished_counts,
            observed_counts,
            team_sizes,
            index,
            **options,
        )
    plan.run(thread_count)
    sizes = [1 if count == 1 else thread_count for count, _ in launches]
    assert (
        finished_counts[: len(launches)].tolist() == team_sizes[: len(launches)].tolist() == sizes
    )
    for index, size in enumerate(sizes):
        ordered_count = max((i + 1 for i in range(index) if launches[i][1]), default=0)
        assert (
            observed_counts[index, :size, :ordered_count].tolist() == [sizes[:ordered_count]] * size
        )


@needs_kernels
def test_cache_is_reused_unless_corrupt_or_world_writable(tmp_path):
    def count_compilations():
        return int(run_python(RUN_LINEAR, CPULLM_CACHE_DIR=str(tmp_path)).stdout)

    cold_count = count_compilations()
    assert cold_count > 0
    assert count_compilations() == 0
    [cache_directory] = tmp_path.iterdir()
    assert cache_directory.stat().st_mode & 0o077 == 0
    for entry in cache_directory.iterdir():
        entry.write_bytes(entry.read_bytes()[:-9] + os.urandom(9))
    assert count_compilations() == cold_count
    cache_directory.chmod(0o777)  # other users can now write code there
    assert count_compilations() == cold_count


@needs_kernels
def test_kernels_run_without_cache(tmp_path):
    (tmp_path / "file").touch()
    assert int(run_python(RUN_LINEAR, CPULLM_CACHE_DIR=str(tmp_path / "file" / "cache")).stdout) > 0


@needs_kernels
def test_forked_child_does_not_hang():
    fork_code = """
import os, signal
if (child_pid := os.fork()) == 0:
    signal.alarm(60)
    out.numpy()[:] = 0
    plan.run()
    os._exit(int((out.numpy() != 64).any()))
print(os.waitpid(child_pid, 0)[1])
"""
    assert run_python(RUN_LINEAR + fork_code).stdout.split()[-1] == "0"


def generate_gemm_assembly(target, format, inputs):
    argument_types = (*inputs, None, None, None, torch.float32, "count", "int", "int", None, "int")
    options = (("format", format), ("activation", None))
    return compiler.generate_assembly(
        compiler.KernelSpecialization(gemm_kernel, host.ISAS[target], argument_types, options)
    )


@pytest.mark.parametrize(
    ("target", "bits", "instruction"),
    [
        ("avx2", None, r"vfmadd231ps.*%ymm"),
        ("avx512", None, r"vfmadd231ps.*%zmm"),
        ("neon", None, r"fmla\s+v\d+\.4s"),
        *(
            (target, bits, instruction)
            for bits in (4, 8)
            for target, instruction in {
                "avx2": r"vpmaddubsw.*%ymm",
                "avx_vnni": r"\{vex\}\s+vpdpbusd.*%ymm",
                "avx512": r"vpmaddubsw.*%zmm",
                "avx512_vnni": r"vpdpbusd.*%zmm",
                "neon_dot": r"sdot\s+v\d+\.4s",
            }.items()
        ),
    ],
)
def test_gemm_compiles_to_target_instructions(target, bits, instruction):
    inputs = (torch.int8, torch.uint8) if bits else (torch.float32, torch.bfloat16)
    format = IntegerFormat(WeightLayout(bits)) if bits else FloatFormat(torch.bfloat16)
    assert len(re.findall(instruction, generate_gemm_assembly(target, format, inputs))) > 100


@pytest.mark.parametrize(
    ("format", "inputs", "instruction"),
    [
        (Bf16VnniFormat(torch.bfloat16), (torch.bfloat16,) * 2, "vdpbf16ps"),
        (IntegerFormat(WeightLayout(8), is_int16=True), (torch.int8, torch.uint8), "vpdpwssd"),
    ],
)
def test_16_bit_gemm_compiles_to_dot_instructions(format, inputs, instruction):
    assert generate_gemm_assembly("avx512_bf16", format, inputs).count(instruction) > 100


@needs_kernels
def test_concurrent_writers_keep_cache_valid(tmp_path):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: run_python(RUN_LINEAR, CPULLM_CACHE_DIR=str(tmp_path)), range(3)))
    assert int(run_python(RUN_LINEAR, CPULLM_CACHE_DIR=str(tmp_path)).stdout) == 0
    assert (
        int(run_python(RUN_LINEAR, CPULLM_CACHE_DIR=str(tmp_path), ONEDNN_MAX_CPU_ISA="AVX").stdout)
        > 0
    )


def test_cache_key_covers_every_file_that_imports_emitter():
    package = Path(cpullm_ipex.__file__).parent
    expected = {p for p in package.rglob("*.py") if re.search(r"import .*\bEmitter", p.read_text())}
    assert len(expected) > 15
    assert expected <= set(disk_cache.list_kernel_sources())


def test_cache_directory_changes_with_nested_source(tmp_path, monkeypatch):
    (source := tmp_path / "ops" / "nested" / "kernel.py").parent.mkdir(parents=True)
    monkeypatch.setattr(disk_cache.resources, "files", lambda package: tmp_path)
    monkeypatch.setenv("CPULLM_CACHE_DIR", str(tmp_path / "cache"))
    directories = []
    for text in ("a = 1", "a = 2", "a = 1"):
        source.write_text(text)
        directories.append(disk_cache.get_cache_directory.__wrapped__())
    assert directories[0] == directories[2] != directories[1]
