import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from cpullm_ipex.engine.sampling.sampler import compute_sampling_weights, sample_token
from cpullm_ipex.engine.scheduling.request import Request, SamplingConfig


def build_request(prompt=(0,), output=(), **params):
    request = Request(prompt, SamplingConfig(**params))
    request.token_ids.extend(output)
    return request


def build_logits(*values):
    return np.array(values, dtype=np.float32)


@settings(max_examples=200)
@given(
    seed=st.integers(0, 999),
    size=st.integers(1, 700),
    temperature=st.floats(0.1, 3),
    top_k=st.integers(0, 800),
    top_p=st.sampled_from([0, 0.1, 0.5, 0.9, 0.99, 1]),
    min_p=st.sampled_from([0, 0.01, 0.3, 1]),
)
def test_truncation_matches_transformers(seed, size, temperature, top_k, top_p, min_p):
    logits = np.random.default_rng(seed).normal(0, 3, size).astype(np.float32)
    warpers = transformers.LogitsProcessorList(
        [
            transformers.TemperatureLogitsWarper(temperature),
            transformers.TopKLogitsWarper(top_k or size),
            transformers.TopPLogitsWarper(top_p),
            transformers.MinPLogitsWarper(min_p),
        ]
    )
    expected = warpers(None, torch.tensor(logits).double()[None]).softmax(-1)[0]
    params = SamplingConfig(temperature=temperature, top_k=top_k, top_p=top_p, min_p=min_p)
    actual = compute_sampling_weights(logits - logits.max(), params)
    np.testing.assert_allclose(actual / actual.sum(), expected, atol=1e-5)


def test_samples_follow_distribution():
    probabilities = {3: 0.4, 200: 0.25, 256: 0.2, 511: 0.1, 599: 0.05}
    logits = np.full(600, -np.inf, dtype=np.float32)
    logits[list(probabilities)] = np.log(list(probabilities.values()))
    samples = [
        sample_token(logits, build_request(seed=i // 50, output=[0] * (i % 50)))[0]
        for i in range(5000)
    ]
    assert set(samples) == set(probabilities)
    chi_square = sum(
        (samples.count(token_id) - 5000 * probability) ** 2 / (5000 * probability)
        for token_id, probability in probabilities.items()
    )
    assert chi_square < 18.5  # p = 0.001 at four degrees of freedom


def test_seeded_sampling_is_robust_to_rounding_noise():
    generator = np.random.default_rng(0)
    logits, noise = generator.normal(0, 1, (2, 50_000)).astype(np.float32)
    samples = [
        [sample_token(row, build_request(seed=seed))[0] for seed in range(200)]
        for row in (logits, logits + 1e-3 * noise)
    ]
    assert sum(a != b for a, b in zip(*samples, strict=True)) <= 2
    assert len(set(samples[0])) > 190


def test_unseeded_requests_differ():
    assert len({sample_token(np.zeros(9999, np.float32), build_request())[0] for _ in range(5)}) > 1


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, 0),
        ({"logit_bias": {3: 4.5}}, 3),
        ({"repetition_penalty": 2.0}, 3),  # 2.0, 1.9, 1.8, 2.5
        ({"logit_bias": {0: -9}, "presence_penalty": 0.1}, 1),
        ({"logit_bias": {0: -9}, "presence_penalty": 1.5}, 3),
        # token 1 occurs twice in the output
        ({"logit_bias": {0: -9}, "frequency_penalty": 0.3}, 2),
        ({"presence_penalty": 2.0}, 0),  # the prompt does not count
        ({"stop_token_ids": (0, 1), "min_tokens": 4}, 2),
        ({"stop_token_ids": (0, 1), "min_tokens": 3}, 0),
    ],
)
def test_penalties_and_bias_change_greedy_token(params, expected):
    request = build_request([0], [1, 1, 2], temperature=0, **params)
    assert sample_token(build_logits(4, 3.8, 3.6, 2.5), request)[0] == expected


def test_logprobs_ignore_logit_bias():
    logits = build_logits(1, 5, 3, 4)
    token, logprobs = sample_token(
        logits, build_request(temperature=0, logprobs=2, logit_bias={0: 9})
    )
    expected = torch.tensor(logits).log_softmax(0).tolist()
    assert (token, logprobs.chosen) == (0, pytest.approx(expected[0]))
    assert logprobs.top == [(1, pytest.approx(expected[1])), (3, pytest.approx(expected[3]))]


@pytest.mark.parametrize(
    "logits", [build_logits(1, np.nan), build_logits(1, np.inf), build_logits(-np.inf, -np.inf)]
)
def test_non_finite_logits_raise(logits):
    with pytest.raises(FloatingPointError, match="overflowed"):
        sample_token(logits, build_request())
