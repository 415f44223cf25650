"""A checkpoint that disagrees with its config is rejected by tensor name, in every loader."""

import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from checkpoint_edits import edit_tensors, remove_tensors, update_config
from support import build_tiny_model

import cpullm_ipex
from cpullm_ipex.cli.main import main
from cpullm_ipex.options import EngineOptions
from cpullm_ipex.plugin.checkpoints.assemble import CheckpointError
from cpullm_ipex.plugin.distributed.loader import load_shard
from cpullm_ipex.plugin.loading import read_model
from cpullm_ipex.plugin.lowering.lora import read_adapter
from cpullm_ipex.plugin.runners.factory import build_engine
from cpullm_ipex.plugin.runners.pooling import PoolingModelRunner

TESTS_DIRECTORY = Path(__file__).parents[2]
STORED_CHECKPOINT = TESTS_DIRECTORY / "stored" / "0.2.0" / "int4"


def load_pooling_runner(directory):
    return PoolingModelRunner(
        EngineOptions(str(directory)), transformers.AutoConfig.from_pretrained(directory)
    )


LOADERS = {
    "float": cpullm_ipex.load,
    "int4": lambda path: cpullm_ipex.load(path, "int4"),
    "LLM": cpullm_ipex.LLM,
    "draft": lambda path: cpullm_ipex.load(STORED_CHECKPOINT, speculation=path),
    "rank": lambda path: load_shard(EngineOptions(str(path), pipeline_parallel_size=2), 1, 0),
    "quantize": lambda path: main(["quantize", str(path), "-o", str(path / "out")]),
    "pooling": load_pooling_runner,
}


@pytest.fixture
def checkpoint(tmp_path):
    build_tiny_model(num_hidden_layers=3, intermediate_size=96).save_pretrained(tmp_path)
    for path in STORED_CHECKPOINT.glob("tokenizer*"):
        shutil.copy(path, tmp_path)
    return tmp_path


@pytest.mark.parametrize("loader", LOADERS)
def test_loader_rejects_missing_tensor(loader, checkpoint):
    remove_tensors(checkpoint, name := "layers.2.mlp.up_proj.weight")
    with pytest.raises((CheckpointError, SystemExit), match=f"checkpoint has no (model.)?{name}$"):
        LOADERS[loader](checkpoint)


@pytest.mark.parametrize("loader", LOADERS)
def test_loader_rejects_extra_layer(loader, checkpoint):
    update_config(checkpoint, num_hidden_layers=2)
    with pytest.raises((CheckpointError, SystemExit), match=r"has (model\.)?layers\.2\..* to 2$"):
        LOADERS[loader](checkpoint)


def test_load_rejects_extra_layer_in_quantized_checkpoint(tmp_path):
    shutil.copytree(STORED_CHECKPOINT, tmp_path, dirs_exist_ok=True)
    update_config(tmp_path, num_hidden_layers=1)
    with pytest.raises(CheckpointError, match=r"has model\.layers\.1\."):
        cpullm_ipex.load(tmp_path)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"tie_word_embeddings": False}, "lm_head.weight"),
        ({"tie_word_embeddings": True}, "model.embed_tokens.weight"),
        ({"model_type": "mixtral"}, "model.layers.1.block_sparse_moe.experts.4."),
        ({"model_type": "mixtral"}, "model.layers.1.block_sparse_moe.experts.2.w3.weight"),
    ],
)
def test_load_rejects_missing_head_or_expert(settings, name, quantization, tmp_path):
    build_tiny_model(**settings).save_pretrained(tmp_path)
    remove_tensors(tmp_path, name)
    with pytest.raises(CheckpointError, match=f"has no .*{re.escape(name)}"):
        cpullm_ipex.load(tmp_path, quantization)


@pytest.mark.parametrize(
    ("checkpoint_name", "suffix"),
    [("w4a16_asym", "weight_zero_point"), ("gptq-act-order", "g_idx"), ("awq", "qzeros")],
)
def test_load_rejects_missing_quantization_tensor(checkpoint_name, suffix, tmp_path):
    shutil.copytree(TESTS_DIRECTORY / "checkpoints" / checkpoint_name, tmp_path, dirs_exist_ok=True)
    remove_tensors(tmp_path, f"up_proj.{suffix}")
    with pytest.raises(
        CheckpointError, match=rf"layers\.0\.mlp\.up_proj: the module has no {suffix}"
    ):
        cpullm_ipex.load(tmp_path)


@pytest.mark.parametrize("quantization", [None, "int8"])
@pytest.mark.parametrize(
    ("settings", "extra_name", "removed_prefix"),
    [
        ({"tie_word_embeddings": True}, "model.layers.0.self_attn.rotary_emb.inv_freq", ""),
        ({"tie_word_embeddings": True}, "score.weight", "model."),
        ({"model_type": "gpt2"}, "transformer.h.1.attn.bias", "transformer."),
        ({"model_type": "gpt2"}, "transformer.h.1.attn.masked_bias", ""),
        ({}, "mtp.layers.5.mlp.up_proj.weight", ""),
        ({"num_nextn_predict_layers": 1}, "model.layers.2.eh_proj.weight", ""),
        ({}, "model.layers.61.eh_proj.weight", ""),
    ],
)
def test_load_accepts_unused_tensor(
    settings, extra_name, removed_prefix, quantization, tmp_path, monkeypatch
):
    ignored = [r"model\.layers\.61.*"]  # as DeepSeek-V3 declares it
    monkeypatch.setattr(
        transformers.LlamaForCausalLM, "_keys_to_ignore_on_load_unexpected", ignored
    )
    build_tiny_model(**settings).save_pretrained(tmp_path)
    expected = read_model(tmp_path, quantization, "auto", {}).state_dict()
    edit_tensors(
        tmp_path,
        lambda tensors: {
            name.removeprefix(removed_prefix): value
            for name, value in (tensors | {extra_name: torch.ones(4)}).items()
        },
    )
    actual = read_model(tmp_path, quantization, "auto", {}).state_dict()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_load_accepts_explicit_layer_count(checkpoint):
    assert len(cpullm_ipex.load(checkpoint, num_hidden_layers=1).model.layers) == 1


def save_bert(model_class, directory):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.BertConfig(**sizes, vocab_size=50, num_hidden_layers=1, num_labels=1)
    model_class(config).save_pretrained(directory)


@pytest.mark.parametrize("model_class", [transformers.BertModel, transformers.BertForMaskedLM])
def test_embedding_model_accepts_missing_pooler(model_class, tmp_path):
    save_bert(model_class, tmp_path)
    expected = load_pooling_runner(tmp_path).run([[1, 2]], [[0, 0]])
    remove_tensors(tmp_path, "pooler.")
    assert (load_pooling_runner(tmp_path).run([[1, 2]], [[0, 0]]) == expected).all()


@pytest.mark.parametrize("name", ["bert.pooler.dense.weight", "classifier.weight"])
def test_rerank_model_rejects_missing_head(name, tmp_path):
    save_bert(transformers.BertForSequenceClassification, tmp_path)
    remove_tensors(tmp_path, name)
    with pytest.raises(CheckpointError, match=f"has no {name}"):
        load_pooling_runner(tmp_path)


@pytest.mark.parametrize("suffix", ["lora_A", ""], ids=["one-factor", "both-factors"])
@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": "all-linear"},
        {"target_modules": r".*\.1\..*[qv]_proj"},
        {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 1},
        {"target_modules": ["q_proj", "v_proj"], "exclude_modules": ["0.self_attn.v_proj"]},
    ],
)
def test_adapter_rejects_missing_factor(settings, suffix, tmp_path):
    peft.get_peft_model(build_tiny_model(), peft.LoraConfig(**settings)).save_pretrained(tmp_path)
    model = cpullm_ipex.patch(build_tiny_model())

    def load_adapter():
        return build_engine(model, EngineOptions.capacity, [read_adapter("a", str(tmp_path), {})])

    load_adapter()  # the complete adapter is valid
    remove_tensors(tmp_path, f"layers.1.self_attn.q_proj.{suffix}", "adapter_model.safetensors")
    with pytest.raises(ValueError, match=r"adapter a has no .*1\.self_attn\.q_proj\.lora_A"):
        load_adapter()
