"""Time encoder, encoder-decoder and speech models, unpatched and patched."""

import argparse
import copy
import operator
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import transformers

import cpullm_ipex

SHORT_TEXT = "The film was a delight from start to finish."
LONG_TEXT = " ".join([SHORT_TEXT] * 30)
LENGTH_OPTIONS = {"min_new_tokens": 16, "max_new_tokens": 16}


def compare_latency(
    label: str, original: Any, run: Callable[[Any], object], round_count: int
) -> None:
    targets = original, cpullm_ipex.patch(copy.deepcopy(original))
    times: list[list[float]] = [[], []]
    for _ in range(round_count + 1):
        for target, seconds in zip(targets, times, strict=True):
            start = time.perf_counter()
            run(target)
            seconds.append(time.perf_counter() - start)
    original_ms, patched_ms = (1e3 * statistics.median(seconds[1:]) for seconds in times)
    print(
        f"| {label} | {original_ms:.1f} | {patched_ms:.1f} | {original_ms / patched_ms:.2f}x |",
        flush=True,
    )


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for task, name in (
        ("feature-extraction", "sentence-transformers/all-MiniLM-L6-v2"),
        ("text-classification", "distilbert/distilbert-base-uncased-finetuned-sst-2-english"),
    ):
        pipe = transformers.pipeline(task, name)
        for size, text in (("short", SHORT_TEXT), ("medium", SHORT_TEXT * 3), ("long", LONG_TEXT)):
            compare_latency(f"{task}, {size}", pipe, operator.methodcaller("__call__", text), 9)

    name = "google-t5/t5-small"
    inputs = transformers.AutoTokenizer.from_pretrained(name)(
        f"summarize: {LONG_TEXT}", return_tensors="pt"
    )
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    compare_latency(
        "summarization", model, lambda target: target.generate(**inputs, **LENGTH_OPTIONS), 3
    )

    audio = np.random.default_rng(0).normal(0, 0.1, 80_000).astype(np.float32)
    pipe = transformers.pipeline("automatic-speech-recognition", "openai/whisper-tiny")
    compare_latency(
        "speech",
        pipe,
        lambda target: target(audio, generate_kwargs=LENGTH_OPTIONS | {"num_beams": 1}),
        3,
    )


if __name__ == "__main__":
    main()
