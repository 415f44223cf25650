"""A conversation in OpenAI's chat format, to which the other APIs are translated."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from ..errors import ApiError
from .schema import MAX_FIELDS, MAX_MESSAGES, MAX_TOOLS, Body, EmptyList, Json, limit_length

FunctionNameString = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:-]{1,128}$")]
TemplateDocument = Annotated[dict[str, str], limit_length(MAX_FIELDS)]


def accept_string_as_parts(list_type: Any, part_type: str = "text") -> BeforeValidator:
    """Return a validator that accepts a string as a list of one text part."""

    def wrap_string(value: Any) -> Any:
        return [{"type": part_type, "text": value}] if isinstance(value, str) else value

    return BeforeValidator(wrap_string, json_schema_input_type=str | list_type)


class TextPart(Body):
    type: Literal["text"]
    text: str
    cache_control: Json | None = None  # ignored: every prefix is cached
    citations: EmptyList = []


TextParts = Annotated[list[TextPart], limit_length(MAX_MESSAGES)]
TextContent = Annotated[TextParts, accept_string_as_parts(TextParts)]


def join_text_parts(parts: list[Any]) -> str:
    return "\n".join(part.text for part in parts)


class FunctionCall(Body):
    name: str
    arguments: str | Json = "{}"
    parsed_arguments: Any = None  # the openai client adds it to parsed responses


class ToolCall(Body):
    id: str | None = None
    type: Literal["function"] = "function"
    index: int | None = None
    function: FunctionCall

    def to_template_dict(self) -> Json:
        """Return the call with decoded arguments, because templates serialize them again."""
        arguments = self.function.arguments
        try:
            decoded = json.loads(arguments or "{}") if isinstance(arguments, str) else arguments
        except (ValueError, RecursionError):
            raise ApiError(400, "a tool call's arguments are not valid JSON", "messages") from None
        function = {"name": self.function.name, "arguments": decoded}
        return {"id": self.id, "type": "function", "function": function}


class Message(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: TextContent = []
    name: str | None = None
    tool_calls: Annotated[list[ToolCall], limit_length(MAX_MESSAGES)] = []
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    # Response fields, which clients send back in the history.
    annotations: EmptyList = []
    parsed: Any = None

    @model_validator(mode="after")
    def _check_content(self) -> Self:
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError(f"a {self.role} message requires content")
        return self

    def to_template_dict(self) -> Json:
        message = self.model_dump(include={"name", "tool_call_id"}, exclude_none=True)
        message["role"] = "system" if self.role == "developer" else self.role
        message["content"] = join_text_parts(self.content)
        if self.tool_calls:
            message["tool_calls"] = [call.to_template_dict() for call in self.tool_calls]
        if reasoning := self.reasoning or self.reasoning_content:
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        return message


class Function(Body):
    name: FunctionNameString
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function


class FunctionName(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class Conversation(Body):
    """The fields that determine a chat's prompt and how its output is parsed."""

    messages: Annotated[list[Message], limit_length(MAX_MESSAGES, 1)]
    tools: Annotated[list[Tool], limit_length(MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    documents: Annotated[list[TemplateDocument], limit_length(MAX_MESSAGES)] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: Json = {}
    reasoning_effort: str | None = None
