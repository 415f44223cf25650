"""The elementwise op between GEMMs: scale, softcap, activate, multiply, add, or copy."""

import torch

from ..jit.emitter import Emitter
from ..jit.values import Pointer, Value
from ..runtime.plan import Plan, RowCount
from .activation import ACTIVATIONS, tanh


def elementwise(
    plan: Plan,
    x: torch.Tensor,
    row_count: RowCount,
    out: torch.Tensor,
    *,
    scale: float = 1.0,
    softcap: float | None = None,
    activation: str | None = None,
    multiplier: torch.Tensor | None = None,
    accumulate: bool = False,
) -> None:
    """Add `out (+)= activation(softcap(scale * x)) * multiplier` to `plan`.

    Each tensor is `[capacity, columns]` or `[capacity, parts, columns]`, and may be a strided view.
    """
    views = [
        t if t.ndim == 3 else t[:, None] for t in (x, x if multiplier is None else multiplier, out)
    ]
    for view in views:
        if view.shape != (row_count.capacity, *views[0].shape[1:]) or view.stride(2) != 1:
            raise ValueError(
                f"elementwise operand has shape {tuple(view.shape)} and strides {view.stride()}; "
                f"expected shape {(row_count.capacity, *views[0].shape[1:])} and last stride 1"
            )
        if view.dtype != torch.float32 or not view.is_cpu:
            raise TypeError("elementwise ops take float32 tensors on the CPU")
    if plan.backends["elementwise"] == "jit":
        plan.add_kernel(
            "elementwise",
            elementwise_kernel,
            x,
            multiplier,
            out,
            row_count,
            *views[0].shape[1:],
            float(scale),
            softcap and float(softcap),
            *(stride for view in views for stride in view.stride()[:2]),
            serial_row_count=row_count,
            activation=activation,
            accumulate=accumulate,
        )
        return

    def run_reference() -> None:
        source, multiplier_rows, target = (view[: row_count.value] for view in views)
        result = source * scale
        if softcap:
            result = result.div_(softcap).tanh_().mul_(softcap)
        if activation:
            result = ACTIVATIONS[activation].reference(result)
        if multiplier is not None:
            result *= multiplier_rows
        target.copy_(result + target if accumulate else result)

    plan.add_torch_call(run_reference)


def elementwise_kernel(
    e: Emitter,
    x: Pointer,
    multiplier: Pointer | None,
    out: Pointer,
    row_count: Value,
    part_count: Value,
    column_count: Value,
    scale: Value,
    softcap: Value | None,
    *strides: Value,
    activation: str | None,
    accumulate: bool,
) -> None:
    for index in e.parallel_for_static(row_count * part_count):
        offsets = [
            index // part_count * strides[i] + index % part_count * strides[i + 1]
            for i in (0, 2, 4)
        ]
        for i, lanes in e.vectorized_range(column_count):
            result, target = (x + offsets[0] + i).load(lanes) * scale, out + offsets[2] + i
            if softcap is not None:
                result = tanh(e, result / softcap) * softcap
            if activation:
                result = ACTIVATIONS[activation].emit(e, result)
            if multiplier is not None:
                result *= (multiplier + offsets[1] + i).load(lanes)
            target.store(result + target.load(lanes) if accumulate else result)
