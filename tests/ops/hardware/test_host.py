import psutil
import pytest

from cpullm_ipex.ops.hardware import host, topology


@pytest.fixture
def write_cgroup_files(tmp_path, monkeypatch):
    monkeypatch.setattr(host, "CGROUP", tmp_path)
    monkeypatch.setattr(host, "PROCESS_CGROUPS", tmp_path / "process_cgroups")
    monkeypatch.setattr(topology, "SYSFS_SYSTEM", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(48), raising=False)

    def write_files(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text + "\n")

    return write_files


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 48),
        ({"cpu.max": "max 100000"}, 48),
        ({"cpu.max": "250000 100000"}, 2),
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 48),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ({"process_cgroups": "0::/slice/unit", "slice/cpu.max": "300000 100000"}, 3),
    ],
)
def test_core_limit_follows_cgroup_quota(write_cgroup_files, files, expected):
    write_cgroup_files(files)
    assert host.get_core_limit.__wrapped__()[0] == expected


def test_available_memory_follows_cgroup_limit(write_cgroup_files):
    write_cgroup_files({"memory.max": str(psutil.Process().memory_info().rss + (64 << 20))})
    assert 0 < host.get_available_memory() < 128 << 20


def test_available_memory_counts_other_processes_but_not_page_cache(write_cgroup_files):
    stat = f"anon {(64 << 30) - (1 << 20)}\nfile 999999999"
    write_cgroup_files({"memory.max": str(64 << 30), "memory.stat": stat})
    assert host.get_available_memory() == 1 << 20


def test_core_limit_reports_reason(write_cgroup_files, monkeypatch):
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: {0, 1}, raising=False)
    assert host.get_core_limit.__wrapped__() == (2, "the affinity mask")
    write_cgroup_files({"cpu.max": "150000 100000"})
    assert host.get_core_limit.__wrapped__() == (1, "the cgroup's CPU quota")


def test_max_isa_is_applied_and_validated(monkeypatch):
    monkeypatch.setenv("CPULLM_MAX_ISA", "none")
    assert host.get_isa.__wrapped__() is None
    monkeypatch.setenv("CPULLM_MAX_ISA", "sse9")
    with pytest.raises(ValueError, match="CPULLM_MAX_ISA is 'sse9'"):
        host.get_isa.__wrapped__()


@pytest.mark.parametrize(
    ("high", "maximum"), [(1 << 20, "max"), (1 << 20, 1 << 30), (1 << 30, 1 << 20)], ids=str
)
def test_available_memory_follows_lower_of_high_and_max(write_cgroup_files, high, maximum):
    used_bytes = 64 << 30
    files = {"process_cgroups": "0::/slice/unit", "slice/memory.stat": f"anon {used_bytes}"}
    for name, limit in (("high", high), ("max", maximum)):
        files[f"slice/memory.{name}"] = limit if limit == "max" else str(used_bytes + limit)
    write_cgroup_files(files)
    assert host.get_available_memory() == 1 << 20


@pytest.mark.parametrize(
    ("hwcap", "cap", "expected"),
    [(0x8FB, "", "neon"), (0x119FFB, "", "neon_dot"), (0x119FFB, "neon", "neon")],
    ids=["cortex-a72", "neoverse-n1", "capped"],
)
def test_arm_isa_follows_hwcap(monkeypatch, hwcap, cap, expected):
    monkeypatch.setenv("CPULLM_MAX_ISA", cap)
    monkeypatch.setattr(host.sys, "platform", "linux")
    monkeypatch.setattr(host.platform, "machine", lambda: "aarch64")
    monkeypatch.setattr(host, "_read_hwcap", lambda: hwcap)
    assert host.get_isa.__wrapped__().name == expected
