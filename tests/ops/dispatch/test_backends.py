import subprocess
from importlib import metadata

import fake_checks
import pytest
import torch
from support import needs_kernels

from cpullm_ipex.ops.dispatch import backends, checks, probe
from cpullm_ipex.ops.dispatch.probe import Candidate, ProbeResult
from cpullm_ipex.ops.jit import disk_cache
from cpullm_ipex.package_conflicts import IPEX_PACKAGE

pytestmark = needs_kernels


@pytest.fixture(autouse=True)
def _use_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(disk_cache, "get_cache_directory", lambda: tmp_path)


def test_failed_probe_disables_only_its_op(caplog, monkeypatch):
    candidates = [
        Candidate("norm", "jit", fake_checks.exit_process),
        Candidate("rope", "jit", fake_checks.crash_process),
        Candidate("attention", "brgemm", fake_checks.raise_mismatch),
        Candidate("gather", "jit", fake_checks.return_timing),
    ]
    table = backends.select_backends(candidates, torch.float32, "auto")
    assert [op for op, backend in table.selected.items() if backend != "torch"] == ["gather"]
    assert "Unable to get JIT kernel" in table.fallback_reasons["norm"]
    assert "status -11" in table.fallback_reasons["rope"]
    assert table.fallback_reasons["attention"] == "output mismatch"
    assert len(caplog.records) == 3

    monkeypatch.setattr(subprocess, "Popen", None)  # the results are cached
    assert backends.select_backends(candidates, torch.float32, "auto") == table
    with pytest.raises(RuntimeError, match="'jit' cannot run norm"):
        backends.select_backends(candidates, torch.float32, "jit")


def test_bf16_gemm_threshold_is_lower_for_batches_than_draft_tokens():
    table = backends.BackendTable(
        {"linear_few_rows": "jit", "linear_many_rows": "jit-bfloat16"}, {}
    )
    sizes = ((8, 1), (9, 1), (5, 5), (6, 6))
    actual = [table.select_for_rows(*size)["linear"] for size in sizes]
    assert actual == ["jit", "jit-bfloat16"] * 2


def test_auto_selects_candidate_above_min_speedup():
    names = ("jit", "torch-float32", "torch")
    candidates = [Candidate("linear_many_rows", name, fake_checks.return_timing) for name in names]

    def select_linear_backend(candidates, backend):
        table = backends.select_backends(candidates, torch.float32, backend)
        return table.select_for_rows(100)["linear"]

    assert select_linear_backend(candidates, "auto") == "torch"
    assert select_linear_backend(candidates[:2], "auto") == "jit"
    assert select_linear_backend(candidates, "jit") == "jit"


@pytest.mark.parametrize(
    ("versions", "reason"),
    [
        ({"torch": "2.16.0"}, "not installed.*requires Python 3.13 and torch 2.8.*torch 2.16.0"),
        (
            {"torch": "2.9.0+cpu", IPEX_PACKAGE: "2.8.0"},
            "IPEX 2.8.0 is incompatible.*requires Python 3.13 and torch 2.8.*torch 2.9.0",
        ),
    ],
)
def test_unavailable_ipex_is_not_probed(monkeypatch, versions, reason):
    def get_version(name):
        if name not in versions:
            raise metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(metadata, "version", get_version)
    candidates = [Candidate("norm", "ipex", fake_checks.exit_process)]
    assert backends.select_backends(candidates, torch.float32, "auto").probe_results == {}
    with pytest.raises(RuntimeError, match=reason):
        backends.select_backends(candidates, torch.float32, "ipex")


def test_probe_startup_failure_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setattr("sys.executable", str(tmp_path / "absent"))
    table = backends.select_backends(
        [Candidate("norm", "jit", fake_checks.return_timing)], torch.float32, "auto"
    )
    assert table.selected["norm"] == "torch"
    assert not list(tmp_path.iterdir())


def test_check_detects_output_mismatch():
    with pytest.raises(RuntimeError, match="norm on jit differs from torch"):
        checks.compare_backends(
            "norm", "jit", lambda plan: torch.randn(9) + (plan.backends["norm"] == "jit")
        )


@pytest.mark.parametrize(
    ("check", "expected"),
    [(fake_checks.return_timing, "jit"), (fake_checks.raise_mismatch, "fallback")],
)
def test_fallback_is_probed_only_after_preferred_kernel_fails(check, expected, monkeypatch):
    def run_fake_probes(candidates, dtype):
        return [
            ProbeResult("wrong" if c.check is fake_checks.raise_mismatch else None)
            for c in candidates
        ]

    monkeypatch.setattr(probe, "run_probes", run_fake_probes)
    fallback = Candidate("norm", "fallback", fake_checks.return_timing, is_fallback=True)
    table = backends.select_backends(
        [Candidate("norm", "jit", check), fallback], torch.float32, "jit"
    )
    assert table.selected["norm"] == expected
    assert (("norm", "fallback") in table.probe_results) == (expected == "fallback")
