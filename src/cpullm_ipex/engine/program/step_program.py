"""The step program: a decoder as a flat list of fused ops, with no Python between them."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ...attention.kv_cache import write_cache
from ...attention.metadata import AttentionMetadata
from ...attention.paged import paged_attention
from ...ops import numa
from ...ops.dispatch.backends import BackendTable
from ...ops.gather import Indices, gather
from ...ops.gemm.dense import DenseWeight
from ...ops.gemm.linear import linear
from ...ops.rowwise.elementwise import elementwise
from ...ops.rowwise.rope import rope
from ...ops.runtime.plan import Plan, allocate_float32
from ..runner import ModelInput, PagedModelRunner
from ..scheduling.scheduler import SchedulerConfig
from .decoder import Decoder
from .layer_builder import AllReduce, LayerBuilder
from .rotary_cache import RotaryCache


class _LayerBuilders(NamedTuple):
    backbone: LayerBuilder  # all rows
    logits: LayerBuilder  # the rows in logits_indices


class StepProgram(PagedModelRunner):
    """Runs a step as a backbone plan followed by a logits plan.

    The backbone plan computes every token up to the last layer's attention. The logits plan
    computes the rest, only for the rows in `logits_indices`.

    A pipeline stage without the embedding reads its input from `residual`, and one without the head
    leaves its output there.
    """

    def __init__(
        self,
        decoder: Decoder,
        config: SchedulerConfig,
        backends: BackendTable,
        all_reduce: AllReduce | None = None,
    ) -> None:
        super().__init__(decoder.shape, config, decoder.weight_bytes, decoder.expert_bytes)
        self.decoder, self._backends, self._all_reduce = decoder, backends, all_reduce
        self.attention_metadata = AttentionMetadata(
            max_tokens=config.max_num_batched_tokens,
            max_chunks=config.max_num_seqs,
            num_blocks=config.num_blocks,
            max_model_len=config.max_model_len,
            queries_per_kv=self.dimensions.num_heads // self.dimensions.num_kv_heads,
        )
        num_embeddings = (
            decoder.embedding.shape[0] if decoder.embedding else decoder.shape.vocab_size
        )
        self._token_ids = Indices("token id", config.max_num_batched_tokens, num_embeddings)
        self._remote_rows: list[int] = []  # rows whose embeddings another rank holds
        self._positions = Indices("position", config.max_num_batched_tokens, config.max_model_len)
        self._logits_indices = Indices("row", config.max_num_seqs, config.max_num_batched_tokens)
        row_counts = (self._token_ids.row_count, self._logits_indices.row_count)
        self._builders = {  # keyed by whether any row uses a LoRA adapter
            uses_lora: _LayerBuilders(
                *(
                    LayerBuilder(row_count, decoder, all_reduce, uses_lora)
                    for row_count in row_counts
                )
            )
            for uses_lora in {False, bool(decoder.adapters)}
        }
        self.residual = self._builders[False].backbone.residual
        self._logits = allocate_float32(
            config.max_num_seqs, decoder.head.shape[0] if decoder.head else 0
        )
        self._logits_array = self._logits.numpy()
        cos_sin_functions = {layer.attention.angles for layer in decoder.layers}
        self._rotary_caches = {
            compute_cos_sin: RotaryCache(
                compute_cos_sin, config, self.dimensions.original_max_position_embeddings
            )
            for compute_cos_sin in cos_sin_functions
            if compute_cos_sin
        }
        self._plans: dict[tuple[Callable[[Plan, _LayerBuilders], None], str, str, bool], Plan] = {}
        # Build plans now, so that errors surface here instead of in the first step.
        self._get_plan(self._build_backbone_plan, row_count=1, uses_lora=False)
        if decoder.head:
            self._get_plan(self._build_logits_plan, row_count=1, uses_lora=False)

    def run(self, model_input: ModelInput) -> NDArray[np.float32]:
        positions, decoder = model_input.positions, self.decoder
        if len(positions) != len(model_input.token_ids):
            raise ValueError(
                f"the chunks cover {len(positions)} positions, "
                f"but token_ids has {len(model_input.token_ids)} tokens"
            )
        if vocabulary := decoder.vocabulary:
            self._remote_rows = [
                row
                for row, token_id in enumerate(model_input.token_ids)
                if token_id not in vocabulary
            ]
            self._token_ids.set_indices(
                [
                    token_id - vocabulary.start if token_id in vocabulary else 0
                    for token_id in model_input.token_ids
                ]
            )
        else:
            self._token_ids.set_indices(model_input.token_ids)
        if decoder.positions:
            self._positions.set_indices(positions)
        self._logits_indices.set_indices(model_input.logits_indices)
        self.attention_metadata.set_chunks(model_input.chunks)
        for rotary_cache in self._rotary_caches.values():
            rotary_cache.set_positions(model_input, positions)
        if uses_lora := any(
            options.adapter is not None for options in model_input.sequence_options
        ):
            adapters = [options.adapter for options in model_input.row_options]
            self._builders[True].backbone.adapters.set_adapters(adapters)
            self._builders[True].logits.adapters.set_adapters(
                [adapters[row] for row in model_input.logits_indices]
            )
        self._get_plan(self._build_backbone_plan, len(positions), uses_lora).run()
        if model_input.logits_indices and decoder.head:
            self._get_plan(
                self._build_logits_plan, len(model_input.logits_indices), uses_lora
            ).run()
        return self._logits_array[: len(model_input.logits_indices)]

    def clone_with_new_cache(self) -> "StepProgram":
        """Return a program with the same weights and its own KV cache and buffers."""
        return StepProgram(self.decoder, self.scheduler_config, self._backends, self._all_reduce)

    def bind_to_numa_nodes(self, nodes: list[int]) -> None:
        if nodes:
            self.cache.enable_first_touch_placement()
            numa.move_weights_to_nodes(self.decoder.matrices, self.decoder.expert_stacks, nodes)

    @property
    def num_torch_calls(self) -> int:
        """The number of ops that run in torch, between parallel regions, in the cached plans."""
        return sum(plan.num_torch_calls for plan in self._plans.values())

    def _get_plan(
        self, build_plan: Callable[[Plan, _LayerBuilders], None], row_count: int, uses_lora: bool
    ) -> Plan:
        table = self._backends.select_for_rows(
            row_count, min(row_count, len(self.attention_metadata.chunks))
        )
        key = (build_plan, table["linear"], table["attention"], uses_lora)
        if (plan := self._plans.get(key)) is None:
            build_plan(plan := Plan(table), self._builders[uses_lora])
            self._plans[key] = plan
        return plan

    def _add_embedding(self, plan: Plan, builder: LayerBuilder) -> None:
        decoder, row_count, residual = self.decoder, builder.rows, builder.residual
        if decoder.embedding:
            gather(plan, decoder.embedding, self._token_ids, residual)
            if self._all_reduce:
                plan.add_torch_call(
                    lambda: residual.index_fill_(0, torch.tensor(self._remote_rows).long(), 0)
                )
                self._all_reduce(plan, residual, row_count)
            if decoder.embedding_factor != 1:
                elementwise(plan, residual, row_count, residual, scale=decoder.embedding_factor)
        if decoder.positions:
            gather(plan, decoder.positions, self._positions, builder.delta)
            builder.add(plan, 1.0, decoder.layers[0].before_attention)
        else:
            builder.read(plan, decoder.layers[0].before_attention)

    def _build_backbone_plan(self, plan: Plan, builders: _LayerBuilders) -> None:
        builder, layers = builders.backbone, self.decoder.layers
        self._add_embedding(plan, builder)
        for index, (layer, cache) in enumerate(zip(layers, self.cache.layers, strict=True)):
            attention = layer.attention
            query, key, value = builder.project(plan, attention)
            if attention.angles:
                rope(
                    plan, [query, key], builder.rows, self._rotary_caches[attention.angles].cos_sin
                )
            write_cache(plan, key, value, cache, self.attention_metadata)
            paged_attention(
                plan,
                query,
                cache,
                self.attention_metadata,
                attention.scoring,
                builder.attn_output.view_as(query),
            )
            if index + 1 < len(layers):
                builder.finish_layer(plan, layer, layers[index + 1].before_attention)
            elif not self.decoder.head:
                builder.finish_layer(plan, layer, None)

    def _build_logits_plan(self, plan: Plan, builders: _LayerBuilders) -> None:
        decoder, builder, logits = self.decoder, builders.logits, self._logits
        assert decoder.head
        gather(
            plan, DenseWeight(builders.backbone.residual), self._logits_indices, builder.residual
        )
        gather(
            plan,
            DenseWeight(builders.backbone.attn_output),
            self._logits_indices,
            builder.attn_output,
        )
        builder.finish_layer(plan, decoder.layers[-1], decoder.final_norm)
        linear(plan, builder.hidden_states, builder.rows, [(decoder.head, logits)])
        scale, softcap = decoder.logit_factor, decoder.logit_softcap
        if scale != 1 or softcap:
            elementwise(plan, logits, builder.rows, logits, scale=scale, softcap=softcap)
