"""Compare throughput with unpatched transformers, other engines and the host's roofline."""

import functools
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoModelForCausalLM

from ..backend_table import get_backends
from ..model_paths import resolve_model_path
from ..ops import roofline
from ..ops.gemm import bf16
from ..ops.hardware import host
from ..ops.runtime import thread_pool
from ..plugin.description import describe
from ..plugin.loading import load
from ..plugin.quantization import count_weights_by_bits, get_stored_bytes
from ..plugin.state import get_patch_state
from ..plugin.tokenizer_loading import load_pretrained_tokenizer
from .quality import measure_quality, read_windows
from .throughput import (
    Benchmark,
    Rates,
    Workload,
    build_generate_timer,
    measure_rates,
    run_benchmarks,
)

PATCHED_LABEL, UNPATCHED_LABEL, ROOFLINE_LABEL = "cpullm_ipex", "transformers", "hardware limit"


class RooflineBenchmark:
    """A benchmark that only reads the weights and multiplies by them, at the host's peak rates."""

    def __init__(self, model: Any) -> None:
        head, embedding = model.get_output_embeddings().weight, model.get_input_embeddings().weight
        body = [p for p in model.parameters() if p is not head and p is not embedding]
        # A token activates only some of the experts, which are the three-dimensional parameters.
        top_k = getattr(model.config, "num_experts_per_tok", 0)
        active_fractions = [top_k / len(p) if p.ndim == 3 else 1 for p in body]
        self._body_parameter_count = sum(
            fraction * p.numel() for fraction, p in zip(active_fractions, body, strict=True)
        )
        self._head_parameter_count = head.numel()
        self._bits = next(iter(count_weights_by_bits(model).most_common()), (None,))[0]
        self._sizes = [
            (1, get_stored_bytes(head)),
            *zip(active_fractions, map(get_stored_bytes, body), strict=True),
        ]
        config = model.config
        # Multiply-adds per query and key.
        self._attention_products = config.num_hidden_layers * config.hidden_size * 2
        state = get_patch_state(model)
        table = get_backends(model.dtype, state.backend).selected if state else {}
        if not self._bits and table.get("linear_many_rows") in bf16.FORMATS:
            self._bits = 16
        self._kv_bytes_per_token = state.get_dimensions(model).kv_bytes_per_token if state else 0
        self.samples: list[tuple[float, float]] = []

    def __call__(self, workload: Workload) -> Rates:
        bandwidth = roofline.measure_memory_bandwidth()
        flops = roofline.measure_peak_operations(self._bits)
        self.samples.append((bandwidth, flops))

        float_flops = roofline.measure_peak_operations(None) if self._bits else flops

        def compute_rate(token_count: int, kv_len: float, sequence_count: int) -> float:
            products = token_count * self._body_parameter_count
            products += sequence_count * self._head_parameter_count
            compute_seconds = 2 * products / flops
            compute_seconds += 2 * token_count * kv_len * self._attention_products / float_flops
            weight_bytes = sum(
                (1 - (1 - fraction) ** token_count) * size for fraction, size in self._sizes
            )
            kv_bytes = sequence_count * kv_len * self._kv_bytes_per_token
            memory_seconds = (weight_bytes + kv_bytes) / bandwidth
            return token_count / max(compute_seconds, memory_seconds)

        return Rates(
            compute_rate(workload.prompt_tokens, workload.prompt_tokens / 2, 1),
            compute_rate(1, workload.context, 1),
            compute_rate(workload.batch_size, workload.context, workload.batch_size),
        )

    def __str__(self) -> str:
        bandwidth, flops = map(statistics.median, zip(*self.samples, strict=True))
        units = {None: "GFLOP/s in float32", 16: "GFLOP/s in bfloat16"}
        unit = units.get(self._bits, f"GOP/s in int{self._bits}")
        return f"{bandwidth / 1e9:.1f} GB/s of memory reads, {flops / 1e9:.0f} {unit}"


def _load_unpatched_model(name: str, dtype: str) -> Any:
    directory, file_options = resolve_model_path(name)
    return AutoModelForCausalLM.from_pretrained(directory, **file_options, dtype=dtype)


def compare_quality(
    name: str, reference: str, text_path: Path, max_windows: int, **options: Any
) -> str:
    windows = read_windows(text_path, load_pretrained_tokenizer(reference), max_windows)
    model = load(name, **options)
    quality = measure_quality(model, _load_unpatched_model(reference, "float32"), windows)
    return f"{describe(model)}\n\n{quality}"


def compare_speed(
    name: str,
    workload: Workload,
    round_count: int,
    include_unpatched: bool,
    peers: Mapping[str, Benchmark],
    **options: Any,
) -> tuple[str, dict[str, Rates]]:
    """Run the benchmark, and return its report and its rates. `options` are those of `load`."""
    model = load(name, speculation="off", **options)
    benchmarks: dict[str, Benchmark] = {
        PATCHED_LABEL: functools.partial(measure_rates, build_generate_timer(model))
    }
    lines = [str(describe(model)), ""]
    # The roofline measurements require kernels.
    if roofline_benchmark := host.get_isa() and RooflineBenchmark(model):
        benchmarks[ROOFLINE_LABEL] = roofline_benchmark
    results = run_benchmarks(benchmarks | dict(peers), workload, round_count)
    if include_unpatched:  # one round only: it takes many times as long as all the others
        timer = build_generate_timer(_load_unpatched_model(name, options.get("dtype", "auto")))
        results[UNPATCHED_LABEL] = measure_rates(timer, workload)

    lines += [
        f"Tokens per second on {thread_pool.get_thread_count()} threads. "
        f"In parentheses: {PATCHED_LABEL}'s rate divided by that row's.",
        f"Prefill of {workload.prompt_tokens} tokens; "
        f"decode at a context of {workload.context} tokens; "
        f"batch size {workload.batch_size}. Median of {round_count} rounds.",
        *([f"Limits: {roofline_benchmark}."] if roofline_benchmark else []),
        "",
        f"| {'':24} | {'Prefill':15} | {'Decode':15} | {'Batch':15} |",
        f"| {'-' * 24} | {'-' * 15} | {'-' * 15} | {'-' * 15} |",
    ]
    for engine, rates in results.items():
        ratio_format = {PATCHED_LABEL: "", ROOFLINE_LABEL: " ({:.0%})"}.get(engine, " ({:.2f}x)")
        cells = (
            f"{rate:.1f}" + ratio_format.format(patched_rate / rate)
            for rate, patched_rate in zip(rates, results[PATCHED_LABEL], strict=True)
        )
        lines.append(f"| {engine:24} | {' | '.join(f'{cell:15}' for cell in cells)} |")
    return "\n".join(lines), results
