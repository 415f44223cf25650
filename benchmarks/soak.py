"""Send mixed requests from many loopback clients, with disconnects and engine kills.

The KV cache is small. The model is tiny and seeded, so that every response can be compared with one
from an idle server.
"""

import argparse
import asyncio
import collections
import json
import random
import tempfile
import time

import aiohttp
import psutil
import torch
import transformers
from harness import BenchmarkServer, start_server

DISTINCT_REQUEST_COUNT, KV_BLOCKS = 200, 48


def save_model(model_directory: str) -> None:
    torch.manual_seed(0)
    sizes = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "vocab_size": 49152,
    }
    config = transformers.LlamaConfig(
        **sizes, num_attention_heads=2, max_position_embeddings=512, initializer_range=0.2
    )
    transformers.LlamaForCausalLM(config).save_pretrained(model_directory)
    transformers.AutoTokenizer.from_pretrained(
        "HuggingFaceTB/SmolLM2-135M-Instruct"
    ).save_pretrained(model_directory)


def build_request(seed: int) -> tuple[str, dict]:
    rng = random.Random(seed)
    body: dict = {
        "max_tokens": rng.choice((1, 4, 12, 50)),
        "seed": seed,
        "n": rng.choice((1, 1, 1, 2)),
    }
    body |= {"temperature": rng.choice((0, 0, 0.8)), "return_token_ids": True}
    extras: list[dict] = [
        {},
        {},
        {"stop": "e"},
        {"logprobs": True},
        {"structured_outputs": {"regex": r"\d{2,9}"}},
    ]
    text = "We share this start. " * rng.choice((0, 12)) + f"{seed} " * rng.choice((1, 5, 40))
    if seed % 2:
        return "/v1/completions", body | {"prompt": text}
    return "/v1/chat/completions", body | rng.choice(extras) | {
        "messages": [{"role": "user", "content": text}]
    }


async def send_request(
    session: aiohttp.ClientSession, seed: int, stream: bool, disconnect: bool
) -> dict | None:
    path, body = build_request(seed)
    token_ids: dict[int | str, list] = collections.defaultdict(list)
    async with session.post(path, json=body | {"stream": stream}) as response:
        if disconnect:
            response.close()
            return None
        text = await response.text()
    for event in [line[6:] for line in text.splitlines() if line[6:7] == "{"] if stream else [text]:
        for choice in json.loads(event).get("choices", [{"index": "error", "token_ids": [text]}]):
            token_ids[choice["index"]] += choice.get("token_ids", [])
    return dict(token_ids)


async def run_soak_test(
    server: BenchmarkServer, request_count: int, client_count: int, kill_count: int
) -> bool:
    counts: collections.Counter[str] = collections.Counter()
    rng, memory = random.Random(0), []
    queue, server_process = iter(range(request_count)), psutil.Process(server.process.pid)

    def get_resident_megabytes() -> list[int]:
        return [round(p.memory_info().rss / 1e6) for p in (server_process, server.engines[0])]

    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout()) as session:
        expected = [
            await send_request(session, seed, False, False)
            for seed in range(DISTINCT_REQUEST_COUNT)
        ]

        async def run_client() -> None:
            for _ in queue:
                seed = rng.randrange(DISTINCT_REQUEST_COUNT)
                stream, disconnect = rng.random() < 0.5, rng.random() < 0.1
                try:
                    async with asyncio.timeout(0.05 if disconnect and not stream else None):
                        actual = await send_request(session, seed, stream, disconnect)
                except TimeoutError:
                    actual = None
                if actual is None:
                    counts["disconnected"] += 1
                elif actual == expected[seed]:
                    counts["correct"] += 1
                else:
                    counts["INCORRECT"] += 1
                    print(seed, actual, expected[seed])

        async def kill_engines() -> None:
            for kill_index in range(1, kill_count + 1):
                # The last third has no kills, to show whether one engine's memory grows.
                while counts.total() < request_count * 2 // 3 * kill_index // kill_count:
                    await asyncio.sleep(0.05)
                while not await asyncio.to_thread(server.is_ready):
                    await asyncio.sleep(0.2)
                server.engines[0].kill()
                await asyncio.sleep(1)
            for fraction in (0.7, 0.8, 0.9, 1):
                while counts.total() < request_count * fraction:
                    await asyncio.sleep(0.05)
                memory.append(get_resident_megabytes())

        print(f"MB at the start, server and engine: {get_resident_megabytes()}")
        start = time.monotonic()
        await asyncio.gather(kill_engines(), *(run_client() for _ in range(client_count)))
    await asyncio.sleep(1)
    leaked = server.get_metric("vllm:kv_cache_usage_perc") + server.get_metric(
        "vllm:num_requests_running"
    )
    restarts, preemptions = map(
        server.get_metric, ("cpullm:engine_restarts_total", "vllm:num_preemptions_total")
    )
    print(f"{dict(counts)} in {time.monotonic() - start:.0f} s")
    print(f"{restarts:.0f} restarts, {preemptions:.0f} preemptions")
    print(f"Blocks and sequences still allocated: {leaked}. MB at 70, 80, 90 and 100%: {memory}")
    return (
        counts["correct"] + counts["disconnected"] == request_count
        and not leaked
        and restarts == kill_count
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("requests", 10_000), ("clients", 64), ("kills", 20)):
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as model_directory:
        save_model(model_directory)
        with start_server(
            model_directory, "--kv-cache-memory-bytes", KV_BLOCKS * 32 * 1024
        ) as server:
            passed = asyncio.run(run_soak_test(server, args.requests, args.clients, args.kills))
    raise SystemExit(not passed)


if __name__ == "__main__":
    main()
