"""Compare embedding and reranking over HTTP with in-process sentence-transformers."""

import argparse
import random
from pydoc_data.topics import topics
from typing import Any

import sentence_transformers
from harness import build_timer, measure_interleaved, start_server

WORDS = " ".join(topics[name] for name in sorted(topics)).split()
QUERY = "How are names bound?"


def build_texts(count: int) -> list[str]:
    rng = random.Random(count)
    return [
        " ".join(WORDS[rng.randrange(len(WORDS) - 100) :][: rng.randint(5, 100)])
        for _ in range(count)
    ]


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    for name, model_class in (
        ("sentence-transformers/all-MiniLM-L6-v2", sentence_transformers.SentenceTransformer),
        ("cross-encoder/ms-marco-MiniLM-L6-v2", sentence_transformers.CrossEncoder),
    ):
        reference_model: Any = model_class(name)
        with start_server(name) as server:
            for batch in (build_texts(1), build_texts(16), build_texts(128)):
                inputs: list
                body: dict
                if model_class is sentence_transformers.CrossEncoder:
                    run, inputs = reference_model.predict, [(QUERY, text) for text in batch]
                    path, body = "/v1/rerank", {"query": QUERY, "documents": batch}
                else:
                    run, inputs = reference_model.encode, batch
                    path, body = "/v1/embeddings", {"input": batch, "encoding_format": "base64"}
                body["truncate_prompt_tokens"] = -1
                runs = {
                    "sentence-transformers": build_timer(run, inputs),
                    "cpullm_ipex": build_timer(server.post_json, path, body),
                }
                reference_ms, server_ms = (
                    1e3 * s for s in measure_interleaved(runs, 3 if len(batch) > 99 else 9).values()
                )
                speedup = reference_ms / server_ms
                print(
                    f"{name}, {len(batch)}: {reference_ms:.1f}, {server_ms:.1f} ms ({speedup:.2f}x)"
                )


if __name__ == "__main__":
    main()
