"""`describe`: report the backends, replaced modules and fallbacks of a patched model."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch

from ..backend_table import get_backends
from ..engine.engine import Engine
from ..engine.runner import PagedModelRunner
from ..ops.hardware import host
from ..ops.runtime import thread_pool
from ..package_conflicts import get_ipex_unavailable_reason
from .fallback import UnsupportedError
from .generation.generate import get_transformers_loop_reason
from .modules.attention import ConfigView, is_attention
from .modules.replacements import FastForward
from .patch import unwrap_model
from .quantization import count_weights_by_bits, get_stored_bytes
from .state import PatchState, get_patch_state


@dataclass(frozen=True)
class Description:
    """The result of `describe`. `str` formats it as a report."""

    model: str
    depth: str | None  # "program" or "layers"; None if the model is not patched
    attention: str  # "brgemm", "jit", "ipex" or "torch"
    settings: dict[str, str]  # weights, KV cache and speculation
    backends: dict[str, str]  # op -> backend
    replaced: dict[str, int]  # module class -> count
    left_alone: dict[str, int]  # module class -> count, for unpatched modules with weights
    reasons: list[str]

    def __str__(self) -> str:
        if self.depth is None:
            return f"{self.model}: not patched"

        def format_table(table: dict[str, Any]) -> str:
            return ", ".join(f"{name}: {value}" for name, value in table.items()) or "none"

        isa = host.get_isa()
        lines = [
            f"{self.model}, patched at depth {self.depth!r}",
            f"host        {host.get_cpu_name()}, {isa.name if isa else 'no kernels'}, "
            f"{thread_pool.get_thread_count()} threads",
            *(f"{name:12}{value}" for name, value in self.settings.items()),
            f"ops         {format_table(self.backends)}",
            f"replaced    {format_table(self.replaced)}",
            f"left alone  {format_table(self.left_alone)}",
            *(f"reason      {reason}" for reason in self.reasons),
        ]
        return "\n  ".join(lines)


def describe(target: Any) -> Description:
    """Return each op's backend, the replaced and unpatched modules, and the fallback reasons.

    The settings are those of `target.generate` with the model's generation config.
    """
    return _build_description(unwrap_model(target), engine=None)


def describe_engine(model: Any, engine: Engine) -> Description:
    """Return the description of `model` as `engine` runs it, rather than as `generate` does."""
    return _build_description(model, engine)


def _build_description(model: Any, engine: Engine | None) -> Description:
    name = f"{type(model).__name__} in {str(model.dtype).removeprefix('torch.')}"
    if not (state := get_patch_state(model)):
        return Description(name, None, "torch", {}, {}, {}, {}, [])
    backends = get_backends(model.dtype, state.backend)
    active_backends = backends.get_active_backends()
    reasons = [f"{op} is on torch: {reason}" for op, reason in backends.fallback_reasons.items()]
    if active_backends["attention"] == "brgemm" and not torch.backends.mkldnn.enabled:
        reasons.append("torch.backends.mkldnn is disabled, so torch runs brgemm calls on BLAS")
    try:
        state.get_engine(model)
        depth, unsupported_reason = "program", None
    except UnsupportedError as error:
        depth, unsupported_reason = "layers", str(error)
    if engine is None:
        is_speculative, decoding_reasons = _describe_generate(model, state, unsupported_reason)
    else:
        is_speculative, decoding_reasons = _describe_runner(engine, unsupported_reason)
    reasons += decoding_reasons

    replaced: Counter[str] = Counter()
    left_alone: Counter[str] = Counter()
    attention = active_backends["attention"] if depth == "program" else "torch"
    for module in model.modules():
        if isinstance(vars(module).get("config"), ConfigView):
            attention = active_backends["attention"]
        elif not isinstance(vars(module).get("forward"), FastForward):
            if depth == "layers" and (module._parameters or is_attention(module)):
                left_alone[type(module).__name__] += 1
            continue
        replaced[type(module).__name__] += 1
    if left_alone:
        reasons.append("a module is left alone if no kernel is known to compute the same function")
    if state.backend == "auto" and "ipex" not in active_backends.values():
        reason = get_ipex_unavailable_reason() or "none is faster here"
        reasons.append(f"no op is on IPEX: {reason}")
    draft_source = "with a draft model" if state.draft_model else "from the context"
    settings = {
        "weights": _format_weights(model),
        "KV cache": "int8" if state.int8_kv_cache else "the model's dtype",
        "speculation": draft_source if is_speculative else "off",
    }
    attention = attention.removesuffix("-bfloat16")
    return Description(
        name, depth, attention, settings, active_backends, replaced, left_alone, reasons
    )


def _describe_generate(
    model: Any, state: PatchState, unsupported_reason: str | None
) -> tuple[bool, list[str]]:
    """Return whether `model.generate` speculates, and the reasons for its fallbacks."""
    if not model.can_generate():
        return False, []
    if not (reason := unsupported_reason or get_transformers_loop_reason(model, state)):
        return state.enable_speculation, []
    reasons = [f"generate() runs transformers' loop, without speculation: {reason}"]
    if unsupported_reason and (state.int8_kv_cache or state.draft_model):
        reasons.append("kv_cache_dtype and the draft model apply to the server, not to generate()")
    return False, reasons


def _describe_runner(engine: Engine, unsupported_reason: str | None) -> tuple[bool, list[str]]:
    """Return whether `engine` speculates, and the reasons for its runner's fallbacks."""
    reasons = []
    if unsupported_reason:
        if isinstance(engine.runner, PagedModelRunner):
            mode = "on packed batches"
        else:
            mode = "one sequence at a time, without speculation"
        reasons.append(f"the engine runs the model's forward {mode}: {unsupported_reason}")
    return engine.draft_proposer is not None, reasons


def _format_weights(model: Any) -> str:
    num_parameters = sum(parameter.numel() for parameter in model.parameters())
    quantized_fractions = [
        f"{count / num_parameters:.0%} int{bits}"
        for bits, count in count_weights_by_bits(model).most_common()
    ]
    stored_bytes = sum(map(get_stored_bytes, model.parameters()))
    return ", ".join([f"{stored_bytes / 1e6:.0f} MB", *quantized_fractions])
