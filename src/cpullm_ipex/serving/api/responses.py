"""OpenAI's /v1/responses. The server is stateless, so each request has the full history."""

import itertools
import time
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Discriminator, Field, Tag

from ..processing.cancellation import run_in_thread
from ..processing.conversation import (
    Conversation,
    Function,
    accept_string_as_parts,
    join_text_parts,
)
from ..processing.output_processor import GenerationJob
from ..processing.schema import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Body,
    EmptyList,
    Json,
    ModelBody,
    Settings,
    limit_length,
)
from ..service import Service
from .blocks import BlockResponseBuilder, ContentBlock
from .common import (
    EventStream,
    JsonSchemaSpec,
    MetadataFields,
    PlainFormat,
    generate_id,
    prepare_chat_job,
)


class InputText(Body):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text"]
    text: str
    annotations: EmptyList = []
    logprobs: EmptyList = []
    parsed: Any = None


InputTexts = Annotated[list[InputText], limit_length(MAX_MESSAGES)]
InputContent = Annotated[InputTexts, accept_string_as_parts(InputTexts, "input_text")]


class InputItem(Body):
    id: str | None = None
    status: str | None = None


class MessageItem(InputItem):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: InputContent


class FunctionCallItem(InputItem):
    type: Literal["function_call"]
    call_id: str
    name: str
    arguments: str
    parsed_arguments: Any = None


class FunctionCallOutputItem(InputItem):
    type: Literal["function_call_output"]
    call_id: str
    output: InputContent


class ReasoningItem(InputItem):
    type: Literal["reasoning"]
    summary: InputTexts = []
    content: InputTexts = []


def _get_item_type(item: Any) -> Any:
    return str(item.get("type") or "message") if isinstance(item, dict) else None


def _normalize_input(value: Any) -> Any:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


AnyItem = Annotated[
    Annotated[MessageItem, Tag("message")]
    | Annotated[FunctionCallItem, Tag("function_call")]
    | Annotated[FunctionCallOutputItem, Tag("function_call_output")]
    | Annotated[ReasoningItem, Tag("reasoning")],
    Discriminator(_get_item_type),
]
Items = Annotated[list[AnyItem], limit_length(MAX_MESSAGES, 1)]


class FunctionTool(Function):
    type: Literal["function"]


class FunctionChoice(Body):
    type: Literal["function"]
    name: str


class NamedSchema(JsonSchemaSpec):
    type: Literal["json_schema"]


class TextOptions(Body):
    format: Annotated[PlainFormat | NamedSchema, Field(discriminator="type")] = PlainFormat(
        type="text"
    )


class ReasoningOptions(Body):
    effort: str | None = None


class ResponseBody(ModelBody, MetadataFields):
    input: Annotated[Items, BeforeValidator(_normalize_input, json_schema_input_type=str | Items)]
    instructions: str | None = None
    tools: Annotated[list[FunctionTool], limit_length(MAX_TOOLS)] = []
    tool_choice: Literal["auto", "none", "required"] | FunctionChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    max_output_tokens: int | None = Field(None, ge=1)
    temperature: float | None = Field(None, le=100)
    top_p: float | None = None
    seed: int | None = None
    stream: bool = False
    background: Literal[False] = False
    truncation: Literal["disabled"] = "disabled"
    include: EmptyList = []

    def to_conversation(self) -> Conversation:
        messages: list[Json] = (
            [{"role": "system", "content": self.instructions}] if self.instructions else []
        )

        def get_assistant_message() -> Json:
            """Return the last assistant message or a new one; adjacent items share it."""
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant"})
            return messages[-1]

        for item in self.input:
            if isinstance(item, FunctionCallItem):
                call = {
                    "id": item.call_id,
                    "function": item.model_dump(include={"name", "arguments"}),
                }
                get_assistant_message().setdefault("tool_calls", []).append(call)
            elif isinstance(item, FunctionCallOutputItem):
                messages.append(
                    {
                        "role": "tool",
                        "content": join_text_parts(item.output),
                        "tool_call_id": item.call_id,
                    }
                )
            elif isinstance(item, ReasoningItem):
                get_assistant_message()["reasoning"] = join_text_parts(item.content or item.summary)
            elif item.role == "assistant" and "content" not in get_assistant_message():
                get_assistant_message()["content"] = join_text_parts(item.content)
            else:
                messages.append({"role": item.role, "content": join_text_parts(item.content)})
        choice = self.tool_choice
        return Conversation.from_fields(
            messages=messages,
            tools=[{"function": tool.model_dump(exclude={"type"})} for tool in self.tools],
            tool_choice=choice if isinstance(choice, str) else {"function": {"name": choice.name}},
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
        )


class ResponsesApiBuilder(BlockResponseBuilder):
    def __init__(self, service: Service, body: ResponseBody, job: GenerationJob) -> None:
        super().__init__(job)
        self._sequence_numbers, self._id = itertools.count(), generate_id("", body)
        echoed_fields = {
            "instructions",
            "max_output_tokens",
            "metadata",
            "parallel_tool_calls",
            "store",
        }
        echoed_fields |= {"text", "tool_choice", "tools", "truncation"}
        self._common_fields = body.model_dump(include=echoed_fields, by_alias=True) | {
            "id": f"resp_{self._id}",
            "object": "response",
            "created_at": int(time.time()),
            "model": body.model or service.model_name,
            "temperature": job.request_template.params.temperature,
            "top_p": job.request_template.params.top_p,
            "error": None,
        }

    def _build_event(self, name: str, /, **fields: Any) -> Json:
        return {
            "type": f"response.{name}",
            "sequence_number": next(self._sequence_numbers),
        } | fields

    def _build_block_event(self, block: ContentBlock, name: str, /, **fields: Any) -> Json:
        item_fields = {"item_id": self._get_item_id(block), "output_index": block.index}
        content_fields = {} if block.call else {"content_index": 0}
        return self._build_event(name, **item_fields, **content_fields, **fields)

    def _get_item_id(self, block: ContentBlock) -> str:
        prefix = {"text": "msg", "reasoning": "rs", "call": "fc"}[block.type]
        return f"{prefix}_{self._id}_{block.index}"

    def _build_part(self, block: ContentBlock) -> Json:
        if block.type == "reasoning":
            return {"type": "reasoning_text", "text": block.text}
        return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": []}

    def _build_item(self, block: ContentBlock) -> Json:
        is_truncated = (
            self.last_delta.finish_reason == "length"
            and block is self.blocks[-1]
            and not block.call
        )
        status = "in_progress" if not block.parts else "incomplete" if is_truncated else "completed"
        item = {"id": self._get_item_id(block), "status": status}
        if call := block.call:
            call_fields = {"call_id": call.id, "name": call.name, "arguments": block.text}
            return item | {"type": "function_call"} | call_fields
        content = {"content": [self._build_part(block)] if block.parts else []}
        if block.type == "reasoning":
            return item | {"type": "reasoning", "summary": []} | content
        return item | {"type": "message", "role": "assistant"} | content

    def build_start_events(self) -> Iterator[Json]:
        for name in ("created", "in_progress"):
            yield self._build_event(
                name, response=self._common_fields | {"status": "in_progress", "output": []}
            )

    def open_block(self, block: ContentBlock) -> Iterator[Json]:
        yield self._build_event(
            "output_item.added", output_index=block.index, item=self._build_item(block)
        )
        if not block.call:
            yield self._build_block_event(block, "content_part.added", part=self._build_part(block))

    def _build_text_event(self, block: ContentBlock, phase: str, **fields: str) -> Json:
        name = {
            "text": "output_text",
            "reasoning": "reasoning_text",
            "call": "function_call_arguments",
        }[block.type]
        logprob_fields: Json = {"logprobs": []} if block.type == "text" else {}
        return self._build_block_event(block, f"{name}.{phase}", **fields, **logprob_fields)

    def build_delta_event(self, block: ContentBlock, text: str) -> Json:
        return self._build_text_event(block, "delta", delta=text)

    def close_block(self, block: ContentBlock) -> Iterator[Json]:
        if block.call:
            yield self._build_text_event(block, "done", arguments=block.text, name=block.call.name)
        else:
            yield self._build_text_event(block, "done", text=block.text)
            yield self._build_block_event(block, "content_part.done", part=self._build_part(block))
        yield self._build_event(
            "output_item.done", output_index=block.index, item=self._build_item(block)
        )

    def build_end_events(self) -> Iterator[Json]:
        response = self.build_response()
        yield self._build_event(response["status"], response=response)

    def build_response(self) -> Json:
        usage, is_truncated = self.usage, self.last_delta.finish_reason == "length"
        return self._common_fields | {
            "status": "incomplete" if is_truncated else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_truncated else None,
            "output": list(map(self._build_item, self.blocks)),
            "usage": {
                "input_tokens": usage.num_prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.num_cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.num_output_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.num_reasoning_tokens},
                "total_tokens": usage.num_prompt_tokens + usage.num_output_tokens,
            },
        }


async def create_response(service: Service, body: ResponseBody) -> Json | EventStream:
    settings = Settings(
        **body.model_dump(include={"temperature", "top_p", "seed"}),
        max_tokens=body.max_output_tokens,
        structured_outputs=body.text.format.to_structured_outputs(),
    )
    job = await prepare_chat_job(
        service, body.model, settings, await run_in_thread(body.to_conversation)
    )
    return await ResponsesApiBuilder(service, body, job).respond(
        service.stream_outputs(job), body.stream
    )
