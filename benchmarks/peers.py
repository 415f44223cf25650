"""Compare throughput with a native llama.cpp and OpenVINO GenAI. See docs/benchmarks.md."""

import argparse
import functools
import json
import subprocess
from pathlib import Path

from chart import draw_chart

from cpullm_ipex.bench.report import compare_speed
from cpullm_ipex.bench.throughput import Rates, Workload, measure_rates
from cpullm_ipex.ops.runtime.thread_pool import get_thread_count


def run_command(*command: object) -> str:
    return subprocess.run(
        list(map(str, command)), check=True, capture_output=True, text=True
    ).stdout


def time_llama_cpp(
    tools_directory: Path, model: Path, sequence_count: int, prompt_tokens: int, new_tokens: int
) -> tuple[float, float]:
    """Run llama.cpp's benchmarks with flash attention, which is its faster setting on a CPU."""
    common_flags = ("-m", model, "-t", get_thread_count(), "-fa", "on")
    sizes: tuple[object, ...]
    if sequence_count > 1:
        sizes = (
            "-c",
            sequence_count * (prompt_tokens + new_tokens + 256),
            "-npp",
            prompt_tokens,
            "-ntg",
            new_tokens - 1,
        )
        command = (
            tools_directory / "llama-batched-bench",
            *common_flags,
            *sizes,
            "-npl",
            sequence_count,
        )
        result = json.loads(run_command(*command, "--output-format", "jsonl"))
        return result["t_pp"], result["t_tg"]
    sizes = (
        ("-p", prompt_tokens, "-n", 0)
        if new_tokens == 1
        else ("-p", 0, "-n", new_tokens - 1, "-d", prompt_tokens)
    )
    warm_up = ["--no-warmup"] if prompt_tokens > 1000 else []  # a warm-up repeats the prompt
    result = json.loads(
        run_command(
            tools_directory / "llama-bench", *common_flags, *sizes, *warm_up, "-r", 1, "-o", "json"
        )
    )
    return (result[0]["avg_ns"] / 1e9,) * 2


def time_openvino(python: Path, model: Path, *sizes: int) -> tuple[float, float]:
    """Run OpenVINO in a separate environment, since its exporter pins another transformers."""
    script = Path(__file__).with_name("openvino_timer.py")
    return tuple(json.loads(run_command(python, script, model, get_thread_count(), *sizes)))


def measure_llama_cpp(tools_directory: Path, model: Path, workload: Workload) -> Rates:
    return measure_rates(functools.partial(time_llama_cpp, tools_directory, model), workload)


def measure_openvino(python: Path, model: Path, workload: Workload) -> Rates:
    return measure_rates(functools.partial(time_openvino, python, model), workload)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--llama-tools", type=Path, help="the bin directory of a native build")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[])
    parser.add_argument("--openvino-python", type=Path, help="a Python that has openvino-genai")
    parser.add_argument("--openvino", type=Path, nargs="*", default=[], help="exported models")
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--quantization")
    parser.add_argument("--context", type=int, default=Workload.context)
    parser.add_argument("--batch-size", type=int, default=Workload.batch_size)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-stock", dest="include_unpatched", action="store_false")
    parser.add_argument("--chart", type=Path, help="an SVG file to draw the result in")
    args = parser.parse_args()
    peers = {
        f"llama.cpp {path.stem}": functools.partial(measure_llama_cpp, args.llama_tools, path)
        for path in args.gguf
    } | {
        f"OpenVINO {path.name}": functools.partial(measure_openvino, args.openvino_python, path)
        for path in args.openvino
    }
    workload = Workload(context=args.context, batch_size=args.batch_size)
    options = {"dtype": args.dtype, "quantization": args.quantization}
    report, results = compare_speed(
        args.model, workload, args.rounds, args.include_unpatched, peers, **options
    )
    print(report)
    if args.chart:
        title = f"{args.model.rpartition('/')[2]}, {args.quantization or 'floats'}"
        args.chart.write_text(
            draw_chart(f"{title}, {get_thread_count()} cores: tokens per second", results)
        )


if __name__ == "__main__":
    main()
