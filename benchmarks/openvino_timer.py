"""Time one OpenVINO GenAI generation.

Print the seconds until the first token, and from the first token to the last.
"""

import argparse
import json
import time

import numpy as np


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    for name in ("threads", "sequences", "prompt_tokens", "new_tokens"):
        parser.add_argument(name, type=int)
    parser.add_argument("beams", type=int, nargs="?", default=1)
    args = parser.parse_args()

    # Installed only in OpenVINO's environment, which --help does not require.
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.max_num_batched_tokens, scheduler.cache_size = 512, 2
    pipeline = openvino_genai.ContinuousBatchingPipeline(
        args.model, scheduler, "CPU", {"INFERENCE_NUM_THREADS": args.threads}
    )
    random = np.random.default_rng(0)

    def time_generation(token_count: int) -> float:
        prompts = random.integers(100, 30000, (args.sequences, 1, args.prompt_tokens))
        config = openvino_genai.GenerationConfig(max_new_tokens=token_count, ignore_eos=True)
        config.num_beams = args.beams
        start = time.perf_counter()
        pipeline.generate([openvino.Tensor(ids) for ids in prompts], [config] * args.sequences)
        return time.perf_counter() - start

    time_generation(2)  # OpenVINO compiles kernels for each new shape
    first_token_seconds = time_generation(1)
    print(
        json.dumps(
            [
                first_token_seconds,
                time_generation(args.new_tokens) - first_token_seconds
                if args.new_tokens > 1
                else 0.0,
            ]
        )
    )


if __name__ == "__main__":
    main()
