"""Token masks for structured output and for the reasoning budget."""

import llguidance
import numpy as np
from numpy.typing import NDArray

from ..scheduling.request import ConstraintError, ReasoningConfig
from .sampler import LogitsRow

# Verbose errors would quote the generated text.
_PARSER_LIMITS = llguidance.LLParserLimits(verbose_errors=False)


def build_matcher(tokenizer: llguidance.LLTokenizer, grammar: str) -> llguidance.LLMatcher:
    return llguidance.LLMatcher(tokenizer, grammar, log_level=0, limits=_PARSER_LIMITS)


def _compute_banned_mask(matcher: llguidance.LLMatcher, vocab_size: int) -> NDArray[np.bool_]:
    allowed_bits = np.frombuffer(matcher.compute_bitmask(), dtype=np.uint8)
    return np.unpackbits(~allowed_bits, count=vocab_size, bitorder="little").view(np.bool_)


def _transfer_probability(
    scores: LogitsRow, is_source: NDArray[np.bool_], is_target: NDArray[np.bool_]
) -> None:
    """Raise the target tokens' scores by the total probability of the source tokens.

    A model that would answer in prose gives little probability to `{`. With masking alone it would
    call a tool instead, and again after every result.
    """
    source, target = (np.logaddexp.reduce(scores[mask]) for mask in (is_source, is_target))
    if np.isfinite(target):
        scores[is_target] += np.logaddexp(source, target) - target


class StructuredOutputMatcher:
    """Apply a grammar from the first token, or after the reasoning that the prompt has opened."""

    def __init__(
        self,
        matcher: llguidance.LLMatcher | None,
        reasoning: ReasoningConfig | None,
        answer_matcher: llguidance.LLMatcher | None = None,
    ) -> None:
        """`answer_matcher` accepts the outputs of `matcher` that are not tool calls."""
        self._matcher, self._answer_matcher = matcher, answer_matcher
        self._reasoning = reasoning
        # The length of the current reasoning section, or None outside one.
        self._num_reasoning_tokens = 0 if reasoning and reasoning.is_open else None

    def apply_token_mask(self, scores: LogitsRow) -> None:
        if self._reasoning and self._num_reasoning_tokens is not None:
            if (
                self._reasoning.budget is not None
                and self._num_reasoning_tokens >= self._reasoning.budget
            ):
                scores[:] = -np.inf
                scores[self._reasoning.end_token_id] = 0
        elif self._matcher:
            is_banned = _compute_banned_mask(self._matcher, len(scores))
            self._check_matcher_error()
            if self._answer_matcher:
                is_answer = ~_compute_banned_mask(self._answer_matcher, len(scores))
                _transfer_probability(scores, is_banned, is_answer)
            np.putmask(scores, is_banned, -np.inf)

    def accept_token(self, token_id: int) -> bool:
        """Advance past the sampled token. Return True if the grammar allows no more tokens."""
        if self._reasoning and self._num_reasoning_tokens is not None:
            self._num_reasoning_tokens = (
                None if token_id == self._reasoning.end_token_id else self._num_reasoning_tokens + 1
            )
        elif self._matcher:
            self._answer_matcher = None  # the first token decides between a call and an answer
            self._matcher.consume_token(token_id)
            self._check_matcher_error()
            return self._matcher.is_stopped()
        elif self._reasoning and token_id == self._reasoning.start_token_id:
            self._num_reasoning_tokens = 0
        return False

    def _check_matcher_error(self) -> None:
        if self._matcher and self._matcher.is_error():
            reason = self._matcher.get_error()
            raise ConstraintError(f"the grammar matcher failed: {reason}")
