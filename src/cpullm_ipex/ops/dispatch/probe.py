"""Run checks in a child process, since a failure in a native library ends the process."""

import contextlib
import dataclasses
import json
import pkgutil
import signal
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from ...child_process import ChildCallError, ChildExitError, ChildProcess
from ..jit import disk_cache

PROBE_TIMEOUT = 600  # seconds; an emulated or loaded host is slow, but a hung child must be stopped
_CRASH_SIGNALS = (signal.SIGILL, signal.SIGSEGV, signal.SIGABRT)


@dataclass(frozen=True)
class ProbeResult:
    failure: str | None = None
    seconds: float = 0.0  # single-thread CPU time, if the check timed its op


@dataclass(frozen=True)
class Candidate:
    """A backend for `op`. `check(backend, dtype)` raises unless it matches the reference."""

    op: str
    backend: str
    check: Callable[[str, torch.dtype], float | None]
    is_applicable: Callable[[torch.dtype], bool] = lambda dtype: True
    is_fallback: bool = False  # probed only if no other kernel for `op` passes

    def format_job(self, dtype: torch.dtype) -> str:
        function = f"{self.check.__module__}:{self.check.__name__}"
        return f"{function} {self.backend} {str(dtype).removeprefix('torch.')}"


def run_probes(candidates: Sequence[Candidate], dtype: torch.dtype) -> list[ProbeResult]:
    """Return each candidate's result, from the disk cache or from a child process."""
    jobs = [candidate.format_job(dtype) for candidate in candidates]
    results = {
        job: ProbeResult(**json.loads(entry))
        for job in jobs
        if (entry := disk_cache.read_entry(job))
    }
    while pending := [job for job in jobs if job not in results]:
        results |= _run_in_child(pending)
    return [results[job] for job in jobs]


def _run_in_child(jobs: list[str]) -> dict[str, ProbeResult]:
    """Return results for a prefix of `jobs`, which ends early at a job that kills the child."""
    env = {"ONEDNN_JIT_DUMP": "1"}  # its dump files prove that brgemm has a JIT kernel
    if directory := disk_cache.get_cache_directory():
        env["CPULLM_CACHE_DIR"] = str(directory.parent)
    results = {}
    with contextlib.ExitStack() as stack:
        try:
            working_directory = stack.enter_context(tempfile.TemporaryDirectory())
            child = stack.enter_context(ChildProcess(working_directory, env))
            child.call(_import_probe, timeout=PROBE_TIMEOUT)
        except (OSError, ChildCallError, ChildExitError) as error:  # not caused by a candidate
            return dict.fromkeys(jobs, ProbeResult(f"the probe could not start: {error}".strip()))
        for job in jobs:
            is_repeatable = True
            try:
                results[job] = ProbeResult(
                    seconds=child.call(_run_check, job, timeout=PROBE_TIMEOUT)
                )
            except ChildCallError as error:
                results[job] = ProbeResult(str(error).partition("\n")[0])
            except ChildExitError as error:
                results[job] = ProbeResult(str(error).strip())
                is_crash = error.returncode > 0 or -error.returncode in _CRASH_SIGNALS
                is_repeatable = is_crash and not error.timed_out  # unlike an external kill
            if is_repeatable:
                disk_cache.write_entry(job, json.dumps(dataclasses.asdict(results[job])).encode())
            if not child.is_running:
                break
    return results


def _import_probe() -> None:
    """Do nothing. Resolving this function's name imports torch in the child."""


@torch.no_grad()
def _run_check(job: str) -> float:
    function, backend, dtype = job.split()
    return pkgutil.resolve_name(function)(backend, getattr(torch, dtype)) or 0.0
