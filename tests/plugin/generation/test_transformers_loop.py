"""Beam search, logits processors and scores: transformers' loops on the step program."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, assert_same_outputs, build_prompts, build_tiny_model

import cpullm_ipex
from cpullm_ipex.engine.beam_cache import BeamCacheManager
from cpullm_ipex.options import CapacityOptions
from cpullm_ipex.plugin.runners.factory import build_runner

BEAMS = {"num_beams": 3, "num_return_sequences": 2}


@pytest.fixture(scope="module")
def models():
    reference_model = build_tiny_model()
    return cpullm_ipex.patch(copy.deepcopy(reference_model)), reference_model


@pytest.mark.parametrize(
    "options",
    [
        BEAMS,
        BEAMS | {"eos_token_id": list(range(5, 211, 9)), "length_penalty": 2.0},
        {"num_beams": 4, "do_sample": True, "use_cache": False},
        {"num_beams": 40, "max_new_tokens": 3},  # more than max_num_seqs rows
        {"no_repeat_ngram_size": 1, "eos_token_id": list(range(5, 211, 19))},
        {"logits_processor": [lambda ids, scores: -scores]},
        {"logits_processor": [transformers.RepetitionPenaltyLogitsProcessor(3.0)]},
        {"prefix_allowed_tokens_fn": lambda row, ids: [5 + row, 9, 77]},
        {"do_sample": True, "typical_p": 0.5, "num_return_sequences": 2},
        {"guidance_scale": 2.0},
    ],
    ids=lambda options: "-".join(options),
)
def test_transformers_loops_run_on_step_program(options, models, steps):
    model, reference_model = models
    lengths = (30,) if "guidance_scale" in options else (2, 30, 300)
    inputs = build_prompts(*lengths) | {"max_new_tokens": 40} | options
    steps.clear()
    assert_same_outputs(model, reference_model, inputs)
    # Each prompt ran once, and no generated token ran twice.
    rows_without_logits = sum(len(step.token_ids) - len(step.logits_indices) for step in steps)
    assert rows_without_logits == sum(lengths) - len(lengths)
    if not options.get("do_sample"):
        assert model.generate(**inputs).equal(reference_model.generate(**inputs))


def test_returned_cache_can_be_continued(models):
    results = []
    for model in models:
        first_output = model.generate(
            **build_prompts(20), max_new_tokens=5, return_dict_in_generate=True
        )
        [(name, cache)] = [
            (key, value)
            for key, value in first_output.items()
            if isinstance(value, transformers.Cache)
        ]
        results.append(model.generate(first_output.sequences, max_new_tokens=9, **{name: cache}))
    assert results[0].equal(results[1])


def test_concurrent_calls_match_serial_results(models):
    model, reference_model = models
    cases = [
        build_prompts(length) | {"max_new_tokens": 20} | (BEAMS if length % 3 else {})
        for length in range(4, 12)
    ]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: model.generate(**inputs), cases))
    assert all(
        result.equal(reference_model.generate(**case))
        for result, case in zip(results, cases, strict=True)
    )


@settings(max_examples=15)
@given(
    lengths=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    calls=st.lists(
        st.lists(st.tuples(st.integers(0, 5), st.integers(2, 3)), min_size=1, max_size=6),
        max_size=6,
    ),
)
def test_any_beam_tree_matches_unpatched_logits(lengths, calls, models):
    model, reference_model = models
    cache_manager = BeamCacheManager(build_runner(model, CapacityOptions(max_num_seqs=4)))
    sequences = [(2,) * length for length in lengths]  # some are prefixes of others
    for children in [[], *calls]:
        sequences = [
            (*sequences[parent % len(sequences)], token) for parent, token in children
        ] or sequences
        with torch.no_grad():
            expected = [reference_model(torch.tensor([row])).logits[0, -1] for row in sequences]
        assert_close(cache_manager.compute_logits(sequences), torch.stack(expected))
