"""GPTQ, AWQ and compressed-tensors, written by their tools (see tests/checkpoints/make.py)."""

import copy
import json
import shutil
from pathlib import Path

import pytest
import torch
from quantized_reference import assert_logits_match_reference
from safetensors.torch import load_file, save_file
from support import (
    assert_close,
    build_moe_checkpoint,
    build_prompts,
)

import cpullm_ipex
from cpullm_ipex.plugin.checkpoints.assemble import CheckpointError

CHECKPOINTS_DIRECTORY = Path(__file__).parents[2] / "checkpoints"


@pytest.mark.parametrize(
    ("name", "bits", "has_zeros", "reordered"),
    [
        ("gptq-act-order", 4, True, True),
        ("gptq-8-bit", 8, False, False),
        ("awq", 4, True, False),
        ("w4a16", 4, False, False),
        ("w4a16_asym", 4, True, False),
        ("w8a16", 8, False, False),
        ("w8a8", 8, False, False),
    ],
)
def test_logits_match_weights_dequantized_by_tool(name, bits, has_zeros, reordered):
    expected = load_file(CHECKPOINTS_DIRECTORY / name / "expected.safetensors")
    model = cpullm_ipex.load(CHECKPOINTS_DIRECTORY / name, dtype=torch.float32)
    weights = model.model.layers[0].self_attn.k_proj.weight.weights
    assert (weights.layout.bits, bool(weights.layout.zero_dtype)) == (bits, has_zeros)
    assert (weights.order is not None) == reordered
    assert cpullm_ipex.describe(model).depth == "program"
    reference_model = cpullm_ipex.unpatch(copy.deepcopy(model))
    with torch.no_grad():  # the tools round their dequantized weights to float16
        assert_close(reference_model(expected["ids"]).logits, expected["logits"], 2e-3)
    assert_logits_match_reference(model, reference_model, expected["ids"])


@pytest.mark.parametrize("name", ["gptq-8-bit", "awq", "w4a16_asym"])
@torch.no_grad()
def test_quantized_experts_equal_source_matrices(name, tmp_path):
    dense_weights = cpullm_ipex.load(CHECKPOINTS_DIRECTORY / name, dtype=torch.float32).state_dict()
    matrices = [
        dense_weights[f"model.layers.0.mlp.{projection}_proj.weight"]
        for projection in ("gate", "up", "down")
    ]
    model = cpullm_ipex.load(build_moe_checkpoint(name, tmp_path), dtype=torch.float32)
    experts, token_ids = (
        model.model.layers[0].mlp.experts,
        build_prompts(9, vocab_size=64)["input_ids"],
    )
    assert cpullm_ipex.describe(model).depth == "program"
    for index in range(3):
        gate, up, down = matrices[-index:] + matrices[:-index]
        assert experts.gate_up_proj.to_float()[index].equal(torch.cat([gate, up]))
        assert experts.down_proj.to_float()[index].equal(down)
    assert_logits_match_reference(model, cpullm_ipex.unpatch(copy.deepcopy(model)), token_ids)


def test_act_order_experts_are_rejected_by_name(tmp_path):
    with pytest.raises(CheckpointError, match=r"experts of model\.layers\.0.* act-order"):
        cpullm_ipex.load(build_moe_checkpoint("gptq-act-order", tmp_path))


def copy_checkpoint(tmp_path, name, **settings):
    directory = Path(shutil.copytree(CHECKPOINTS_DIRECTORY / name, tmp_path / name))
    config = json.loads((directory / "config.json").read_text())
    scheme = config["quantization_config"]
    if "type" in settings:
        scheme = scheme["config_groups"]["group_0"]["weights"]
    scheme.update(settings)
    (directory / "config.json").write_text(json.dumps(config))
    return directory


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("awq", {"quant_method": "bitsandbytes"}, "method bitsandbytes"),
        ("awq", {"version": "gemv"}, "version gemv"),
        ("gptq-8-bit", {"bits": 3}, "bit width of 3"),
        ("gptq-8-bit", {"checkpoint_format": "marlin"}, "format marlin"),
        ("w8a8", {"type": "float"}, "weight type float"),
        ("w4a16", {"transform_config": {"config_groups": {"R1": {}}}}, "transform_config"),
    ],
)
def test_unsupported_format_is_rejected_by_name(name, settings, message, tmp_path):
    with pytest.raises(CheckpointError, match=message):
        cpullm_ipex.load(copy_checkpoint(tmp_path, name, **settings))


@pytest.mark.parametrize("suffix", ["qweight", "qzeros", "scales", "g_idx"])
def test_wrong_tensor_shape_is_rejected_by_name(suffix, tmp_path):
    path = copy_checkpoint(tmp_path, "gptq-act-order") / "model.safetensors"
    tensors, key = load_file(path), f"model.layers.0.mlp.up_proj.{suffix}"
    save_file(
        {
            name: tensor[:-1].clone() if name == key else tensor.clone()
            for name, tensor in tensors.items()
        },
        path,
    )
    with pytest.raises(CheckpointError, match=r"model\.layers\.0\.mlp\.up_proj"):
        cpullm_ipex.load(path.parent)


def test_truncated_file_is_rejected_by_name(tmp_path):
    path = copy_checkpoint(tmp_path, "awq") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        cpullm_ipex.load(path.parent)
