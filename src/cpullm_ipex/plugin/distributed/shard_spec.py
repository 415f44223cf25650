"""Compute the slice of each parameter that one rank holds."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

from ...ops.gemm.quantized import QuantizedWeight
from ...ops.quantization.slicing import slice_columns, slice_rows
from ..checkpoints.assemble import LazyFloatTensor
from ..lowering.architectures import get_architecture_spec
from ..model_config import get_model_dimensions
from ..modules import matchers


def split_range(size: int, rank_count: int, alignment: int = 1) -> list[range]:
    """Split `range(size)` into `rank_count` ranges, as evenly as multiples of `alignment` allow."""
    unit_count = -(-size // alignment)
    boundaries = [
        min(size, unit_count * rank // rank_count * alignment) for rank in range(rank_count + 1)
    ]
    return [range(boundaries[rank], boundaries[rank + 1]) for rank in range(rank_count)]


def split_dimension(size: int, rank_count: int) -> list[range]:
    """Split a dimension on the group boundaries of all quantized formats, if that is even."""
    if size < rank_count:
        raise ValueError(f"a dimension of size {size} cannot be split over {rank_count} ranks")
    even_alignments = (
        alignment for alignment in (256, 128) if size % (alignment * rank_count) == 0
    )
    return split_range(
        size, rank_count, next(even_alignments, 32 if size >= 32 * rank_count else 1)
    )


def split_heads(num_heads: int, num_kv_heads: int, rank_count: int) -> list[tuple[range, range]]:
    """Return each rank's query heads and KV heads. Too few KV heads are replicated."""
    if rank_count > num_heads:
        raise ValueError(f"{num_heads} attention heads cannot be split over {rank_count} ranks")
    queries_per_kv = num_heads // num_kv_heads
    if rank_count <= num_kv_heads:
        return [
            (_scale_range(local_range, queries_per_kv), local_range)
            for local_range in split_range(num_kv_heads, rank_count)
        ]
    return [
        (_scale_range(local_range, 1, head * queries_per_kv), range(head, head + 1))
        for head, ranks in enumerate(split_range(rank_count, num_kv_heads))
        for local_range in split_range(queries_per_kv, len(ranks))
    ]


def _scale_range(index_range: range, factor: int, offset: int = 0) -> range:
    return range(index_range.start * factor + offset, index_range.stop * factor + offset)


class Shard:
    """The slices of one rank.

    A block's input projections are column-parallel (split by output features), and its output
    projections are row-parallel (split by input features).
    """

    def __init__(
        self,
        model: Any,
        pipeline_rank: int,
        pipeline_parallel_size: int,
        tensor_parallel_rank: int,
        tensor_parallel_size: int,
    ) -> None:
        """Compute the slices from `model`, which is on the meta device."""
        self._architecture = get_architecture_spec(model)
        full_dimensions = get_model_dimensions(model, model.dtype)
        if pipeline_parallel_size > full_dimensions.num_layers:
            raise ValueError(
                f"{full_dimensions.num_layers} layers cannot be split "
                f"over {pipeline_parallel_size} stages"
            )
        self._tensor_parallel_rank = tensor_parallel_rank
        self._tensor_parallel_size = tensor_parallel_size
        self._full_dimensions = full_dimensions
        self.layers = split_range(full_dimensions.num_layers, pipeline_parallel_size)[pipeline_rank]
        self.vocab_ranges = split_dimension(full_dimensions.vocab_size, tensor_parallel_size)
        head_ranges = split_heads(
            full_dimensions.num_heads, full_dimensions.num_kv_heads, tensor_parallel_size
        )
        self._heads, self._kv_heads = head_ranges[tensor_parallel_rank]
        self.dimensions = replace(
            full_dimensions,
            num_layers=len(self.layers),
            num_heads=len(self._heads),
            num_kv_heads=len(self._kv_heads),
        )
        self._slices: dict[torch.Tensor, tuple[int, Sequence[range]]] = {}
        self._row_parallel_biases: set[torch.Tensor] = set()  # added once per all-reduce

        layers = model.get_submodule(self._architecture.layers)
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        other_layers = [layer for index, layer in enumerate(layers) if index not in self.layers]
        unused = {p for module in (*other_layers, embedding, head) for p in module.parameters()}
        unused -= set(embedding.parameters()) if pipeline_rank == 0 else set()
        unused -= set(head.parameters()) if pipeline_rank == pipeline_parallel_size - 1 else set()
        self._unused_parameters = unused
        if tensor_parallel_size > 1:
            for module in (embedding, head):
                self._shard_outputs(module, [self.vocab_ranges[tensor_parallel_rank]])
            for index in self.layers:
                self._shard_attention(layers[index].get_submodule(self._architecture.attention))
                self._shard_mlp(layers[index])

    def _compute_local_range(self, size: int) -> range:
        return split_dimension(size, self._tensor_parallel_size)[self._tensor_parallel_rank]

    def _shard_outputs(self, module: Any, index_ranges: Sequence[range]) -> None:
        self._slices[module.weight] = int(type(module) is Conv1D), index_ranges
        if getattr(module, "bias", None) is not None:
            self._slices[module.bias] = 0, index_ranges

    def _shard_inputs(self, module: Any, index_range: range) -> None:
        self._slices[module.weight] = int(type(module) is not Conv1D), [index_range]
        self._row_parallel_biases.add(module.bias)

    def _shard_attention(self, module: Any) -> None:
        architecture, full_dimensions = self._architecture, self._full_dimensions
        head_dim = full_dimensions.head_dim
        if any(len(getattr(module, name).weight) != head_dim for name in architecture.head_norms):
            raise ValueError(
                "tensor parallelism does not support query normalization across heads; "
                "use pipeline parallelism"
            )
        query_range = _scale_range(self._heads, head_dim)
        key_range = _scale_range(self._kv_heads, head_dim)
        projections = [getattr(module, name) for name in architecture.projections]
        if len(projections) == 3:
            for projection, index_range in zip(
                projections, (query_range, key_range, key_range), strict=True
            ):
                self._shard_outputs(projection, [index_range])
        elif architecture.interleaved:
            self._shard_outputs(projections[0], [_scale_range(query_range, 3)])
        else:
            starts = (
                full_dimensions.num_heads * head_dim,
                (full_dimensions.num_heads + full_dimensions.num_kv_heads) * head_dim,
            )
            self._shard_outputs(
                projections[0],
                [query_range, *(_scale_range(key_range, 1, offset) for offset in starts)],
            )
        self._shard_inputs(getattr(module, architecture.output), query_range)
        if hasattr(module, "sinks"):
            self._slices[module.sinks] = 0, [self._heads]

    def _shard_mlp(self, layer: Any) -> None:
        architecture = self._architecture
        if architecture.moe and (experts := dict(layer.named_modules()).get(architecture.moe[1])):
            self._shard_experts(experts)
            return
        *input_projections, down = map(layer.get_submodule, architecture.mlp)
        intermediate_size = down.weight.shape[type(down) is not Conv1D]
        local_range = self._compute_local_range(intermediate_size)
        for module in input_projections:
            out_features = module.weight.shape[type(module) is Conv1D]
            self._shard_outputs(
                module,
                [
                    _scale_range(local_range, 1, offset)
                    for offset in range(0, out_features, intermediate_size)
                ],
            )
        self._shard_inputs(down, local_range)

    def _shard_experts(self, module: Any) -> None:
        if not (experts_spec := matchers.match_experts(module)):
            raise ValueError(f"{type(module).__name__} is not a supported experts module")
        output_dim, input_dim = (2, 1) if experts_spec.transposed else (1, 2)
        intermediate_size = module.down_proj.shape[input_dim]
        local_range = self._compute_local_range(intermediate_size)
        index_ranges = (
            [local_range, _scale_range(local_range, 1, intermediate_size)]
            if isinstance(experts_spec.activation, str)
            else [_scale_range(local_range, 2)]
        )
        self._slices[module.gate_up_proj] = output_dim, index_ranges
        self._slices[module.down_proj] = input_dim, [local_range]
        if hasattr(module, "down_proj_bias"):
            self._slices[module.gate_up_proj_bias] = 1, index_ranges
            self._row_parallel_biases.add(module.down_proj_bias)

    def has_parameter(self, parameter: torch.Tensor) -> bool:
        return parameter not in self._unused_parameters

    def slice_parameter(
        self, parameter: torch.Tensor, source: LazyFloatTensor | QuantizedWeight
    ) -> LazyFloatTensor | QuantizedWeight:
        if self._tensor_parallel_rank and parameter in self._row_parallel_biases:
            return LazyFloatTensor(source.shape, torch.zeros(source.shape).__getitem__)
        if parameter not in self._slices:
            return source
        dim, index_ranges = self._slices[parameter]
        index = torch.cat(
            [torch.arange(index_range.start, index_range.stop) for index_range in index_ranges]
        )
        if isinstance(source, QuantizedWeight):
            if dim == parameter.ndim - 1:
                return slice_columns(source, index_ranges[0])
            rows = torch.arange(source.shape[0]).view(parameter.shape[:-1])  # by expert, if any
            return slice_rows(source, rows[..., index].flatten())
        if dim:
            sliced = source.read_rows(slice(None)).index_select(dim, index)
        else:
            sliced = torch.cat(
                [
                    source.read_rows(slice(index_range.start, index_range.stop))
                    for index_range in index_ranges
                ]
            )
        return LazyFloatTensor(tuple(sliced.shape), sliced.__getitem__)
