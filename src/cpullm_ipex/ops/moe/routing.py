"""MoE routing: top-k selection, and the permutation of rows by expert and its inverse."""

import torch

from ..jit.emitter import Emitter
from ..jit.values import Pointer, Value
from ..rowwise.activation import exp
from ..runtime.plan import Plan, RowCount, allocate_float32, check_tensor


class ExpertRouting:
    """Each row's experts and weights. `route_tokens` and `set_routing` keep the ids in range."""

    def __init__(self, row_count: RowCount, num_experts: int, top_k: int) -> None:
        if not 1 <= top_k <= num_experts:
            raise ValueError(f"top_k={top_k} must be between 1 and num_experts={num_experts}")
        self.row_count, self.num_experts, self.top_k = row_count, num_experts, top_k
        self.topk_ids = torch.zeros(row_count.capacity, top_k, dtype=torch.int64, device="cpu")
        self.topk_weights = allocate_float32(row_count.capacity, top_k)

    def set_routing(self, topk_ids: torch.Tensor, topk_weights: torch.Tensor) -> None:
        if not 0 <= topk_ids.min() <= topk_ids.max() < self.num_experts:
            raise IndexError(f"topk_ids must be from 0 to {self.num_experts - 1}")
        self.topk_ids.copy_(topk_ids)
        self.topk_weights.copy_(topk_weights)


def route_tokens(plan: Plan, logits: torch.Tensor, routing: ExpertRouting, normalize: bool) -> None:
    """Add softmax and top-k to `plan`. With `normalize`, each row's weights sum to 1."""
    row_count, top_k = routing.row_count, routing.top_k
    check_tensor("the router's logits", logits, (row_count.capacity, routing.num_experts))
    if plan.backends["experts"] == "jit":
        arguments = (
            logits,
            routing.topk_ids,
            routing.topk_weights,
            row_count,
            routing.num_experts,
            top_k,
        )
        plan.add_kernel(
            "experts",
            topk_softmax_kernel,
            *arguments,
            serial_row_count=row_count,
            normalize=normalize,
        )
        return

    def run_reference() -> None:
        topk_weights, routing.topk_ids[: row_count.value] = (
            logits[: row_count.value].softmax(-1).topk(top_k)
        )
        routing.topk_weights[: row_count.value] = (
            topk_weights / topk_weights.sum(-1, keepdim=True) if normalize else topk_weights
        )

    plan.add_torch_call(run_reference)


def topk_softmax_kernel(
    e: Emitter,
    logits: Pointer,
    topk_ids: Pointer,
    topk_weights: Pointer,
    row_count: Value,
    num_experts: Value,
    top_k: Value,
    *,
    normalize: bool,
) -> None:
    """Write `topk_ids` and `topk_weights`, overwriting `logits`."""
    for row in e.parallel_for_static(row_count):
        scores, max_logit = logits + row * num_experts, e.variable(float("-inf"))
        for expert in e.range(0, num_experts):
            max_logit.value = max_logit.value.max(scores[expert])
        total_weight, topk_sum = e.variable(0.0), e.variable(0.0)
        for i, lanes in e.vectorized_range(num_experts):
            weights = exp(e, (scores + i).load(lanes) - max_logit.value)
            (scores + i).store(weights)
            total_weight.value += weights.sum()
        for index in e.range(row * top_k, (row + 1) * top_k):
            best_expert, best_score = e.variable(0), e.variable(scores[0])
            for expert in e.range(1, num_experts):
                best_expert.value = (scores[expert] > best_score.value).select(
                    expert, best_expert.value
                )
                best_score.value = best_score.value.max(scores[expert])
            topk_ids[index], topk_weights[index] = best_expert.value, best_score.value
            scores[best_expert.value] = e.constant(-1.0)
            topk_sum.value += best_score.value
        # Multiplying by 0.0 propagates a NaN.
        total = topk_sum.value + total_weight.value * 0.0 if normalize else total_weight.value
        for index in e.range(row * top_k, (row + 1) * top_k):
            topk_weights[index] /= total


def sort_by_expert_kernel(
    e: Emitter,
    topk_ids: Pointer,
    slots: Pointer,
    segments: Pointer,
    cursors: Pointer,
    row_count: Value,
    num_experts: Value,
    top_k: Value,
    *,
    max_segment_rows: int,
) -> None:
    """Counting-sort the (row, expert) assignments by expert.

    Each expert's rows start on a panel boundary, so that they can be packed independently. `slots`
    receives each assignment's sorted row. `segments` receives the segment count, then (expert,
    first row, row count) for each segment.
    """
    with e.if_then(e.thread_index.equals(0)):
        for expert in e.range(0, num_experts):
            cursors[expert] = e.constant(0)
        for index in e.range(0, row_count * top_k):
            cursors[topk_ids[index]] += 1
        first_row, segment_count = e.variable(0), e.variable(0)
        for expert in e.range(0, num_experts):
            expert_rows, cursors[expert] = cursors[expert], first_row.value
            for start in e.range(0, expert_rows, max_segment_rows):
                fields = (
                    expert,
                    first_row.value + start,
                    (expert_rows - start).min(max_segment_rows),
                )
                for field_index, field in enumerate(fields, 1):
                    segments[3 * segment_count.value + field_index] = field
                segment_count.value += 1
            first_row.value += expert_rows.ceil_div(2 * e.lanes) * 2 * e.lanes
        segments[0] = segment_count.value
        for index in e.range(0, row_count * top_k):
            slots[index] = cursors[topk_ids[index]]
            cursors[topk_ids[index]] += 1


def permute_tokens_kernel(
    e: Emitter,
    x: Pointer,
    slots: Pointer,
    out: Pointer,
    row_count: Value,
    top_k: Value,
    hidden_size: Value,
) -> None:
    for index in e.parallel_for_static(row_count * top_k):
        for i, lanes in e.vectorized_range(hidden_size):
            (out + slots[index] * hidden_size + i).store(
                (x + index // top_k * hidden_size + i).load(lanes)
            )


def unpermute_tokens_kernel(
    e: Emitter,
    results: Pointer,
    slots: Pointer,
    topk_weights: Pointer,
    out: Pointer,
    row_count: Value,
    top_k: Value,
    hidden_size: Value,
) -> None:
    for row in e.parallel_for_static(row_count):
        for i, lanes in e.vectorized_range(hidden_size):
            total = e.variable(0.0, lanes)
            for index in e.range(row * top_k, (row + 1) * top_k):
                result = (results + slots[index] * hidden_size + i).load(lanes)
                total.value = e.fma(result, topk_weights[index], total.value)
            (out + row * hidden_size + i).store(total.value)
