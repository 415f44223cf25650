"""Compare two single-thread local ranks with one two-thread process, in speed and memory."""

import argparse
import contextlib
import random
import re

from harness import build_timer, measure_interleaved, start_server

PARALLEL_FLAGS = {"one process": (), "tensor parallel": ("-tp", 2), "pipeline parallel": ("-pp", 2)}
WORKLOADS = {  # (sequence count, prompt tokens, new tokens)
    "prefill": (1, 512, 1),
    "decode": (1, 4, 64),
    "batch": (16, 4, 32),
    "large batch": (32, 4, 32),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    args, flags = parser.parse_known_args()
    with contextlib.ExitStack() as stack:
        servers = {
            name: stack.enter_context(
                start_server(args.model, "--speculation", "off", *flags, *parallel_flags)
            )
            for name, parallel_flags in PARALLEL_FLAGS.items()
        }
        for workload, (sequence_count, prompt_tokens, new_tokens) in WORKLOADS.items():

            def send_request(
                server,
                sequence_count=sequence_count,
                prompt_tokens=prompt_tokens,
                new_tokens=new_tokens,
            ) -> None:
                prompts = [
                    random.choices(range(100, 30000), k=prompt_tokens)
                    for _ in range(sequence_count)
                ]
                body = {
                    "prompt": prompts,
                    "max_tokens": new_tokens,
                    "ignore_eos": True,
                    "temperature": 0,
                }
                server.post_json("/v1/completions", body)

            runs = {name: build_timer(send_request, server) for name, server in servers.items()}
            seconds = measure_interleaved(runs, args.rounds)
            token_count = prompt_tokens if new_tokens == 1 else sequence_count * new_tokens
            cells = (
                f"{n} {token_count / s:.1f} ({seconds['one process'] / s:.0%})"
                for n, s in seconds.items()
            )
            print(f"{workload}, tokens per second: {', '.join(cells)}", flush=True)
        for name, server in servers.items():
            weight_megabytes = re.findall(r"(\d+) MB", server.log.read_text())
            resident_megabytes = [
                round(engine.memory_info().rss / 1e6) for engine in server.engines
            ]
            print(
                f"{name}: MB of weights {', '.join(weight_megabytes)}; "
                f"resident {resident_megabytes}"
            )


if __name__ == "__main__":
    main()
