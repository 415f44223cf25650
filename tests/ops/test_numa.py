"""Thread affinity and weight placement, on fake sysfs topologies and on the real host."""

import ctypes
import errno
import os

import pytest
import torch
from support import (
    LAYOUTS,
    assert_close,
    build_plan,
    build_prompts,
    build_random_weights,
    build_tiny_model,
    needs_kernels,
    run_python,
)

import cpullm_ipex
from cpullm_ipex import openmp
from cpullm_ipex.ops import numa
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.gemm.weight_layout import PANEL_SIZE, get_panel_index
from cpullm_ipex.ops.hardware import topology
from cpullm_ipex.ops.runtime import thread_pool
from cpullm_ipex.ops.runtime.plan import RowCount
from cpullm_ipex.options import RankInfo

HOSTS = {  # each node's cpulist, and each CPU's siblings
    "two sockets": (["0-15,32-47", "16-31,48-63"], lambda c: f"{c % 32},{c % 32 + 32}"),
    "interleaved sockets": (["0,2,4,6", "1,3,5,7"], lambda c: f"{c % 4},{c % 4 + 4}"),
    "hybrid": (["0-19"], lambda c: f"{c & ~1}-{c | 1}" if c < 12 else str(c)),
    "four nodes, no SMT": (["0-31", "32-63", "64-95", "96-127"], str),
}


@pytest.fixture
def compute_affinity(tmp_path, monkeypatch):
    def compute_on_fake_host(name, rank=0, local_world_size=1, quota=999, mask=None, **environment):
        nodes, siblings = HOSTS[name]
        cpus = {cpu for text in nodes for cpu in topology.parse_cpu_list(text)}
        files = {f"node/node{node}/cpulist": text for node, text in enumerate(nodes)}
        files |= {f"cpu/cpu{cpu}/topology/thread_siblings_list": siblings(cpu) for cpu in cpus}
        for path, text in files.items():
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text(text + "\n")
        monkeypatch.setattr(topology, "SYSFS_SYSTEM", tmp_path)
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: mask or cpus, raising=False)
        return topology.compute_thread_affinity(
            topology.list_cores(), quota, rank, local_world_size, environment
        )

    return compute_on_fake_host


BIND_VARIABLE = "VLLM_CPU_OMP_THREADS_BIND"


@pytest.mark.parametrize(
    ("host", "options", "thread_count", "cpus"),
    [
        ("two sockets", {}, 32, range(32)),
        ("two sockets", {"rank": 1, "local_world_size": 2}, 16, range(16, 32)),
        ("two sockets", {"mask": {3, 35, 50}}, 2, [3, 50]),
        ("two sockets", {"quota": 2}, 2, []),
        ("two sockets", {"OMP_NUM_THREADS": "8"}, 8, []),
        ("two sockets", {BIND_VARIABLE: "nobind"}, 32, []),
        (
            "two sockets",
            {BIND_VARIABLE: "0-3|16,48", "rank": 1, "local_world_size": 2},
            2,
            [16, 48],
        ),
        ("two sockets", {"VLLM_CPU_NUM_OF_RESERVED_CPU": "2"}, 30, range(30)),
        ("interleaved sockets", {}, 4, [0, 2, 1, 3]),
        ("hybrid", {}, 14, [*range(0, 12, 2), *range(12, 20)]),
        (
            "four nodes, no SMT",
            {"CPU_VISIBLE_MEMORY_NODES": "1,3", "rank": 1, "local_world_size": 2},
            32,
            range(96, 128),
        ),
    ],
)
def test_thread_affinity_follows_topology_and_environment(
    compute_affinity, host, options, thread_count, cpus
):
    assert compute_affinity(host, **options) == (thread_count, list(cpus))


@pytest.mark.parametrize(
    ("spec", "message"),
    [("0-3", "expected 2 CPU lists"), ("0|99", "CPU 99"), ("0|x", "not a list")],
)
def test_invalid_binding_error_names_variable(compute_affinity, spec, message):
    with pytest.raises(ValueError, match=f"{BIND_VARIABLE}.*{message}"):
        compute_affinity("hybrid", rank=1, local_world_size=2, **{BIND_VARIABLE: spec})


@pytest.mark.parametrize("out_features", [49, 960, 4099])
@pytest.mark.parametrize("nodes", [[0, 1], [0] * 5 + [1] * 3, [0, 0, 1, 1, 2, 2, 3]], ids=str)
def test_weight_rows_are_placed_on_node_of_owning_thread(out_features, nodes):
    block_count = -(-out_features // 48)
    ends = [block_count * (thread + 1) // len(nodes) * 48 for thread in range(len(nodes))]
    expected_nodes = [nodes[sum(end <= output for end in ends)] for output in range(out_features)]
    for weights in (
        DenseWeight(torch.empty(out_features, 32)),
        build_random_weights(LAYOUTS[0], out_features, 32)[0],
    ):
        placements = [
            (row, node)
            for node, rows in numa.partition_rows_by_node(weights, nodes)
            for row in rows
        ]
        assert sorted(row for row, _ in placements) == list(range(len(weights.data)))
        rows = range(out_features)
        if not isinstance(weights, DenseWeight):
            rows = [get_panel_index(output // PANEL_SIZE, len(weights.data)) for output in rows]
        assert list(map(dict(placements).get, rows)) == expected_nodes


@needs_kernels
def test_move_pages_sets_memory_policy():
    tensor, mode = torch.arange(1e5), ctypes.c_int()
    try:
        numa.move_pages(tensor, [topology.list_cores()[0].node])
    except OSError as error:
        assert error.errno in (errno.EPERM, errno.ENOSYS)  # noqa: PT017
        pytest.skip("mbind is unavailable or not permitted")
    syscall_number = {237: 239, 235: 236}[numa.SYS_MBIND[os.uname().machine]]  # get_mempolicy
    arguments = (syscall_number, ctypes.addressof(mode), 0, 0, tensor.data_ptr(), 2)
    assert ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) == 0
    assert (mode.value, tensor.equal(torch.arange(1e5))) == (numa.MPOL_PREFERRED, True)


def test_denied_placement_warns_once_and_continues(compute_affinity, monkeypatch, caplog):
    def raise_permission_error(*arguments):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    model = cpullm_ipex.patch(build_tiny_model("mixtral"))
    inputs = build_prompts(9) | {"max_new_tokens": 4}
    expected = model.generate(**inputs)
    compute_affinity("interleaved sockets")
    monkeypatch.setenv(BIND_VARIABLE, "0-1")
    monkeypatch.setattr(torch, "set_num_threads", lambda count: None)
    monkeypatch.setattr(os, "sched_setaffinity", raise_permission_error, raising=False)
    monkeypatch.setattr(numa, "move_pages", raise_permission_error)
    assert numa.bind_threads(RankInfo()) == []
    model._cpullm_ipex.get_engine(model).engine.runner.bind_to_numa_nodes([0, 1])
    assert caplog.text.count("not permitted") == 2
    assert model.generate(**inputs).equal(expected)


@needs_kernels
@pytest.mark.skipif(len(topology.list_cores()) < 2, reason="requires two cores")
def test_bound_threads_run_on_assigned_cpus():
    code = """
import os, torch
from cpullm_ipex.ops import numa
from cpullm_ipex.ops.runtime import thread_pool
from cpullm_ipex.ops.runtime.plan import Plan
from cpullm_ipex.options import RankInfo
def record_cpu_kernel(e, out, get_cpu):
    out[e.thread_index] = e.call(get_cpu)
numa.bind_threads(RankInfo())
plan, out, observed_cpus = Plan({}), torch.zeros(2, dtype=torch.int64), set()
plan.add_kernel("other", record_cpu_kernel, out, thread_pool.get_torch_symbol("sched_getcpu"))
for _ in range(9):
    plan.run()
    observed_cpus.add(out[1].item())
print(observed_cpus, len(os.sched_getaffinity(0)))
"""
    first, second = (core.cpus[0] for core in topology.list_cores()[:2])
    for cpus in ((first, second), (second, first)):
        assert (
            run_python(code, **{BIND_VARIABLE: "{},{}".format(*cpus)}).stdout.strip()
            == f"{{{cpus[1]}}} 2"
        )


@needs_kernels
@pytest.mark.parametrize("thread_count", [1, 3, 4, 16, 128])
def test_results_are_independent_of_thread_count(thread_count, monkeypatch):
    for rows, out_features in ((1, 100), (3, 333), (70, 50), (200, 97)):
        x, dense = torch.randn(rows, 64), DenseWeight(torch.randn(out_features, 64))
        for weights in (dense, build_random_weights(LAYOUTS[0], out_features, 64)[0]):
            plan, out = build_plan("avx2"), torch.empty(rows, out_features)
            linear(plan, x, RowCount(rows), [(weights, out)])
            plan.run(1)
            expected = x @ dense.data.T if weights is dense else out.clone()
            out.zero_()
            plan.run(thread_count)
            assert_close(out, expected)
    model, inputs = build_tiny_model("mixtral"), build_prompts(300, 9) | {"max_new_tokens": 4}
    expected = model.generate(**inputs)
    monkeypatch.setattr(thread_pool, "get_thread_count", lambda: thread_count)
    assert cpullm_ipex.patch(model).generate(**inputs).equal(expected)


def test_ranks_get_disjoint_cores_when_openmp_binds_threads(compute_affinity, monkeypatch):
    def get_cpus_by_rank():
        return [
            compute_affinity("two sockets", rank, 2, OMP_NUM_THREADS="2").cpus for rank in range(2)
        ]

    assert get_cpus_by_rank() == [[], []]
    monkeypatch.setattr(openmp, "get_bound_cpus", lambda: set(range(64)))
    assert get_cpus_by_rank() == [[0, 1], [16, 17]]
