"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field

from ..processing.cancellation import run_in_thread
from ..processing.conversation import (
    Conversation,
    FunctionNameString,
    TextContent,
    TextPart,
    accept_string_as_parts,
    join_text_parts,
)
from ..processing.output_processor import GenerationJob
from ..processing.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    Json,
    ModelBody,
    Settings,
    StopStrings,
    limit_length,
)
from ..service import Service
from .blocks import BlockResponseBuilder, ContentBlock
from .common import EventStream, JsonSchemaSpec, generate_id, prepare_chat_job


class Cacheable(Body):
    cache_control: Json | None = None  # ignored: every prefix is cached


class ToolUsePart(Cacheable):
    type: Literal["tool_use"]
    id: str
    name: str
    input: Json


class ToolResultPart(Cacheable):
    type: Literal["tool_result"]
    tool_use_id: str
    content: TextContent = []
    is_error: bool = False


class ThinkingPart(Body):
    type: Literal["thinking"]
    thinking: str
    signature: str = ""


Part = Annotated[
    TextPart | ToolUsePart | ToolResultPart | ThinkingPart, Field(discriminator="type")
]
Parts = Annotated[list[Part], limit_length(MAX_MESSAGES, 1)]


class AnthropicMessage(Body):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Parts, accept_string_as_parts(Parts)]

    def _filter_parts(self, part_type: type) -> list[Any]:
        return [part for part in self.content if isinstance(part, part_type)]

    def to_messages(self) -> Iterator[Json]:
        for result in (results := self._filter_parts(ToolResultPart)):
            text = ("Error: " if result.is_error else "") + join_text_parts(result.content)
            yield {"role": "tool", "content": text, "tool_call_id": result.tool_use_id}
        if len(results) < len(self.content):
            yield {
                "role": self.role,
                "content": join_text_parts(self._filter_parts(TextPart)),
                "reasoning": "\n".join(part.thinking for part in self._filter_parts(ThinkingPart)),
                "tool_calls": [
                    {
                        "id": tool_use.id,
                        "function": {"name": tool_use.name, "arguments": tool_use.input},
                    }
                    for tool_use in self._filter_parts(ToolUsePart)
                ],
            }


class CustomTool(Cacheable):
    type: Literal["custom"] = "custom"
    name: FunctionNameString
    description: str | None = None
    input_schema: Json
    strict: bool | None = None


class ToolChoice(Body):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class ThinkingOptions(Body):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0)


class OutputFormat(JsonSchemaSpec):
    type: Literal["json_schema"]


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: str | None = None


class CountTokensBody(ModelBody, Cacheable):
    messages: Annotated[list[AnthropicMessage], limit_length(MAX_MESSAGES, 1)]
    system: TextContent = []
    tools: Annotated[list[CustomTool], limit_length(MAX_TOOLS)] = []
    tool_choice: ToolChoice = ToolChoice()
    thinking: ThinkingOptions | None = None
    output_config: OutputConfig = OutputConfig()

    def to_conversation(self) -> Conversation:
        system = (
            [{"role": "system", "content": join_text_parts(self.system)}] if self.system else []
        )
        choice, thinking = self.tool_choice, self.thinking
        translated_choices = {"any": "required", "tool": {"function": {"name": choice.name}}}
        functions = [
            tool.model_dump(include={"name", "description", "strict"})
            | {"parameters": tool.input_schema}
            for tool in self.tools
        ]
        return Conversation.from_fields(
            messages=[
                *system,
                *(message for turn in self.messages for message in turn.to_messages()),
            ],
            tools=[{"function": function} for function in functions],
            tool_choice=translated_choices.get(choice.type, choice.type),
            parallel_tool_calls=not choice.disable_parallel_tool_use,
            continue_final_message=self.messages[-1].role == "assistant",
            chat_template_kwargs=thinking and {"enable_thinking": thinking.type != "disabled"},
            reasoning_effort=self.output_config.effort,
        )


class MessagesBody(CountTokensBody):
    max_tokens: int = Field(ge=1)
    stop_sequences: StopStrings = []
    temperature: float | None = Field(None, le=100)
    top_p: float | None = None
    top_k: int | None = Field(None, ge=0)
    stream: bool = False
    metadata: Json | None = None
    service_tier: Literal["auto", "standard_only"] = "auto"


class MessagesResponseBuilder(BlockResponseBuilder):
    def __init__(self, service: Service, body: MessagesBody, job: GenerationJob) -> None:
        super().__init__(job)
        self._common_fields = {
            "id": generate_id("msg_", body),
            "type": "message",
            "role": "assistant",
        }
        self._common_fields["model"] = body.model or service.model_name

    def _build_content(self, block: ContentBlock) -> Json:
        if call := block.call:
            arguments = json.loads(block.text or "{}")
            return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}
        if block.type == "reasoning":
            return {"type": "thinking", "thinking": block.text, "signature": ""}
        return {"type": "text", "text": block.text}

    def _build_usage(self) -> Json:
        usage = self.usage
        return {
            "input_tokens": usage.num_prompt_tokens - usage.num_cached_tokens,
            "output_tokens": usage.num_output_tokens,
            "cache_read_input_tokens": usage.num_cached_tokens,
        }

    def _build_stop_fields(self) -> Json:
        stop_reasons = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
        if self.last_delta.finish_reason == "stop" and isinstance(self.last_delta.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last_delta.stop_reason}
        return {
            "stop_reason": stop_reasons.get(self.last_delta.finish_reason or ""),
            "stop_sequence": None,
        }

    def build_start_events(self) -> Iterator[Json]:
        yield {"type": "message_start", "message": self.build_response()}

    def open_block(self, block: ContentBlock) -> Iterator[Json]:
        yield {
            "type": "content_block_start",
            "index": block.index,
            "content_block": self._build_content(block),
        }

    def build_delta_event(self, block: ContentBlock, text: str) -> Json:
        delta_type, key = {
            "text": ("text_delta", "text"),
            "reasoning": ("thinking_delta", "thinking"),
            "call": ("input_json_delta", "partial_json"),
        }[block.type]
        return {
            "type": "content_block_delta",
            "index": block.index,
            "delta": {"type": delta_type, key: text},
        }

    def close_block(self, block: ContentBlock) -> Iterator[Json]:
        yield {"type": "content_block_stop", "index": block.index}

    def build_end_events(self) -> Iterator[Json]:
        yield {
            "type": "message_delta",
            "delta": self._build_stop_fields(),
            "usage": self._build_usage(),
        }
        yield {"type": "message_stop"}

    def build_response(self) -> Json:
        content = list(map(self._build_content, self.blocks))
        return (
            self._common_fields
            | {"content": content, "usage": self._build_usage()}
            | self._build_stop_fields()
        )


async def create_message(service: Service, body: MessagesBody) -> Json | EventStream:
    output_format = body.output_config.format
    settings = Settings(
        **body.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
        stop=body.stop_sequences,
        structured_outputs=output_format.to_structured_outputs() if output_format else None,
        thinking_token_budget=body.thinking.budget_tokens if body.thinking else None,
    )
    job = await prepare_chat_job(
        service, body.model, settings, await run_in_thread(body.to_conversation)
    )
    return await MessagesResponseBuilder(service, body, job).respond(
        service.stream_outputs(job), body.stream
    )


async def count_tokens(service: Service, body: CountTokensBody) -> Json:
    service.resolve_adapter(body.model)
    token_ids = await run_in_thread(
        lambda: service.input_processor.tokenize_chat(body.to_conversation())
    )
    return {"input_tokens": len(token_ids)}
