"""Compare a model's predictions on a text with those of its float32 reference."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..attention.metadata import Chunk, count_blocks
from ..engine.runner import ModelInput, ModelRunner
from ..options import CapacityOptions
from ..plugin.runners.factory import build_runner

WINDOW_SIZE = 512  # tokens; the second half of each is scored, as in llama.cpp's llama-perplexity


class Quality(NamedTuple):
    token_count: int
    kl_divergence: float
    perplexity: float
    reference_perplexity: float
    agreement: float

    def __str__(self) -> str:
        return (
            f"Against float32, on {self.token_count} tokens: "
            f"KL divergence {self.kl_divergence:.5f}, "
            f"perplexity {self.perplexity:.3f} (float32 {self.reference_perplexity:.3f}), "
            f"same top token {self.agreement:.1%}."
        )


def read_windows(path: Path, tokenizer: Any, max_windows: int) -> list[list[int]]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            # More characters than the windows require, without reading all of a large file.
            text = file.read(max_windows * WINDOW_SIZE * 32)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error}") from error
    token_ids = tokenizer(text, verbose=False)["input_ids"]
    if len(token_ids) < WINDOW_SIZE:
        raise ValueError(f"{path} has {len(token_ids)} tokens; at least {WINDOW_SIZE} are required")
    return [
        token_ids[i * WINDOW_SIZE :][:WINDOW_SIZE]
        for i in range(min(max_windows, len(token_ids) // WINDOW_SIZE))
    ]


def _compute_logprobs(runner: ModelRunner, token_ids: list[int]) -> torch.Tensor:
    """Score the second half of `token_ids` on the runner, so that KV cache rounding is included."""
    block_table, half = range(count_blocks(WINDOW_SIZE)), WINDOW_SIZE // 2
    chunk_size = runner.scheduler_config.max_num_seqs
    runner.run(ModelInput(token_ids[:half], [Chunk(0, half, block_table)], []))
    rows = []
    for start in range(half, WINDOW_SIZE, chunk_size):
        model_input = ModelInput(
            token_ids[start:][:chunk_size],
            [Chunk(start, start + chunk_size, block_table)],
            list(range(chunk_size)),
        )
        rows.append(torch.tensor(runner.run(model_input)).log_softmax(-1))
    return torch.cat(rows)[:-1]


def measure_quality(model: Any, reference_model: Any, windows: list[list[int]]) -> Quality:
    """Compare the patched `model` with `reference_model`, which is unpatched and in float32."""
    runner = build_runner(model, CapacityOptions(WINDOW_SIZE, max_num_batched_tokens=WINDOW_SIZE))
    totals, half = torch.zeros(4, dtype=torch.float64), WINDOW_SIZE // 2
    for token_ids in windows:
        ids, actual = torch.tensor(token_ids), _compute_logprobs(runner, token_ids)
        with torch.no_grad():
            expected = (
                reference_model(ids[None], logits_to_keep=half).logits[0, :-1].log_softmax(-1)
            )
        losses = [
            -logprobs.gather(1, ids[half + 1 :, None]).mean() for logprobs in (actual, expected)
        ]
        agreement = (actual.argmax(1) == expected.argmax(1)).float().mean()
        totals += torch.stack(
            [(expected.exp() * (expected - actual)).sum(1).mean(), *losses, agreement]
        )
    kl_divergence, loss, reference_loss, mean_agreement = (totals / len(windows)).tolist()
    return Quality(
        len(windows) * (half - 1),
        kl_divergence,
        math.exp(loss),
        math.exp(reference_loss),
        mean_agreement,
    )
