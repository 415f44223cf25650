"""Request fields, usage accounting and response building that the endpoints share."""

import time
import uuid
from collections.abc import AsyncGenerator, Sequence
from typing import Annotated, Literal

from pydantic import Field

from ...engine.scheduling.request import Logprobs
from ..processing.cancellation import run_in_thread
from ..processing.conversation import Conversation
from ..processing.output_processor import GenerationJob, OutputDelta
from ..processing.schema import Body, Json, ModelBody, Settings, StructuredOutputs
from ..service import Service

EventStream = AsyncGenerator[list[Json]]  # the events in one list are sent in one write
MIN_LOGPROB = -9999.0  # JSON has no infinity


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: Literal[False] = False


class PlainFormat(Body):
    type: Literal["text", "json_object"]

    def to_structured_outputs(self) -> StructuredOutputs | None:
        return StructuredOutputs(json_object=True) if self.type == "json_object" else None


class JsonSchemaSpec(Body):
    name: str | None = None
    description: str | None = None
    json_schema: Json = Field({}, alias="schema")
    strict: bool | None = None  # ignored: the schema is always enforced

    def to_structured_outputs(self) -> StructuredOutputs:
        return StructuredOutputs(json_schema=self.json_schema)


class SchemaFormat(Body):
    type: Literal["json_schema"]
    json_schema: JsonSchemaSpec

    def to_structured_outputs(self) -> StructuredOutputs:
        return self.json_schema.to_structured_outputs()


class MetadataFields(Body):
    """Fields that are only for the client's records, or that select the default behavior."""

    metadata: Json | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    service_tier: Literal["auto", "default"] = "auto"
    store: Literal[False] = False


class GenerationBody(ModelBody, Settings):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    response_format: Annotated[PlainFormat | SchemaFormat, Field(discriminator="type")] | None = (
        None
    )
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False

    def model_post_init(self, context: object) -> None:
        if output_format := self.response_format and self.response_format.to_structured_outputs():
            if self.structured_outputs:
                raise ValueError("response_format and structured_outputs are mutually exclusive")
            self.structured_outputs = output_format


async def prepare_chat_job(
    service: Service, model: str | None, settings: Settings, chat: Conversation
) -> GenerationJob:
    adapter = service.resolve_adapter(model)
    return await run_in_thread(service.input_processor.build_chat_job, settings, chat, adapter)


def generate_id(prefix: str, body: ModelBody | None = None) -> str:
    return prefix + ((body and body.request_id) or uuid.uuid4().hex)


class UsageCounter:
    def __init__(self, job: GenerationJob) -> None:
        self.num_prompt_tokens = sum(map(len, job.prompts))
        self.num_output_tokens = 0
        self.num_reasoning_tokens = 0
        self._choices_per_prompt = job.n
        self._cached_counts: dict[int, int] = {}  # by the index of each prompt's first choice

    def add_deltas(self, deltas: Sequence[OutputDelta]) -> None:
        for delta in deltas:
            self.num_output_tokens += len(delta.token_ids)
            self.num_reasoning_tokens += delta.num_reasoning_tokens
            if delta.choice_index % self._choices_per_prompt == 0:
                self._cached_counts[delta.choice_index] = delta.num_cached_tokens

    @property
    def num_cached_tokens(self) -> int:
        return sum(self._cached_counts.values())


class ChoiceResponseBuilder:
    """Builds the response fields that completions and chat completions have in common."""

    id_prefix: str
    response_object_type: str
    chunk_object_type: str

    def __init__(self, service: Service, body: GenerationBody, job: GenerationJob) -> None:
        self.service, self.body, self.job, self.usage = service, body, job, UsageCounter(job)
        self._common_fields: Json = {
            "id": generate_id(self.id_prefix, body),
            "created": int(time.time()),
            "model": body.model or service.model_name,
        }
        self.started_choices: set[int] = set()  # indices of the choices that have sent output

    async def respond(self) -> Json | EventStream:
        if self.body.stream:
            return self._stream_events(self.service.stream_outputs(self.job))
        deltas = await self.service.collect_outputs(self.job)
        self.usage.add_deltas(deltas)

        def build_response() -> Json:
            choices = list(map(self._build_choice, deltas))
            envelope = self._build_envelope(self.response_object_type, choices, include_usage=True)
            return envelope | self.build_prompt_fields()

        return await run_in_thread(build_response)

    async def _stream_events(self, delta_stream: AsyncGenerator[list[OutputDelta]]) -> EventStream:
        options = self.body.stream_options
        usage_in_every_chunk = options.include_usage and options.continuous_usage_stats
        try:
            yield [
                self._build_envelope(self.chunk_object_type, [choice]) | self.build_prompt_fields()
                for choice in self.build_initial_choices()
            ]
            async for deltas in delta_stream:
                events = []
                for delta in deltas:
                    self.usage.add_deltas([delta])
                    if self._has_output(delta):
                        choices = [self._build_choice(delta)]
                        events.append(
                            self._build_envelope(
                                self.chunk_object_type, choices, usage_in_every_chunk
                            )
                        )
                yield events
            if options.include_usage:
                yield [self._build_envelope(self.chunk_object_type, [], include_usage=True)]
        finally:
            await delta_stream.aclose()

    def _has_output(self, delta: OutputDelta) -> bool:
        has_token_data = delta.logprobs or delta.prompt_logprobs or self.body.return_token_ids
        return bool(
            delta.text
            or delta.reasoning
            or delta.tool_calls
            or delta.finish_reason
            or has_token_data
        )

    def _build_envelope(
        self, object_type: str, choices: list[Json], include_usage: bool = False
    ) -> Json:
        envelope = self._common_fields | {"object": object_type, "choices": choices}
        if include_usage:
            envelope["usage"] = {
                "prompt_tokens": self.usage.num_prompt_tokens,
                "completion_tokens": self.usage.num_output_tokens,
                "total_tokens": self.usage.num_prompt_tokens + self.usage.num_output_tokens,
                "prompt_tokens_details": {"cached_tokens": self.usage.num_cached_tokens},
            }
        return envelope

    def _build_choice(self, delta: OutputDelta) -> Json:
        prompt_token_ids = self.job.prompts[delta.choice_index // self.job.n]
        choice: Json = {
            "index": delta.choice_index,
            "finish_reason": delta.finish_reason,
            "stop_reason": delta.stop_reason,
        }
        choice |= self.build_choice_content(delta, prompt_token_ids)
        if self.body.return_token_ids:
            choice["token_ids"] = delta.token_ids
            if delta.choice_index not in self.started_choices:
                choice["prompt_token_ids"] = prompt_token_ids
        if delta.prompt_logprobs is not None and self.body.prompt_logprobs is not None:
            pairs = zip(prompt_token_ids[1:], delta.prompt_logprobs, strict=True)
            choice["prompt_logprobs"] = [
                None,
                *(self._format_ranked_logprobs(*pair) for pair in pairs),
            ]
        self.started_choices.add(delta.choice_index)
        return choice

    def _format_ranked_logprobs(self, token_id: int, logprobs: Logprobs) -> Json:
        """Format one prompt token's logprobs as vLLM does."""
        top = [(*pair, rank) for rank, pair in enumerate(logprobs.top, 1)]
        get_token_text = self.service.input_processor.get_token_text
        return {
            str(candidate_id): {
                "logprob": max(logprob, MIN_LOGPROB),
                "rank": rank,
                "decoded_token": get_token_text(candidate_id),
            }
            for candidate_id, logprob, rank in [(token_id, logprobs.chosen, logprobs.rank), *top]
        }

    def format_token(self, token_id: int) -> str:
        if self.body.return_tokens_as_token_ids:
            return f"token_id:{token_id}"
        return self.service.input_processor.get_token_text(token_id)

    def build_initial_choices(self) -> list[Json]:
        return []

    def build_prompt_fields(self) -> Json:
        return {}

    def build_choice_content(self, delta: OutputDelta, prompt_token_ids: list[int]) -> Json:
        raise NotImplementedError
