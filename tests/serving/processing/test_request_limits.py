"""Oversized and pathological requests are rejected, and the server keeps working."""

import asyncio
import json
import threading

import pytest
from fake_service import start_fake_service
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer
from servers import wait_until

from cpullm_ipex.serving.errors import ApiError
from cpullm_ipex.serving.processing import grammar_compiler, schema
from cpullm_ipex.serving.processing.cancellation import raise_if_cancelled, run_in_thread

CHAT = {"messages": [{"role": "user", "content": "Hi"}]}
CHAINED_REFS = {f"{i:x}": {"$ref": f"#/d/{i + 1:x}"} for i in range(4000)} | {f"{4000:x}": {}}
CHAINED_RULES = "".join(f'r{i}: "a" r{i + 1}\n' for i in range(6000))
MANY_KEYS = dict.fromkeys(map(str, range(100_000)), "x")


@pytest.fixture(scope="module")
def service():
    with start_fake_service() as clients:
        yield clients


def get_error(service, body, path="/v1/chat/completions"):
    status, text = service.request(path, body)
    assert status == 400
    return json.loads(text)["error"]["message"]


@pytest.mark.parametrize(
    "output_format",
    [
        {"json": {"$ref": "#/d/0", "d": CHAINED_REFS}},
        {"grammar": f'start: r0\n{CHAINED_RULES}r6000: "b"'},
    ],
    ids=["json", "lark"],
)
def test_grammar_that_overflows_stack_gets_400(service, output_format):
    assert "nested too deeply" in get_error(service, CHAT | {"structured_outputs": output_format})
    regex = f"a|{next(iter(output_format))}"
    service.request_json("/v1/chat/completions", CHAT | {"structured_outputs": {"regex": regex}})
    assert regex in service.engine.submitted_requests[-1].grammar


def test_grammar_that_compiles_slowly_gets_400(service, monkeypatch):
    monkeypatch.setattr(grammar_compiler, "COMPILE_TIMEOUT", 0.05)
    slow_schema = {"type": "object", "properties": {f"p{i}": {} for i in range(9000)}}
    assert "timed out" in get_error(service, CHAT | {"structured_outputs": {"json": slow_schema}})


@pytest.mark.parametrize(
    "fragment",
    [
        {"const": 2**53 + 1},
        {"enum": ["a", {"id": [-(2**53) - 1]}]},
        {"type": "integer", "minimum": 2**53 + 1},
        {"type": "integer", "exclusiveMaximum": 2**60},
        {"const": 2**70},
    ],
    ids=str,
)
def test_inexact_integer_is_rejected_in_every_schema(service, fragment):
    nested = {"type": "object", "properties": {"a": fragment}}
    tools = [{"function": {"name": "f", "parameters": nested}}]
    for fields in (
        {"structured_outputs": {"json": nested}},
        {"structured_outputs": {"grammar": f"start: %json {json.dumps(nested)}"}},
        {"tools": tools, "tool_choice": "required"},
    ):
        assert "above 2**53" in get_error(service, CHAT | fields)


@pytest.mark.parametrize(
    ("fragment", "limit"),
    [({"const": 2**60}, 2**60), ({"type": "integer", "maximum": 2**63 - 1}, 2**63 - 1)],
    ids=["const", "int64"],
)
def test_exactly_representable_integer_is_enforced(service, fragment, limit):
    service.request_json("/v1/chat/completions", CHAT | {"structured_outputs": {"json": fragment}})
    engine = service.engine
    for value in (limit, limit + 1):
        matcher = LLMatcher(
            from_tokenizer(engine.tokenizer), engine.submitted_requests[-1].grammar, log_level=0
        )
        assert matcher.consume_tokens(engine.tokenizer.encode(str(value))) == (value == limit)


def test_every_list_in_openapi_document_has_limit(service):
    unbounded_arrays = []

    def check_object(node):
        if node.get("type") == "array" and "maxItems" not in node:
            unbounded_arrays.append(node)
        return node

    document = json.loads(service.request("/openapi.json")[1], object_hook=check_object)
    assert "ChatBody" in document["components"]["schemas"]
    assert unbounded_arrays == []


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"messages": [1] * 100_000}, "messages"),
        ({"messages": CHAT["messages"] * 10_001}, "at most 10000"),
        ({"messages": CHAT["messages"] * 100_000}, "at most 40000 JSON objects"),
        ({"allowed_token_ids": [1] * 300_000}, "at most 262144"),
        ({"allowed_token_ids": [1] * 5000, "n": 128}, "times the choice count"),
        (MANY_KEYS, "at most 256 fields"),
        ({"messages": [{"role": "user", "content": "word " * 60_000}]}, "context length of 4096"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_exceeded_limit_is_named_in_error(service, fields, expected):
    assert expected in get_error(service, CHAT | fields)


def test_translated_conversation_over_limit_gets_400(service):
    results = [{"type": "tool_result", "tool_use_id": "a"}] * 6000
    body = {"messages": [{"role": "user", "content": results}] * 2, "max_tokens": 1}
    assert "at most 10000" in get_error(service, body, "/v1/messages")


@pytest.mark.parametrize(
    "fields",
    [
        {"stop_token_ids": ["x"] * 200},
        {"allowed_token_ids": ["x"] * 200},
        {"logit_bias": MANY_KEYS},
    ],
    ids=lambda fields: next(iter(fields)),
)
def test_validation_stops_at_first_invalid_item(fields):
    with pytest.raises(ValueError, match=r"^[12] validation errors? for"):
        schema.Settings.model_validate(fields)


def count_containers(value):
    if not isinstance(value, dict | list):
        return 0
    return 1 + sum(map(count_containers, value.values() if isinstance(value, dict) else value))


STRINGS = st.text('\\"{[a', max_size=5)


@settings(max_examples=200)
@given(
    value=st.recursive(
        STRINGS, lambda children: st.lists(children) | st.dictionaries(STRINGS, children)
    )
)
def test_container_count_ignores_brackets_in_strings(value, monkeypatch):
    data, count = json.dumps([value]).encode(), count_containers([value])
    monkeypatch.setattr(schema, "MAX_JSON_CONTAINERS", count)
    schema._check_container_count(data)
    monkeypatch.setattr(schema, "MAX_JSON_CONTAINERS", count - 1)
    with pytest.raises(ApiError, match="JSON objects"):
        schema._check_container_count(data)


def test_thread_stops_when_request_is_cancelled():
    started, stopped = threading.Event(), threading.Event()

    def run_until_cancelled():
        started.set()
        try:
            wait_until(raise_if_cancelled, 60)
        except BaseException as error:
            if not isinstance(error, AssertionError):
                stopped.set()

    async def cancel_request():
        task = asyncio.create_task(run_in_thread(run_until_cancelled))
        await asyncio.to_thread(started.wait)
        task.cancel()

    asyncio.run(cancel_request())
    assert stopped.wait(30)
