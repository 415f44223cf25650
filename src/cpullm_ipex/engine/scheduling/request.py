"""A request's sampling parameters and its state in the engine."""

import math
import secrets
from array import array
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from ...ops.runtime.bounds import check_indices

FinishReason = Literal["stop", "length", "abort", "error"]


@dataclass(frozen=True, kw_only=True)
class SamplingConfig:
    """How to choose tokens and when to stop. A temperature of 0 is greedy."""

    max_tokens: int | None = None  # None generates up to max_model_len
    min_tokens: int = 0  # stop tokens are masked until the output has this many tokens
    stop_token_ids: tuple[int, ...] = ()
    temperature: float = 1.0
    top_k: int = 0  # 0 disables top-k
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0  # applies to prompt and output tokens
    presence_penalty: float = 0.0  # this and frequency_penalty apply to output tokens only
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    logprobs: int | None = None  # top logprobs to report besides the sampled token's
    prompt_logprobs: int | None = None  # the same, for prompt tokens
    allowed_token_ids: tuple[int, ...] | None = None
    bad_words: tuple[tuple[int, ...], ...] = ()  # token sequences banned from the output
    seed: int | None = None

    def __post_init__(self) -> None:
        max_tokens = math.inf if self.max_tokens is None else self.max_tokens
        for name, is_valid, requirement in (
            ("max_tokens", max_tokens >= 1, "at least 1"),
            ("min_tokens", 0 <= self.min_tokens <= max_tokens, "from 0 to max_tokens"),
            ("temperature", 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k >= 0, "0 or more"),
            ("top_p", 0 <= self.top_p <= 1, "from 0 to 1"),
            ("min_p", 0 <= self.min_p <= 1, "from 0 to 1"),
            ("repetition_penalty", 0 < self.repetition_penalty < math.inf, "above 0"),
            ("presence_penalty", math.isfinite(self.presence_penalty), "finite"),
            ("frequency_penalty", math.isfinite(self.frequency_penalty), "finite"),
            ("logit_bias", all(bias < math.inf for bias in self.logit_bias.values()), "finite"),
            ("logprobs", (self.logprobs or 0) >= 0, "0 or more"),
            ("prompt_logprobs", (self.prompt_logprobs or 0) >= 0, "0 or more"),
            ("allowed_token_ids", self.allowed_token_ids != (), "non-empty"),
        ):
            if not is_valid:
                raise ValueError(f"{name} must be {requirement}, not {getattr(self, name)}")


def check_request(
    prompt_token_ids: Sequence[int], params: SamplingConfig, vocab_size: int, max_model_len: int
) -> None:
    """Raise ValueError or IndexError for a request that the engine could not run."""
    if not prompt_token_ids:
        raise ValueError("the prompt is empty")
    if len(prompt_token_ids) + (params.max_tokens or 1) > max_model_len:
        raise ValueError(
            f"the prompt's {len(prompt_token_ids)} tokens and {params.max_tokens or 1} output "
            f"tokens exceed the context length of {max_model_len}"
        )
    check_indices("token id", prompt_token_ids, vocab_size)
    check_indices("stop token id", params.stop_token_ids, vocab_size)
    check_indices("logit_bias token id", list(params.logit_bias), vocab_size)
    check_indices("allowed token id", params.allowed_token_ids or (), vocab_size)
    check_indices(
        "bad_words token id",
        [token_id for word in params.bad_words for token_id in word],
        vocab_size,
    )


class Logprobs(NamedTuple):
    """Log probabilities from the raw logits, before penalties and temperature."""

    chosen: float
    top: list[tuple[int, float]]  # (token id, logprob), in descending order of logprob
    rank: int  # of the chosen token, from 1


class ReasoningConfig(NamedTuple):
    """The token ids that delimit reasoning, and the maximum number of tokens between them."""

    start_token_id: int
    end_token_id: int
    is_open: bool  # the prompt ends inside a reasoning section
    budget: int | None


class RequestOwner(NamedTuple):
    """The client and API request of a sequence, for fair scheduling."""

    client_id: int  # the index of the API key
    group_id: int  # common to the sequences of one API request


class ConstraintError(ValueError):
    """A request's own constraints cannot be satisfied for the text generated so far."""


class TokenConstraint(Protocol):
    """The part of `StructuredOutputMatcher` that the engine uses."""

    def apply_token_mask(self, scores: Any) -> None: ...

    def accept_token(self, token_id: int) -> bool: ...


class Request:
    """One sequence. Tokens from index `num_computed_tokens` on are not in the KV cache yet."""

    def __init__(
        self, prompt_token_ids: Iterable[int], params: SamplingConfig, cache_salt: bytes = b""
    ) -> None:
        self.token_ids = array("q", prompt_token_ids)  # the prompt, then the output
        self.num_prompt_tokens = len(self.token_ids)
        self.params = params
        self.seed = secrets.randbits(64) if params.seed is None else params.seed % 2**64
        self.cache_salt = cache_salt  # only requests with equal salts share cached prefixes
        self.priority = 0  # lower is scheduled first
        self.owner: RequestOwner | None = None
        self.adapter: int | None = None
        self.uses_long_rope = False  # set by the engine
        self.constraint: TokenConstraint | None = None
        self.sampler_arrays: Any = None  # the sampler's copies of the token lists in `params`
        # Tokens left to generate in single-request steps, because it may have caused a failure.
        self.num_isolated_tokens = 0
        self.prompt_logprobs: list[Logprobs] = []  # from the second token on
        self.num_computed_tokens = 0  # includes tokens of in-flight steps
        self.pending_step: object = None  # the in-flight ScheduledRequest whose logits it waits for
        self.num_cached_tokens: int | None = None  # prefix cache hits on first admission
        self.block_table: list[int] = []
        self.num_cached_blocks = 0  # leading blocks registered in the prefix cache
        self.block_hashes: list[bytes] = []
        self.finish_reason: FinishReason | None = None
        self.error: Exception | None = None

    @property
    def cache_key(self) -> object:
        """The values besides the token ids that must be equal for requests to share blocks."""
        return self.cache_salt, self.adapter, self.uses_long_rope

    @property
    def num_output_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def first_logits_position(self) -> int:
        """The first position whose logits are still needed."""
        if self.params.prompt_logprobs is None or self.num_output_tokens:
            return len(self.token_ids) - 1
        return len(self.prompt_logprobs)
