"""Quantize float weights, selecting each group's scale by search."""

from collections.abc import Callable

import torch
from torch.nn import functional

from ..gemm.quantized import QuantizedWeight
from ..gemm.weight_layout import QuantizedValues, WeightLayout
from ..jit.emitter import Emitter
from ..jit.values import I32, Pointer, Value
from ..runtime.plan import Plan

GROUP_SIZE = 32
MAX_LANES = 16

# Each candidate scale maps the group's largest-magnitude weight to one of these values. A negative
# scale puts that weight on the negative side, which has one more level. Slight clipping often gives
# the other weights a finer scale.
EXTREME_TARGETS = {
    4: tuple(-8 + 0.2 * step for step in (0, *range(-5, 0), *range(1, 9))),
    8: tuple(-128 + 0.75 * step for step in range(14)),
}


def quantize(
    backends: dict[str, str],
    read_rows: Callable[[slice], torch.Tensor],
    shape: tuple[int, int],
    bits: int,
    scale_dtype: torch.dtype,
) -> QuantizedWeight:
    """Quantize a matrix in chunks from `read_rows`, without materializing all its floats."""
    layout, in_features = WeightLayout(bits, GROUP_SIZE, scale_dtype), shape[1]

    def quantize_chunk(rows: slice) -> QuantizedValues:
        weight = functional.pad(read_rows(rows).detach(), (0, -in_features % GROUP_SIZE))
        group_count = weight.numel() // GROUP_SIZE
        groups = functional.pad(weight.reshape(-1, GROUP_SIZE), (0, 0, 0, -group_count % MAX_LANES))
        quantized, scales = _search_scales(Plan(backends), groups.contiguous(), layout)
        if not scales.isfinite().all():
            raise ValueError("cannot quantize a weight that is infinite or NaN")
        return QuantizedValues(
            quantized[:group_count].view(len(weight), -1)[:, :in_features],
            scales[:group_count].view(len(weight), -1),
        )

    return QuantizedWeight(layout.pack(*shape, quantize_chunk), layout, shape)


def _search_scales(
    plan: Plan, groups: torch.Tensor, layout: WeightLayout
) -> tuple[torch.Tensor, torch.Tensor]:
    if plan.backends["quantized"] != "jit":
        return search_scales_reference(groups.float(), layout)
    quantized = torch.empty_like(groups, dtype=torch.int8)
    scales = groups.new_empty(len(groups), dtype=layout.scale_dtype)
    plan.add_kernel(
        "quantized", search_scales_kernel, groups, quantized, scales, len(groups), bits=layout.bits
    )
    plan.run()
    return quantized, scales


def search_scales_reference(
    x: torch.Tensor, layout: WeightLayout
) -> tuple[torch.Tensor, torch.Tensor]:
    half_range = 1 << layout.bits - 1

    def quantize_with_scale(scale: torch.Tensor) -> torch.Tensor:
        return (x / scale).nan_to_num_(0, 0, 0).round_().clamp_(-half_range, half_range - 1)

    extreme = x.gather(1, x.abs().argmax(1, keepdim=True))
    best_scale, min_error = extreme, torch.full_like(extreme, torch.inf)
    for target in EXTREME_TARGETS[layout.bits]:
        quantized = quantize_with_scale((extreme / target).to(layout.scale_dtype).float())
        fitted_scale = (x * quantized).sum(1, keepdim=True) / quantized.square().sum(
            1, keepdim=True
        ).clamp(min=1)
        scale = fitted_scale.to(layout.scale_dtype).float()
        error = (x - scale * quantized).square_().sum(1, keepdim=True)
        best_scale, min_error = (
            torch.where(error < min_error, scale, best_scale),
            min_error.minimum(error),
        )
    quantized = quantize_with_scale(best_scale) + (8 if layout.bits == 4 else 0)
    return quantized.to(torch.int8), best_scale.flatten().to(layout.scale_dtype)


def search_scales_kernel(
    e: Emitter,
    weights: Pointer,
    quantized: Pointer,
    scales: Pointer,
    group_count: Value,
    *,
    bits: int,
) -> None:
    """Fit a least-squares scale per candidate and keep the best. Each lane is one group."""
    half_range, lanes = float(1 << bits - 1), e.lanes
    columns, inverse_targets = (
        e.allocate_scratch(GROUP_SIZE * lanes),
        e.allocate_scratch(len(EXTREME_TARGETS[bits])),
    )
    scale_buffer = e.allocate_scratch(lanes, scales.dtype)
    for index, target in enumerate(EXTREME_TARGETS[bits]):
        inverse_targets[index] = e.constant(1 / target)

    def round_to_scale_dtype(scale: Value) -> Value:
        scale_buffer.store(scale)
        return scale_buffer.load(lanes)

    def invert_scale(scale: Value) -> Value:
        return (e.call_math("fabs", scale) > 1e-37).select(1.0 / scale, 0.0)

    def round_and_clamp(scaled: Value) -> Value:
        return e.constant(-half_range).max(e.call_math("rint", scaled)).min(half_range - 1)

    for task in e.parallel_for_static(group_count // lanes):
        first_group = task * lanes
        e.transpose(weights + first_group * GROUP_SIZE, (lanes, GROUP_SIZE), columns, lanes)
        extreme, nan_marker = e.variable(0.0, lanes), e.variable(0.0, lanes)
        for k in e.range(0, GROUP_SIZE):
            x = (columns + k * lanes).load(lanes)
            is_larger = e.call_math("fabs", x) > e.call_math("fabs", extreme.value)
            extreme.value, nan_marker.value = (
                is_larger.select(x, extreme.value),
                e.fma(x, 0.0, nan_marker.value),
            )
        best_scale, min_error = e.variable(extreme.value), e.variable(float("inf"), lanes)
        for candidate in e.range(0, len(EXTREME_TARGETS[bits])):
            initial_scale = round_to_scale_dtype(extreme.value * inverse_targets[candidate])
            inverse = invert_scale(initial_scale)
            # Accumulate residuals: with 8 bits the error is lost in the rounding of x * x.
            rr, rq, qq = (e.variable(0.0, lanes) for _ in range(3))
            for k in e.range(0, GROUP_SIZE):
                x = (columns + k * lanes).load(lanes)
                q = round_and_clamp(x * inverse)
                r = e.fma(q, -initial_scale, x)
                rr.value, rq.value = e.fma(r, r, rr.value), e.fma(r, q, rq.value)
                qq.value = e.fma(q, q, qq.value)
            scale = round_to_scale_dtype(initial_scale + rq.value / qq.value.max(1.0))
            scale_delta = scale - initial_scale
            error = rr.value + scale_delta * (scale_delta * qq.value - rq.value * 2.0)
            best_scale.value = (error < min_error.value).select(scale, best_scale.value)
            min_error.value = min_error.value.min(error)
        (scales + first_group).store(
            best_scale.value + nan_marker.value
        )  # NaN, if any weight was not finite
        for group in e.range(first_group, first_group + lanes):
            q = round_and_clamp(
                (weights + group * GROUP_SIZE).load(GROUP_SIZE) * invert_scale(scales[group])
            )
            (quantized + group * GROUP_SIZE).store(q.to(I32) + (8 if bits == 4 else 0))
