"""Files written by the gguf package, checked against its own dequantization."""

import math
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from gguf_files import add_metadata, build_bpe_metadata
from quantized_reference import assert_logits_match_reference
from support import (
    build_prompts,
    build_tiny_model,
    compute_kl_divergence,
    needs_kernels,
)

import cpullm_ipex
from cpullm_ipex.attention.metadata import Chunk
from cpullm_ipex.cli.main import main
from cpullm_ipex.engine.runner import ModelInput
from cpullm_ipex.ops.moe import experts
from cpullm_ipex.options import EngineOptions
from cpullm_ipex.plugin.checkpoints.assemble import CheckpointError
from cpullm_ipex.plugin.checkpoints.memory_estimate import read_config
from cpullm_ipex.plugin.runners.factory import build_runner
from cpullm_ipex.serving.processing.tokenizer import load_tokenizer

SIZES = {"hidden_size": 256, "intermediate_size": 512, "head_dim": 64, "num_hidden_layers": 1}
TensorType = gguf.GGMLQuantizationType


def encode_tensor(values, tensor_type):
    if not tensor_type.name.endswith("_K"):
        return gguf.quantize(values, tensor_type)
    # The gguf package cannot encode K-quants, but any bytes with finite scales are valid blocks.
    block_bytes = gguf.GGML_QUANT_SIZES[tensor_type][1]
    blocks = np.random.default_rng(0).integers(
        256, size=(values.size // 256, block_bytes), dtype=np.uint8
    )
    scales = {TensorType.Q4_K: [2e-4, 15e-4], TensorType.Q5_K: [1e-4, 15e-4]}.get(
        tensor_type, [3e-5]
    )
    scale_bytes = slice(-2, None) if tensor_type == TensorType.Q6_K else slice(4)
    blocks[:, scale_bytes] = np.array(scales, np.float16).view(np.uint8)
    return blocks.reshape(*values.shape[:-1], -1)


def write_gguf(path, model, tensor_types, architecture="llama", extra=None, metadata=None):
    """Write `model`, cycling through `tensor_types`, and assign it the dequantized values."""
    config, writer = model.config, gguf.GGUFWriter(path, architecture)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    if expert_count := getattr(config, "num_local_experts", 0):
        writer.add_expert_count(expert_count)
        writer.add_expert_used_count(config.num_experts_per_tok)
        writer.add_expert_feed_forward_length(config.moe_intermediate_size)
    if architecture == "granitemoe":
        writer.add_attention_scale(config.attention_multiplier)
        writer.add_embedding_scale(config.embedding_multiplier)
        writer.add_residual_scale(config.residual_multiplier)
        writer.add_logit_scale(config.logits_scaling)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 1)
    for index, (name, parameter) in enumerate(model.named_parameters()):
        is_router = parameter.shape == (expert_count, config.hidden_size)
        tensor_type = (
            tensor_types[index % len(tensor_types)]
            if parameter.ndim > 1 and not is_router
            else TensorType.F32
        )
        data = encode_tensor(
            parameter.detach().numpy() / (4 if parameter.ndim > 1 else 1), tensor_type
        )
        parameter.data = torch.tensor(gguf.dequantize(data, tensor_type))
        if "qwen" not in architecture and ("q_proj" in name or "k_proj" in name):
            data = data.reshape(-1, 2, 32, data.shape[1]).swapaxes(1, 2).reshape(data.shape)
        if parameter.ndim == 3:
            projections = ["down"] if "down" in name else ["gate", "up"]
            for projection, chunk in zip(
                projections, np.split(data, len(projections), axis=1), strict=True
            ):
                writer.add_tensor(
                    f"blk.0.ffn_{projection}_exps.weight", chunk.copy(), raw_dtype=tensor_type
                )
            continue
        gguf_name = name_map.get_name(name, (".weight", ".bias"))
        writer.add_tensor(
            "blk.0.ffn_gate_inp.weight" if is_router else gguf_name, data, raw_dtype=tensor_type
        )
    for name, values in (extra or {}).items():
        writer.add_tensor(name, values)
    add_metadata(writer, metadata or {})
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    "type_names", ["Q8_0", "Q4_0", "Q4_K", "Q5_K", "Q6_K", "Q4_1 Q5_0 Q5_1", "Q4_K Q6_K F32"]
)
def test_quantized_types_load_exactly(type_names, tmp_path):
    reference_model = build_tiny_model(**SIZES)
    model = cpullm_ipex.load(
        write_gguf(
            tmp_path / "m.gguf", reference_model, [TensorType[name] for name in type_names.split()]
        )
    )
    torch.testing.assert_close(
        model.state_dict(), reference_model.state_dict(), rtol=1e-6, atol=1e-7
    )
    assert compute_kl_divergence(model, reference_model, build_prompts(40)["input_ids"]) < 1e-3
    assert_logits_match_reference(model, reference_model, build_prompts(40)["input_ids"])
    description = cpullm_ipex.describe(model)
    assert description.depth == "program"
    assert "% int" in description.settings["weights"]


@pytest.mark.parametrize(("name", "dtype"), [("F16", torch.float16), ("BF16", torch.bfloat16)])
def test_float_types_keep_dtype_and_can_be_quantized(name, dtype, tmp_path):
    reference_model = build_tiny_model(tie_word_embeddings=True, **SIZES)
    path = write_gguf(tmp_path / "m.gguf", reference_model, [TensorType[name]])
    model = cpullm_ipex.load(tmp_path, gguf_file=path.name)
    torch.testing.assert_close(
        model.state_dict(), reference_model.to(dtype).state_dict(), rtol=0, atol=0
    )
    assert "int4" in cpullm_ipex.describe(cpullm_ipex.load(path, "int4")).settings["weights"]


@pytest.mark.parametrize("model_type", ["qwen2", "qwen3"])
def test_qwen_architectures_match_reference(model_type, tmp_path):
    reference_model = build_tiny_model(model_type, **SIZES)
    model = cpullm_ipex.load(
        write_gguf(tmp_path / "m.gguf", reference_model, [TensorType.Q8_0], model_type)
    )
    assert compute_kl_divergence(model, reference_model, build_prompts(40)["input_ids"]) < 1e-3
    assert_logits_match_reference(model, reference_model, build_prompts(40)["input_ids"])


@needs_kernels
@pytest.mark.parametrize(
    ("model_type", "architecture", "type_names", "uses_kernels"),
    [
        ("mixtral", "llama", "Q4_0", True),
        ("qwen3_moe", "qwen3moe", "Q4_K Q6_K", True),  # as in a Q4_K_M file
        ("granitemoe", "granitemoe", "Q8_0", True),
        ("mixtral", "llama", "Q8_0 F32", False),
    ],
)
def test_experts_load_exactly(
    model_type, architecture, type_names, uses_kernels, tmp_path, monkeypatch
):
    factors = {"attention_multiplier": 0.25, "embedding_multiplier": 3.0, "logits_scaling": 2.0}
    settings = {"moe_intermediate_size": 256, "norm_topk_prob": True, "residual_multiplier": 0.5}
    reference_model = build_tiny_model(model_type, **SIZES, **settings, **factors)
    path = write_gguf(
        tmp_path / "m.gguf",
        reference_model,
        [TensorType[name] for name in type_names.split()],
        architecture,
    )
    model = cpullm_ipex.load(path)
    torch.testing.assert_close(
        model.state_dict(), reference_model.state_dict(), rtol=1e-6, atol=1e-7
    )
    assert compute_kl_divergence(model, reference_model, build_prompts(40)["input_ids"]) < 5e-3
    assert_logits_match_reference(model, reference_model, build_prompts(40)["input_ids"])
    runner, experts_reference = build_runner(model), mock.Mock(wraps=experts.experts_reference)
    monkeypatch.setattr(experts, "experts_reference", experts_reference)
    runner.run(ModelInput([5, 6, 7], [Chunk(0, 3, [0])], [2]))
    assert experts_reference.called != uses_kernels


def test_rope_divisors_are_applied(tmp_path):
    reference_model, divisors = build_tiny_model(**SIZES), np.linspace(1, 8, 32, dtype=np.float32)
    path = write_gguf(
        tmp_path / "m.gguf",
        reference_model,
        [TensorType.F32],
        extra={"rope_freqs.weight": divisors},
        metadata=build_bpe_metadata(),
    )
    reference_model.model.rotary_emb.inv_freq /= torch.tensor(divisors)
    assert (
        compute_kl_divergence(
            cpullm_ipex.load(path), reference_model, build_prompts(40)["input_ids"]
        )
        < 1e-6
    )
    with pytest.raises(SystemExit, match="RoPE frequencies cannot be expressed"):
        main(["quantize", str(path), "-o", str(tmp_path / "out")])


def test_quantize_keeps_llama_3_rope_scaling(tmp_path):
    rope = {"rope_type": "llama3", "factor": 32.0, "original_max_position_embeddings": 8192}
    rope |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 10000.0}
    unscaled = build_tiny_model(**SIZES)
    expected = build_tiny_model(**SIZES, rope_parameters=rope).model.rotary_emb.inv_freq
    extra = {"rope_freqs.weight": (unscaled.model.rotary_emb.inv_freq / expected).numpy()}
    path = write_gguf(
        tmp_path / "m.gguf", unscaled, [TensorType.F32], extra=extra, metadata=build_bpe_metadata()
    )
    main(["quantize", str(path), "-o", str(tmp_path / "out")])
    actual = cpullm_ipex.load(tmp_path / "out").model.rotary_emb.inv_freq
    torch.testing.assert_close(actual, expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_types": [TensorType.TQ2_0]}, "token_embd.weight of type TQ2_0"),
        ({"tensor_types": [TensorType.Q8_0], "architecture": "mamba"}, "the architecture mamba"),
        (
            {"tensor_types": [TensorType.Q8_0], "extra": {"blk.0.attn_q.bias": np.ones(256, "f")}},
            "attn_q.bias",
        ),
        (
            {
                "tensor_types": [TensorType.Q8_0],
                "extra": {"blk.9.attn_norm.weight": np.ones(256, "f")},
            },
            "block_count",
        ),
    ],
)
def test_unsupported_content_is_rejected_by_name(options, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        cpullm_ipex.load(write_gguf(tmp_path / "m.gguf", build_tiny_model(**SIZES), **options))


@pytest.mark.parametrize("size", [0, 3, 100, 5000, -1])
def test_truncated_file_is_rejected_by_name(size, tmp_path):
    path = write_gguf(tmp_path / "m.gguf", build_tiny_model(**SIZES), [TensorType.Q4_0])
    path.write_bytes(path.read_bytes()[: size if size >= 0 else -40])
    with pytest.raises(CheckpointError, match=r"m\.gguf is truncated"):
        cpullm_ipex.load(path)


YARN_KEYS = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 256}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
LINEAR = {"rope_type": "linear", "factor": 4.0}
ROPE_CASES = [
    ({"scale_linear": 4.0}, LINEAR),
    ({"scaling.factor": 4.0, "scale_linear": 2.0}, LINEAR),
    ({"scaling.type": "none", "scaling.factor": 4.0}, {"rope_type": "default"}),
    ({"scaling.type": "linear", "dimension_count": 64}, {"rope_type": "default"}),
    (YARN_KEYS, YARN),
    (YARN_KEYS | {"scaling.yarn_ext_factor": 0.0}, LINEAR),
    (
        YARN_KEYS | {"scaling.yarn_beta_fast": 8.0, "scaling.yarn_beta_slow": 2.0},
        YARN | {"beta_fast": 8.0, "beta_slow": 2.0},
    ),
    (
        YARN_KEYS | {"scaling.attn_factor": 1.5},
        YARN | {"attention_factor": 1.5 * (1 + 0.1 * math.log(4))},
    ),
]


def write_with_metadata(directory, metadata, **overrides):
    model = build_tiny_model(**SIZES, **overrides)
    return write_gguf(directory / "m.gguf", model, [TensorType.F32], metadata=metadata)


@pytest.mark.parametrize(("keys", "rope_parameters"), ROPE_CASES)
def test_rope_keys_are_applied(keys, rope_parameters, tmp_path):
    reference_model = build_tiny_model(
        **SIZES, rope_parameters=rope_parameters | {"rope_theta": 10000.0}
    )
    metadata = {f"llama.rope.{key}": value for key, value in keys.items()}
    model = cpullm_ipex.load(
        write_gguf(tmp_path / "m.gguf", reference_model, [TensorType.F32], metadata=metadata)
    )
    assert compute_kl_divergence(model, reference_model, build_prompts(40)["input_ids"]) < 1e-6


@pytest.mark.parametrize(
    "metadata",
    [
        {"llama.rope.dimension_count": 32},
        {"llama.rope.scaling.type": "longrope"},
        {"llama.rope.scaling.attn_factor": 2.0},
        {"llama.rope.scaling.yarn_ext_factor": 0.5},
        {"llama.rope.scaling.yarn_log_multiplier": 0.1},
        {"llama.rope.scaling.yarn_attn_factor": 2.0, "llama.rope.scaling.type": "yarn"},
        {"llama.attention.value_length": 32},
        {"llama.attention.sliding_window": 16},
        {"llama.attention.max_alibi_bias": 8.0},
        {"llama.attention.clamp_kqv": 8.0},
        {"llama.attention.causal": False},
        {"llama.attention.scale": 0.5},
        {"llama.attention.head_count_kv": [2, 4]},
        {"llama.expert_weights_scale": 2.5},
        {"llama.final_logit_softcapping": 30.0},
        {"llama.unknown_key": 1},
        {"general.sampling.mirostat": 2},
        {"general.sampling.xtc_probability": 0.5},
        {"general.sampling.sequence": "top_p;top_k"},
        {"general.sampling.temp": math.nan},
        {"general.sampling.penalty_last_n": 64, "general.sampling.penalty_repeat": 1.1},
        {"tokenizer.ggml.suppress_tokens": [5]},
        {"prism.hadamard.version": 1},
    ],
    ids=lambda metadata: next(iter(metadata)),
)
def test_unsupported_key_is_rejected_by_name(metadata, tmp_path):
    with pytest.raises(CheckpointError, match=f"has {next(iter(metadata))}="):
        cpullm_ipex.load(write_with_metadata(tmp_path, metadata))


def test_neutral_values_are_accepted(tmp_path):
    values = {"attention.value_length": 64, "attention.scale": 0.125, "attention.causal": True}
    values |= {"attention.sliding_window": 1024, "attention.head_count_kv": [2], "vocab_size": 211}
    values |= {"attention.clamp_kqv": 0.0, "expert_weights_scale": 1.0, "expert_used_count": 0}
    reference_model, metadata = (
        build_tiny_model(**SIZES),
        {f"llama.{key}": values[key] for key in values},
    )
    model = cpullm_ipex.load(
        write_gguf(tmp_path / "m.gguf", reference_model, [TensorType.F32], metadata=metadata)
    )
    assert compute_kl_divergence(model, reference_model, build_prompts(40)["input_ids"]) < 1e-6


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (
            {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1},
            {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05}
            | {"repetition_penalty": 1.1, "do_sample": True},
        ),
        ({"temp": 0.0, "top_k": 20}, {"temperature": 0, "top_k": 20, "do_sample": False}),
        ({"top_k": -1, "mirostat": 0}, {"top_k": 0, "temperature": None}),
        ({"penalty_repeat": 1.1, "penalty_last_n": 0}, {"repetition_penalty": None}),
    ],
)
def test_sampling_keys_set_generation_config(keys, expected, tmp_path):
    metadata = {f"general.sampling.{key}": value for key, value in keys.items()}
    config = cpullm_ipex.load(write_with_metadata(tmp_path, metadata)).generation_config
    assert {name: getattr(config, name) for name in expected} == expected
    config.save_pretrained(tmp_path)  # as `quantize` does; it rejects inconsistent values


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["<|end_of_text|>", "<|start_header_id|>", "<|eot_id|>", "<|eom_id|>"], [256, 258, 259]),
        (["<custom>", "<|end|>", "<|fim_prefix|>", "<|file_sep|>"], [256, 257, 259]),
        (["<|return|>", "<|end|>", "<|call|>"], [256, 258]),
    ],
)
def test_stop_tokens_are_matched_by_text(texts, expected, tmp_path):
    metadata = build_bpe_metadata(dict.fromkeys(texts, gguf.TokenType.CONTROL), eos_token_id=256)
    model = cpullm_ipex.load(write_with_metadata(tmp_path, metadata, vocab_size=272))
    assert sorted(model.generation_config.eos_token_id) == expected


def test_llm_stops_at_eot_token(tmp_path):
    tokens = dict.fromkeys(["<|end_of_text|>", "<|eot_id|>"], gguf.TokenType.CONTROL)
    metadata = build_bpe_metadata(tokens, eos_token_id=256)
    llm = cpullm_ipex.LLM(str(write_with_metadata(tmp_path, metadata, vocab_size=272)))
    parameters = cpullm_ipex.SamplingParams(max_tokens=5, logit_bias={257: 100})
    (output,) = llm.generate("ab", parameters)[0].outputs
    assert (output.finish_reason, list(output.token_ids)) == ("stop", [257])


def test_hub_file_in_subdirectory_is_loaded(tmp_path):
    repository, commit = tmp_path / "models--owner--repo", "0" * 40
    (directory := repository / "snapshots" / commit / "q4" / "v2").mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    write_with_metadata(directory, build_bpe_metadata(), vocab_size=272)
    name, hub_options = (
        "owner/repo/q4/v2/m.gguf",
        {"cache_dir": str(tmp_path), "local_files_only": True},
    )
    assert read_config(name, hub_options) is None
    assert cpullm_ipex.load(name, **hub_options).config.vocab_size == 272
    assert load_tokenizer(EngineOptions(name, hub_options)).encode("ab") == [256]
