"""The backend table: which implementation runs each op on this host."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch

from ...package_conflicts import get_ipex_unavailable_reason
from ..hardware import host
from . import probe
from .probe import Candidate, ProbeResult

logger = logging.getLogger("cpullm_ipex")

BACKENDS = ("auto", "jit", "ipex", "torch")
MANY_ROWS_THRESHOLD = 16  # from this row count, GEMMs are compute-bound and not memory-bound
TORCH_MANY_ROWS_THRESHOLD = 4  # torch's 16-bit GEMMs can cost as much per row as for the first row
# Above one sequence's draft tokens, which should round as its decode step does.
BF16_MANY_ROWS_THRESHOLD = 9
BF16_MANY_SEQUENCES_THRESHOLD = 6
MIN_SPEEDUP = 1.25  # required of a later candidate, so that timing noise does not select it


class BackendSpec(NamedTuple):
    """A value of the `backend` option, and the ops that must run on torch because they crashed."""

    name: str
    disabled_ops: frozenset[str] = frozenset()


type BackendOption = str | BackendSpec


@dataclass(frozen=True)
class BackendTable:
    selected: dict[str, str]  # op -> backend
    fallback_reasons: dict[str, str]  # op -> why its kernel is not used
    # (op, backend) -> result
    probe_results: dict[tuple[str, str], ProbeResult] = field(default_factory=dict)

    def select_for_rows(self, row_count: int, sequence_count: int = 1) -> dict[str, str]:
        """Return the backend of each op for a plan over `row_count` rows."""
        threshold = (
            MANY_ROWS_THRESHOLD
            if self.selected["linear_few_rows"] == "jit"
            else TORCH_MANY_ROWS_THRESHOLD
        )
        if self.selected["linear_many_rows"] == "jit-bfloat16":
            threshold = min(
                threshold,
                row_count
                if sequence_count >= BF16_MANY_SEQUENCES_THRESHOLD
                else BF16_MANY_ROWS_THRESHOLD,
            )
        size_class = "linear_many_rows" if row_count >= threshold else "linear_few_rows"
        backends = (
            self.selected if row_count == 1 else self.get_active_backends()
        )  # 1 row needs no brgemm
        return backends | {"linear": backends[size_class]}

    def get_active_backends(self) -> dict[str, str]:
        """Return `selected`, without the bfloat16 brgemm while `torch.backends.mkldnn` is disabled.

        torch's bfloat16 brgemm then throws, which aborts the process inside generated code. Its
        float32 brgemm falls back to BLAS.
        """
        if torch.backends.mkldnn.enabled:
            return self.selected
        active = self.selected | {"attention": self.selected["attention"].removesuffix("-bfloat16")}
        if active["linear_many_rows"] == "brgemm":
            jit_result = self.probe_results.get(("linear_many_rows", "jit-bfloat16"))
            active["linear_many_rows"] = (
                "jit-bfloat16" if jit_result and not jit_result.failure else "torch"
            )
        return active


OPS = (
    "linear_few_rows",
    "linear_many_rows",
    "quantized",
    "experts",
    "norm",
    "elementwise",
    "rope",
    "gather",
    "attention",
)
TORCH_BACKENDS = BackendTable(dict.fromkeys(OPS, "torch"), {})


def _get_backend_family(candidate: Candidate) -> str:
    """Return the value of the `backend` option that requests `candidate`."""
    return next((name for name in ("torch", "ipex") if name in candidate.backend), "jit")


def _get_excluded_ops(disabled_ops: frozenset[str]) -> dict[str, str]:
    """Return the ops whose kernels must not be probed, each with the reason."""
    if host.get_isa() is None:
        return dict.fromkeys(
            OPS, "the kernels require Linux with AVX2 or NEON, allowed by CPULLM_MAX_ISA"
        )
    torch_ops = [op for op in os.environ.get("CPULLM_TORCH_OPS", "").split(",") if op]
    if unknown := set(torch_ops) - set(OPS):
        raise ValueError(
            f"CPULLM_TORCH_OPS contains {min(unknown)!r}; valid ops are {', '.join(OPS)}"
        )
    crashed = dict.fromkeys(sorted(disabled_ops), "its kernel crashed an earlier engine")
    return crashed | dict.fromkeys(torch_ops, "it is listed in CPULLM_TORCH_OPS")


def _probe_candidates(
    candidates: Sequence[Candidate], dtype: torch.dtype
) -> dict[Candidate, ProbeResult]:
    """Probe in two rounds, so that a fallback is compiled only on hosts that need it."""
    preferred = [c for c in candidates if not c.is_fallback]
    results = dict(zip(preferred, probe.run_probes(preferred, dtype), strict=True))
    covered = {(c.op, _get_backend_family(c)) for c in preferred if not results[c].failure}
    fallbacks = [
        c for c in candidates if c.is_fallback and (c.op, _get_backend_family(c)) not in covered
    ]
    return results | dict(zip(fallbacks, probe.run_probes(fallbacks, dtype), strict=True))


def select_backends(
    candidates: Sequence[Candidate], dtype: torch.dtype, option: BackendOption
) -> BackendTable:
    """Select the fastest candidate that passes its probe for each op, or else torch.

    A backend named in `option` runs every op that it implements, regardless of speed.
    """
    backend, disabled_ops = option if isinstance(option, BackendSpec) else BackendSpec(option)
    if backend not in BACKENDS:
        raise ValueError(f"backend is {backend!r}; choose one of {', '.join(BACKENDS)}")
    if backend == "ipex" and (reason := get_ipex_unavailable_reason()):
        raise RuntimeError(f"backend 'ipex' cannot run: {reason}")
    fallback_reasons = {} if backend == "torch" else _get_excluded_ops(disabled_ops)
    allowed_families = {"torch"} if backend == "torch" else {"torch", "jit", backend}
    if backend == "auto" and not get_ipex_unavailable_reason():
        allowed_families.add("ipex")
    eligible = [
        c
        for c in candidates
        if _get_backend_family(c) in allowed_families
        and (c.op not in fallback_reasons or _get_backend_family(c) == "torch")
        and c.is_applicable(dtype)
    ]
    results = _probe_candidates(eligible, dtype)

    selected = dict(TORCH_BACKENDS.selected)
    for op in OPS:
        op_candidates = [c for c in eligible if c.op == op and c in results]
        op_candidates = [
            c for c in op_candidates if _get_backend_family(c) == backend
        ] or op_candidates
        passed = [c for c in op_candidates if not results[c].failure]
        best_seconds = float("inf")
        for candidate in passed:
            if results[candidate].seconds * MIN_SPEEDUP < best_seconds:
                selected[op], best_seconds = candidate.backend, results[candidate].seconds
        kernels = [c for c in op_candidates if _get_backend_family(c) != "torch"]
        if kernels and not set(kernels) & set(passed):
            fallback_reasons[op] = results[kernels[0]].failure or ""

    for reason in dict.fromkeys(fallback_reasons.values()):
        ops = [op for op in fallback_reasons if fallback_reasons[op] == reason]
        implemented_ops = {c.op for c in candidates if _get_backend_family(c) == backend}
        if backend == "jit" or (backend == "ipex" and implemented_ops & set(ops)):
            raise RuntimeError(f"backend {backend!r} cannot run {', '.join(ops)}: {reason}")
        logger.warning("Using plain torch for %s: %s", ", ".join(ops), reason)
    return BackendTable(
        selected, fallback_reasons, {(c.op, c.backend): v for c, v in results.items()}
    )
