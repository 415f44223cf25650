"""Measure the time and memory of patching, quantizing and starting a server."""

import argparse
import os
import resource
import subprocess
import sys
import tempfile
import time

import psutil
import torch
from harness import build_timer, measure_interleaved, start_server
from transformers import AutoConfig, AutoModelForCausalLM

from cpullm_ipex import load, patch
from cpullm_ipex.plugin.quantization import get_stored_bytes

CONTEXT_TOKENS = 512
RUNS = ("patch, cold cache", "patch", "patch int4, cold cache", "patch int4", "load int4")


def get_resident_bytes(process: psutil.Process) -> int:
    """Return resident bytes, excluding shared libraries, which belong to the baseline."""
    return sum(region.rss for region in process.memory_maps() if ".so" not in region.path)


def measure_run(name: str, run: str) -> None:
    process, quantization = psutil.Process(), "int4" if "int4" in run else None
    # The baseline includes the modules and threads that unpatched generation loads and starts.
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1, "vocab_size": 4}
    tiny_config = type(AutoConfig.from_pretrained(name))(**sizes, num_hidden_layers=1)
    AutoModelForCausalLM.from_config(tiny_config).generate(
        torch.ones(1, 1).long(), max_new_tokens=2
    )
    baseline, baseline_rss = get_resident_bytes(process), process.memory_info().rss
    model = AutoModelForCausalLM.from_pretrained(name) if run.startswith("patch") else None
    start = time.perf_counter()
    model = patch(model, quantization) if model else load(name, quantization)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - baseline_rss

    class PeakMemoryStreamer:
        peak_bytes = 0

        def put(self, tokens: torch.Tensor) -> None:
            self.peak_bytes = max(self.peak_bytes, get_resident_bytes(process) - baseline)

        def end(self) -> None:
            pass

    ids, streamer, config = (
        torch.randint(1000, (1, CONTEXT_TOKENS - 16)),
        PeakMemoryStreamer(),
        model.config,
    )
    model.generate(ids, min_new_tokens=16, max_new_tokens=16, streamer=streamer)
    kv_value_count = (
        CONTEXT_TOKENS * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim
    )
    required_bytes = (
        sum(map(get_stored_bytes, model.parameters())) + kv_value_count * model.dtype.itemsize
    )
    print(
        f"{run}: {seconds:.2f} s, peaking at {peak / 1e6:.0f} MB; "
        f"generating holds {streamer.peak_bytes / 1e6:.0f} MB "
        f"for {required_bytes / 1e6:.0f} MB of weights and KV "
        f"({streamer.peak_bytes / required_bytes - 1:+.1%})"
    )


def measure_server_startup(name: str) -> None:
    """Time `serve` up to its first token, against only importing transformers and loading."""
    code = "import sys, transformers as t; t.AutoTokenizer.from_pretrained(sys.argv[1]); "
    code += "t.AutoModelForCausalLM.from_pretrained(sys.argv[1]); import os; os._exit(0)"

    def time_first_token(**environment: str) -> float:
        start = time.perf_counter()
        with start_server(name, **environment) as server:
            server.post_json("/v1/completions", {"prompt": "Hello", "max_tokens": 1})
            return time.perf_counter() - start

    def time_cold_start() -> float:
        with tempfile.TemporaryDirectory() as cache:
            return time_first_token(CPULLM_CACHE_DIR=cache)

    time_loading = build_timer(
        lambda: subprocess.run([sys.executable, "-c", code, name], check=True)
    )
    seconds = measure_interleaved({"loading alone": time_loading, "warm": time_first_token}, 3) | {
        "cold": time_cold_start()
    }
    print(", ".join(f"{label}: {value:.1f} s" for label, value in seconds.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument(
        "--run", choices=RUNS, help="measure only this run, with the default kernel cache"
    )
    parser.add_argument("--serve", action="store_true", help="time the server's start instead")
    args = parser.parse_args()
    if args.serve:
        measure_server_startup(args.model)
        return
    if args.run:
        measure_run(args.model, args.run)
        return
    with tempfile.TemporaryDirectory() as cache_root:
        for run in RUNS:
            cache = os.path.join(cache_root, "int4" if "int4" in run else "floats")
            command = [sys.executable, __file__, args.model, "--run", run]
            subprocess.run(command, env=os.environ | {"CPULLM_CACHE_DIR": cache}, check=True)


if __name__ == "__main__":
    main()
