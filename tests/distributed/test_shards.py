"""Compare each architecture's shards with the whole model. Threads act as the ranks."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import (
    LAYOUTS,
    assert_close,
    build_moe_checkpoint,
    build_prompts,
    build_random_weights,
    build_tiny_model,
    needs_kernels,
)

import cpullm_ipex
from cpullm_ipex.attention.metadata import Chunk
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.distributed import runner
from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.engine.runner import ModelInput, SequenceOptions
from cpullm_ipex.engine.scheduling.scheduler import SchedulerConfig
from cpullm_ipex.ops.all_reduce import ShmAllReduce
from cpullm_ipex.ops.quantization import slicing
from cpullm_ipex.ops.runtime import thread_pool
from cpullm_ipex.options import EngineOptions
from cpullm_ipex.plugin.distributed.loader import load_shard
from cpullm_ipex.plugin.distributed.shard_spec import split_heads
from cpullm_ipex.plugin.runners.factory import build_runner

INPUT_IDS = build_prompts(20, vocab_size=64)["input_ids"]
MODEL_INPUT = ModelInput(INPUT_IDS[0].tolist(), [Chunk(0, 20, [0])], [3, 19])


@pytest.fixture(autouse=True)
def _use_one_thread(monkeypatch):
    monkeypatch.setattr(thread_pool, "get_thread_count", lambda: 1)


def compute_sharded_logits(directory, tensor_parallel_size, pipeline_parallel_size, **load_options):
    options = EngineOptions(
        str(directory),
        load_options,
        tensor_parallel_size=tensor_parallel_size,
        pipeline_parallel_size=pipeline_parallel_size,
    )
    residual = None
    for pipeline_rank in range(pipeline_parallel_size):
        memory = torch.zeros(
            ShmAllReduce.compute_buffer_bytes(tensor_parallel_size, 20 * 512), dtype=torch.uint8
        )
        programs = []
        for tensor_parallel_rank in range(tensor_parallel_size):
            decoder = load_shard(options, pipeline_rank, tensor_parallel_rank)[1]
            all_reduce = (
                ShmAllReduce(memory, tensor_parallel_rank, tensor_parallel_size)
                if tensor_parallel_size > 1
                else None
            )
            backends = get_backends(torch.float32, "auto")
            programs.append(
                StepProgram(decoder, SchedulerConfig(1, 32, 32, 20, 2), backends, all_reduce)
            )
            if pipeline_rank:
                programs[-1].residual.copy_(residual)
        with ThreadPoolExecutor(tensor_parallel_size) as pool:
            logits = list(
                pool.map(lambda program: torch.tensor(program.run(MODEL_INPUT)), programs)
            )
        residual = programs[0].residual
    return torch.cat(logits, dim=1)


UNEVEN_HEADS_CONFIG = {
    "hidden_size": 96,
    "num_attention_heads": 6,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}


@needs_kernels
@pytest.mark.parametrize(
    ("model_type", "config", "tensor_parallel_size", "pipeline_parallel_size"),
    [
        ("llama", UNEVEN_HEADS_CONFIG, 2, 1),
        ("llama", UNEVEN_HEADS_CONFIG, 5, 2),
        ("llama", {"attention_bias": True, "mlp_bias": True, "num_hidden_layers": 3}, 2, 2),
        *(
            (model_type, {}, 2, 2)
            for model_type in ("qwen3", "phi3", "gpt2", "opt", "gpt_neox", "granite")
        ),
        *(
            (model_type, {}, 2, 2)
            for model_type in ("gemma2", "gemma3_text", "mixtral", "qwen3_moe", "gpt_oss")
        ),
        ("olmo2", {}, 1, 2),
    ],
    ids=lambda value: "" if isinstance(value, dict) else str(value),
)
@torch.no_grad()
def test_shards_match_unpatched_logits(
    model_type, config, tensor_parallel_size, pipeline_parallel_size, tmp_path
):
    reference_model = build_tiny_model(model_type, attention="eager", **config)
    reference_model.save_pretrained(tmp_path)
    assert_close(
        compute_sharded_logits(tmp_path, tensor_parallel_size, pipeline_parallel_size),
        reference_model(INPUT_IDS).logits[0, MODEL_INPUT.logits_indices],
        1e-4,
    )


@needs_kernels
@pytest.mark.parametrize(
    "source", ["llama", "gpt2", "mixtral", "gpt_oss", "awq", "w8a8", "awq experts"]
)
def test_quantized_shards_match_unsharded_logits(source, tmp_path):
    directory, load_options = (
        Path(__file__).parents[1] / "checkpoints" / source,
        {"dtype": "float32"},
    )
    if source == "awq experts":
        directory = build_moe_checkpoint("awq", tmp_path)
    elif not directory.exists():
        build_tiny_model(
            source, hidden_size=128, head_dim=32, intermediate_size=160
        ).save_pretrained(tmp_path)
        directory, load_options = tmp_path, {"quantization": "int4"}
    expected = torch.tensor(
        build_runner(cpullm_ipex.load(directory, **load_options)).run(MODEL_INPUT)
    )
    assert_close(compute_sharded_logits(directory, 2, 1, **load_options), expected, 0.02)


@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
@pytest.mark.parametrize("columns", [range(256, 512), range(96, 300), range(64)], ids=str)
def test_slicing_preserves_values(layout, columns):
    weights, values = build_random_weights(layout, 50, 512)
    assert_close(
        slicing.slice_columns(weights, columns).dequantize_rows(slice(None)),
        values[:, columns],
        1e-6,
    )
    rows = torch.tensor([49, 3, 17])
    assert_close(slicing.slice_rows(weights, rows).dequantize_rows(slice(None)), values[rows], 1e-6)


@given(
    num_kv_heads=st.integers(1, 9), queries_per_kv=st.integers(1, 5), num_shards=st.integers(1, 45)
)
def test_split_heads_pairs_each_query_head_with_its_kv_head(
    num_kv_heads, queries_per_kv, num_shards
):
    pairs = [
        (head, kv_heads[index // (len(heads) // len(kv_heads))])
        for heads, kv_heads in split_heads(
            num_kv_heads * queries_per_kv,
            num_kv_heads,
            min(num_shards, num_kv_heads * queries_per_kv),
        )
        for index, head in enumerate(heads)
    ]
    assert pairs == [
        (head, head // queries_per_kv) for head in range(num_kv_heads * queries_per_kv)
    ]


@pytest.mark.parametrize(
    ("model_type", "tensor_parallel_size", "message"),
    [
        ("olmo2", 2, "across heads"),
        ("llama", 5, "4 attention heads"),
        ("bloom", 2, "no step program"),
    ],
)
def test_unshardable_model_is_rejected(model_type, tensor_parallel_size, message, tmp_path):
    build_tiny_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=message):
        compute_sharded_logits(tmp_path, tensor_parallel_size, 1)


def test_model_input_encoding_round_trips():
    model_input = ModelInput(
        [7, 8, 9],
        [Chunk(0, 2, [4]), Chunk(40, 41, [1, 0])],
        [2],
        [SequenceOptions(), SequenceOptions(uses_long_rope=True)],
    )
    assert (
        runner.decode_model_input([*map(int, runner.encode_model_input(model_input)), 0, 0])
        == model_input
    )
