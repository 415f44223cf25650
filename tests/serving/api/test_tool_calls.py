"""Tool calls and reasoning through each API's official client."""

import json

import anthropic
import openai
import pydantic
import pytest
from fake_service import start_fake_service
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher
from llguidance.hf import from_tokenizer

from cpullm_ipex.serving.processing.output_parser import OutputParser, OutputParserConfig
from cpullm_ipex.serving.processing.tool_formats import TOOL_FORMATS

CITY = {"type": "object", "properties": {"city": {"$ref": "#/$defs/c"}}, "required": ["city"]}
CITY |= {"$defs": {"c": {"type": "string"}}, "additionalProperties": False}
FUNCTIONS = [{"name": "now"}, {"name": "weather", "parameters": CITY}]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]
REQUEST = {"model": "m", "messages": [{"role": "user", "content": "Hi"}]}
CALLS = [("now", "{}"), ("weather", '{"city": "Köln"}')]
NOW, WEATHER = (f'{{"name": "{name}", "arguments": {arguments}}}' for name, arguments in CALLS)
HERMES = f"<tool_call>\n{NOW}\n</tool_call>\n<tool_call>\n{WEATHER}\n</tool_call>"
MODEL_OUTPUTS = {  # keyed by the chat template's signature
    "<tool_call>": HERMES,
    "<|tool_call|>": f"<|tool_call|>[{NOW}, {WEATHER}]",
    "[TOOL_CALLS]": f"[TOOL_CALLS] [{NOW}, {WEATHER}]",
    "<|start_header_id|>": f"{NOW}; {WEATHER}".replace("arguments", "parameters"),
}


@pytest.fixture(scope="module")
def hermes_service():
    with start_fake_service() as clients:
        yield clients


def get_tool_calls(message):
    return [(call.function.name, call.function.arguments) for call in message.tool_calls]


@pytest.mark.parametrize("signature", MODEL_OUTPUTS)
def test_tool_calls_are_parsed_streamed_replayed_and_constrained(signature):
    with start_fake_service(signature) as clients:
        engine, chat = clients.engine, clients.client.chat.completions
        engine.scripted_output = MODEL_OUTPUTS[signature]
        [choice] = chat.create(**REQUEST, tools=TOOLS).choices
        assert (get_tool_calls(choice.message), choice.finish_reason) == (CALLS, "tool_calls")
        assert choice.message.content is None

        chunks = [chunk.choices[0] for chunk in chat.create(**REQUEST, tools=TOOLS, stream=True)]
        deltas = [call for chunk in chunks for call in chunk.delta.tool_calls or ()]
        assert [
            (delta.index, delta.function.name, delta.function.arguments) for delta in deltas
        ] == [(index, *call) for index, call in enumerate(CALLS)]
        assert (len({delta.id for delta in deltas}), chunks[-1].finish_reason) == (2, "tool_calls")
        assert not any(chunk.delta.content for chunk in chunks)

        result = {"role": "tool", "tool_call_id": deltas[0].id, "content": "noon"}
        chat.create(model="m", messages=[*REQUEST["messages"], choice.message, result], tools=TOOLS)
        assert '"arguments": {"city": "Köln"}' in engine.last_prompt_text
        assert engine.last_prompt_text.endswith("[tool]noon[assistant]")

        vocabulary = from_tokenizer(clients.engine.tokenizer)
        strict = [
            {"type": "function", "function": function | {"strict": True}} for function in FUNCTIONS
        ]
        for options, allows_text in (
            ({"tool_choice": "required"}, False),
            ({"tools": strict}, True),
        ):
            chat.create(**REQUEST, **{"tools": TOOLS} | options)
            for text, expected in (
                (MODEL_OUTPUTS[signature], True),
                (MODEL_OUTPUTS[signature].replace("city", "town"), False),
                ("Hello", allows_text),
            ):
                matcher = LLMatcher(vocabulary, engine.submitted_requests[-1].grammar, log_level=0)
                matcher.consume_tokens(engine.tokenizer.encode(text))
                assert (not matcher.is_error() and matcher.is_accepting()) == expected, text


@pytest.mark.parametrize(
    ("signature", "call"),
    [
        *MODEL_OUTPUTS.items(),
        ("<|tool_call|>", f"<tool_call>[{NOW}, {WEATHER}]"),
        ("<|tool_call|>", f"[{NOW}, {WEATHER}]"),
    ],
    ids=["hermes", "granite", "mistral", "llama3", "granite text marker", "granite no marker"],
)
def test_grammar_allows_call_or_final_json(signature, call):
    with start_fake_service(signature) as clients:
        engine, vocabulary = clients.engine, from_tokenizer(clients.engine.tokenizer)

        def is_accepted(text):
            matcher = LLMatcher(vocabulary, engine.submitted_requests[-1].grammar, log_level=0)
            return matcher.consume_tokens(engine.tokenizer.encode(text)) and matcher.is_accepting()

        engine.scripted_output, create = call, clients.client.chat.completions.create
        output_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": CITY}}
        response = create(**REQUEST, tools=TOOLS, response_format=output_format)
        assert get_tool_calls(response.choices[0].message) == CALLS
        texts = [call, '{"city": "Ulm"}', "Hello", call.replace("city", "town")]
        assert list(map(is_accepted, texts)) == [True, True, False, False]
        create(
            **REQUEST, tools=[{"function": function | {"strict": True}} for function in FUNCTIONS]
        )
        assert [is_accepted(texts[index]) for index in (0, 2, 3)] == [True, True, False]


def test_tool_call_count_follows_request_limits(hermes_service):
    hermes_service.engine.scripted_output, chat = HERMES, hermes_service.client.chat.completions
    [choice] = chat.create(**REQUEST, tools=TOOLS, parallel_tool_calls=False).choices
    assert (get_tool_calls(choice.message), choice.finish_reason) == (CALLS[:1], "tool_calls")
    assert (
        chat.create(**REQUEST, tools=TOOLS, tool_choice="none").choices[0].message.content == HERMES
    )
    [truncated] = chat.create(**REQUEST, tools=TOOLS, max_tokens=9).choices
    assert (truncated.message.tool_calls, truncated.finish_reason) == (None, "length")
    assert HERMES.startswith(truncated.message.content)


@pytest.mark.parametrize("enable_thinking", [False, True])
def test_reasoning_is_split_from_content(hermes_service, enable_thinking):
    prefix = "" if enable_thinking else "<think>\n"
    hermes_service.engine.scripted_output = prefix + "Let me see.\n</think>\n\nIt is 4."
    options = REQUEST | {
        "extra_body": {"chat_template_kwargs": {"enable_thinking": enable_thinking}}
    }
    message = hermes_service.client.chat.completions.create(**options).choices[0].message
    assert (message.reasoning, message.content) == ("Let me see.", "It is 4.")
    deltas = [
        chunk.choices[0].delta
        for chunk in hermes_service.client.chat.completions.create(**options, stream=True)
    ]
    assert "".join(getattr(delta, "reasoning", "") for delta in deltas) == "Let me see."
    assert "".join(delta.content for delta in deltas) == "It is 4."


def test_responses_api_returns_reasoning_text_and_calls(hermes_service):
    hermes_service.engine.scripted_output = f"<think>Hm.</think>One moment.\n{HERMES}"
    options = {
        "model": "m",
        "instructions": "Be kind.",
        "tools": [{"type": "function"} | function for function in FUNCTIONS],
    }
    unstreamed = hermes_service.client.responses.create(input="Hi", **options)
    with hermes_service.client.responses.stream(input="Hi", **options) as stream:
        events, streamed = list(stream), stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    for response in (unstreamed, streamed):
        assert [item.type for item in response.output] == [
            "reasoning",
            "message",
            *["function_call"] * 2,
        ]
        assert (response.output_text, response.status) == ("One moment.", "completed")
        assert [(item.name, item.arguments) for item in response.output[2:]] == CALLS
    # The clients' types are generated from the published specification.
    body = options | {"input": "Hi"}
    openai.types.responses.Response.model_validate(
        hermes_service.request_json("/v1/responses", body)
    )
    lines = hermes_service.request("/v1/responses", body | {"stream": True})[1].splitlines()
    for line in filter(lambda line: line.startswith("data:"), lines):
        pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent).validate_json(line[5:])

    result = {
        "type": "function_call_output",
        "call_id": unstreamed.output[2].call_id,
        "output": "noon",
    }
    truncated = hermes_service.client.responses.create(
        input=[*REQUEST["messages"], *streamed.output, result], max_output_tokens=2, **options
    )
    assert (truncated.status, truncated.incomplete_details.reason) == (
        "incomplete",
        "max_output_tokens",
    )
    assert (
        "[system]Be kind.[user]Hi[assistant]One moment.[{" in hermes_service.engine.last_prompt_text
    )
    assert hermes_service.engine.last_prompt_text.endswith("[tool]noon[assistant]")
    with pytest.raises(openai.BadRequestError, match="previous_response_id"):
        hermes_service.client.responses.create(
            model="m", input="Hi", previous_response_id=unstreamed.id
        )


def test_messages_api_returns_reasoning_text_and_calls(hermes_service):
    hermes_service.engine.scripted_output = f"<think>Hm.</think>One moment.\n{HERMES}"
    tools = [
        {"name": function["name"], "input_schema": function.get("parameters", {})}
        for function in FUNCTIONS
    ]
    options = {"tools": tools, "system": "Be kind.", "max_tokens": 200}
    messages = hermes_service.anthropic.messages
    unstreamed = messages.create(**REQUEST, **options)
    with messages.stream(**REQUEST, **options) as stream:
        streamed = stream.get_final_message()
    for message in (unstreamed, streamed):
        reasoning, text, *tool_uses = message.content
        assert (reasoning.thinking, text.text) == ("Hm.", "One moment.")
        assert message.stop_reason == "tool_use"
        expected = [(name, json.loads(arguments)) for name, arguments in CALLS]
        assert [(tool_use.name, tool_use.input) for tool_use in tool_uses] == expected
    anthropic.types.Message.model_validate(
        hermes_service.request_json("/v1/messages", REQUEST | options)
    )
    token_count = messages.count_tokens(**REQUEST, tools=tools, system="Be kind.")
    assert (
        token_count.input_tokens
        == unstreamed.usage.input_tokens
        == len(hermes_service.engine.submitted_requests[-1].prompt_token_ids)
    )

    result = {"type": "tool_result", "tool_use_id": unstreamed.content[2].id, "content": "noon"}
    history = [
        *REQUEST["messages"],
        {"role": "assistant", "content": streamed.content},
        {"role": "user", "content": [result]},
    ]
    stopped = messages.create(model="m", messages=history, stop_sequences=[" moment"], **options)
    assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " moment")
    assert hermes_service.engine.last_prompt_text.endswith("[tool]noon[assistant]")
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        messages.create(**REQUEST | {"model": "other"}, max_tokens=1)


FRAGMENTS = [
    *MODEL_OUTPUTS.values(),
    NOW,
    "<think>",
    "</think>",
    "<tool_call>",
    "[TOOL_CALLS]",
    "now[ARGS]{}",
]
FRAGMENTS += ["[", "{", '"', " ", "\n", "a", "<", "12", "null", '{"name": "unknown"}']


def parse_chunks(config, chunks):
    parser = OutputParser(config)
    outputs = [parser.feed(chunk, index == len(chunks)) for index, chunk in enumerate(chunks, 1)]
    calls = [call for output in outputs for call in output.calls]
    return (
        "".join(output.reasoning for output in outputs),
        "".join(output.content for output in outputs),
        calls,
    )


@settings(max_examples=1500)
@given(
    text=st.lists(st.sampled_from(FRAGMENTS), max_size=6).map("".join),
    chunk_size=st.integers(1, 9),
    name=st.sampled_from([*TOOL_FORMATS, None]),
    starts_in_reasoning=st.booleans(),
)
def test_parser_output_is_independent_of_chunking(text, chunk_size, name, starts_in_reasoning):
    config = OutputParserConfig(
        True, starts_in_reasoning, TOOL_FORMATS.get(name), {"now", "weather"}
    )
    expected = parse_chunks(config, [text])
    assert (
        parse_chunks(
            config, [*(text[i : i + chunk_size] for i in range(0, len(text), chunk_size)), ""]
        )
        == expected
    )
    if not (expected[2] or starts_in_reasoning or "<think>" in text):
        assert expected[1] == text


ARGUMENT_TEXT = st.lists(st.sampled_from([*FRAGMENTS, "</tool_call>", "\\", "é"]), max_size=3).map(
    "".join
)


@settings(max_examples=300)
@given(
    name=st.sampled_from(list(TOOL_FORMATS)),
    arguments=st.lists(
        st.dictionaries(ARGUMENT_TEXT, ARGUMENT_TEXT | st.integers() | st.none(), max_size=2),
        min_size=1,
        max_size=3,
    ),
    chunk_size=st.integers(1, 9),
)
def test_formatted_calls_round_trip_through_parser(name, arguments, chunk_size):
    text = TOOL_FORMATS[name].format_calls(
        [{"name": "now", "arguments": item} for item in arguments]
    )
    chunks = [text[index : index + chunk_size] for index in range(0, len(text), chunk_size)]
    reasoning, content, calls = parse_chunks(
        OutputParserConfig(True, False, TOOL_FORMATS[name], {"now"}), chunks
    )
    assert (reasoning, content, [json.loads(call.arguments) for call in calls]) == (
        "",
        "",
        arguments,
    )


@pytest.mark.parametrize("arguments", ['{"a": "\\ud800"}', '{"a": 1e999}', "[1]", "0", "false"])
def test_call_with_invalid_arguments_stays_content(arguments):
    text = f'<tool_call>{{"name": "now", "arguments": {arguments}}}</tool_call>'
    config = OutputParserConfig(tool_format=TOOL_FORMATS["hermes"], tool_names={"now"})
    assert parse_chunks(config, text) == ("", text, [])


def test_parser_accepts_mistral_args_syntax():
    config = OutputParserConfig(tool_format=TOOL_FORMATS["mistral"], tool_names={"now", "weather"})
    text = '[TOOL_CALLS]now[ARGS]{}[TOOL_CALLS]weather[ARGS]{"city": "Köln"}'
    assert [(call.name, call.arguments) for call in parse_chunks(config, text)[2]] == CALLS
