"""The description of a model that a step program is built from. It shares the model's tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import torch

from ...attention.paged import AttentionParams
from ...ops.gemm.linear import LinearWeight
from ...ops.lora import LoRAWeights
from ...ops.moe.experts import ExpertWeights
from ...ops.rowwise.norm import Norm
from ..runner import ModelDimensions

# Maps a position count n to the cosines and sines of each position, with shape [n, 2, pairs].
CosSinFunction = Callable[[int], torch.Tensor]


@dataclass(frozen=True)
class Attention:
    projections: Sequence[LinearWeight]  # query, key and value; or one fused QKV projection
    interleaved: bool  # whether the fused projection's outputs are interleaved by head
    # Empty, or the query and key norms. A norm's size determines whether it spans one head or all.
    norms: Sequence[Norm]
    angles: CosSinFunction | None
    scoring: AttentionParams
    output: LinearWeight


@dataclass(frozen=True)
class Mlp:
    inputs: Sequence[LinearWeight]  # gate and up; or one fused gate-up; or up alone, if ungated
    activation: str
    down: LinearWeight


@dataclass(frozen=True)
class MoE:
    router: LinearWeight
    top_k: int
    normalize: bool
    experts: ExpertWeights

    @property
    def weight_bytes(self) -> int:
        """The bytes of expert weights that one token reads."""
        total_bytes = self.experts.gate_up.data.nbytes + self.experts.down.data.nbytes
        return self.top_k * total_bytes // self.experts.dimensions[0]


@dataclass(frozen=True)
class Layer:
    before_attention: Norm | None
    attention: Attention
    after_attention: Norm | None
    before_mlp: Norm | None
    mlp: Mlp | MoE
    after_mlp: Norm | None
    residual_factor: float  # scales each block's output before the residual add
    parallel: bool  # whether the MLP reads the layer's input instead of the attention output


@dataclass(frozen=True)
class Decoder:
    """A whole model, or one rank's shard of its layers, heads, MLP columns and vocabulary."""

    shape: ModelDimensions
    embedding: LinearWeight | None
    embedding_factor: float
    positions: LinearWeight | None  # learned position embeddings
    layers: Sequence[Layer]
    final_norm: Norm | None
    head: LinearWeight | None
    logit_factor: float
    logit_softcap: float | None
    vocabulary: range | None = None  # token ids in this shard's embedding and head; None for all
    updates: Mapping[LinearWeight, LoRAWeights] = field(default_factory=dict)
    adapters: Sequence[range] = ()  # each adapter's range of LoRA ranks in every entry of updates

    @property
    def hidden_size(self) -> int:
        return self.layers[0].attention.output.shape[0]

    @property
    def matrices(self) -> list[LinearWeight]:
        """The weight matrices that every step reads."""
        matrices = [self.head] if self.head else []
        for layer in self.layers:
            mlp = layer.mlp
            matrices += [*layer.attention.projections, layer.attention.output]
            matrices += [*mlp.inputs, mlp.down] if isinstance(mlp, Mlp) else [mlp.router]
        return matrices

    @property
    def expert_stacks(self) -> list[torch.Tensor]:
        moe_blocks = [layer.mlp for layer in self.layers if isinstance(layer.mlp, MoE)]
        return [
            stack.data for moe in moe_blocks for stack in (moe.experts.gate_up, moe.experts.down)
        ]

    @property
    def weight_bytes(self) -> int:
        return sum(weights.data.nbytes for weights in self.matrices) + self.expert_bytes

    @property
    def expert_bytes(self) -> int:
        return sum(layer.mlp.weight_bytes for layer in self.layers if isinstance(layer.mlp, MoE))
