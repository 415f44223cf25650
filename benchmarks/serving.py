"""Compare with llama-server on three-turn chats of mixed lengths from 1, 8 and 32 clients."""

import argparse
import asyncio
import json
import random
import time
from pathlib import Path
from pydoc_data.topics import topics

import aiohttp
import numpy as np
from harness import start_process, start_server

from cpullm_ipex.ops.runtime.thread_pool import get_thread_count

WORDS = " ".join(topics[name] for name in sorted(topics)).split()
TURN_COUNT, MIN_CHAT_COUNT, SLOT_TOKENS = 3, 4, 1280


def build_conversation(seed: int) -> list[tuple[str, int]]:
    """Return each turn's user message and its response length in tokens."""
    rng = random.Random(seed)
    sizes = [rng.choice((10, 30, 80, 240)), *(rng.randint(5, 25) for _ in range(TURN_COUNT - 1))]
    starts = [rng.randrange(len(WORDS) - size) for size in sizes]
    texts = [
        " ".join(WORDS[start : start + size]) for start, size in zip(starts, sizes, strict=True)
    ]
    return [(text, rng.choice((16, 32, 64, 96))) for text in texts]


async def measure_serving(url: str, client_count: int) -> str:
    first_token_latencies: list[float] = []
    inter_token_latencies: list[float] = []
    token_count = 0
    conversations = iter(
        [
            build_conversation(1000 * client_count + chat)
            for chat in range(max(client_count, MIN_CHAT_COUNT))
        ]
    )

    async def run_turn(
        session: aiohttp.ClientSession, messages: list[dict], max_tokens: int
    ) -> str:
        nonlocal token_count
        body = {
            "messages": messages,
            "max_tokens": max_tokens,
            "ignore_eos": True,
            "temperature": 0,
        }
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        start, times, text = time.perf_counter(), [], ""
        async with session.post(
            f"{url}/v1/chat/completions", json=body, raise_for_status=True
        ) as response:
            async for line in response.content:
                chunk = json.loads(line[6:]) if line.startswith(b"data: {") else {"choices": []}
                token_count += (chunk.get("usage") or {}).get("completion_tokens", 0)
                for choice in chunk["choices"]:
                    text += choice["delta"].get("content") or ""
                    if choice["delta"].get("content") or choice["finish_reason"]:
                        times.append(time.perf_counter())
        first_token_latencies.append(times[0] - start)
        inter_token_latencies.extend(np.diff(times))
        return text

    async def run_client(session: aiohttp.ClientSession) -> None:
        for turns in conversations:
            messages: list[dict] = []
            for text, max_tokens in turns:
                messages.append({"role": "user", "content": text})
                messages.append(
                    {"role": "assistant", "content": await run_turn(session, messages, max_tokens)}
                )

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout()) as session:
        start = time.perf_counter()
        await asyncio.gather(*(run_client(session) for _ in range(client_count)))
        rate = token_count / (time.perf_counter() - start)
    ttft = (
        f"{np.median(first_token_latencies):.2f} / {np.percentile(first_token_latencies, 95):.2f}"
    )
    itl_ms = 1e3 * np.array(inter_token_latencies)
    return f"{rate:.1f} | {ttft} | {itl_ms.mean():.1f} / {np.percentile(itl_ms, 99):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization", default="int4")
    parser.add_argument("--llama-tools", type=Path, help="the bin directory of a native build")
    parser.add_argument("--gguf", type=Path)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 32])
    args = parser.parse_args()
    print("| Clients | Server | Tokens/s | TTFT, median / p95 (s) | ITL, mean / p99 (ms) |")
    for client_count in args.clients:
        servers = {
            "cpullm_ipex": start_server(args.model, "-q", args.quantization, "--speculation", "off")
        }
        if args.gguf:
            llama_flags = ["-t", get_thread_count(), "-np", client_count]
            llama_flags += ["-c", client_count * SLOT_TOKENS, "-fa", "on"]
            servers["llama-server"] = start_process(
                args.llama_tools / "llama-server", "-m", args.gguf, *llama_flags
            )
        for name, server_context in servers.items():
            with server_context as server:
                cells = asyncio.run(measure_serving(server.url, client_count))
                print(f"| {client_count} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
