import llguidance
import numpy as np
import pytest
from fake_service import build_tokenizer
from llguidance.hf import from_tokenizer

from cpullm_ipex.engine.sampling.structured_output import StructuredOutputMatcher, build_matcher
from cpullm_ipex.engine.scheduling.request import ReasoningConfig


@pytest.mark.parametrize(
    ("is_open", "budget", "regex", "preferred_tokens", "expected"),
    [
        (True, None, "b", "a a </think> a", "aa</think>b"),
        (True, 1, "b", "a a a", "a</think>b"),
        (False, 1, None, "a <think> a a a", "a<think>a</think>a"),
        (False, None, "b", "<think>", "b"),
    ],
)
def test_grammar_applies_after_reasoning_ends_or_exceeds_budget(
    is_open, budget, regex, preferred_tokens, expected
):
    tokenizer, output_ids = build_tokenizer(), []
    reasoning = ReasoningConfig(
        *tokenizer.convert_tokens_to_ids(["<think>", "</think>"]), is_open, budget
    )
    matcher = regex and build_matcher(
        from_tokenizer(tokenizer), llguidance.grammar_from("regex", regex)
    )
    constraint = StructuredOutputMatcher(matcher, reasoning)
    for preferred_id in tokenizer.convert_tokens_to_ids(preferred_tokens.split()):
        scores = np.zeros(len(tokenizer), np.float32)
        scores[preferred_id] = 1
        constraint.apply_token_mask(scores)
        output_ids.append(int(scores.argmax()))
        is_complete = constraint.accept_token(output_ids[-1])
    assert (tokenizer.decode(output_ids), is_complete) == (expected, bool(regex))


@pytest.mark.parametrize(("prose_score", "expected"), [(9, "{"), (1, "<|tool_call|>")])
def test_preference_for_prose_selects_json_answer_over_call(prose_score, expected):
    tokenizer = build_tokenizer()
    prose, call, brace = tokenizer.convert_tokens_to_ids(["The", "<|tool_call|>", "{"])
    matcher, answer_matcher = (
        build_matcher(from_tokenizer(tokenizer), llguidance.grammar_from("lark", f"start: {rule}"))
        for rule in (f'<[{call}]> | "{{"', '"{"')
    )
    scores = np.full(len(tokenizer), -30, np.float32)
    scores[[prose, call, brace]] = prose_score, 5, 0
    call_probability = np.exp(scores[call]) / np.exp(scores).sum()
    StructuredOutputMatcher(matcher, None, answer_matcher).apply_token_mask(scores)
    assert tokenizer.decode([scores.argmax()]) == expected
    assert np.exp(scores[call]) / np.exp(scores).sum() == pytest.approx(call_probability, rel=1e-4)
