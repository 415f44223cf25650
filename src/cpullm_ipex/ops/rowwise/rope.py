"""Rotary position embedding in the NeoX style, which pairs the halves of the rotary part."""

import functools
from collections.abc import Sequence

import torch

from ..eager_registry import get_eager_backend
from ..jit.emitter import Emitter
from ..jit.values import Pointer, Value
from ..runtime.plan import Plan, RowCount, check_tensor


def rope(
    plan: Plan, tensors: Sequence[torch.Tensor], row_count: RowCount, cos_sin: torch.Tensor
) -> None:
    """Add an in-place rotation of each `[capacity, num_heads, head_dim]` tensor to `plan`.

    `cos_sin` is `[capacity, 2, pair_count]`: cosines, then sines. Elements from index `2 *
    pair_count` on are unchanged.
    """
    pair_count = cos_sin.shape[-1]
    check_tensor("the rotary table", cos_sin, (row_count.capacity, 2, pair_count))
    for index, x in enumerate(tensors, 1):
        _, num_heads, head_dim = x.shape
        check_tensor("the input of rope", x, (row_count.capacity, num_heads, head_dim))
        if 2 * pair_count > head_dim:
            raise ValueError(f"rotary_dim={2 * pair_count} exceeds head_dim={head_dim}")
        if plan.backends["rope"] == "jit":
            is_last = index == len(tensors)
            plan.add_kernel(
                "rope",
                rope_kernel,
                x,
                cos_sin,
                row_count,
                num_heads,
                head_dim,
                pair_count,
                barrier=is_last,
                serial_row_count=row_count,
            )
        else:
            plan.add_torch_call(
                functools.partial(_run_eager, plan.backends["rope"], x, cos_sin, row_count)
            )


def _run_eager(backend: str, x: torch.Tensor, cos_sin: torch.Tensor, row_count: RowCount) -> None:
    get_eager_backend(backend).rope(x[: row_count.value], cos_sin[: row_count.value])


def rope_kernel(
    e: Emitter,
    x: Pointer,
    cos_sin: Pointer,
    row_count: Value,
    num_heads: Value,
    head_dim: Value,
    pair_count: Value,
) -> None:
    for index in e.parallel_for_static(row_count * num_heads):
        head, table = x + index * head_dim, cos_sin + index // num_heads * 2 * pair_count
        for i, lanes in e.vectorized_range(pair_count):
            x1, x2 = (head + i).load(lanes), (head + pair_count + i).load(lanes)
            cos, sin = (table + i).load(lanes), (table + pair_count + i).load(lanes)
            (head + i).store(x1 * cos - x2 * sin)
            (head + pair_count + i).store(x2 * cos + x1 * sin)
