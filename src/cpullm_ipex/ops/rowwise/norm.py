"""RMS norm and layer norm, with the residual add fused in."""

from dataclasses import dataclass

import torch

from ..eager_registry import get_eager_backend
from ..jit.emitter import Emitter
from ..jit.values import F32, Pointer, Value
from ..runtime.plan import FLOAT_DTYPES, Plan, RowCount, check_tensor


@dataclass(frozen=True)
class Norm:
    weight: torch.Tensor
    eps: float
    bias: torch.Tensor | None = None
    centered: bool = False  # layer norm, which subtracts the mean
    offset: float = 0.0  # added to the weight; Gemma stores `weight - 1`


def norm(
    plan: Plan,
    x: torch.Tensor,
    row_count: RowCount,
    layer: Norm,
    out: torch.Tensor,
    residual: torch.Tensor | None = None,
) -> None:
    """Add `out = layer(x)` to `plan`, or `residual += x` and then `out = layer(residual)`.

    A row may hold several groups of the norm's size, such as heads. Each is normalized separately.
    """
    norm_size = layer.weight.numel()
    groups_per_row = max(1, x.shape[-1] // norm_size)
    for name, tensor in (("input", x), ("output", out), ("residual", residual)):
        check_tensor(
            f"the {name} of a norm", tensor, (row_count.capacity, groups_per_row * norm_size)
        )
    for name, tensor in (("weight", layer.weight), ("bias", layer.bias)):
        check_tensor(f"the {name} of a norm", tensor, (norm_size,), FLOAT_DTYPES)
    if plan.backends["norm"] == "jit":
        plan.add_kernel(
            "norm",
            norm_kernel,
            x,
            residual,
            layer.weight,
            layer.bias,
            out,
            row_count,
            groups_per_row,
            norm_size,
            float(layer.eps),
            float(layer.offset),
            serial_row_count=row_count,
            centered=layer.centered,
        )
        return

    backend = get_eager_backend(plan.backends["norm"])

    def run_reference() -> None:
        values = x[: row_count.value]
        if residual is not None:
            values = residual[: row_count.value].add_(values)
        values = values.view(-1, norm_size)
        weight = layer.weight.float() + layer.offset if layer.offset else layer.weight.float()
        values = backend.norm(values, weight, layer.eps, layer.centered)
        values = values if layer.bias is None else values.add_(layer.bias)
        out[: row_count.value] = values.view(-1, groups_per_row * norm_size)

    plan.add_torch_call(run_reference)


def norm_kernel(
    e: Emitter,
    x: Pointer,
    residual: Pointer | None,
    weight: Pointer,
    bias: Pointer | None,
    out: Pointer,
    row_count: Value,
    groups_per_row: Value,
    norm_size: Value,
    eps: Value,
    offset: Value,
    *,
    centered: bool,
) -> None:
    def normalize_row(source: Pointer, target: Pointer) -> None:
        def load_value(i: Value, lanes: int) -> Value:
            return (source + i).load(lanes)

        def compute_squared_deviation(i: Value, lanes: int) -> Value:
            deviation = load_value(i, lanes) - mean
            return deviation * deviation

        mean = e.reduce_sum(norm_size, load_value) / norm_size.to(F32) if centered else 0.0
        scale = 1.0 / e.call_math(
            "sqrt", e.reduce_sum(norm_size, compute_squared_deviation) / norm_size.to(F32) + eps
        )
        for i, lanes in e.vectorized_range(norm_size):
            result = (load_value(i, lanes) - mean) * scale * ((weight + i).load(lanes) + offset)
            (target + i).store(result if bias is None else result + (bias + i).load(lanes))

    for row in e.parallel_for_static(row_count * groups_per_row):
        source = x + row * norm_size
        if residual is not None:
            addend, source = source, residual + row * norm_size
            for i, lanes in e.vectorized_range(norm_size):
                (source + i).store((source + i).load(lanes) + (addend + i).load(lanes))
        normalize_row(source, out + row * norm_size)
