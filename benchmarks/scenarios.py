"""Time speculation, the server against `generate`, and a follow-up turn of a long chat."""

import argparse
import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pydoc_data.topics import topics

from harness import build_timer, measure_interleaved, start_server
from transformers import AutoTokenizer

import cpullm_ipex
from cpullm_ipex.bench.throughput import TimestampStreamer

CODE = '''def summarize(orders, tax_rate):
    """Return the total, the tax and the number of items in a list of orders."""
    total = 0
    count = 0
    for order in orders:
        if order["status"] == "cancelled":
            continue
        for item in order["items"]:
            total += item["price"] * item["quantity"]
            count += item["quantity"]
    tax = round(total * tax_rate, 2)
    return {"total": total + tax, "tax": tax, "count": count}
'''
PROMPTS = {
    "edit code": f"Rename `orders` to `sales` here, and show the whole function.\n\n{CODE}",
    "quote a page": f"Repeat this text exactly.\n\n{' '.join(topics['truth'].split()[5:110])}",
    "story": "Write a story about a lighthouse keeper.",
    "explain": "Explain how vaccines work.",
}
NEW_TOKENS, BATCH_SIZE = 128, 16
SETTLE_SECONDS = 1  # an idle server briefly prefaults its KV cache, which would slow `generate`
PERSON_SCHEMA = {
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "type": "object",
}
SCHEMA = {"type": "array", "minItems": 100, "items": PERSON_SCHEMA | {"required": ["name", "age"]}}


def build_chat(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--quantization")
    parser.add_argument("--draft", help="time only speculation, with this draft model as well")
    parser.add_argument(
        "--kv-bytes", help="a KV cache size that fills quickly, as in a long-running server"
    )
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    modes = {"off": "off", "context": "auto"} | ({"draft": args.draft} if args.draft else {})
    models = {
        k: cpullm_ipex.load(args.model, args.quantization, speculation=v) for k, v in modes.items()
    }

    def record_token_times(mode: str, text: str, **options: int) -> list[float]:
        """Return the start time, followed by the arrival time of each token."""
        start, streamer = time.perf_counter(), TimestampStreamer()
        inputs = tokenizer.apply_chat_template(
            build_chat(text), add_generation_prompt=True, return_tensors="pt"
        )
        models[mode].generate(**inputs, max_new_tokens=NEW_TOKENS, streamer=streamer, **options)
        return [start, *streamer.times[1:]]

    def measure_decode_rate(mode: str, text: str) -> float:
        times = record_token_times(mode, text)[1:]
        return (len(times) - 1) / (times[-1] - times[0])

    for name, text in PROMPTS.items():
        rates = measure_interleaved(
            {m: functools.partial(measure_decode_rate, m, text) for m in modes}, args.rounds
        )
        print(
            f"{name}:",
            ", ".join(f"{m} {r:.1f} ({r / rates['off']:.2f}x)" for m, r in rates.items()),
        )
    if args.draft:
        return

    flags = [
        "--speculation",
        "off",
        *(["--quantization", args.quantization] if args.quantization else []),
        *(["--kv-cache-memory-bytes", args.kv_bytes] if args.kv_bytes else []),
    ]
    with start_server(args.model, *flags) as server:

        def time_request(
            messages: list[dict[str, str]], token_count: int, **extra: object
        ) -> float:
            """Time a request. Parsing its chunks would take a core from the engine."""
            body = {"messages": messages, "temperature": 0, "stream": True}
            body |= {"min_tokens": token_count, "max_tokens": token_count} | extra
            return build_timer(lambda: server.post_raw("/v1/chat/completions", body))()

        def build_story_prompt() -> str:
            """Return a unique prompt, so that it misses the prefix cache."""
            return f"{random.randrange(1000, 9999)}. {PROMPTS['story']}"

        def time_generate() -> float:
            time.sleep(SETTLE_SECONDS)
            times = record_token_times("off", build_story_prompt(), min_new_tokens=NEW_TOKENS)
            return times[-1] - times[0]

        seconds = measure_interleaved(
            {
                "generate": time_generate,
                "server": lambda: time_request(build_chat(build_story_prompt()), NEW_TOKENS),
            },
            2 * args.rounds + 1,
        )
        print(f"the server, streaming: {seconds['generate'] / seconds['server']:.1%} of generate()")

        def time_generate_batch() -> float:
            time.sleep(SETTLE_SECONDS)
            chats, start = (
                [build_chat(build_story_prompt()) for _ in range(BATCH_SIZE)],
                time.perf_counter(),
            )
            inputs = tokenizer.apply_chat_template(
                chats, add_generation_prompt=True, return_tensors="pt"
            )
            models["off"].generate(**inputs, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS)
            return time.perf_counter() - start

        def time_request_batch() -> float:
            start = time.perf_counter()
            with ThreadPoolExecutor(BATCH_SIZE) as pool:
                list(
                    pool.map(
                        lambda _: time_request(
                            build_chat(build_story_prompt()),
                            NEW_TOKENS,
                            cache_salt=build_story_prompt(),
                        ),
                        range(BATCH_SIZE),
                    )
                )
            return time.perf_counter() - start

        seconds = measure_interleaved(
            {"generate": time_generate_batch, "server": time_request_batch}, args.rounds
        )
        print(f"{BATCH_SIZE} streams: {seconds['generate'] / seconds['server']:.1%} of generate()")

        for n in (1, BATCH_SIZE):
            formats: dict[str, dict] = {
                "plain": {},
                "schema": {"structured_outputs": {"json": SCHEMA}},
            }
            runs = {
                k: functools.partial(time_request, build_chat("List people."), NEW_TOKENS, n=n, **v)
                for k, v in formats.items()
            }
            runs["schema"]()
            seconds = measure_interleaved(runs, args.rounds)
            print(
                f"a JSON schema, n={n}: {seconds['plain'] / seconds['schema']:.1%} of plain speed"
            )

        history = build_chat(
            tokenizer.decode(tokenizer(topics["execmodel"] + topics["import"]).input_ids[:1950])
        )
        time_request(history, 1)
        follow_up = [
            *history,
            {"role": "assistant", "content": "I see."},
            *build_chat("Sum that up, please."),
        ]
        cached = time_request(follow_up, 1)
        uncached = time_request([{"role": "system", "content": "Be brief."}, *follow_up], 1)
        print(
            f"follow-up on 2,000 tokens: {cached:.3f} s, "
            f"uncached {uncached:.2f} s ({uncached / cached:.0f}x)"
        )


if __name__ == "__main__":
    main()
