"""OpenAI's /v1/completions."""

from typing import Literal

from ...engine.scheduling.request import Logprobs
from ..processing.cancellation import run_in_thread
from ..processing.output_processor import GenerationJob, OutputDelta
from ..processing.schema import CompletionSettings, Json, Prompts
from ..service import Service
from .common import MIN_LOGPROB, ChoiceResponseBuilder, EventStream, GenerationBody


class CompletionBody(CompletionSettings, GenerationBody):
    prompt: Prompts
    add_special_tokens: bool = True
    best_of: Literal[1] = 1

    @property
    def is_echo_only(self) -> bool:
        return self.echo and self.max_tokens == 0

    def get_sampling_params(self) -> Json:
        settings = super().get_sampling_params() | ({"max_tokens": 1} if self.is_echo_only else {})
        if self.echo and self.logprobs is not None:
            settings["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return settings


class CompletionResponseBuilder(ChoiceResponseBuilder):
    id_prefix = "cmpl-"
    response_object_type = "text_completion"
    chunk_object_type = "text_completion"
    body: CompletionBody

    def __init__(self, service: Service, body: CompletionBody, job: GenerationJob) -> None:
        super().__init__(service, body, job)
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice

    def _get_echo(self, choice_index: int, prompt_token_ids: list[int]) -> tuple[str, list[int]]:
        """Return the prompt's text, and each token's offset in it if `logprobs` is set."""
        body, input_processor = self.body, self.service.input_processor
        request_prompt = body.prompt[choice_index // body.n]
        if not isinstance(request_prompt, str) or body.truncate_prompt_tokens is not None:
            return input_processor.decode_with_offsets(prompt_token_ids)
        if body.logprobs is None:
            return request_prompt, []
        offsets = input_processor.compute_token_offsets(request_prompt, body.add_special_tokens)
        return request_prompt, offsets

    def build_choice_content(self, delta: OutputDelta, prompt_token_ids: list[int]) -> Json:
        body, text = self.body, delta.text
        token_ids, output_logprobs = delta.token_ids, [*delta.logprobs]
        overrides: Json = {}
        if body.is_echo_only:  # discard the one token that the engine must generate
            text, token_ids, output_logprobs, overrides = "", [], [], {"finish_reason": "length"}
            self.usage.num_output_tokens -= 1
        rows: list[tuple[int, Logprobs | None]] = list(
            zip(token_ids, output_logprobs, strict=False)
        )
        offsets: list[int] = []
        if body.echo and delta.choice_index not in self.started_choices:
            echo, offsets = self._get_echo(delta.choice_index, prompt_token_ids)
            text, self._echo_lengths[delta.choice_index] = echo + text, len(echo)
            rows[:0] = zip(prompt_token_ids, [None, *(delta.prompt_logprobs or [])], strict=False)
        echo_length = self._echo_lengths.get(delta.choice_index, 0)
        offsets += [echo_length + offset for offset in delta.text_offsets]
        columns = None if body.logprobs is None else self._build_logprobs(rows, offsets)
        return {"text": text, "logprobs": columns} | overrides

    def _build_logprobs(self, rows: list[tuple[int, Logprobs | None]], offsets: list[int]) -> Json:
        return {
            "tokens": [self.format_token(token_id) for token_id, _ in rows],
            "token_logprobs": [
                max(logprobs.chosen, MIN_LOGPROB) if logprobs else None for _, logprobs in rows
            ],
            "top_logprobs": [
                self._build_top_logprobs(token_id, logprobs) if logprobs else None
                for token_id, logprobs in rows
            ],
            "text_offset": offsets[: len(rows)],
        }

    def _build_top_logprobs(self, token_id: int, logprobs: Logprobs) -> dict[str, float]:
        """Map token texts to logprobs. Of two tokens with equal text, keep the more probable."""
        candidates = [*logprobs.top[: self.body.logprobs], (token_id, logprobs.chosen)]
        top_logprobs: dict[str, float] = {}
        for candidate_id, logprob in candidates:
            top_logprobs.setdefault(self.format_token(candidate_id), max(logprob, MIN_LOGPROB))
        return top_logprobs


async def create_completion(service: Service, body: CompletionBody) -> Json | EventStream:
    adapter = service.resolve_adapter(body.model)
    job = await run_in_thread(
        service.input_processor.build_job, body, body.prompt, adapter, body.add_special_tokens
    )
    return await CompletionResponseBuilder(service, body, job).respond()
