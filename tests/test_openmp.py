"""Thread binding through OpenMP's environment variables, and runtimes in LD_PRELOAD."""

import ctypes.util
import json

import pytest
from support import needs_kernels, run_python

from cpullm_ipex.ops.hardware import host, topology

CPUS = [core.cpus[0] for core in topology.list_cores()[:2]]
pytestmark = [
    needs_kernels,
    pytest.mark.skipif(
        min(len(CPUS), host.get_usable_core_count()) < 2, reason="requires two cores"
    ),
]

# Restricts itself to CPUS before any runtime reads the affinity mask, then reports on its team.
REPORT_TEAM = f"""
import json, os, subprocess, sys
os.sched_setaffinity(0, {CPUS})
import cpullm_ipex, torch
from cpullm_ipex import openmp
from cpullm_ipex.ops.runtime import thread_pool
from cpullm_ipex.ops.runtime.plan import Plan

def record_thread_kernel(e, thread_ids, gettid):
    thread_ids[e.thread_index] = e.call(gettid)

torch.ones(1 << 20).exp()
torch_threads = set(map(int, os.listdir("/proc/self/task")))
plan, thread_ids = Plan({{}}), torch.zeros(2, dtype=torch.int64)
plan.add_kernel("other", record_thread_kernel, thread_ids, thread_pool.get_torch_symbol("gettid"))
plan.run()
kernel_threads = [thread_id for thread_id in thread_ids.tolist() if thread_id]
with openmp.unpin_thread():
    child_code = "import os; print(sorted(os.sched_getaffinity(0)))"
    child_cpus = json.loads(subprocess.check_output([sys.executable, "-c", child_code]))
print(json.dumps({{
    "team_cpus": [sorted(os.sched_getaffinity(thread_id)) for thread_id in kernel_threads],
    "uses_torch_threads": set(kernel_threads) <= torch_threads,
    "child_cpus": child_cpus,
}}))
"""


def get_team_report(**environment):
    return json.loads(run_python(REPORT_TEAM, OMP_NUM_THREADS="2", **environment).stdout)


def build_expected_report(*cpus):
    return {
        "team_cpus": [[c] for c in cpus],
        "uses_torch_threads": True,
        "child_cpus": sorted(cpus),
    }


@pytest.mark.parametrize(
    ("variable", "value", "cpu_indices"),
    [
        ("OMP_PROC_BIND", "true", [0, 1]),
        ("OMP_PROC_BIND", "master", [0]),
        ("OMP_PLACES", "{{{1}}}", [1]),
        ("GOMP_CPU_AFFINITY", "{1} {0}", [1, 0]),
    ],
)
def test_bound_team_covers_all_places(variable, value, cpu_indices):
    actual = get_team_report(**{variable: value.format(*CPUS)})
    assert actual == build_expected_report(*(CPUS[index] for index in cpu_indices))


@pytest.mark.parametrize("runtime", ["omp", "iomp5"])
@pytest.mark.parametrize(
    "binding",
    [{"KMP_AFFINITY": "granularity=fine,compact,1,0"}, {"OMP_PROC_BIND": "close"}],
    ids=str,
)
def test_kernels_share_threads_with_torch_under_preloaded_runtime(runtime, binding):
    if not (library := ctypes.util.find_library(runtime)):
        pytest.skip(f"lib{runtime} is not installed")
    assert get_team_report(LD_PRELOAD=library, **binding) == build_expected_report(*CPUS)


def test_probe_child_inherits_all_places(tmp_path):
    (tmp_path / "affinity_check.py").write_text(
        "from cpullm_ipex.ops.hardware import host\n"
        "def get_core_count(backend, dtype):\n"
        "    return host.get_usable_core_count()\n"
    )
    code = """
import torch, affinity_check
from cpullm_ipex.ops.dispatch import probe
candidate = probe.Candidate("norm", "jit", affinity_check.get_core_count)
print(probe.run_probes([candidate], torch.float32)[0].seconds)
"""
    environment = {"OMP_PROC_BIND": "true", "CPULLM_CACHE_DIR": str(tmp_path)}
    assert int(run_python(code, cwd=tmp_path, **environment).stdout) == host.get_usable_core_count()
