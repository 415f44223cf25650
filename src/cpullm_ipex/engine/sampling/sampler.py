"""Sample a token from a row of logits without sorting the vocabulary."""

import numpy as np
from numpy.typing import NDArray

from ..scheduling.request import ConstraintError, Logprobs, Request, SamplingConfig

LogitsRow = NDArray[np.float32]

GROUP_SIZE = 256  # tokens per group in the first level of Gumbel-max sampling
MIN_TEMPERATURE = 1e-6  # anything lower is greedy, and would overflow float32


def sample_token(logits: LogitsRow, request: Request) -> tuple[int, Logprobs | None]:
    """Return the next token id and its logprobs. `logits` may be overwritten.

    The random numbers depend only on `request.seed` and the output position.
    """
    params = request.params
    scores = _process_logits(logits, request)
    # argmax returns the index of a NaN, so one finiteness check covers the row.
    token_id = int(scores.argmax())
    is_constrained = request.constraint or params.allowed_token_ids or params.bad_words
    if scores[token_id] == -np.inf and is_constrained:
        raise ConstraintError(
            "no token is allowed: the output format, allowed_token_ids, bad_words and min_tokens "
            "together exclude every token"
        )
    if not np.isfinite(scores[token_id]):
        raise FloatingPointError(
            "no token has a finite score: the model overflowed; try bfloat16 or float32"
        )
    if params.temperature >= MIN_TEMPERATURE:
        generator = np.random.default_rng([request.seed, request.num_output_tokens])
        weights = compute_sampling_weights(scores - scores[token_id], params)
        token_id = _sample_index(weights, generator)
    if params.logprobs is None:
        return token_id, None
    return token_id, compute_logprobs(logits, token_id, params.logprobs)


def _process_logits(logits: LogitsRow, request: Request) -> LogitsRow:
    params = request.params
    banned_ids = [*params.stop_token_ids] if request.num_output_tokens < params.min_tokens else []
    for *prefix, last_id in params.bad_words:
        if len(prefix) <= request.num_output_tokens and (
            request.token_ids[len(request.token_ids) - len(prefix) :].tolist() == prefix
        ):
            banned_ids.append(last_id)
    has_count_penalty = params.presence_penalty or params.frequency_penalty
    scores = logits if params.logprobs is None else logits.copy()
    if request.sampler_arrays is None:
        sequences = (params.logit_bias, params.logit_bias.values(), params.allowed_token_ids or ())
        request.sampler_arrays = [np.array(list(values)) for values in sequences]
    biased_ids, biases, allowed_ids = request.sampler_arrays
    if params.logit_bias:
        scores[biased_ids] += biases
    if params.repetition_penalty != 1:
        seen_ids, penalty = np.array(request.token_ids), np.float32(params.repetition_penalty)
        scores[seen_ids] = np.where(
            scores[seen_ids] < 0, scores[seen_ids] * penalty, scores[seen_ids] / penalty
        )
    if has_count_penalty:
        seen_ids, counts = np.unique(
            request.token_ids[request.num_prompt_tokens :], return_counts=True
        )
        scores[seen_ids] -= params.presence_penalty + params.frequency_penalty * counts
    for token_id in banned_ids:
        scores[token_id] = -np.inf
    if params.allowed_token_ids:
        kept, scores[:] = scores[allowed_ids], -np.inf
        scores[allowed_ids] = kept
    if request.constraint:
        request.constraint.apply_token_mask(scores)
    return scores


def compute_sampling_weights(scores: LogitsRow, params: SamplingConfig) -> LogitsRow:
    """Return unnormalized probabilities for `scores`, whose maximum must be 0.

    All tokens that tie at the top-k, top-p or min-p threshold are kept.
    """
    weights = np.exp(scores / np.float32(params.temperature))
    kept, threshold = weights, 0.0
    if 0 < params.top_k < len(weights):
        threshold = np.partition(weights, -params.top_k)[-params.top_k]
        kept = weights[weights >= threshold]
    if params.top_p < 1:
        total = float(kept.sum())
        # Smaller weights sum to less than 1 - top_p of the total, so they need no sorting.
        min_weight = min((1 - params.top_p) * total / len(kept), 1)
        top_weights = np.sort(kept[kept >= min_weight])[::-1]
        count = np.searchsorted(top_weights.cumsum(dtype=np.float64), params.top_p * total)
        threshold = top_weights[min(int(count), len(top_weights) - 1)]
    if threshold := max(threshold, params.min_p):
        weights *= weights >= threshold
    return weights


def _sample_index(weights: LogitsRow, generator: np.random.Generator) -> int:
    """Sample an index by two-level Gumbel-max: a group of `GROUP_SIZE` tokens, then a token in it.

    Batching changes the last bits of the logits. That changes this result only on a near tie,
    whereas in inverse-CDF sampling it would shift every later boundary.
    """

    def select_gumbel_max(candidate_weights: LogitsRow) -> int:
        noise = generator.standard_exponential(len(candidate_weights))
        return int((candidate_weights / noise).argmax())

    group_weights = np.add.reduceat(weights, np.arange(0, len(weights), GROUP_SIZE))
    group_start = GROUP_SIZE * select_gumbel_max(group_weights)
    return group_start + select_gumbel_max(weights[group_start : group_start + GROUP_SIZE])


def compute_logprobs(logits: LogitsRow, token_id: int, num_top_logprobs: int) -> Logprobs:
    logprobs = logits - logits.max()
    logprobs -= np.log(np.exp(logprobs).sum())
    k = min(num_top_logprobs, len(logits))
    top_ids = np.argpartition(logprobs, -k)[-k:].tolist() if k else []
    top_logprobs = sorted(
        ((index, float(logprobs[index])) for index in top_ids), key=lambda pair: -pair[1]
    )
    rank = 1 + int(np.count_nonzero(logits > logits[token_id]))
    return Logprobs(float(logprobs[token_id]), top_logprobs, rank)
