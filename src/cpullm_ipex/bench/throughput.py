"""Measure prefill, decode and batch throughput in the same way for any engine."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch


class Rates(NamedTuple):
    """Tokens per second."""

    prefill: float
    decode: float
    batch: float


@dataclass(frozen=True)
class Workload:
    prompt_tokens: int = 512  # for prefill
    context: int = 16  # each sequence's length when decoding starts
    decode_tokens: int = 64
    batch_size: int = 16
    batch_tokens: int = 32


Benchmark = Callable[[Workload], Rates]
# (sequences, prompt tokens, new tokens) -> seconds until the first token, and from it to the last
Timer = Callable[[int, int, int], tuple[float, float]]


def measure_rates(timer: Timer, workload: Workload) -> Rates:
    batch_seconds = timer(workload.batch_size, workload.context, workload.batch_tokens + 1)[1]
    return Rates(
        prefill=workload.prompt_tokens / timer(1, workload.prompt_tokens, 1)[0],
        decode=workload.decode_tokens / timer(1, workload.context, workload.decode_tokens + 1)[1],
        batch=workload.batch_size * workload.batch_tokens / batch_seconds,
    )


class TimestampStreamer:
    """A streamer that records when the prompt and each later token arrive."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: torch.Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def build_generate_timer(model: Any) -> Timer:
    """Return a timer of greedy `model.generate` on random prompts, which share no prefix."""

    def time_generation(
        sequence_count: int, prompt_tokens: int, new_tokens: int
    ) -> tuple[float, float]:
        ids = torch.randint(model.config.vocab_size, (sequence_count, prompt_tokens))
        streamer, start = TimestampStreamer(), time.perf_counter()
        model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            do_sample=False,
            min_new_tokens=new_tokens,
            max_new_tokens=new_tokens,
            streamer=streamer,
        )
        return streamer.times[1] - start, streamer.times[-1] - streamer.times[1]

    time_generation(1, 2, 2)  # pages the weights in from disk
    return time_generation


def run_benchmarks(
    benchmarks: Mapping[str, Benchmark], workload: Workload, round_count: int
) -> dict[str, Rates]:
    """Return median rates. The benchmarks are interleaved, since a shared host's speed drifts."""
    runs = [{name: run(workload) for name, run in benchmarks.items()} for _ in range(round_count)]
    return {
        name: Rates(*map(statistics.median, zip(*(run[name] for run in runs), strict=True)))
        for name in benchmarks
    }
