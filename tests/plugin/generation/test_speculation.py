import copy

import pytest
import torch
import transformers
from support import SMALL_MODEL_NAME, build_prompts, build_tiny_model

import cpullm_ipex

QUOTE = (
    "The tide came in at dawn, and the boats that had lain all night in the mud rose one by one."
)


def generate_and_count_steps(model, steps, seed=0, **options):
    """Return the generated tokens and the number of steps that the target model ran."""
    runner = model._cpullm_ipex.get_engine(model).engine.runner
    steps.clear()
    torch.manual_seed(seed)
    return model.generate(**options).tolist(), sum(
        step_runner is runner for step_runner in steps.runners
    )


@pytest.fixture(scope="module")
def model_and_inputs():
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL_NAME, dtype=torch.float32)
    return model, tokenizer(f"{QUOTE}\n{QUOTE}\nThe tide", return_tensors="pt")


@pytest.mark.parametrize("sampling", [{}, {"do_sample": True, "temperature": 0.7}], ids=str)
@pytest.mark.parametrize("quantization", [None, "int8"])
def test_repeated_text_takes_fewer_steps_with_same_tokens(
    model_and_inputs, sampling, quantization, steps
):
    model, options = (
        copy.deepcopy(model_and_inputs[0]),
        {**model_and_inputs[1], **sampling, "max_new_tokens": 30},
    )
    expected, baseline_step_count = generate_and_count_steps(
        cpullm_ipex.patch(model, quantization, speculation="off"), steps, **options
    )
    actual, step_count = generate_and_count_steps(cpullm_ipex.patch(model), steps, **options)
    assert actual == expected
    assert (baseline_step_count, step_count < 20) == (30, True)


def test_speculation_backs_off_when_drafts_are_rejected(steps):
    model = cpullm_ipex.patch(build_tiny_model(vocab_size=8))
    options = {"do_sample": True, "temperature": 50.0, "max_new_tokens": 400}
    generate_and_count_steps(model, steps, **build_prompts(200, vocab_size=8), **options)
    assert sum(len(step.token_ids) - 1 for step in steps[100:]) < 0.3 * len(steps[100:])


def build_noisy_draft(model, vocab_size=211):
    """Build a draft model with a high acceptance rate, and small enough to be profitable."""
    draft = build_tiny_model(vocab_size=vocab_size, intermediate_size=32)
    for name, parameter in draft.named_parameters():
        source = model.get_parameter(name)
        overlap = tuple(
            slice(min(sizes)) for sizes in zip(parameter.shape, source.shape, strict=True)
        )
        parameter.data[overlap] = source.data[overlap] + 0.004 * torch.randn_like(
            source.data[overlap]
        )
    return draft


@pytest.fixture
def target():
    model = build_tiny_model(intermediate_size=2000)
    for layer in model.model.layers:
        layer.mlp.down_proj.weight.data[:, 32:] = 0
    return model


@pytest.mark.parametrize("vocab_size", [211, 200, 256])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"do_sample": True, "top_p": 0.9, "repetition_penalty": 1.3},
        {"eos_token_id": list(range(3, 211, 20)), "min_new_tokens": 33},
    ],
    ids=["greedy", "sampled", "stopped"],
)
def test_draft_model_preserves_tokens(target, vocab_size, options, steps):
    options = options | build_prompts(30, 70) | {"max_new_tokens": 80}
    expected, baseline_step_count = generate_and_count_steps(
        cpullm_ipex.patch(target, speculation="off"), steps, **options
    )
    cpullm_ipex.patch(target, speculation=build_noisy_draft(target, vocab_size))
    actual, step_count = generate_and_count_steps(target, steps, **options)
    assert actual == expected
    assert step_count < baseline_step_count


def test_sampling_with_draft_model_matches_unpatched_distribution(target, steps):
    options = build_prompts(5) | {"do_sample": True, "top_k": 3, "max_new_tokens": 4}
    expected = target.generate(**options, num_return_sequences=4000)[:, 7]
    cpullm_ipex.patch(target, speculation=build_noisy_draft(target))
    steps.clear()
    actual = torch.stack([target.generate(**options)[0, 7] for _ in range(500)])
    assert any(len(step.logits_indices) > 1 for step in steps)
    frequencies = [tokens.bincount(minlength=211) / len(tokens) for tokens in (actual, expected)]
    assert (frequencies[0] - frequencies[1]).abs().max() < 0.06


@pytest.mark.parametrize(
    ("model_type", "vocab_size", "message"),
    [("llama", 5000, "same vocabulary"), ("cohere", 211, "cannot use this draft")],
)
def test_incompatible_draft_model_is_rejected(model_type, vocab_size, message):
    model, draft = build_tiny_model(), build_tiny_model(model_type, vocab_size=vocab_size)
    with pytest.raises(ValueError, match=message):
        cpullm_ipex.patch(model, speculation=draft)
    assert cpullm_ipex.describe(model).depth is cpullm_ipex.describe(draft).depth is None
