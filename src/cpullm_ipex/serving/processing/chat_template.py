"""Render a conversation through the model's chat template."""

import inspect
import json
from typing import Any

from tokenizers import Tokenizer

from ...options import ChatOptions
from ..errors import ApiError
from .control_tokens import ControlTokens
from .conversation import Conversation
from .output_parser import REASONING_END, REASONING_START, OutputParserConfig
from .schema import Json
from .tool_formats import TOOL_FORMATS, ToolFormat, detect_tool_format

PLAIN_JSON_FORMAT = TOOL_FORMATS[
    "llama3_json"
]  # for required calls on a model with no known format


class ChatTemplate:
    def __init__(self, tokenizer: Any, backend: Tokenizer, options: ChatOptions) -> None:
        self._tokenizer, self._options = tokenizer, options
        # As template variables these would reach `apply_chat_template` itself.
        parameters = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved_names = {*parameters, "messages"}
        markers = [
            OutputParserConfig(True, tool_format=tool_format).markers
            for tool_format in TOOL_FORMATS.values()
        ]
        template_text = f"{options.template} {tokenizer.chat_template} {markers}"
        self.control_tokens = ControlTokens(backend, template_text)

    def get_source(self, chat: Conversation) -> str:
        try:
            return self._tokenizer.get_chat_template(self._options.template, chat.tools or None)
        except ValueError:
            reason = "this model has no chat template; use /v1/completions or set --chat-template"
            raise ApiError(400, reason, "messages") from None

    def get_tool_format(self, source: str) -> ToolFormat | None:
        return TOOL_FORMATS.get(self._options.tool_format or "") or detect_tool_format(source)

    def render(self, chat: Conversation) -> str:
        """Return the prompt, with control tokens escaped everywhere but in system messages."""
        source, escape = self.get_source(chat), self.control_tokens.escape
        if name := min(self._reserved_names & chat.chat_template_kwargs.keys(), default=None):
            raise ApiError(
                400, f"chat_template_kwargs must not contain {name}", "chat_template_kwargs"
            )
        for name in ("documents", "reasoning_effort"):
            if getattr(chat, name) and name not in source:
                raise ApiError(400, f"{name} is not used by this model's chat template", name)
        tool_format = self.get_tool_format(source) or PLAIN_JSON_FORMAT
        messages = [
            self._escape_message(message.to_template_dict(), tool_format)
            for message in chat.messages
        ]
        if "tool_calls" not in source:
            for message in messages:
                if calls := [call["function"] for call in message.pop("tool_calls", ())]:
                    message["content"] += tool_format.format_calls(calls)
        tools = escape([tool.model_dump(exclude_none=True) for tool in chat.tools])
        text = self._apply_template(chat, source, messages, tools)
        if tools and text == self._apply_template(chat, source, messages, []):
            instructions = _format_tool_instructions(tools, tool_format)
            text = self._apply_template(chat, source, _add_instructions(messages, instructions), [])
            if instructions not in text:
                raise ApiError(400, "the chat template omits the tools from the prompt", "tools")
        return text

    def _escape_message(self, message: Json, tool_format: ToolFormat) -> Json:
        if message["role"] == "system":  # written by the application, which may need control tokens
            return message
        escaped = self.control_tokens.escape(message)
        if message["role"] == "assistant":  # the model's own markers may be replayed
            markers = [
                REASONING_START,
                REASONING_END,
                *OutputParserConfig(tool_format=tool_format).markers,
            ]
            escaped["content"] = self.control_tokens.escape(message["content"], markers)
        return escaped

    def _apply_template(
        self, chat: Conversation, source: str, messages: list[Json], tools: list[Json]
    ) -> str:
        add_generation_prompt = chat.add_generation_prompt
        if add_generation_prompt is None:
            add_generation_prompt = not chat.continue_final_message
        effort_kwargs = {"reasoning_effort": chat.reasoning_effort} if chat.reasoning_effort else {}
        try:
            text = self._tokenizer.apply_chat_template(
                messages,
                tools=tools or None,
                documents=self.control_tokens.escape(chat.documents),
                chat_template=source,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                tokenize=False,
                **self._options.template_kwargs | effort_kwargs | chat.chat_template_kwargs,
            )
            text.encode()  # JSON escapes in a call's arguments can encode a lone surrogate
        except Exception as error:  # a template is a program, and may raise anything
            raise ApiError(
                400, f"the chat template raised an error: {error}", "messages"
            ) from error
        return self.control_tokens.restore_markers(text)


def _format_tool_instructions(tools: list[Json], tool_format: ToolFormat) -> str:
    definitions = [json.dumps(tool["function"], ensure_ascii=False) for tool in tools]
    example = tool_format.format_calls([{"name": "NAME", "arguments": {"PARAMETER": "VALUE"}}])
    return "\n".join(
        ["You can call these functions:", *definitions, "To call one, reply with:", example]
    )


def _add_instructions(messages: list[Json], instructions: str) -> list[Json]:
    """Adapt a conversation to a template without tools, which also has no role for results."""
    first, *rest = [
        {"role": "user", "content": f"Function result: {message['content']}"}
        if message["role"] == "tool"
        else message
        for message in messages
    ]
    if first["role"] == "system":
        return [first | {"content": f"{first['content']}\n\n{instructions}"}, *rest]
    return [first | {"content": f"{instructions}\n\n{first['content']}"}, *rest]
