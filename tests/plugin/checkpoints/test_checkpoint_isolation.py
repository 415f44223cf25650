"""Loaded weights do not depend on their files, and a change to those files is detected."""

import contextlib
import os
import sys
from pathlib import Path
from types import SimpleNamespace

import peft
import psutil
import pytest
import torch
import transformers
from checkpoint_edits import negate_tensors, update_config
from support import build_tiny_model

import cpullm_ipex
from cpullm_ipex.options import EngineOptions, RankInfo
from cpullm_ipex.plugin import loading
from cpullm_ipex.plugin.checkpoints.assemble import CheckpointError
from cpullm_ipex.plugin.checkpoints.pretrained import copy_mapped_weights, read_pretrained
from cpullm_ipex.plugin.checkpoints.provenance import record_digests
from cpullm_ipex.plugin.checkpoints.safetensors_files import SafetensorsReader
from cpullm_ipex.plugin.distributed.loader import check_same_checkpoint, load_shard
from cpullm_ipex.plugin.runners.pooling import PoolingModelRunner
from cpullm_ipex.serving.worker.factory import build_worker

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc/self/smaps")


def load_pooling_model(directory):
    config = transformers.AutoConfig.from_pretrained(directory)
    return PoolingModelRunner(EngineOptions(str(directory)), config).model


LOADERS = {
    "float": cpullm_ipex.load,
    "int4": lambda path: cpullm_ipex.load(path, "int4"),
    "int4-from-floats": lambda path: cpullm_ipex.load(path, "int4", use_cache=True),
    "draft": lambda path: loading.load_draft(path, None, "auto", {}),
    "rank": lambda path: load_shard(EngineOptions(str(path), tensor_parallel_size=2), 0, 1)[0],
    "pooling": load_pooling_model,
}


def get_mappings(directory):
    return [m for m in psutil.Process().memory_maps() if Path(m.path).is_relative_to(directory)]


@linux_only
@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin"])
@pytest.mark.parametrize("loader", LOADERS)
def test_weights_survive_file_overwrite(loader, file_name, tmp_path):
    (source := build_tiny_model(tie_word_embeddings=True)).save_pretrained(tmp_path)
    if file_name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(source.state_dict(), tmp_path / file_name)
    model = LOADERS[loader](tmp_path)
    expected = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    path = tmp_path / file_name
    path.write_bytes(bytes(path.stat().st_size))
    torch.testing.assert_close(model.state_dict(), expected, rtol=0, atol=0)
    assert get_mappings(tmp_path) == []


@linux_only
def test_weight_copy_releases_mapped_pages(tmp_path):
    (source := build_tiny_model(vocab_size=49152)).save_pretrained(tmp_path)
    model = read_pretrained(transformers.AutoModelForCausalLM, str(tmp_path), {})
    mapped_tensor = model.model.norm.weight.detach()  # keeps the whole file mapped
    copy_mapped_weights(model)
    [mapping] = get_mappings(tmp_path)
    assert mapping.rss < mapping.size / 2
    assert mapped_tensor.equal(source.model.norm.weight)
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("quantization", "owner", "function_name"),
    [(None, loading, "copy_mapped_weights"), ("int8", SafetensorsReader, "read")],
)
def test_load_rejects_file_modified_during_loading(
    quantization, owner, function_name, tmp_path, monkeypatch
):
    build_tiny_model().save_pretrained(tmp_path)
    os.utime(tmp_path / "model.safetensors", (0, 0))  # independent of the timestamp resolution
    function = getattr(owner, function_name)

    def modify_and_call(*arguments):
        negate_tensors(tmp_path)
        return function(*arguments)

    monkeypatch.setattr(owner, function_name, modify_and_call)
    with pytest.raises(CheckpointError, match=r"model\.safetensors was modified during loading"):
        cpullm_ipex.load(tmp_path, quantization)


def test_digests_cover_model_draft_and_adapter(tmp_path):
    model, draft, adapter = (tmp_path / name for name in ("model", "draft", "adapter"))
    build_tiny_model().save_pretrained(model, max_shard_size="200KB")
    build_tiny_model().save_pretrained(draft)
    peft.get_peft_model(build_tiny_model(), peft.LoraConfig()).save_pretrained(adapter)
    options = EngineOptions(str(model), {"speculation": str(draft)}, adapters={"a": str(adapter)})

    def compute_digests():
        with record_digests() as digests:
            build_worker(options, RankInfo(), owns_process=False)
        return digests.items()

    original = compute_digests()
    for path in tmp_path.rglob("*"):
        os.utime(path, (0, 0))
    (model / "model_backup.safetensors").write_bytes(b"not part of the checkpoint")
    assert compute_digests() == original

    shard = max(model.glob("model-*.safetensors"))
    modified = [shard, draft / "model.safetensors", adapter / "adapter_model.safetensors"]
    for path in modified:
        negate_tensors(path.parent, path.name)
    update_config(model, rms_norm_eps=0.1)
    actual = {Path(name) for name, _ in compute_digests() ^ original}
    assert actual == {*modified, model / "config.json"}


@pytest.mark.parametrize("is_modified", [False, True])
def test_ranks_compare_file_contents(is_modified, tmp_path):
    directories, submitted = [tmp_path / "host0", tmp_path / "host1"], []
    for directory in directories:
        build_tiny_model().save_pretrained(directory)
    if is_modified:
        negate_tensors(directories[1])

    def reduce_minimum(values):
        submitted.append(values)
        return [min(column) for column in zip(*submitted, strict=True)]

    def load_rank(rank):
        with record_digests():
            load_shard(EngineOptions(str(directories[rank]), pipeline_parallel_size=2), rank, 0)
            check_same_checkpoint(SimpleNamespace(all_reduce_min=reduce_minimum))

    load_rank(0)
    expect_error = pytest.raises(ValueError, match="ranks loaded different")
    with expect_error if is_modified else contextlib.nullcontext():
        load_rank(1)
    assert (submitted[0] != submitted[1]) == is_modified
