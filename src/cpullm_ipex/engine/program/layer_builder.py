"""The activation buffers of one set of rows, and the ops that a layer adds to a plan for them."""

from collections.abc import Callable, Sequence

import torch

from ...ops.gemm.linear import LinearWeight, linear
from ...ops.lora import LoRAMapping, add_lora
from ...ops.moe.experts import experts
from ...ops.moe.routing import ExpertRouting, route_tokens
from ...ops.rowwise.elementwise import elementwise
from ...ops.rowwise.norm import Norm, norm
from ...ops.runtime.plan import Plan, RowCount, allocate_float32
from .decoder import Attention, Decoder, Layer, Mlp, MoE

# Adds an op that sums rows over the tensor-parallel ranks.
AllReduce = Callable[[Plan, torch.Tensor, RowCount], None]


class LayerBuilder:
    """A block reads `hidden_states` and writes `delta`, which is then added to `residual`."""

    def __init__(
        self, rows: RowCount, decoder: Decoder, all_reduce: AllReduce | None, uses_lora: bool
    ) -> None:
        self.rows, self._shape, self._reduce = rows, decoder.shape, all_reduce
        self._updates = decoder.updates if uses_lora else {}
        self.adapters = LoRAMapping(rows, decoder.adapters)
        self.residual, self.delta, self.hidden_states = allocate_float32(
            3, rows.capacity, decoder.hidden_size
        )
        self.attn_output = allocate_float32(
            rows.capacity, self._shape.num_heads * self._shape.head_dim
        )
        # Sized for a fused output plus its split parts. Unwritten pages take no physical memory.
        mlps = [layer.mlp for layer in decoder.layers]
        widths = [
            mlp.router.shape[0] if isinstance(mlp, MoE) else 3 * mlp.down.shape[1] for mlp in mlps
        ]
        self._memory = allocate_float32(rows.capacity * max(6 * self.attn_output.shape[1], *widths))

    def _scratch(self, *widths: int) -> list[torch.Tensor]:
        """Return one `[capacity, width]` buffer per width. Attention and the MLP share memory."""
        sizes = [self.rows.capacity * width for width in widths]
        return [
            part.view(self.rows.capacity, -1) for part in self._memory[: sum(sizes)].split(sizes)
        ]

    def _linear(
        self, plan: Plan, x: torch.Tensor, projections: Sequence[tuple[LinearWeight, torch.Tensor]]
    ) -> None:
        linear(plan, x, self.rows, projections)
        if lora_weights := [
            (self._updates[weight], out) for weight, out in projections if weight in self._updates
        ]:
            add_lora(plan, x, self.adapters, lora_weights)

    def _join(self, plan: Plan, post_norm: Norm | None) -> None:
        """All-reduce the ranks' partial sums in `delta`, then apply `post_norm`."""
        if self._reduce:
            self._reduce(plan, self.delta, self.rows)
        if post_norm:
            norm(plan, self.delta, self.rows, post_norm, self.delta)

    def read(self, plan: Plan, input_norm: Norm | None) -> None:
        """Compute the next block's `hidden_states` from `residual`."""
        if input_norm:
            norm(plan, self.residual, self.rows, input_norm, self.hidden_states)
        else:
            elementwise(plan, self.residual, self.rows, self.hidden_states)

    def add(self, plan: Plan, scale: float, next_norm: Norm | None) -> None:
        """Add `scale * delta` to `residual`, and compute the next block's `hidden_states`."""
        if scale == 1 and next_norm:
            norm(plan, self.delta, self.rows, next_norm, self.hidden_states, self.residual)
        else:
            elementwise(plan, self.delta, self.rows, self.residual, scale=scale, accumulate=True)
            self.read(plan, next_norm)

    def project(self, plan: Plan, attention: Attention) -> list[torch.Tensor]:
        """Return queries, keys and values before RoPE, each `[capacity, heads, head_dim]`."""
        dimensions, rows = self._shape, self.rows
        head_counts = (dimensions.num_heads, dimensions.num_kv_heads, dimensions.num_kv_heads)
        widths = [num_heads * dimensions.head_dim for num_heads in head_counts]
        if len(attention.projections) == 3:
            qkv = self._scratch(*widths)
            self._linear(
                plan, self.hidden_states, list(zip(attention.projections, qkv, strict=True))
            )
        else:
            fused, *qkv = self._scratch(sum(widths), *widths)
            self._linear(plan, self.hidden_states, [(attention.projections[0], fused)])
            if attention.interleaved:
                parts = fused.unflatten(1, (dimensions.num_heads, 3, -1)).unbind(2)
            else:
                parts = fused.split(widths, dim=1)
            for part, out in zip(parts, qkv, strict=True):
                elementwise(plan, part, rows, out.view(part.shape))
        for qk_norm, x in zip(attention.norms, qkv, strict=False):
            norm(plan, x, rows, qk_norm, x)
        return [x.unflatten(1, (-1, dimensions.head_dim)) for x in qkv]

    def finish_layer(self, plan: Plan, layer: Layer, next_norm: Norm | None) -> None:
        """Add the ops from `attn_output` to the `hidden_states` of the next layer or the head."""
        rows, delta = self.rows, self.delta
        self._linear(plan, self.attn_output, [(layer.attention.output, delta)])
        self._join(plan, layer.after_attention)
        if layer.parallel:
            self.read(plan, layer.before_mlp)
            elementwise(
                plan, delta, rows, self.residual, scale=layer.residual_factor, accumulate=True
            )
        else:
            self.add(plan, layer.residual_factor, layer.before_mlp)
        if isinstance(layer.mlp, MoE):
            self._mixture(plan, layer.mlp)
        else:
            self._mlp(plan, layer.mlp)
        self._join(plan, layer.after_mlp)
        self.add(plan, layer.residual_factor, next_norm)

    def _mlp(self, plan: Plan, mlp: Mlp) -> None:
        first_weight, *other_weights = mlp.inputs
        rows, intermediate_size = self.rows, mlp.down.shape[1]
        uses_lora = not self._updates.keys().isdisjoint(mlp.inputs)
        if first_weight.shape[0] == intermediate_size and not uses_lora:
            [intermediate] = self._scratch(intermediate_size)
            up = other_weights[0] if other_weights else None
            linear(
                plan,
                self.hidden_states,
                rows,
                [(first_weight, intermediate)],
                activation=mlp.activation,
                up=up,
            )
        else:
            *outputs, intermediate = self._scratch(
                *(weight.shape[0] for weight in mlp.inputs), intermediate_size
            )
            self._linear(plan, self.hidden_states, list(zip(mlp.inputs, outputs, strict=True)))
            gate, *up_outputs = (
                part for out in outputs for part in out.split(intermediate_size, dim=1)
            )
            multiplier = up_outputs[0] if up_outputs else None
            elementwise(
                plan, gate, rows, intermediate, activation=mlp.activation, multiplier=multiplier
            )
        self._linear(plan, intermediate, [(mlp.down, self.delta)])

    def _mixture(self, plan: Plan, moe: MoE) -> None:
        num_experts = moe.router.shape[0]
        [logits] = self._scratch(num_experts)
        routing = ExpertRouting(self.rows, num_experts, moe.top_k)
        self._linear(plan, self.hidden_states, [(moe.router, logits)])
        route_tokens(plan, logits, routing, moe.normalize)
        experts(plan, self.hidden_states, moe.experts, routing, self.delta)
