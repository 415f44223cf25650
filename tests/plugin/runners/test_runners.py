"""The scheduler on real runners, at both depths."""

import copy
import dataclasses

import pytest
from support import build_prompts, build_tiny_model

import cpullm_ipex
from cpullm_ipex.engine.engine import Engine
from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.engine.scheduling.request import Request, SamplingConfig
from cpullm_ipex.options import CapacityOptions
from cpullm_ipex.plugin.runners.factory import build_engine, build_runner
from cpullm_ipex.plugin.runners.packed import PackedModelRunner
from cpullm_ipex.plugin.runners.sequential import SequentialModelRunner


def run_requests(engine, sequences, params):
    requests = [Request(sequence, params) for sequence in sequences]
    for request in requests:
        engine.add_request(request)
    while engine.scheduler.has_unfinished_requests:
        engine.step()
    return [list(request.token_ids) for request in requests]


@pytest.mark.parametrize(
    ("model_type", "config", "runner_class"),
    [
        ("llama", {}, StepProgram),
        ("gpt_oss", {"sliding_window": 8}, StepProgram),
        ("vaultgemma", {"sliding_window": 8, "attn_logit_softcapping": 2.0}, PackedModelRunner),
        ("opt", {"do_layer_norm_before": False, "word_embed_proj_dim": 32}, PackedModelRunner),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_chunked_preempted_and_cached_requests_match_unpatched_model(
    model_type, config, runner_class
):
    reference_model = build_tiny_model(model_type, attention="eager", **config)
    runner = build_runner(cpullm_ipex.patch(copy.deepcopy(reference_model)), CapacityOptions(128))
    assert type(runner) is runner_class
    runner.scheduler_config = dataclasses.replace(
        runner.scheduler_config, num_blocks=5, max_num_batched_tokens=24
    )
    engine = Engine(runner, enable_prefix_caching=True)
    params = SamplingConfig(temperature=0, max_tokens=20)
    inputs = [build_prompts(length)["input_ids"] for length in (30, 60, 1, 70)]
    expected = [
        reference_model.generate(input_ids, max_new_tokens=20)[0].tolist() for input_ids in inputs
    ]
    for _ in range(2):
        assert (
            run_requests(engine, [input_ids[0].tolist() for input_ids in inputs], params)
            == expected
        )
    assert engine.scheduler.num_preemptions > 0


def test_sequential_runner_disables_cache_that_changes_logits(caplog):
    model = build_tiny_model("bloom")

    def drop_cache_argument(module, args, kwargs):
        return args, {name: value for name, value in kwargs.items() if name != "cache"}

    expected = model.generate(input_ids := build_prompts(9)["input_ids"], max_new_tokens=9)
    model.register_forward_pre_hook(drop_cache_argument, with_kwargs=True)
    engine = build_engine(cpullm_ipex.patch(model))
    assert (
        run_requests(engine, input_ids.tolist(), SamplingConfig(temperature=0, max_tokens=9))
        == expected.tolist()
    )
    assert "serving without one" in caplog.text


def test_seeded_request_is_independent_of_batch():
    engine = Engine(build_runner(cpullm_ipex.patch(build_tiny_model())), enable_prefix_caching=True)
    prompts = build_prompts(*[45] * 20)["input_ids"].tolist()
    params = SamplingConfig(max_tokens=40, seed=7)
    assert run_requests(engine, prompts[5:6], params)[0] == run_requests(engine, prompts, params)[5]


@pytest.mark.parametrize(
    ("model_type", "config"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"]}),
        ("mamba", {}),
        ("bloom", {}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_unpackable_models_run_on_sequential_runner(model_type, config, caplog):
    reference_model = build_tiny_model(model_type, tie_word_embeddings=False, **config)
    engine = build_engine(cpullm_ipex.patch(copy.deepcopy(reference_model)))
    assert type(engine.runner) is SequentialModelRunner
    assert "serving without one" not in caplog.text
    inputs = [build_prompts(length)["input_ids"] for length in (40, 40, 1, 600, 7, 40)]
    expected = [
        reference_model.generate(input_ids, max_new_tokens=9)[0].tolist() for input_ids in inputs
    ]
    params = SamplingConfig(temperature=0, max_tokens=9)
    assert run_requests(engine, [input_ids[0].tolist() for input_ids in inputs], params) == expected


def test_longrope_switches_frequencies_per_sequence(steps):
    rope = {"rope_type": "longrope", "short_factor": [1.5] * 8, "long_factor": [4.0] * 8}
    reference_model = build_tiny_model(
        "phi3", rope_parameters=rope, original_max_position_embeddings=64
    )
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    input_ids = build_prompts(90)["input_ids"]
    inputs = [input_ids[:, :length] for length in (10, 44, 45, 58, 64, 65, 90)]
    expected = [
        reference_model.generate(prompt, max_new_tokens=20)[0].tolist() for prompt in inputs
    ]
    params = SamplingConfig(temperature=0, max_tokens=20)
    assert (
        run_requests(build_engine(model), [prompt[0].tolist() for prompt in inputs], params)
        == expected
    )
    steps.clear()
    assert model.generate(inputs[3], max_new_tokens=20)[0].tolist() == expected[3]
    assert {options.uses_long_rope for step in steps for options in step.sequence_options} == {
        False,
        True,
    }
    batch = build_prompts(58, 5) | {"max_new_tokens": 20}
    assert model.generate(**batch).equal(reference_model.generate(**batch))
