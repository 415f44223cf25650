"""OpenAI's /v1/chat/completions."""

from typing import Annotated, Literal

from pydantic import Field

from ..errors import ApiError
from ..processing.conversation import Conversation, join_text_parts
from ..processing.output_processor import OutputDelta
from ..processing.schema import MAX_LOGPROBS, Json, limit_length
from ..service import Service
from .common import (
    MIN_LOGPROB,
    ChoiceResponseBuilder,
    EventStream,
    GenerationBody,
    MetadataFields,
    prepare_chat_job,
)


class ChatBody(GenerationBody, Conversation, MetadataFields):
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_LOGPROBS)
    modalities: Annotated[list[Literal["text"]], limit_length(1)] = []
    prediction: Json | None = None  # ignored: it is only a performance hint
    include_reasoning: bool = True
    return_prompt_text: bool = False

    def get_sampling_params(self) -> Json:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs requires logprobs=true", "top_logprobs")
        return super().get_sampling_params() | {
            "max_tokens": self.max_completion_tokens or self.max_tokens,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }


class ChatResponseBuilder(ChoiceResponseBuilder):
    id_prefix = "chatcmpl-"
    response_object_type = "chat.completion"
    chunk_object_type = "chat.completion.chunk"
    body: ChatBody

    @property
    def _echo_text(self) -> str:
        last_message = self.body.messages[-1]
        if self.body.echo and last_message.role == "assistant":
            return join_text_parts(last_message.content)
        return ""

    def build_initial_choices(self) -> list[Json]:
        initial_choice = {
            "delta": {"role": "assistant", "content": self._echo_text},
            "finish_reason": None,
        }
        return [initial_choice | {"index": index} for index in range(self.job.n)]

    def build_choice_content(self, delta: OutputDelta, prompt_token_ids: list[int]) -> Json:
        message: Json = {"content": delta.text}
        if delta.reasoning and self.body.include_reasoning:
            message["reasoning"] = delta.reasoning
        if delta.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function"}
                | {"function": {"name": call.name, "arguments": call.arguments}}
                | ({"index": call.index} if self.body.stream else {})
                for call in delta.tool_calls
            ]
        logprob_fields = {"logprobs": self._build_logprobs(delta) if delta.logprobs else None}
        if self.body.stream:
            return {"delta": message} | logprob_fields
        message["content"] = self._echo_text + delta.text or (None if delta.tool_calls else "")
        return {"message": {"role": "assistant", "refusal": None} | message} | logprob_fields

    def _build_logprobs(self, delta: OutputDelta) -> Json:
        input_processor = self.service.input_processor

        def build_entry(token_id: int, logprob: float) -> Json:
            token_bytes = input_processor.get_token_bytes(token_id)
            value = max(logprob, MIN_LOGPROB)
            return {
                "token": self.format_token(token_id),
                "logprob": value,
                "bytes": list(token_bytes),
            }

        entries = [
            build_entry(token_id, logprobs.chosen)
            | {"top_logprobs": [build_entry(*pair) for pair in logprobs.top]}
            for token_id, logprobs in zip(delta.token_ids, delta.logprobs, strict=True)
        ]
        return {"content": entries, "refusal": None}

    def build_prompt_fields(self) -> Json:
        fields: Json = {}
        if self.body.return_prompt_text:
            fields["prompt_text"] = self.service.input_processor.decode(self.job.prompts[0])
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = self.job.prompts[0]
        return fields


async def create_chat_completion(service: Service, body: ChatBody) -> Json | EventStream:
    job = await prepare_chat_job(service, body.model, body, body)
    return await ChatResponseBuilder(service, body, job).respond()
