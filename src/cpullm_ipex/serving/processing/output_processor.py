"""`GenerationJob`, the internal request of every generation endpoint, and its output deltas."""

import dataclasses
import secrets
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

from ...engine.scheduling.request import Logprobs
from ..errors import ApiError
from ..protocol import EngineOutput, ErrorOutput, GenerateRequest, TokenOutput
from .detokenizer import IncrementalDetokenizer, TokenDecoder
from .output_parser import Call, OutputParser, OutputParserConfig


@dataclass(frozen=True)
class GenerationJob:
    """A validated request. Choice `i` continues prompt `i // n`."""

    prompts: list[list[int]]
    n: int
    request_template: GenerateRequest  # each choice replaces the id, prompt and seed
    stop_strings: Sequence[str] = ()
    include_stop_string: bool = False
    eos_token_ids: Collection[int] = ()
    skipped_token_ids: Collection[int] = ()
    # None for a completion, whose text continues the prompt's. A chat's output starts a new text.
    parser_config: OutputParserConfig | None = None

    @property
    def num_choices(self) -> int:
        return len(self.prompts) * self.n


@dataclass
class OutputDelta:
    """The output that one or more tokens added to one choice."""

    choice_index: int
    text: str = ""
    reasoning: str = ""
    tool_calls: list[Call] = field(default_factory=list)
    token_ids: list[int] = field(default_factory=list)
    text_offsets: list[int] = field(default_factory=list)  # of each token, in the choice's text
    logprobs: list[Logprobs] = field(default_factory=list)
    prompt_logprobs: list[Logprobs] | None = None
    finish_reason: str | None = None  # "stop", "length" or "tool_calls"
    stop_reason: str | int | None = None  # the request's stop string or token id that matched
    num_cached_tokens: int = 0
    num_reasoning_tokens: int = 0


def merge_deltas(deltas: Sequence[OutputDelta]) -> list[OutputDelta]:
    """Return one delta for each choice in `deltas`, ordered by choice index."""
    by_choice: dict[int, list[OutputDelta]] = {}
    for delta in deltas:
        by_choice.setdefault(delta.choice_index, []).append(delta)
    return [
        dataclasses.replace(
            group[-1],
            text="".join(delta.text for delta in group),
            reasoning="".join(delta.reasoning for delta in group),
            tool_calls=[call for delta in group for call in delta.tool_calls],
            token_ids=[token_id for delta in group for token_id in delta.token_ids],
            text_offsets=[offset for delta in group for offset in delta.text_offsets],
            logprobs=[entry for delta in group for entry in delta.logprobs],
            prompt_logprobs=group[0].prompt_logprobs,
            num_reasoning_tokens=sum(delta.num_reasoning_tokens for delta in group),
        )
        for _, group in sorted(by_choice.items())
    ]


class OutputProcessor:
    """Builds the engine request for one choice of a job, and converts its outputs to deltas."""

    def __init__(
        self, job: GenerationJob, index: int, request_id: int, decoder: TokenDecoder
    ) -> None:
        self._job, self.index = job, index
        prompt, params = job.prompts[index // job.n], job.request_template.params
        # Each choice gets a distinct seed, and the first gets the same one as with n=1.
        seed = secrets.randbits(64) if params.seed is None else params.seed + (index % job.n << 48)
        self.request = dataclasses.replace(
            job.request_template,
            id=request_id,
            prompt_token_ids=prompt,
            params=dataclasses.replace(params, seed=seed),
        )
        context_token_ids = [] if job.parser_config else prompt
        self._detokenizer = IncrementalDetokenizer(
            decoder,
            job.stop_strings,
            context_token_ids,
            job.skipped_token_ids,
            job.include_stop_string,
        )
        self._parser = OutputParser(job.parser_config or OutputParserConfig())

    def process_output(self, output: TokenOutput) -> OutputDelta:
        job, token_id = self._job, output.token_id
        finish_reason: str | None = output.finish_reason
        is_stop_token = (
            finish_reason == "stop" and token_id in job.request_template.params.stop_token_ids
        )
        text = self._detokenizer.add_token(
            None if is_stop_token and not job.include_stop_string else token_id,
            is_last=bool(finish_reason),
        )
        finish_reason = "stop" if self._detokenizer.matched_stop_string else finish_reason
        parsed = self._parser.feed(text, is_last=bool(finish_reason))
        if self._parser.is_done or (finish_reason == "stop" and self._parser.num_calls):
            finish_reason = "tool_calls"
        stop_token_id = token_id if is_stop_token and token_id not in job.eos_token_ids else None
        return OutputDelta(
            choice_index=self.index,
            text=parsed.content,
            reasoning=parsed.reasoning,
            tool_calls=parsed.calls,
            token_ids=[token_id],
            text_offsets=[self._detokenizer.token_offset],
            logprobs=[output.logprobs] if output.logprobs else [],
            prompt_logprobs=output.prompt_logprobs,
            finish_reason=finish_reason,
            stop_reason=self._detokenizer.matched_stop_string or stop_token_id,
            num_cached_tokens=output.num_cached_tokens,
            num_reasoning_tokens=int(bool(parsed.reasoning)),
        )


class OutputRouter:
    """Submits sequences to an engine, and passes each output to its sequence's processor."""

    def __init__(
        self,
        decoder: TokenDecoder,
        request_ids: Iterator[int],
        submit: Callable[[GenerateRequest], None],
        abort: Callable[[int], None],
    ) -> None:
        self._decoder, self._request_ids = decoder, request_ids
        self._submit, self._abort = submit, abort
        self._unfinished: dict[int, OutputProcessor] = {}

    def __len__(self) -> int:
        return len(self._unfinished)

    def submit_choice(self, job: GenerationJob, index: int) -> GenerateRequest:
        processor = OutputProcessor(job, index, next(self._request_ids), self._decoder)
        self._unfinished[processor.request.id] = processor
        self._submit(processor.request)
        return processor.request

    def route_output(self, output: EngineOutput) -> OutputDelta | None:
        """Return the delta, or None if the sequence has finished. Raise ApiError if it failed."""
        if output.id not in self._unfinished:  # it was in flight when a stop string matched
            return None
        if isinstance(output, ErrorOutput):
            raise ApiError(output.status, output.reason)
        assert isinstance(output, TokenOutput)
        delta = self._unfinished[output.id].process_output(output)
        if delta.finish_reason:
            del self._unfinished[output.id]
            self._abort(output.id)
        return delta

    def abort_all(self) -> None:
        while self._unfinished:
            self._abort(self._unfinished.popitem()[0])
