"""Compare every interface with other engines, on inputs that were not used for tuning."""

import argparse
import copy
import functools
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import peers
import peft
import random_gguf
import torch
import transformers
from harness import BenchmarkServer, build_timer, measure_interleaved, start_process, start_server
from random_gguf import LlamaDimensions

import cpullm_ipex
from cpullm_ipex.bench.throughput import (
    Workload,
    build_generate_timer,
    measure_rates,
    run_benchmarks,
)
from cpullm_ipex.ops.runtime.thread_pool import get_thread_count

WORDS = " ".join(topics[name] for name in sorted(topics)).split()
NEW_TOKENS = 64
MODEL_DIMENSIONS = {
    "hidden 1,184, inner 3,232": LlamaDimensions(1184, 3232, 16, 2, 80, 12, 32000),
    "hidden 1,001, inner 2,503, F16": LlamaDimensions(1001, 2503, 11, 1, 96, 8, 32000),
    "vocabulary 151,936": LlamaDimensions(896, 4864, 14, 2, 64, 8, 151936),
    "heads of 128": LlamaDimensions(2048, 5632, 16, 8, 128, 4, 32000),
    "heads of 256": LlamaDimensions(1152, 6912, 4, 1, 256, 8, 32000),
}
SCHEMA = {"type": "array", "minItems": 99, "items": {"type": "string", "maxLength": 9}}
FEATURES: dict[str, dict[str, Any]] = {
    "greedy": {"temperature": 0},
    "penalties and top_p": {
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.5,
    },
    "logprobs": {"temperature": 0, "logprobs": True, "top_logprobs": 5},
    "a JSON schema": {
        "temperature": 0,
        "ignore_eos": False,
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "words", "schema": SCHEMA},
        },
    },
}
_texts = (" ".join(WORDS[start : start + 40]) for start in range(0, len(WORDS), 40))


def build_chat() -> list[dict[str, str]]:
    """Return a unique chat, so that it misses the prefix cache."""
    return [{"role": "user", "content": next(_texts)}]


def print_row(label: str, seconds: dict[str, float]) -> None:
    """Print the first entry's time, which is cpullm_ipex's, and the others' ratios to it."""
    baseline, *others = seconds.items()
    cells = ", ".join(f"{name} {value / baseline[1]:.2f}x" for name, value in others)
    print(f"| {label} | {1e3 * baseline[1]:.1f} ms | {cells} |", flush=True)


def compare_lengths_and_batches(args: argparse.Namespace) -> None:
    model = cpullm_ipex.load(args.model, "int4", speculation="off")
    timers: dict[str, Callable[..., tuple[float, float]]] = {
        "cpullm_ipex": build_generate_timer(model)
    }
    timers["llama.cpp"] = functools.partial(peers.time_llama_cpp, args.llama_tools, args.gguf)
    if args.openvino:
        timers["OpenVINO"] = functools.partial(
            peers.time_openvino, args.openvino_python, args.openvino
        )
    runs: dict[str, Callable[..., float]]
    for length in (1, 7, 33, 200, 2000, 8000):
        runs = {name: lambda t=timer, n=length: t(1, n, 1)[0] for name, timer in timers.items()}
        print_row(
            f"generate, a prompt of {length}", measure_interleaved(runs, 3 if length < 100 else 1)
        )
    for size in (2, 3, 7, 64):
        runs = {
            name: lambda t=timer, n=size: t(n, 16, 33)[1] / 32 for name, timer in timers.items()
        }
        print_row(f"generate, a step of {size} sequences", measure_interleaved(runs, 1))
    ids, sizes = (
        torch.randint(100, 30000, (1, 50)),
        {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS},
    )
    runs = {"cpullm_ipex": build_timer(lambda: model.generate(ids, num_beams=4, **sizes))}
    if args.openvino:  # llama.cpp has no beams
        runs["OpenVINO"] = lambda: sum(timers["OpenVINO"](1, 50, NEW_TOKENS, 4))
    print_row("generate, 4 beams", measure_interleaved(runs, 3))


def compare_dimensions(args: argparse.Namespace) -> None:
    for label, dimensions in MODEL_DIMENSIONS.items():
        with tempfile.TemporaryDirectory() as directory:
            random_gguf.write_gguf(path := Path(directory, "model.gguf"), dimensions)
            timer = build_generate_timer(cpullm_ipex.load(path, speculation="off"))
            benchmarks = {"cpullm_ipex": functools.partial(measure_rates, timer)}
            benchmarks["peer"] = functools.partial(peers.measure_llama_cpp, args.llama_tools, path)
            rates, peer_rates = run_benchmarks(
                benchmarks, Workload(700, 300, batch_size=5), 1
            ).values()
        ratios = " / ".join(f"{a / b:.2f}" for a, b in zip(rates, peer_rates, strict=True))
        print(
            f"| {label} | {' / '.join(f'{rate:.0f}' for rate in rates)} | llama.cpp {ratios} |",
            flush=True,
        )


def build_stream_timer(server: BenchmarkServer, **fields: object) -> Callable[[], float]:
    body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True} | fields
    return build_timer(
        lambda: server.post_raw("/v1/chat/completions", body | {"messages": build_chat()})
    )


def compare_interfaces(args: argparse.Namespace) -> None:
    model = cpullm_ipex.load(args.model, "int4", speculation="off")
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.model)
    pipe = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    llm = cpullm_ipex.LLM(args.model, quantization="int4", speculation="off")
    greedy = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS, "do_sample": False}
    params = cpullm_ipex.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True)

    def run_generate() -> None:
        inputs = tokenizer.apply_chat_template(
            build_chat(), add_generation_prompt=True, return_tensors="pt"
        )
        model.generate(**inputs, **greedy)

    with tempfile.TemporaryDirectory() as directory:
        config = peft.LoraConfig(r=16, target_modules="all-linear")
        peft.get_peft_model(
            transformers.AutoModelForCausalLM.from_pretrained(args.model), config
        ).save_pretrained(directory)
        flags = ("-q", "int4", "--speculation", "off", "--lora-modules", f"lora={directory}")
        llama_command = (
            args.llama_tools / "llama-server",
            "-m",
            args.gguf,
            "-t",
            get_thread_count(),
            "-fa",
            "on",
        )
        with start_server(args.model, *flags) as server, start_process(*llama_command) as peer:
            cases = {
                "generate": build_timer(run_generate),
                "pipeline": build_timer(lambda: pipe(build_chat(), **greedy)),
                "LLM": build_timer(lambda: llm.chat(build_chat(), params, use_tqdm=False)),
                "HTTP, an adapter (the peer has none)": build_stream_timer(
                    server, model="lora", temperature=0
                ),
            }
            for label, run in cases.items():
                print_row(
                    label,
                    measure_interleaved(
                        {
                            "cpullm_ipex": run,
                            "llama-server": build_stream_timer(peer, temperature=0),
                        },
                        5,
                    ),
                )
            for label, fields in FEATURES.items():
                runs = {
                    "cpullm_ipex": build_stream_timer(server, **fields),
                    "llama-server": build_stream_timer(peer, **fields),
                }
                print_row(f"HTTP, {label}", measure_interleaved(runs, 5))

        bodies = [
            {
                "messages": build_chat(),
                "max_tokens": NEW_TOKENS,
                "ignore_eos": True,
                "temperature": 0,
            }
            for _ in range(64)
        ]
        lines = (
            {"custom_id": str(i), "url": "/v1/chat/completions", "body": b}
            for i, b in enumerate(bodies)
        )
        (input_path := Path(directory, "in")).write_text("\n".join(map(json.dumps, lines)))
        command: list[str | Path] = [
            sys.executable,
            "-m",
            "cpullm_ipex",
            "batch",
            input_path,
            "-o",
            Path(directory, "out"),
        ]
        batch_seconds = build_timer(
            lambda: subprocess.run(
                [*command, "--model", args.model, *flags[:4]], check=True, capture_output=True
            )
        )()
        start = time.perf_counter()
        with (
            start_process(*llama_command, "-np", 64, "-c", 64 * 256) as peer,
            ThreadPoolExecutor(64) as pool,
        ):
            list(pool.map(functools.partial(peer.post_raw, "/v1/chat/completions"), bodies))
            print_row(
                "batch, 64 chats, with start-up",
                {"cpullm_ipex": batch_seconds, "llama-server": time.perf_counter() - start},
            )


@torch.no_grad()
def compare_with_unpatched(args: argparse.Namespace) -> None:
    def build_generate_call(**options: object) -> Callable[[Any], object]:
        ids = torch.randint(100, 30000, (1, 50))
        return lambda model: model.generate(ids, min_new_tokens=16, max_new_tokens=16, **options)

    for dtype in ("bfloat16", "float32"):
        reference_model = transformers.AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype)
        cases: dict[str, tuple[dict[str, Any], Callable[..., object]]] = {
            f"forward of {n}": ({}, lambda model, n=n: model(torch.ones(1, n, dtype=torch.int64)))
            for n in (1, 7, 33, 300)
        }
        cases["generate, 4 beams"] = ({}, build_generate_call(num_beams=4))
        cases["generate, with scores"] = (
            {},
            build_generate_call(return_dict_in_generate=True, output_scores=True),
        )
        cases["generate, on torch"] = ({"backend": "torch"}, build_generate_call())
        cases["generate, on torch in int4"] = (
            {"backend": "torch", "quantization": "int4"},
            build_generate_call(),
        )
        for label, (options, run) in cases.items():
            models = {
                "cpullm_ipex": cpullm_ipex.patch(
                    copy.deepcopy(reference_model), speculation="off", **options
                ),
                "unpatched": reference_model,
            }
            runs = {name: build_timer(run, model) for name, model in models.items()}
            print_row(
                f"{label}, {dtype}",
                measure_interleaved(runs, 7 if label.endswith(("1", "7")) else 3),
            )


def main() -> None:
    parts = {
        "lengths_and_batches": compare_lengths_and_batches,
        "shapes": compare_dimensions,
        "interfaces": compare_interfaces,
        "beside_stock": compare_with_unpatched,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-tools", type=Path, help="the bin directory of a native build")
    parser.add_argument("--gguf", type=Path, help="the same model in Q4_0")
    parser.add_argument("--openvino-python", type=Path)
    parser.add_argument("--openvino", type=Path, help="the same model in int4")
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    args = parser.parse_args()
    for name in args.parts:
        parts[name](args)


if __name__ == "__main__":
    main()
