"""Write the stored-format fixtures with the `cpullm_ipex` that is on `PYTHONPATH`.

The committed files are the output of version 0.2.0 (commit 9acb939). They stand for files that
users already have, so never regenerate them: add a directory for a new format version instead.

Usage: python generate.py OUTPUT_DIRECTORY
"""

import hashlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
import transformers

import cpullm_ipex

NEW_TOKEN_COUNT = 8


def run_command(*arguments):
    subprocess.run([sys.executable, "-m", "cpullm_ipex", *map(str, arguments)], check=True)


def save_float_checkpoint(directory):
    byte_level = tokenizers.pre_tokenizers.ByteLevel
    vocabulary = {token: i for i, token in enumerate(["<eos>", *sorted(byte_level.alphabet())])}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    wrapper = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<eos>")
    wrapper.save_pretrained(directory)
    config = transformers.LlamaConfig(
        vocab_size=len(vocabulary),
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=128,
        tie_word_embeddings=True,
        initializer_range=0.15,
        bos_token_id=None,
        eos_token_id=0,
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).to(torch.bfloat16).save_pretrained(directory)


def record_model(checkpoint):
    """Select the prompt with the largest top-2 logit margin, so that every ISA agrees on it."""
    model = cpullm_ipex.load(checkpoint, dtype=torch.float32)
    prompts = torch.randint(1, model.config.vocab_size, (2000, 6))
    options = {"max_new_tokens": NEW_TOKEN_COUNT, "return_dict_in_generate": True}
    output = model.generate(prompts, **options, output_logits=True)
    top_logits = torch.stack(output.logits).topk(2).values
    margins = (top_logits[..., 0] - top_logits[..., 1]).amin(0)
    generated = output.sequences[:, prompts.shape[1] :]
    is_varied = torch.tensor([len(set(row) - {0}) == NEW_TOKEN_COUNT for row in generated.tolist()])
    index = (margins * is_varied).argmax()
    return {
        "prompt_token_ids": prompts[index].tolist(),
        "output_token_ids": generated[index].tolist(),
        "min_logit_margin": round(margins[index].item(), 2),
        "float32_sha256": {
            name: hashlib.sha256(tensor.numpy().tobytes()).hexdigest()
            for name, tensor in model.state_dict().items()
        },
    }


def record_batch(checkpoint, directory):
    """Truncate a complete output inside a line, which is what an interrupted run leaves."""
    prompts = ["one", "café ☕", "three", "four", "五", "six"]
    bodies = [{"model": "m", "prompt": p, "max_tokens": 4, "temperature": 0} for p in prompts]
    requests = [
        {"custom_id": f"r{index}", "method": "POST", "url": "/v1/completions", "body": body}
        for index, body in enumerate(bodies)
    ]
    lines = [json.dumps(request, ensure_ascii=False) for request in requests]
    lines = [lines[0], "{", f"  {lines[1]} \r", "", lines[0], *lines[2:]]
    input_path, output_path = directory / "batch_input.jsonl", directory / "batch_output.jsonl"
    input_path.write_bytes("\n".join(lines).encode("utf-8-sig"))
    flags = ["--model", checkpoint, "--served-model-name", "m"]
    run_command("batch", input_path, "-o", output_path, *flags)
    output_lines = output_path.read_bytes().splitlines(keepends=True)
    output_path.write_bytes(b"".join(output_lines[:5]) + output_lines[5][:150])
    return {record["id"]: record["custom_id"] for record in map(json.loads, output_lines)}


if __name__ == "__main__":
    output_directory = Path(sys.argv[1])
    int4_checkpoint = output_directory / "int4"
    with tempfile.TemporaryDirectory() as float_checkpoint:
        save_float_checkpoint(float_checkpoint)
        run_command("quantize", float_checkpoint, "-o", int4_checkpoint)
    expected = record_model(int4_checkpoint)
    expected["batch_custom_ids"] = record_batch(int4_checkpoint, output_directory)
    (output_directory / "expected.json").write_text(json.dumps(expected, indent=2) + "\n")
