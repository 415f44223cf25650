"""The `doctor` command, which checks the host and the environment even if torch is broken."""

import functools
import platform
import sys
from importlib import metadata
from typing import Any

from .. import package_conflicts
from ..child_process import ChildCallError, ChildExitError, ChildProcess

PACKAGES = ("cpullm-ipex", "torch", "transformers", "tokenizers", "llvmlite", "llguidance", "numpy")
OPTIONAL_PACKAGES = (
    "intel-extension-for-pytorch",
    "oneccl-bind-pt",
    *package_conflicts.OPTIONAL_PACKAGES,
)
PIP_COMMAND = f"{sys.executable} -m pip"
CHECK_TIMEOUT = 3600  # seconds per check; the kernel probes have shorter timeouts


def _get_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def _get_host_info() -> dict[str, Any]:
    from ..ops.hardware import host, topology

    isa, (cores, reason) = host.get_isa(), host.get_core_limit()
    return {
        "cpu": host.get_cpu_name(),
        "isa": isa.name if isa else "none",
        "usable_cores": cores,
        "cores_limited_by": reason,
        "numa_nodes": len({core.node for core in topology.list_cores()}) or 1,
        "free_memory_gb": round(host.get_available_memory() / 1e9, 1),
    }


def _check_versions(versions: dict[str, str | None]) -> list[dict[str, str]]:
    from packaging.requirements import Requirement

    problems = []
    for requirement in map(Requirement, metadata.requires("cpullm-ipex") or ()):
        version = _get_version(requirement.name)
        if not requirement.marker and not (
            version and requirement.specifier.contains(version, prereleases=True)
        ):
            problem = f"{requirement} is required, but {version or 'none'} is installed"
            problems.append({"problem": problem, "fix": f"{PIP_COMMAND} install '{requirement}'"})
    reason = package_conflicts.get_ipex_unavailable_reason()
    if reason and versions["intel-extension-for-pytorch"]:
        problems.append(
            {"problem": reason, "fix": f"{PIP_COMMAND} uninstall -y intel-extension-for-pytorch"}
        )
    return problems


def _find_conflicts() -> list[dict[str, str]]:
    import torch  # noqa: F401  (a failure here is attributed to torch)

    problems = [
        {
            "problem": f"{conflict.package} does not work with this torch: {conflict.problem}",
            "fix": conflict.uninstall_command,
        }
        for conflict in package_conflicts.find_conflicts()
    ]
    package_conflicts.disable_conflicting_packages(quiet=True)
    return problems


def _probe_kernels(dtype: str) -> list[dict[str, Any]]:
    import torch

    from ..backend_table import get_backends

    table = get_backends(getattr(torch, dtype), "auto")
    return [
        {
            "dtype": dtype,
            "op": op,
            "chosen": selected_backend,
            "verdicts": {
                backend: result.failure or "ok"
                for (probed_op, backend), result in table.probe_results.items()
                if probed_op == op
            },
            "refused": table.fallback_reasons.get(op),
        }
        for op, selected_backend in table.selected.items()
    ]


def _get_cache_directory() -> str:
    from ..ops.jit import disk_cache

    return str(disk_cache.get_cache_directory() or "no private, writable directory")


def _import_plugin() -> None:
    from ..plugin import patch  # noqa: F401


def collect_report() -> dict[str, Any]:
    versions = {name: _get_version(name) for name in (*PACKAGES, *OPTIONAL_PACKAGES)}
    report: dict[str, Any] = {
        "host": {"python": platform.python_version(), "system": platform.platform()}
    }
    report["host"]["ipex"] = package_conflicts.get_ipex_unavailable_reason() or "available"
    report |= {"packages": versions, "kernels": [], "problems": _check_versions(versions)}
    try:
        report["host"] |= _get_host_info()
    except (ImportError, OSError):  # the child process hits the same error and reports it
        report["host"]["cpu"] = platform.processor()
    with ChildProcess() as child:  # any of these imports may crash the process
        call, package = functools.partial(child.call, timeout=CHECK_TIMEOUT), "torch"
        try:
            report["problems"] += call(_find_conflicts)
            package = "llvmlite"
            for dtype in ("float32", "bfloat16", "float16"):
                report["kernels"] += call(_probe_kernels, dtype)
            report["host"]["kernel_cache"] = call(_get_cache_directory)
            package = "transformers"
            call(_import_plugin)
        except (ChildCallError, ChildExitError) as error:
            if version := versions[package]:
                fix = f"{PIP_COMMAND} install --force-reinstall --no-deps '{package}=={version}'"
            else:
                fix = f"{PIP_COMMAND} install {package}"
            reason = " ".join(str(error).split())
            report["problems"].append(
                {"problem": f"{package} cannot be used: {reason}", "fix": fix}
            )
    return report


def format_report(report: dict[str, Any]) -> str:
    lines = ["Host", *(f"  {name:28}{value}" for name, value in report["host"].items()), "Packages"]
    lines += [
        f"  {name:28}{value or 'not installed'}" for name, value in report["packages"].items()
    ]
    lines.append("Kernels")
    for kernel in report["kernels"]:
        probe_summary = ", ".join(
            f"{name}: {verdict}" for name, verdict in kernel["verdicts"].items()
        )
        row = "  {dtype:10}{op:18}{chosen:17}".format(**kernel)
        lines.append(row + (probe_summary or kernel["refused"] or ""))
    lines.append("Problems" if report["problems"] else "No problems found.")
    lines += [
        f"  {problem['problem']}\n    fix: {problem['fix']}" for problem in report["problems"]
    ]
    return "\n".join(lines)
