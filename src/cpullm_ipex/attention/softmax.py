"""Online softmax, with which both attention kernels process the keys one tile at a time.

A query's state is `head_dim + 2` floats: the weighted sum of values, the running maximum score, and
the sum of weights. Both sums are relative to that maximum.
"""

from ..ops.jit.dot import store_rounded
from ..ops.jit.emitter import Emitter
from ..ops.jit.values import I32, Pointer, Value
from ..ops.rowwise.activation import exp, tanh

MIN_SCORE = -1e30  # finite, so that a fully masked tile yields no NaN


def get_state_size(head_dim: int) -> int:
    return head_dim + 2 + -(head_dim + 2) % 16  # whole cache lines


def reset_state(e: Emitter, state: Pointer, head_dim: int) -> None:
    state.store(e.constant(0.0, head_dim))
    state[head_dim], state[head_dim + 1] = e.constant(MIN_SCORE), e.constant(0.0)


def update_max_score(e: Emitter, state: Pointer, head_dim: int, score: Value) -> Value:
    """Rescale `state` if `score` exceeds its running maximum, and return the maximum."""
    with e.if_then(score > state[head_dim]):
        rescale = exp(e, state[head_dim] - score)
        state.store(state.load(head_dim) * rescale)
        state[head_dim], state[head_dim + 1] = score, state[head_dim + 1] * rescale
    return state[head_dim]


def compute_weights(
    e: Emitter,
    state: Pointer,
    head_dim: int,
    scores: Pointer,
    score_count: Value,
    key_range: tuple[Value, Value],
    scale: Value,
    softcap: Value | None,
    out: Pointer,
) -> None:
    """Convert `scores` to weights in `out`, with zeros outside the inclusive `key_range`."""
    lanes = 2 * e.lanes
    first, last = (bound.max(-1).min(score_count).to(I32) for bound in key_range)
    max_scores, weight_sum = e.variable(MIN_SCORE, lanes), e.variable(0.0, lanes)
    needs_mask = (first > 0) | (last < score_count.to(I32) - 1)
    for masked in e.switch(needs_mask, (False, True)):
        for i in e.range(0, score_count, lanes):
            values, index = (scores + i).load(lanes) * scale, e.iota(lanes) + i.to(I32)
            if softcap is not None:
                values = tanh(e, values / softcap) * softcap
            if masked:
                values = ((index >= first) & (index <= last)).select(values, float("-inf"))
            (scores + i).store(values)
            max_scores.value = max_scores.value.max(values)
    max_score = update_max_score(e, state, head_dim, max_scores.value.reduce(Value.max))
    for i in e.range(0, score_count, lanes):
        weights = exp(e, (scores + i).load(lanes) - max_score, 5 if out.dtype.itemsize == 2 else 7)
        store_rounded(e, out + i, weights)
        weight_sum.value += weights
    state[head_dim + 1] += weight_sum.value.sum()


def store_output(
    e: Emitter, state: Pointer, head_dim: int, sink: Pointer | None, out: Pointer
) -> None:
    """Store the normalized output. `sink` is an extra score that has a weight but no value."""
    weight_sum = state[head_dim + 1]
    if sink is not None:
        weight_sum += exp(e, sink.load() - state[head_dim])
    out.store(state.load(head_dim) * (1.0 / weight_sum))
