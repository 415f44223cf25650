"""Shared test helpers: kernel targets, tiny models and comparisons."""

import dataclasses
import json
import os
import subprocess
import sys
from pathlib import Path

import outlined_dot  # noqa: F401
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from cpullm_ipex.attention.metadata import Chunk
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.engine.runner import ModelInput
from cpullm_ipex.ops.gemm.quantized import QuantizedWeight
from cpullm_ipex.ops.gemm.weight_layout import QuantizedValues, WeightLayout
from cpullm_ipex.ops.hardware import host
from cpullm_ipex.ops.runtime.plan import Plan
from cpullm_ipex.plugin.lowering.tiny_config import get_size_attributes
from cpullm_ipex.plugin.runners.factory import build_runner

FLOAT_DTYPES = [torch.float32, torch.bfloat16, torch.float16]
SMALL_MODEL_NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
needs_kernels = pytest.mark.skipif(host.get_isa() is None, reason="this host has no kernels")

# Every target's tile shapes, compiled for this host, and the torch reference implementations.
TARGETS = [
    *(pytest.param(name, marks=needs_kernels) for name in ("neon", "avx2", "avx512")),
    "torch",
]


def has_brgemm():
    return get_backends(torch.float32, "auto").selected["attention"] == "brgemm"


def get_attention_backend():
    return "brgemm" if has_brgemm() else "jit"


def build_plan(target):
    ops = ("linear", "quantized", "experts", "norm", "elementwise", "rope", "gather", "attention")
    if target == "torch":
        return Plan(dict.fromkeys(ops, "torch") | {"linear": "torch-float32"})
    backends = dict.fromkeys(ops, "jit") | {"attention": get_attention_backend()}
    return Plan(backends, build_isa_with_target_shape(target))


def build_isa_with_target_shape(target):
    target_isa = host.ISAS[target]
    return dataclasses.replace(
        host.get_isa(), lanes=target_isa.lanes, registers=target_isa.registers
    )


def run_plan(plan, target, thread_count=None):
    """Assert that `plan` has torch calls only for the "torch" target, and run it."""
    assert (plan.num_torch_calls > 0) == (target == "torch")
    plan.run(thread_count)


def assert_close(actual, expected, tolerance=2e-5):
    """Assert that the error is at most `tolerance` times the largest magnitude in `expected`."""
    assert actual.shape == expected.shape
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(actual.double(), expected.double(), rtol=0, atol=tolerance * scale)


# Set on every config, since some models read attributes that their config does not declare.
COMMON_CONFIG = {
    "hidden_size": 64,
    "intermediate_size": 100,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "head_dim": 16,
    "vocab_size": 211,
    "max_position_embeddings": 1024,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
# Set only for architectures with grouped-query attention or experts.
OPTIONAL_SIZES = {
    "num_key_value_heads": 2,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 40,
}


def build_tiny_model(model_type="llama", dtype=torch.float32, attention=None, **overrides):
    """Build a seeded model with weights large enough that every module affects the tokens."""
    default_config = transformers.AutoConfig.for_model(model_type)
    sizes = COMMON_CONFIG | get_size_attributes(default_config, OPTIONAL_SIZES)
    config = transformers.AutoConfig.for_model(model_type, **sizes | overrides)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, mean=0.5 * (parameter.ndim == 1), std=0.2)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.data -= 0.5
        parameter.data = parameter.data.to(dtype)  # buffers stay float32, as on loading
    return model.eval()


def build_prompts(*lengths, vocab_size=211):
    """Return random prompts of the given lengths, left-padded with 0, and their attention mask."""
    max_length, generator = max(lengths), torch.Generator().manual_seed(sum(lengths))
    mask = (torch.arange(max_length) >= max_length - torch.tensor(lengths)[:, None]).long()
    input_ids = torch.randint(2, vocab_size, mask.shape, generator=generator)
    return {"input_ids": input_ids * mask, "attention_mask": mask}


def assert_same_outputs(model, reference_model, inputs):
    """Compare every output of `generate`: tokens, scores, and the cache except for padding."""
    output_options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    results = []
    for candidate in (model, reference_model):
        torch.manual_seed(0)
        results.append(candidate.generate(**inputs, **output_options))
    actual_outputs, expected_outputs = results
    assert (type(actual_outputs), list(actual_outputs)) == (
        type(expected_outputs),
        list(expected_outputs),
    )
    for name, expected in expected_outputs.items():
        if not isinstance(expected, transformers.Cache):
            torch.testing.assert_close(actual_outputs[name], expected, rtol=1e-4, atol=2e-4)
            continue
        length, pad_lengths = expected.get_seq_length(), (inputs["attention_mask"] == 0).sum(1)
        assert actual_outputs[name].get_seq_length() == length
        for actual_layer, expected_layer in zip(
            actual_outputs[name].layers, expected.layers, strict=True
        ):
            first_position = pad_lengths.repeat_interleave(
                len(expected_layer.keys) // len(pad_lengths)
            )[:, None, None, None]
            is_unpadded = (
                torch.arange(length - expected_layer.keys.shape[2], length)[:, None]
                >= first_position
            )
            assert_close(actual_layer.keys * is_unpadded, expected_layer.keys * is_unpadded, 1e-4)
            assert_close(
                actual_layer.values * is_unpadded, expected_layer.values * is_unpadded, 1e-4
            )


def compute_kl_divergence(model, reference_model, input_ids):
    """Return the engine runner's mean KL divergence over a prefill and one decode step."""
    token_ids, runner = input_ids[0].tolist(), build_runner(model)
    prefill_length, block_table = len(token_ids) - 1, range(4)
    model_inputs = [
        ModelInput(
            token_ids[:prefill_length],
            [Chunk(0, prefill_length, block_table)],
            list(range(prefill_length)),
        )
    ]
    model_inputs.append(
        ModelInput(
            token_ids[prefill_length:],
            [Chunk(prefill_length, prefill_length + 1, block_table)],
            [0],
        )
    )
    actual = torch.cat(
        [torch.tensor(runner.run(model_input)) for model_input in model_inputs]
    ).log_softmax(-1)
    with torch.no_grad():
        expected = reference_model(input_ids).logits[0].log_softmax(-1)
    return (expected.exp() * (expected - actual)).sum(-1).mean().item()


def run_python(code, cwd=None, **environment):
    """Run `code` in a new interpreter that can import this module, and assert that it succeeds."""
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parent)} | environment
    result = subprocess.run(
        [sys.executable, "-c", code], cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    return result


F16, I8 = torch.float16, torch.int8
LAYOUTS = [
    WeightLayout(4),
    WeightLayout(8),
    WeightLayout(4, 128, F16, I8),
    WeightLayout(8, 64, torch.float32, I8),
    WeightLayout(4, 32, F16, F16),
    WeightLayout(4, 32, I8, I8),
    WeightLayout(8, 16, I8),
]


def build_random_weights(layout, out_features, in_features, **fields):
    """Return a random `QuantizedWeight` and its float64 values by the layout's definition."""
    group_count, min_value = -(-in_features // layout.group_size), -128 if layout.bits == 8 else 0
    values = torch.randint(
        min_value, min_value + 2**layout.bits, (out_features, in_features), dtype=I8
    )
    scales, zeros = (
        dtype and (20 * torch.randn(out_features, group_count)).to(dtype)
        for dtype in (layout.scale_dtype, layout.zero_dtype)
    )
    superblock_scales = (
        torch.randn(out_features, -(-in_features // 256), 2)
        if layout.has_superblock_scales
        else None
    )
    k = torch.arange(in_features)
    scale = unit = scales.double()[:, k // layout.group_size]
    if layout.has_superblock_scales:
        scale, unit = (
            scale * superblock_scales[:, k // 256, 0],
            superblock_scales[:, k // 256, 1].double(),
        )
    if zeros is None:
        offset = scale * 8 * (layout.bits == 4)
    else:
        offset = zeros.double()[:, k // layout.group_size] * (unit if zeros.dtype == I8 else 1)
    parts = (values, scales, zeros, superblock_scales)
    data = layout.pack(
        out_features,
        in_features,
        lambda rows: QuantizedValues(*(part if part is None else part[rows] for part in parts)),
    )
    return QuantizedWeight(
        data, layout, (out_features, in_features), **fields
    ), scale * values - offset


def build_moe_checkpoint(name, output_directory):
    """Write a Mixtral whose three experts permute the MLP matrices of a stored checkpoint."""
    source, parts = Path(__file__).parent / "checkpoints" / name, ["gate", "up", "down"]
    config = json.loads((source / "config.json").read_text())
    config |= {"model_type": "mixtral", "num_local_experts": 3, "architectures": None}
    (output_directory / "config.json").write_text(json.dumps(config))
    tensors, prefix = load_file(source / "model.safetensors"), "model.layers.0.block_sparse_moe"
    for key in [key for key in tensors if ".mlp." in key]:
        *_, module, field = key.split(".")
        tensor, index = tensors.pop(key), parts.index(module.removesuffix("_proj"))
        for expert in range(3):
            role = ("w1", "w3", "w2")[(index + expert) % 3]
            tensors[f"{prefix}.experts.{expert}.{role}.{field}"] = tensor.clone()
    tensors[f"{prefix}.gate.weight"] = torch.randn(3, config["hidden_size"])
    save_file(tensors, output_directory / "model.safetensors")
    return output_directory
