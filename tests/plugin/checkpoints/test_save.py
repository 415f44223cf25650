"""The `quantize` command and `save_checkpoint`."""

import pytest
import torch
import transformers
from support import (
    SMALL_MODEL_NAME,
    build_prompts,
    build_tiny_model,
)

import cpullm_ipex
from cpullm_ipex.cli import main as cli
from cpullm_ipex.plugin.checkpoints import save

GREEDY_INPUTS = build_prompts(40, 33) | {"max_new_tokens": 8}


def save_float_checkpoint(directory, **config):
    model = build_tiny_model(dtype=torch.bfloat16, **{"intermediate_size": 96} | config)
    model.save_pretrained(directory)
    transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME).save_pretrained(directory)
    return directory


@pytest.mark.parametrize("quantization", ["int4", "int8"])
@pytest.mark.parametrize("tied", [True, False])
def test_quantize_output_reloads_with_load_and_transformers(quantization, tied, tmp_path):
    float_directory, output_directory = (
        save_float_checkpoint(tmp_path / "in", tie_word_embeddings=tied),
        tmp_path / "out",
    )
    cli.main(
        [
            "quantize",
            str(float_directory),
            "-o",
            str(output_directory),
            "-q" if tied else "--quantization",
            quantization,
        ]
    )
    expected_model, reloaded_model = (
        cpullm_ipex.load(float_directory, quantization),
        cpullm_ipex.load(output_directory),
    )
    assert reloaded_model.generate(**GREEDY_INPUTS).equal(expected_model.generate(**GREEDY_INPUTS))
    torch.testing.assert_close(
        reloaded_model.state_dict(), expected_model.state_dict(), rtol=0, atol=0
    )
    assert (reloaded_model.lm_head.weight is reloaded_model.model.embed_tokens.weight) == tied
    assert transformers.AutoTokenizer.from_pretrained(output_directory).chat_template

    reference_model, token_ids = (
        transformers.AutoModelForCausalLM.from_pretrained(output_directory),
        GREEDY_INPUTS["input_ids"],
    )
    with torch.no_grad():
        assert reference_model(token_ids).logits.equal(
            cpullm_ipex.unpatch(expected_model)(token_ids).logits
        )


def test_quantize_keeps_experts_in_float(tmp_path):
    float_directory = save_float_checkpoint(tmp_path / "in", model_type="mixtral")
    cli.main(["quantize", str(float_directory), "-o", str(tmp_path / "out")])
    expected, actual = (
        cpullm_ipex.load(directory).model.layers[0]
        for directory in (float_directory, tmp_path / "out")
    )
    assert actual.mlp.experts.down_proj.equal(expected.mlp.experts.down_proj)
    assert actual.self_attn.o_proj.weight.weights.layout.bits == 4


def test_save_checkpoint_dequantizes_experts(tmp_path):
    float_directory = save_float_checkpoint(
        tmp_path / "in", model_type="mixtral", intermediate_size=64
    )
    model = cpullm_ipex.load(float_directory, "int4")
    save.save_checkpoint(
        model, transformers.AutoTokenizer.from_pretrained(float_directory), tmp_path / "out"
    )
    expected, actual = (m.model.layers[0] for m in (model, cpullm_ipex.load(tmp_path / "out")))
    assert actual.mlp.experts.down_proj.equal(expected.mlp.experts.down_proj.to_float())


def test_quantize_is_atomic_and_never_overwrites(tmp_path, monkeypatch):
    float_directory = save_float_checkpoint(tmp_path / "in")
    with pytest.raises(SystemExit, match="not an empty directory"):
        cli.main(["quantize", str(float_directory), "-o", str(float_directory)])

    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    monkeypatch.setattr(save.os, "fsync", raise_disk_full)
    with pytest.raises(SystemExit, match="No space left"):
        cli.main(["quantize", str(float_directory), "-o", str(tmp_path / "out")])
    assert list(tmp_path.iterdir()) == [float_directory]


def test_quantize_rejects_unaligned_in_features(tmp_path):
    float_directory = save_float_checkpoint(tmp_path / "in", intermediate_size=100)
    with pytest.raises(SystemExit, match="down_proj has in_features=100"):
        cli.main(["quantize", str(float_directory), "-o", str(tmp_path / "out")])
