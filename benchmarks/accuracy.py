"""Compare patched and unpatched models: greedy tokens in float32, logit error in 16 bits."""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import cpullm_ipex
from cpullm_ipex.attention.metadata import Chunk, count_blocks
from cpullm_ipex.engine.runner import ModelInput
from cpullm_ipex.plugin.runners.factory import build_runner

QUESTIONS = ("Why is the sky blue?", "Write a Python function that merges two sorted lists.")
NEW_TOKENS = 32


def compute_program_logits(model: torch.nn.Module, token_ids: list[int]) -> torch.Tensor:
    """Return the last NEW_TOKENS rows of logits: half from one prefill, half from decode steps."""
    runner, block_table = build_runner(model), range(count_blocks(len(token_ids)))
    split = len(token_ids) - NEW_TOKENS // 2
    logits_indices = list(range(len(token_ids) - NEW_TOKENS, split))
    model_inputs = [ModelInput(token_ids[:split], [Chunk(0, split, block_table)], logits_indices)]
    model_inputs += [
        ModelInput([token_ids[i]], [Chunk(i, i + 1, block_table)], [0])
        for i in range(split, len(token_ids))
    ]
    return torch.cat([torch.tensor(runner.run(model_input)) for model_input in model_inputs])


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    name = parser.parse_args().model
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    inputs = tokenizer.apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
    greedy = {"do_sample": False, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    expected = model.generate(**inputs, **greedy)
    sequence = expected[-1:]  # the longest prompt, which has no padding
    reference_logits = model(sequence).logits[0, -NEW_TOKENS:]
    for backend in ("jit", "torch"):
        cpullm_ipex.patch(model, backend=backend)
        program_output = model.generate(**inputs, **greedy)
        layers_output = model.generate(**inputs, **greedy, return_dict_in_generate=True).sequences
        print(
            f"float32 on {backend}: greedy tokens equal the unpatched model's: "
            f"program {program_output.equal(expected)}, layers {layers_output.equal(expected)}"
        )

    for dtype in (torch.bfloat16, torch.float16):
        model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
        logits = {"unpatched": model(sequence).logits[0, -NEW_TOKENS:]}
        for backend in ("jit", "torch"):
            cpullm_ipex.patch(model, backend=backend)
            logits[f"{backend} program"] = compute_program_logits(model, sequence[0].tolist())
            logits[f"{backend} layers"] = model(sequence).logits[0, -NEW_TOKENS:]
        errors = (
            f"{k} {(v - reference_logits).square().mean().sqrt():.4f}" for k, v in logits.items()
        )
        print(f"{dtype}: RMS distance from the float32 logits: {', '.join(errors)}")


if __name__ == "__main__":
    main()
