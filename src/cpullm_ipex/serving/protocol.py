"""The messages between the server process and the engine process."""

from dataclasses import dataclass, field
from typing import Any, Literal

from ..engine.scheduling.request import (
    FinishReason,
    Logprobs,
    ReasoningConfig,
    RequestOwner,
    SamplingConfig,
)


@dataclass(frozen=True)
class EngineReady:
    """The engine's first message, sent when the model has loaded."""

    task: Literal["generate", "embed", "score"]
    vocab_size: int
    max_model_len: int
    description: str
    eos_token_ids: tuple[int, ...] = ()
    sampling_defaults: dict[str, Any] = field(default_factory=dict)  # from the checkpoint
    cache_config: dict[str, Any] = field(default_factory=dict)
    lower_case: bool = False  # whether texts are lowercased before tokenization
    file_digests: dict[str, str] = field(default_factory=dict)  # of weights, configs and adapters


@dataclass(frozen=True)
class LoadFailed:
    reason: str


@dataclass(frozen=True)
class GenerateRequest:
    id: int
    prompt_token_ids: list[int]
    params: SamplingConfig  # always seeded, so that a resumed request samples the same tokens
    cache_salt: bytes = b""
    priority: int = 0
    adapter: int | None = None
    grammar: str | None = None
    reasoning: ReasoningConfig | None = None
    answer_grammar: str | None = None  # the branch of `grammar` that is not a tool call
    owner: RequestOwner | None = None
    output_token_ids: tuple[int, ...] = ()  # tokens generated before an engine restart
    num_isolated_tokens: int = 0


@dataclass(frozen=True)
class PoolingRequest:
    """One input of an embedding or rerank model."""

    id: int
    token_ids: list[int]
    token_type_ids: list[int]
    num_isolated_tokens: int = 0


@dataclass(frozen=True)
class AbortRequest:
    id: int


@dataclass(frozen=True)
class ResetPrefixCache:
    pass


@dataclass(frozen=True)
class TokenOutput:
    id: int
    token_id: int
    logprobs: Logprobs | None
    finish_reason: FinishReason | None
    num_cached_tokens: int
    first_scheduled_time: (
        float  # when its request was first scheduled; both times are from time.monotonic
    )
    time: float
    prompt_logprobs: list[Logprobs] | None = None  # with the first token, if requested


@dataclass(frozen=True)
class PoolingOutput:
    id: int
    values: bytes  # float32


@dataclass(frozen=True)
class ErrorOutput:
    id: int
    reason: str
    status: int = 500


@dataclass
class SchedulerStats:
    running: int = 0
    waiting: int = 0
    kv_usage: float = 0.0
    step_tokens: list[int] = field(
        default_factory=list
    )  # this and `counts` are since the last report
    counts: dict[str, int] = field(default_factory=dict)


EngineRequest = GenerateRequest | PoolingRequest
Command = EngineRequest | AbortRequest | ResetPrefixCache
EngineOutput = TokenOutput | PoolingOutput | ErrorOutput


@dataclass(frozen=True)
class EngineOutputs:
    outputs: list[EngineOutput]
    stats: SchedulerStats
