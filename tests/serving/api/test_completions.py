"""The completion and chat endpoints, on a real model."""

import itertools
import json
import time
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
import torch
import transformers
from servers import start_server, wait_until
from support import SMALL_MODEL_NAME, build_tiny_model
from tokenizers.processors import TemplateProcessing

CHAT = [{"role": "user", "content": "Name three planets."}]
GREEDY = {"model": SMALL_MODEL_NAME, "temperature": 0}


@pytest.fixture(scope="module")
def reference_pipeline():
    return transformers.pipeline("text-generation", SMALL_MODEL_NAME, dtype=torch.float32)


def test_server_listens_on_loopback_and_reports_503_until_ready(server):
    sockets = psutil.Process(server.process.pid).net_connections()
    assert {
        connection.laddr.ip for connection in sockets if connection.status == psutil.CONN_LISTEN
    } == {"127.0.0.1"}
    assert server.health_seen == {503, 200}
    assert [model.id for model in server.client.models.list()] == [SMALL_MODEL_NAME]


def test_chat_matches_reference_with_and_without_streaming(server, reference_pipeline):
    expected = reference_pipeline(CHAT, max_new_tokens=60, do_sample=False)[0]["generated_text"][
        -1
    ]["content"]
    response = server.client.chat.completions.create(messages=CHAT, max_tokens=60, **GREEDY)
    assert response.choices[0].message.content == expected
    prompt = reference_pipeline.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)[
        "input_ids"
    ]
    assert response.usage.prompt_tokens == len(prompt)
    stream = server.client.chat.completions.create(
        messages=CHAT, max_tokens=60, stream=True, **GREEDY
    )
    assert "".join(chunk.choices[0].delta.content for chunk in stream) == expected


def test_concurrent_completions_match_reference(server, reference_pipeline):
    texts = ["San Francisco is a", "def fib(n):", "1, 2, 3, " * 30, "Ünïcödé 日本語"]

    def request_completion(text):
        stream = server.client.completions.create(prompt=text, stream=True, **GREEDY)
        return text + "".join(chunk.choices[0].text for chunk in stream)

    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(request_completion, texts))
    for text, result in zip(texts, results, strict=True):
        ids = reference_pipeline.model.generate(
            **reference_pipeline.tokenizer(text, return_tensors="pt"), max_new_tokens=16
        )
        assert result == reference_pipeline.tokenizer.decode(ids[0], skip_special_tokens=True)


def test_stream_events_follow_openai_order(server):
    body = {"messages": CHAT, "n": 2, "max_tokens": 4, "stream": True, "stop": None}
    status, text = server.request(
        "/v1/chat/completions", body | {"stream_options": {"include_usage": True}}
    )
    *events, done = (event.removeprefix("data: ") for event in text.strip().split("\n\n"))
    *chunks, usage = map(json.loads, events)
    assert (status, done) == (200, "[DONE]")
    assert (usage["choices"], usage["usage"]["completion_tokens"]) == ([], 8)
    for index in range(2):
        choices = [chunk["choices"][0] for chunk in chunks if chunk["choices"][0]["index"] == index]
        assert choices[0]["delta"]["role"] == "assistant"
        assert [choice["finish_reason"] for choice in choices] == [None] * (len(choices) - 1) + [
            "length"
        ]


def test_generation_stops_at_stop_string_or_eos_token(server):
    def request_completion(**options):
        response = server.client.completions.create(prompt="1, 2, 3, 4,", **GREEDY, **options)
        return response.choices[0].text, response.choices[0].finish_reason

    assert request_completion(stop=" 7") == (" 5, 6,", "stop")
    assert request_completion(logit_bias={"2": 100}) == ("", "stop")
    _, finish_reason = request_completion(logit_bias={"2": 100}, extra_body={"ignore_eos": True})
    assert finish_reason == "length"


def test_checkpoint_bos_and_eos_tokens_are_applied(tmp_path):
    model = build_tiny_model(vocab_size=49152)
    model.generation_config.eos_token_id = [70, 80]
    model.save_pretrained(tmp_path)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME)
    tokenizer.backend_tokenizer.post_processor = TemplateProcessing(
        single=f"{tokenizer.bos_token} $A", special_tokens=[(tokenizer.bos_token, 1)]
    )
    tokenizer.chat_template = "{{ bos_token + messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    text = CHAT[0]["content"]
    expected = [1, *tokenizer.encode(text, add_special_tokens=False)]
    with start_server(tmp_path) as server:
        for path, body in (("chat/", {"messages": CHAT}), ("", {"prompt": text})):
            response = server.request_json(f"/v1/{path}completions", body | {"max_tokens": 1})
            assert response["usage"]["prompt_tokens"] == len(expected)
            assert server.request_json("/tokenize", body)["tokens"] == expected
        for token, ignore_eos in itertools.product((70, 80), (False, True)):
            body = {"prompt": text, "logit_bias": {token: 100}, "ignore_eos": ignore_eos}
            [choice] = server.request_json("/v1/completions", body)["choices"]
            assert choice["finish_reason"] == ("length" if ignore_eos else "stop")


def test_sampling_repeats_only_with_seed(server):
    def sample_texts(**options):
        response = server.client.completions.create(
            model=SMALL_MODEL_NAME, prompt="My day:", n=2, **options
        )
        return [choice.text for choice in response.choices]

    assert (seeded := sample_texts(seed=7)) == sample_texts(seed=7)
    assert len({*seeded, *sample_texts(), *sample_texts()}) == 6


def test_logprobs_match_reference(server, reference_pipeline):
    ids = reference_pipeline.tokenizer.apply_chat_template(CHAT, add_generation_prompt=True)[
        "input_ids"
    ]
    with torch.no_grad():
        expected = (
            reference_pipeline.model(torch.tensor([ids]))
            .logits[0, -1]
            .log_softmax(0)
            .topk(3)
            .values.tolist()
        )
    chat = server.client.chat.completions.create(
        messages=CHAT, max_tokens=1, logprobs=True, top_logprobs=3, **GREEDY
    )
    actual = [entry.logprob for entry in chat.choices[0].logprobs.content[0].top_logprobs]
    assert actual == pytest.approx(expected, abs=1e-3)
    completion = server.client.completions.create(prompt=ids, max_tokens=1, logprobs=0, **GREEDY)
    assert completion.choices[0].logprobs.token_logprobs == pytest.approx(expected[:1], abs=1e-3)


@pytest.mark.parametrize("as_token_ids", [False, True])
def test_text_offsets_index_echoed_multibyte_text(server, reference_pipeline, as_token_ids):
    prompt, options = "Grüße 🙂 日本語 and", {"echo": True, "logprobs": 1, "max_tokens": 6}
    request_prompt = reference_pipeline.tokenizer.encode(prompt) if as_token_ids else prompt
    [choice] = server.client.completions.create(prompt=request_prompt, **options, **GREEDY).choices
    offsets = reference_pipeline.tokenizer(choice.text, return_offsets_mapping=True)[
        "offset_mapping"
    ]
    assert choice.text.startswith(prompt)
    assert choice.logprobs.text_offset == [start for start, _ in offsets]


def test_one_token_request_is_served_while_another_holds_every_slot(server):
    body = {"prompt": "a", "max_tokens": 8000, "n": 64, "ignore_eos": True, "stream": True}
    with server.open_url("/v1/completions", body):
        wait_until(lambda: server.get_metric("vllm:num_requests_running") == 64)
        assert server.request_json("/v1/completions", {"prompt": "b", "max_tokens": 1})["choices"]


def test_repeated_prefix_is_cached(server):
    responses = [server.client.completions.create(prompt=[77] * 100, **GREEDY) for _ in range(2)]
    assert [response.usage.prompt_tokens_details.cached_tokens for response in responses] == [0, 96]
    assert responses[0].choices == responses[1].choices


@pytest.mark.parametrize(
    ("path", "body", "expected_status", "expected_message"),
    [
        ("completions", b"{", 400, "Invalid JSON"),
        ("completions", b"[]", 400, "the body"),
        ("completions", b'{"prompt": "\\ud800"}', 400, "Invalid JSON"),
        ("completions", b" " * (9 << 20), 413, "size"),
        ("completions", {}, 400, "prompt"),
        ("completions", {"prompt": ""}, 400, "empty"),
        ("completions", {"prompt": []}, 400, "empty"),
        ("completions", {"prompt": [5, 49152]}, 400, "token id 49152"),
        ("completions", {"prompt": [2**70]}, 400, "out of range"),
        ("completions", {"prompt": [5] * 9000, "stream": True}, 400, "context length of 8192"),
        ("completions", {"prompt": "a " * 2_000_000}, 400, "context length of 8192"),
        ("completions", {"prompt": "a", "max_tokens": 0}, 400, "max_tokens"),
        ("completions", {"prompt": "a", "temperature": -1}, 400, "temperature"),
        ("completions", {"prompt": "a", "logit_bias": {"99999": 1}}, 400, "logit_bias"),
        ("completions", {"prompt": "a", "suffix": "b"}, 400, "suffix: this field is not supported"),
        ("completions", {"prompt": ["a"] * 65, "n": 2}, 400, "at most 128"),
        ("completions", {"prompt": "a", "model": "other"}, 404, "not 'other'"),
        ("chat/completions", {"messages": [{"role": "user", "content": None}]}, 400, "content"),
        ("chat/completions", {"messages": []}, 400, "messages"),
        ("chat/completions", {"messages": [{"role": "invalid", "content": "a"}]}, 400, "role"),
        ("chat/completions", {"messages": CHAT, "top_logprobs": 2}, 400, "requires logprobs"),
        (
            "completions",
            {"prompt": "a", "structured_outputs": {"choice": ["y"]}, "bad_words": ["y"]},
            400,
            "no token is allowed",
        ),
        ("completions", None, 405, "Method"),
        ("nothing", None, 404, "Not Found"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_invalid_request_gets_openai_error(server, path, body, expected_status, expected_message):
    actual_status, text = server.request(f"/v1/{path}", body)
    error = json.loads(text)["error"]
    assert (actual_status, error["type"]) == (expected_status, "invalid_request_error")
    assert expected_message in error["message"]


def test_invalid_request_does_not_affect_concurrent_stream(server):
    options = {"prompt": "Count: 1, 2,", "max_tokens": 40} | GREEDY
    stream = server.client.completions.create(**options, stream=True)
    text = next(stream).choices[0].text
    with pytest.raises(openai.BadRequestError):
        server.client.completions.create(prompt="", **GREEDY)
    text += "".join(chunk.choices[0].text for chunk in stream)
    assert text == server.client.completions.create(**options).choices[0].text


def test_client_disconnect_aborts_generation(server):
    long_request = {
        "prompt": "a",
        "max_tokens": 8000,
        "n": 8,
        "extra_body": {"ignore_eos": True},
    } | GREEDY
    with server.client.completions.create(**long_request, stream=True) as stream:
        next(stream)
    with pytest.raises(openai.APITimeoutError):
        server.client.completions.create(**long_request, timeout=0.5)
    engine, previous_cpu_times = server.engine, None
    for _ in range(30):  # the 16 sequences would take many minutes
        if previous_cpu_times == (previous_cpu_times := engine.cpu_times()):
            return
        time.sleep(1)
    raise AssertionError("the engine's CPU time still increases 30 s after the disconnects")
