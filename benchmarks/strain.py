"""Measure the server at ten times the usual load, when idle, and under CPU contention."""

import argparse
import random
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
from harness import build_timer, start_server

WORKLOADS = {  # (concurrent requests, prompts per request, prompt tokens, new tokens)
    "prompt": ((1, 1, 512, 1), (1, 1, 5120, 1)),
    "batch": ((1, 12, 16, 16), (1, 120, 16, 16)),
    "queue": ((100, 1, 4, 2), (1000, 1, 4, 2)),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    args, flags = parser.parse_known_args()
    with start_server(
        args.model, "--speculation", "off", "--no-enable-prefix-caching", *flags
    ) as server:
        processes = (psutil.Process(server.process.pid), server.engines[0])

        def time_workload(
            request_count: int, prompt_count: int, prompt_tokens: int, new_tokens: int
        ) -> float:
            def send_request(_: int) -> None:
                prompt = [
                    random.choices(range(100, 30000), k=prompt_tokens) for _ in range(prompt_count)
                ]
                body = {
                    "prompt": prompt,
                    "max_tokens": new_tokens,
                    "ignore_eos": True,
                    "temperature": 0,
                }
                server.post_json("/v1/completions", body)

            with ThreadPoolExecutor(request_count) as pool:
                return build_timer(lambda: list(pool.map(send_request, range(request_count))))()

        for name, workloads in WORKLOADS.items():
            for workload in workloads:
                seconds = time_workload(*workload)
                memory = [round(p.memory_info().rss / 1e6) for p in processes]
                print(f"{name} {workload}: {seconds:.2f} s; server and engine hold {memory} MB")

        with ThreadPoolExecutor(1) as pool:
            prefill, latencies = pool.submit(time_workload, 1, 1, 2048, 1), []
            while not prefill.done():
                latencies.append(build_timer(lambda: server.get("/health"))())
                time.sleep(0.05)
        print(f"/health during a long prefill: {1e3 * max(latencies):.0f} ms at worst")

        time.sleep(1)
        initial_cpu_seconds = sum(sum(p.cpu_times()[:2]) for p in processes)
        time.sleep(10)
        cpu_seconds = sum(sum(p.cpu_times()[:2]) for p in processes) - initial_cpu_seconds
        print(f"idle for 10 s: {cpu_seconds:.2f} s of CPU")

        for name, workload in (("prefill", (1, 1, 512, 1)), ("decode", (1, 1, 4, 256))):
            baseline_seconds = time_workload(*workload)
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as competitor:
                psutil.Process(competitor.pid).cpu_affinity(psutil.Process().cpu_affinity()[-1:])
                contended_seconds = time_workload(*workload)
                competitor.kill()
            slowdown = contended_seconds / baseline_seconds
            print(f"{name} with a competing process on one core: {slowdown:.2f}x as long")


if __name__ == "__main__":
    main()
