import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from support import (
    assert_same_outputs,
    build_prompts,
    build_tiny_model,
    compute_kl_divergence,
    get_attention_backend,
    needs_kernels,
)

import cpullm_ipex

MIXED_LAYER_TYPES = ["sliding_attention", "full_attention"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
}
LLAMA3_ROPE |= {"original_max_position_embeddings": 64, "rope_theta": 500.0}
LONGROPE = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}


def build_model_pair(*args, backend="auto", speculation="auto", **kwargs):
    reference_model = build_tiny_model(*args, **kwargs)
    return reference_model, cpullm_ipex.patch(
        copy.deepcopy(reference_model), backend=backend, speculation=speculation
    )


class RecordingStreamer:
    def __init__(self):
        self.calls = []

    def put(self, tokens):
        self.calls.append(tokens.tolist())

    def end(self):
        self.calls.append("end")


class StopOnMultiple(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **kwargs):
        return input_ids[:, -1] % 5 == 0


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("llama", {}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "hidden_act": "gelu_new"}),
        ("llama", {"tie_word_embeddings": True, "num_key_value_heads": 4, "head_dim": 10}),
        ("llama", {"rope_parameters": {"rope_type": "yarn", "factor": 2.0, "rope_theta": 500.0}}),
        (
            "llama",
            {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 500.0}},
        ),
        ("mistral", {"sliding_window": 8}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 2}),
        ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 500.0}}),
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("qwen3", {}),
        (
            "gemma2",
            {"sliding_window": 8, "attn_logit_softcapping": 1.0, "tie_word_embeddings": False},
        ),
        (
            "gemma3_text",
            {"sliding_window": 8, "layer_types": MIXED_LAYER_TYPES, "tie_word_embeddings": False},
        ),
        ("phi3", {"partial_rotary_factor": 0.5, "sliding_window": 20}),
        ("phi3", {"rope_parameters": LONGROPE, "original_max_position_embeddings": 700}),
        (
            "granite",
            {"residual_multiplier": 0.3, "embedding_multiplier": 5.0, "logits_scaling": 4.0},
        ),
        ("olmo2", {}),
        ("smollm3", {"no_rope_layer_interval": 2}),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
        ("opt", {"ffn_dim": 100}),
        ("gpt_neox", {}),
        ("gpt_neox", {"use_parallel_residual": False}),
        ("mixtral", {}),
        ("mixtral", {"head_dim": None}),
        ("qwen3_moe", {"mlp_only_layers": [0]}),
        ("qwen3_moe", {"norm_topk_prob": True}),
        ("granitemoe", {"residual_multiplier": 0.3, "attention_multiplier": 0.1}),
        ("gpt_oss", {"sliding_window": 8}),
    ],
    ids=str,
)
def test_greedy_tokens_match_unpatched_model(model_type, config, backend, steps):
    reference_model, model = build_model_pair(
        model_type, attention="eager", backend=backend, speculation="off", **config
    )
    inputs = build_prompts(2, 7, 8, 9, 40, 600)
    steps.clear()
    actual = model.generate(**inputs, max_new_tokens=16)
    assert actual.equal(reference_model.generate(**inputs, max_new_tokens=16))
    assert sum(len(step.logits_indices) for step in steps) == 6 * 16
    assert compute_kl_divergence(model, reference_model, inputs["input_ids"][-1:, :40]) < 1e-6
    assert_same_outputs(model, reference_model, build_prompts(3, 20) | {"max_new_tokens": 3})


@pytest.mark.parametrize("model_type", ["llama", "gemma2", "gpt2", "granitemoe", "gpt_oss"])
@needs_kernels
def test_step_program_makes_no_torch_calls(model_type):
    _, model = build_model_pair(model_type, backend="jit")
    model.generate(**build_prompts(40, 3), max_new_tokens=2)
    assert model._cpullm_ipex.get_engine(model).engine.runner.num_torch_calls == 0
    assert cpullm_ipex.describe(model).attention == get_attention_backend()


@pytest.mark.parametrize(
    "options",
    [
        {"max_length": 31},
        {},
        {"max_new_tokens": 30, "eos_token_id": list(range(5, 211, 9))},
        {"max_new_tokens": 30, "eos_token_id": list(range(0, 211, 2)), "min_new_tokens": 7},
        {"max_new_tokens": 30, "eos_token_id": list(range(0, 211, 2)), "min_length": 29},
        {"max_new_tokens": 16, "eos_token_id": 0, "pad_token_id": 0},
        {"max_new_tokens": 30, "repetition_penalty": 1.7},
        {"max_new_tokens": 30, "stopping_criteria": [StopOnMultiple()]},
        {"max_new_tokens": 30, "stopping_criteria": [StopOnMultiple()], "eos_token_id": 3},
        {"max_new_tokens": 30, "max_time": 0.0},
        {"max_new_tokens": 9, "do_sample": True, "top_k": 1, "num_return_sequences": 2},
        {"max_new_tokens": 9, "do_sample": True, "top_p": 0.0},
        {"max_new_tokens": 9, "use_cache": False},
        {
            "generation_config": transformers.GenerationConfig(
                max_new_tokens=5, repetition_penalty=2.0
            )
        },
    ],
    ids=lambda options: "-".join(options),
)
def test_options_and_streamers_run_on_engine(options, steps):
    reference_model, model = build_model_pair()
    inputs, actual_streamer, expected_streamer = (
        build_prompts(2, 25, 11),
        RecordingStreamer(),
        RecordingStreamer(),
    )
    steps.clear()
    actual = model.generate(**inputs, **options, streamer=actual_streamer)
    assert actual.equal(reference_model.generate(**inputs, **options, streamer=expected_streamer))
    assert actual_streamer.calls == expected_streamer.calls
    assert steps


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"output_hidden_states": True}, "output_hidden_states is set"),
        ({"num_beams": 2, "prefill_chunk_size": 2}, "prefill_chunk_size"),
        ({"cache_implementation": "static", "disable_compile": True}, "cache_implementation"),
        ({"attention_mask": torch.tensor([[1, 0, 1, 1]] * 2)}, "left padding"),
        ({"position_ids": torch.tensor([[0, 5, 9, 30]] * 2)}, "position_ids"),
        ({"eos_token_id": 999}, "outside the vocabulary"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unsupported_option_falls_back_and_warns_once(options, reason, steps, caplog):
    reference_model, model = build_model_pair()
    inputs = build_prompts(4, 4) | options | {"max_new_tokens": 8}
    steps.clear()
    for _ in range(2):
        assert model.generate(**inputs).equal(reference_model.generate(**inputs))
    assert not steps
    assert sum(reason in message for message in caplog.messages) == 1


def test_sampling_matches_unpatched_distribution_and_follows_torch_seed():
    reference_model, model = build_model_pair()
    options = build_prompts(5) | {"do_sample": True, "temperature": 0.8, "top_k": 6, "top_p": 0.9}
    reference_output = reference_model.generate(
        **options, max_new_tokens=1, return_dict_in_generate=True, output_scores=True
    )
    samples = model.generate(**options, max_new_tokens=1, num_return_sequences=3000)[:, -1]
    assert (
        samples.bincount(minlength=211) / 3000 - reference_output.scores[0][0].softmax(0)
    ).abs().max() < 0.03

    def sample_tokens(seed):
        torch.manual_seed(seed)
        return model.generate(**options, max_new_tokens=20).tolist()

    assert sample_tokens(7) == sample_tokens(7) != sample_tokens(8)


def test_concurrent_calls_share_steps_and_match_serial_results(steps):
    reference_model, model = build_model_pair()
    barrier = threading.Barrier(4)

    class BarrierStreamer(RecordingStreamer):
        def put(self, tokens):
            if tokens.ndim == 2:  # the prompt, so this thread's request has been added
                barrier.wait(60)

    def generate_tokens(length):
        return model.generate(
            **build_prompts(length), max_new_tokens=40, streamer=BarrierStreamer()
        )

    steps.clear()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(generate_tokens, (3, 20, 45, 70)))
    for length, result in zip((3, 20, 45, 70), results, strict=True):
        assert result.equal(reference_model.generate(**build_prompts(length), max_new_tokens=40))
    assert max(len(step.chunks) for step in steps) == 4


def test_streamer_error_aborts_request():
    _, model = build_model_pair()

    class FailingStreamer(RecordingStreamer):
        def put(self, tokens):
            if tokens.ndim == 1:
                raise KeyError("streamer failed")

    with pytest.raises(KeyError, match="streamer failed"):
        model.generate(**build_prompts(5), max_new_tokens=9, streamer=FailingStreamer())
    assert not model._cpullm_ipex.get_engine(model).engine.scheduler.has_unfinished_requests


@pytest.mark.parametrize("token", [-1, 211])
def test_out_of_range_token_id_raises_before_kernels_run(token):
    with pytest.raises(IndexError, match=f"token id {token} "):
        build_model_pair()[1].generate(torch.tensor([[5, token]]), max_new_tokens=2)


def test_float16_residual_overflow_matches_float32_tokens():
    reference_model = build_tiny_model()
    reference_model.model.layers[0].mlp.down_proj.weight.data *= 60_000
    reference_model.half().float()
    model = cpullm_ipex.patch(copy.deepcopy(reference_model).half())
    with torch.no_grad():
        assert (
            reference_model(**build_prompts(9), output_hidden_states=True)
            .hidden_states[1]
            .abs()
            .max()
            > 70_000
        )
    if "torch" in cpullm_ipex.describe(model).backends.values():
        pytest.skip("this host multiplies in float16, where an overflow is an error")
    options = build_prompts(9) | {"max_new_tokens": 4}
    assert model.generate(**options).equal(reference_model.generate(**options))
