"""`LLM`: batches of prompts or chats, in this process."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tqdm.auto import tqdm

from ..engine.scheduling.request import Logprobs
from ..options import CapacityOptions, ChatOptions, EngineOptions
from ..serving.errors import ApiError
from ..serving.processing.conversation import Conversation
from ..serving.processing.output_parser import Call
from ..serving.processing.output_processor import GenerationJob, OutputDelta, merge_deltas
from ..serving.processing.schema import CompletionSettings
from .local_engine import LocalEngine


class SamplingParams(CompletionSettings):
    """How to choose tokens and when to stop. The fields are those of a completion request."""

    def __init__(self, **fields: Any) -> None:
        super().__init__(**fields)
        self.max_tokens = fields.get("max_tokens", 16) and self.max_tokens  # None is no limit


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    finish_reason: str | None
    stop_reason: str | int | None
    logprobs: list[Logprobs]
    reasoning: str
    tool_calls: list[Call]


@dataclass(frozen=True)
class RequestOutput:
    prompt: Any  # as passed by the caller
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs] | None  # from the second token on
    num_cached_tokens: int
    outputs: list[CompletionOutput]


SamplingParamsArgument = SamplingParams | Sequence[SamplingParams] | None


class LLM:
    """A model with the server's scheduler and prefix cache. Calls from threads are serialized.

    `lora_modules` maps adapter names to directories. Other keywords are passed to `load`.
    """

    def __init__(
        self,
        model: str,
        *,
        max_model_len: int | None = None,
        max_num_seqs: int = CapacityOptions.max_num_seqs,
        kv_cache_memory_bytes: int | None = None,
        enable_prefix_caching: bool = True,
        lora_modules: dict[str, str] | None = None,
        chat_template: str | None = None,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        if max_num_seqs < 1:
            raise ValueError(f"max_num_seqs must be at least 1, not {max_num_seqs}")
        capacity = CapacityOptions(
            max_model_len=max_model_len,
            kv_cache_memory_bytes=kv_cache_memory_bytes,
            max_num_seqs=max_num_seqs,
            enable_prefix_caching=enable_prefix_caching,
        )
        engine = EngineOptions(str(model), options, capacity, lora_modules or {}, "generate")
        chat = ChatOptions(chat_template, seed=seed)
        self._engine = LocalEngine(engine, chat, owns_process=False)
        self._input_processor, self._adapter_names = (
            self._engine.input_processor,
            list(engine.adapters),
        )

    def __str__(self) -> str:
        return self._input_processor.engine_info.description

    def generate(
        self,
        prompts: str | Sequence[str | list[int]],
        sampling_params: SamplingParamsArgument = None,
        *,
        adapter: str | None = None,
        use_tqdm: bool = True,
    ) -> list[RequestOutput]:
        """Continue each text or list of token ids. The results are in the order of the prompts."""
        adapter_index = self._get_adapter_index(adapter)
        prompt_list = [prompts] if isinstance(prompts, str) else list(prompts)
        if not all(isinstance(prompt, str | list) for prompt in prompt_list):
            raise TypeError("each prompt must be a string or a list of token ids")

        def build_job(prompt: Any, params: SamplingParams) -> GenerationJob:
            return self._input_processor.build_job(params, [prompt], adapter_index)

        return self._run_prompts(prompt_list, sampling_params, build_job, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: SamplingParamsArgument = None,
        *,
        adapter: str | None = None,
        use_tqdm: bool = True,
        **options: Any,
    ) -> list[RequestOutput]:
        """Respond to one list of messages, or to each of several.

        `options` are chat request fields, such as `tools`.
        """
        adapter_index = self._get_adapter_index(adapter)

        def build_job(conversation: Any, params: SamplingParams) -> GenerationJob:
            return self._input_processor.build_chat_job(
                params, Conversation(messages=conversation, **options), adapter_index
            )

        conversations = [messages] if messages and isinstance(messages[0], dict) else list(messages)
        return self._run_prompts(conversations, sampling_params, build_job, use_tqdm)

    def _get_adapter_index(self, name: str | None) -> int | None:
        if name is not None and name not in self._adapter_names:
            raise ValueError(f"adapter is {name!r}, but lora_modules has {self._adapter_names}")
        return None if name is None else self._adapter_names.index(name)

    def _run_prompts(
        self,
        prompts: list[Any],
        params: SamplingParamsArgument,
        build_job: Callable[[Any, SamplingParams], GenerationJob],
        use_tqdm: bool,
    ) -> list[RequestOutput]:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise ValueError(f"there are {len(prompts)} prompts, but {len(params)} sampling_params")
        jobs = []
        for prompt_index, (prompt, prompt_params) in enumerate(zip(prompts, params, strict=True)):
            try:
                jobs.append(build_job(prompt, prompt_params))
            except ValueError as error:
                raise ValueError(f"prompt {prompt_index}: {error}") from None
        results: list[list[OutputDelta]] = [[] for _ in jobs]
        unfinished: defaultdict[tuple[int, int], list[OutputDelta]] = defaultdict(list)

        def record_delta(job_index: int, delta: OutputDelta) -> None:
            unfinished[job_index, delta.choice_index].append(delta)
            if delta.finish_reason:
                results[job_index] += merge_deltas(unfinished.pop((job_index, delta.choice_index)))
                progress.update()

        with tqdm(
            total=sum(job.n for job in jobs), unit=" sequences", disable=not use_tqdm
        ) as progress:
            try:
                self._engine.run_jobs(jobs, record_delta)
            except ApiError as error:
                raise RuntimeError(str(error)) from None
        return [
            _build_request_output(prompt, job, deltas)
            for prompt, job, deltas in zip(prompts, jobs, results, strict=True)
        ]


def _build_request_output(
    prompt: Any, job: GenerationJob, deltas: list[OutputDelta]
) -> RequestOutput:
    deltas = merge_deltas(deltas)
    outputs = [
        CompletionOutput(
            index=delta.choice_index,
            text=delta.text,
            token_ids=delta.token_ids,
            finish_reason=delta.finish_reason,
            stop_reason=delta.stop_reason,
            logprobs=delta.logprobs,
            reasoning=delta.reasoning,
            tool_calls=delta.tool_calls,
        )
        for delta in deltas
    ]
    return RequestOutput(
        prompt, job.prompts[0], deltas[0].prompt_logprobs, deltas[0].num_cached_tokens, outputs
    )
