"""Prometheus metrics, under vLLM's names so that its dashboards work."""

import time
from collections.abc import Sequence
from typing import Any

import prometheus_client as prometheus

from .processing.output_processor import GenerationJob
from .protocol import EngineReady, SchedulerStats, TokenOutput

_LATENCY_BUCKETS = (
    0.001,
    0.005,
    0.01,
    0.02,
    0.04,
    0.06,
    0.08,
    0.1,
    0.25,
    0.5,
    0.75,
    1,
    2.5,
    5,
    7.5,
)
_LATENCY_BUCKETS += (10, 20, 40, 80, 160, 640, 2560)  # type: ignore[assignment]
_TOKEN_BUCKETS = [step * 10**power for power in range(6) for step in (1, 2, 5)]

GAUGES = {
    "num_requests_running": "Sequences that hold KV blocks.",
    "num_requests_waiting": "Sequences waiting to be scheduled.",
    "kv_cache_usage_perc": "The fraction of KV blocks in use, from 0 to 1.",
}
COUNTERS = {
    "prompt_tokens": "Prompt tokens.",
    "prompt_tokens_cached": "Prompt tokens that were found in the cache.",
    "prefix_cache_queries": "Prompt tokens looked up in the prefix cache.",
    "prefix_cache_hits": "Prompt tokens that were found in the cache.",
    "generation_tokens": "Generated tokens.",
    "num_preemptions": "Sequence preemptions.",
    "corrupted_requests": "Sequences that failed in the engine.",
    "spec_decode_num_drafts": "Speculative drafts.",
    "spec_decode_num_draft_tokens": "Proposed draft tokens.",
    "spec_decode_num_accepted_tokens": "Accepted draft tokens.",
}
HISTOGRAMS = {
    "time_to_first_token_seconds": "From arrival to the first token.",
    "inter_token_latency_seconds": "From one token to the next.",
    "request_time_per_output_token_seconds": "A sequence's mean time between tokens.",
    "e2e_request_latency_seconds": "From arrival to the last token.",
    "request_queue_time_seconds": "From arrival to the first step.",
    "request_inference_time_seconds": "From the first step to the last token.",
    "request_prefill_time_seconds": "From the first step to the first token.",
    "request_decode_time_seconds": "From the first token to the last.",
    "request_prompt_tokens": "A sequence's prompt tokens.",
    "request_prefill_kv_computed_tokens": "A sequence's prompt tokens that were not cached.",
    "request_generation_tokens": "A sequence's generated tokens.",
    "request_max_num_generation_tokens": "The maximum token count of any of a request's choices.",
    "request_params_n": "A request's n.",
    "request_params_max_tokens": "A request's max_tokens.",
    "iteration_tokens_total": "Tokens in a step.",
}


class Metrics:
    def __init__(self, model_name: str, engine_info: EngineReady) -> None:
        self.registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self.registry)
        self._labels = {"model_name": model_name, "engine": "0"}
        self.series: dict[str, Any] = {}
        for metric_type, table in ((prometheus.Gauge, GAUGES), (prometheus.Counter, COUNTERS)):
            self.series |= {
                name: self._register_metric(metric_type, name, description)()
                for name, description in table.items()
            }
        for name, description in HISTOGRAMS.items():
            buckets = _LATENCY_BUCKETS if name.endswith("seconds") else _TOKEN_BUCKETS
            self.series[name] = self._register_metric(
                prometheus.Histogram, name, description, buckets=buckets
            )()
        counter, gauge = prometheus.Counter, prometheus.Gauge
        self.get_success_counter = self._register_metric(
            counter, "request_success", "Finished sequences.", ["finished_reason"]
        )
        self.get_source_counter = self._register_metric(
            counter, "prompt_tokens_by_source", "Prompt tokens.", ["source"]
        )
        self._waiting = self._register_metric(
            gauge, "num_requests_waiting_by_reason", "Waiting sequences.", ["reason"]
        )("capacity")
        for reason in ("stop", "length", "abort", "error"):
            self.get_success_counter(reason)
        self._register_metric(
            gauge, "engine_sleep_state", "The engine never sleeps.", ["sleep_state"]
        )("awake").set(1)
        config = engine_info.cache_config
        self._register_metric(gauge, "cache_config_info", "The KV cache.", list(config))(
            *config.values()
        ).set(1)
        self.restarts = counter(
            "cpullm:engine_restarts", "Engine restarts.", registry=self.registry
        )

    def _register_metric(
        self,
        metric_type: Any,
        name: str,
        description: str,
        extra_labels: Sequence[str] = (),
        **options: Any,
    ) -> Any:
        """Register a metric. Return a function from the values of `extra_labels` to a series."""
        metric = metric_type(
            f"vllm:{name}",
            description,
            [*self._labels, *extra_labels],
            registry=self.registry,
            **options,
        )
        return lambda *values: metric.labels(*self._labels.values(), *values)

    def observe_histograms(self, **values: float) -> None:
        for name, value in values.items():
            self.series[name].observe(value)

    def record_stats(self, stats: SchedulerStats) -> None:
        self.series["num_requests_running"].set(stats.running)
        self.series["num_requests_waiting"].set(stats.waiting)
        self._waiting.set(stats.waiting)
        self.series["kv_cache_usage_perc"].set(stats.kv_usage)
        for tokens in stats.step_tokens:
            self.observe_histograms(iteration_tokens_total=tokens)
        for name, count in stats.counts.items():
            self.series[name].inc(count)


class SequenceMetrics:
    """Records one sequence's latencies and token counts."""

    def __init__(self, metrics: Metrics, job: GenerationJob, prompt_tokens: int) -> None:
        self._metrics, self._job, self._num_prompt_tokens = metrics, job, prompt_tokens
        self._arrival_time = time.monotonic()
        self._first_output: TokenOutput | None = None
        self._last_token_time = 0.0
        self.num_tokens = 0

    def record_token(self, output: TokenOutput) -> None:
        metrics = self._metrics
        if self._first_output is None:
            self._first_output = output
            metrics.observe_histograms(time_to_first_token_seconds=output.time - self._arrival_time)
            for name in ("prompt_tokens", "prefix_cache_queries"):
                metrics.series[name].inc(self._num_prompt_tokens)
            for name in ("prompt_tokens_cached", "prefix_cache_hits"):
                metrics.series[name].inc(output.num_cached_tokens)
            metrics.get_source_counter("local_cache_hit").inc(output.num_cached_tokens)
            metrics.get_source_counter("local_compute").inc(
                self._num_prompt_tokens - output.num_cached_tokens
            )
        else:
            metrics.series["inter_token_latency_seconds"].observe(
                output.time - self._last_token_time
            )
        metrics.series["generation_tokens"].inc()
        self._last_token_time, self.num_tokens = output.time, self.num_tokens + 1

    def record_finish(self, reason: str) -> None:
        self._metrics.get_success_counter("stop" if reason == "tool_calls" else reason).inc()
        if (first := self._first_output) is None:
            return
        self._metrics.observe_histograms(
            e2e_request_latency_seconds=self._last_token_time - self._arrival_time,
            request_queue_time_seconds=first.first_scheduled_time - self._arrival_time,
            request_inference_time_seconds=self._last_token_time - first.first_scheduled_time,
            request_prefill_time_seconds=first.time - first.first_scheduled_time,
            request_decode_time_seconds=self._last_token_time - first.time,
            request_time_per_output_token_seconds=(self._last_token_time - first.time)
            / max(1, self.num_tokens - 1),
            request_prompt_tokens=self._num_prompt_tokens,
            request_prefill_kv_computed_tokens=self._num_prompt_tokens - first.num_cached_tokens,
            request_generation_tokens=self.num_tokens,
        )
        if max_tokens := self._job.request_template.params.max_tokens:
            self._metrics.observe_histograms(request_params_max_tokens=max_tokens)
