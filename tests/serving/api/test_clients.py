"""Unmodified clients and vLLM's extra fields, on a real model."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
import torch
import transformers
from evaluation import run_evaluation
from langchain_openai import ChatOpenAI
from lm_eval.models.huggingface import HFLM
from support import SMALL_MODEL_NAME

MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": SMALL_MODEL_NAME, "temperature": 0}


class Answer(pydantic.BaseModel):
    """A capital."""

    model_config = pydantic.ConfigDict(extra="forbid")
    city: str = pydantic.Field(max_length=12)
    continent: Literal["Europe", "Asia"]


@pytest.fixture(scope="module")
def reference_pipeline():
    return transformers.pipeline("text-generation", SMALL_MODEL_NAME, dtype=torch.float32)


def test_chat_responses_and_messages_apis_return_same_text(server):
    body = GREEDY | {"messages": MESSAGES, "max_tokens": 12}
    chat = openai.types.chat.ChatCompletion.model_validate(
        server.request_json("/v1/chat/completions", body | {"logprobs": True})
    )
    assert "Paris" in (text := chat.choices[0].message.content)
    assert (
        server.client.responses.create(input=MESSAGES, max_output_tokens=12, **GREEDY).output_text
        == text
    )
    options = {
        "model": SMALL_MODEL_NAME,
        "messages": MESSAGES,
        "max_tokens": 12,
        "extra_body": {"temperature": 0},
    }
    with server.anthropic.messages.stream(**options) as stream:
        assert "".join(stream.text_stream) == text
    _, stream_text = server.request("/v1/chat/completions", body | {"stream": True})
    for line in stream_text.split("\n\n")[:-2]:
        openai.types.chat.ChatCompletionChunk.model_validate_json(line.removeprefix("data: "))


def test_langchain_invokes_streams_and_parses_structured_output(server):
    model = ChatOpenAI(base_url=f"{server.url}/v1", api_key="unused", max_tokens=60, **GREEDY)
    assert "Paris" in (text := model.invoke(MESSAGES).content)
    assert "".join(chunk.content for chunk in model.stream(MESSAGES)) == text
    for method in ("json_schema", "function_calling"):
        answer = model.with_structured_output(Answer, method=method).invoke(MESSAGES)
        assert answer.continent in ("Europe", "Asia")


def test_lm_eval_scores_match_reference(server, reference_pipeline, tmp_path):
    expected = run_evaluation(
        tmp_path, HFLM(reference_pipeline.model, tokenizer=reference_pipeline.tokenizer)
    )
    arguments = {"model": SMALL_MODEL_NAME, "base_url": f"{server.url}/v1/completions"}
    scores, likelihoods, texts = run_evaluation(
        tmp_path, "local-completions", model_args=arguments, batch_size=4
    )
    assert (scores, texts) == (expected[0], expected[2])
    assert likelihoods == pytest.approx(expected[1], abs=2e-3)


def test_echo_returns_logprobs_for_cached_prompt(server, reference_pipeline):
    ids = reference_pipeline.tokenizer("The quick brown fox jumps. " * 25)["input_ids"]
    with torch.no_grad():
        logprobs = reference_pipeline.model(torch.tensor([ids])).logits[0].log_softmax(-1)
    for _ in range(2):
        response = server.client.completions.create(
            prompt=ids, echo=True, logprobs=2, max_tokens=0, **GREEDY
        )
        [choice] = response.choices
        assert (choice.text, response.usage.completion_tokens) == (
            reference_pipeline.tokenizer.decode(ids),
            0,
        )
        expected = [None, *logprobs[range(len(ids) - 1), ids[1:]].tolist()]
        assert choice.logprobs.token_logprobs == pytest.approx(expected, abs=2e-3)
    ranked = server.request_json("/v1/completions", {"prompt": ids[:3], "prompt_logprobs": 0})[
        "choices"
    ][0]
    assert (
        ranked["prompt_logprobs"][2][str(ids[2])]["rank"]
        == 1 + (logprobs[1] > logprobs[1, ids[2]]).sum()
    )


@pytest.mark.parametrize(
    ("output_format", "pattern"),
    [
        ({"regex": r"\d{3}-[a-f]{2}é"}, r"\d{3}-[a-f]{2}é"),
        ({"choice": ["Lyon", 'Ni"ce']}, 'Lyon|Ni"ce'),
        ({"grammar": 'root ::= "SELECT " ("a" | "b")'}, "SELECT [ab]"),
        ({"json": Answer.model_json_schema()}, r'\{"city": ".*", "continent": "(Europe|Asia)"\}'),
    ],
    ids=["regex", "choice", "grammar", "json"],
)
def test_structured_output_is_enforced_at_high_temperature(server, output_format, pattern):
    body = {
        "messages": MESSAGES,
        "n": 4,
        "temperature": 1.5,
        "seed": 1,
        "structured_outputs": output_format,
    }
    for choice in server.request_json("/v1/chat/completions", body)["choices"]:
        assert re.fullmatch(pattern, choice["message"]["content"])
        assert choice["finish_reason"] == "stop"


def test_openai_client_parses_structured_output(server):
    completion = server.client.chat.completions.parse(
        messages=MESSAGES, response_format=Answer, **GREEDY
    )
    assert completion.choices[0].message.parsed.city
    assert server.client.responses.parse(
        input=MESSAGES, text_format=Answer, **GREEDY
    ).output_parsed.city
    response = server.client.chat.completions.create(
        messages=MESSAGES, response_format={"type": "json_object"}, max_tokens=200, **GREEDY
    )
    assert isinstance(json.loads(response.choices[0].message.content), dict)
    with pytest.raises(openai.BadRequestError, match="no known format"):
        server.client.chat.completions.create(
            messages=MESSAGES, tools=[openai.pydantic_function_tool(Answer)], **GREEDY
        )


def test_vllm_extra_fields_take_effect(server, reference_pipeline):
    def request_completion(**fields):
        body = (
            GREEDY | {"prompt": "1, 2, 3, 4,", "max_tokens": 9, "return_token_ids": True} | fields
        )
        return server.request_json("/v1/completions", body)["choices"][0]

    [six_id], [comma_id] = reference_pipeline.tokenizer(["6", ","])["input_ids"]
    assert request_completion()["text"] == " 5, 6, 7,"
    assert request_completion(stop="6", include_stop_str_in_output=True)["text"] == " 5, 6"
    stopped = request_completion(stop_token_ids=[six_id])
    assert (stopped["text"], stopped["stop_reason"]) == (" 5, ", six_id)
    assert "6" not in request_completion(bad_words=["6"])["text"]
    assert request_completion(bad_words=["6, 7"])["text"].startswith(" 5, 6,")
    assert "6, 7" not in request_completion(bad_words=["6, 7"])["text"]
    assert set(request_completion(allowed_token_ids=[six_id, comma_id])["token_ids"]) <= {
        six_id,
        comma_id,
    }
    assert request_completion(truncate_prompt_tokens=1)["prompt_token_ids"] == [comma_id]
    special_token_fields = {"logit_bias": {"1": 100}, "max_tokens": 1}
    texts = [
        request_completion(**special_token_fields, skip_special_tokens=skip)["text"]
        for skip in (True, False)
    ]
    assert texts == ["", "<|im_start|>"]


def test_prefix_cache_misses_after_new_salt_or_reset(server):
    def count_cached_tokens(**fields):
        body = {"prompt": [88] * 70, "max_tokens": 1} | fields
        usage = server.request_json("/v1/completions", body)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    actual = [
        count_cached_tokens(),
        count_cached_tokens(cache_salt="a"),
        count_cached_tokens(cache_salt="a"),
        count_cached_tokens(),
    ]
    assert actual == [0, 0, 64, 64]
    server.request_json("/reset_prefix_cache", {})
    assert count_cached_tokens() == 0


def test_tokenize_matches_chat_template(server, reference_pipeline):
    parts = [{"type": "text", "text": text} for text in ("The code is 4172.", "Repeat the code.")]
    actual = server.request_json(
        "/tokenize", {"messages": [{"role": "user", "content": parts, "name": None}]}
    )
    messages = [{"role": "user", "content": "The code is 4172.\nRepeat the code."}]
    expected = reference_pipeline.tokenizer.apply_chat_template(
        messages, add_generation_prompt=True
    )["input_ids"]
    assert actual["tokens"] == expected
    tokens = server.request_json("/tokenize", {"prompt": "Grüße 🙂"})["tokens"]
    assert server.request_json("/detokenize", {"tokens": tokens})["prompt"] == "Grüße 🙂"


def test_metrics_count_tokens_and_latencies(server):
    names = ("prompt_tokens_total", "generation_tokens_total", "time_to_first_token_seconds_count")
    names += ("inter_token_latency_seconds_count", "e2e_request_latency_seconds_count")
    before = [server.get_metric(f"vllm:{name}", model_name=SMALL_MODEL_NAME) for name in names]
    server.request_json(
        "/v1/completions", {"prompt": [5, 6, 7], "max_tokens": 5, "ignore_eos": True}
    )
    after = [server.get_metric(f"vllm:{name}", engine="0") for name in names]
    assert [new - old for old, new in zip(before, after, strict=True)] == [3, 5, 1, 4, 1]
    assert server.request_json("/version")["version"]
    assert "capital of France" not in server.log
