"""The program for BERT-like encoders: bidirectional attention, in one parallel region."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from ...attention.kv_cache import KVCache, write_cache
from ...attention.metadata import AttentionMetadata, Chunk, count_blocks
from ...attention.paged import AttentionParams, paged_attention
from ...ops.dispatch.backends import BackendTable
from ...ops.gemm.linear import LinearWeight, linear
from ...ops.rowwise.elementwise import elementwise
from ...ops.rowwise.norm import Norm, norm
from ...ops.runtime.plan import Plan, allocate_float32

MAX_SEQUENCES = 64  # per call of `run`


@dataclass(frozen=True)
class EncoderLayer:
    """A post-norm layer: each block's output is added to its input, and the sum is normalized."""

    projections: Sequence[LinearWeight]  # query, key and value
    num_heads: int
    attention_params: AttentionParams
    output: LinearWeight
    after_attention: Norm
    up: LinearWeight
    activation: str
    down: LinearWeight
    after_mlp: Norm


class EncoderProgram:
    def __init__(
        self, layers: Sequence[EncoderLayer], capacity: int, backends: BackendTable
    ) -> None:
        self.capacity, self._layers, self._backends = capacity, layers, backends
        (intermediate_size, hidden_size), num_heads = layers[0].up.shape, layers[0].num_heads
        num_blocks = count_blocks(capacity) + MAX_SEQUENCES
        self._attention_metadata = AttentionMetadata(
            capacity, MAX_SEQUENCES, num_blocks, capacity, queries_per_kv=1
        )
        # Keys are not needed after their layer, so all layers reuse one cache.
        head_dim = hidden_size // num_heads
        self._cache = KVCache(num_blocks, 1, num_heads, head_dim, torch.float32).layers[0]
        self.hidden_states, self._delta, *self._qkv = allocate_float32(5, capacity, hidden_size)
        self._intermediate = allocate_float32(capacity, intermediate_size)
        self._plans: dict[str, Plan] = {}

    def run(self, lengths: Sequence[int], kv_lens: Sequence[int]) -> None:
        """Transform the sequences concatenated in `hidden_states`, in place.

        Sequence `i` has `lengths[i]` rows, of which those from `kv_lens[i]` on are padding.
        """
        chunks, first_block = [], 0
        for length in lengths:
            block_table = range(first_block, first_block + count_blocks(length))
            chunks.append(Chunk(0, length, block_table))
            first_block = block_table.stop
        self._attention_metadata.set_chunks(chunks, kv_lens)
        table = self._backends.select_for_rows(sum(lengths))
        if table["linear"] not in self._plans:
            self._plans[table["linear"]] = self._build_plan(Plan(table))
        self._plans[table["linear"]].run()

    def _build_plan(self, plan: Plan) -> Plan:
        row_count = self._attention_metadata.row_count
        hidden_states, delta = self.hidden_states, self._delta

        def add_and_normalize(post_norm: Norm) -> None:
            elementwise(plan, hidden_states, row_count, delta, accumulate=True)
            norm(plan, delta, row_count, post_norm, hidden_states)

        for layer in self._layers:
            linear(
                plan, hidden_states, row_count, list(zip(layer.projections, self._qkv, strict=True))
            )
            query, key, value = (x.unflatten(1, (layer.num_heads, -1)) for x in self._qkv)
            write_cache(plan, key, value, self._cache, self._attention_metadata)
            paged_attention(
                plan, query, self._cache, self._attention_metadata, layer.attention_params, key
            )
            linear(plan, key.flatten(1), row_count, [(layer.output, delta)])
            add_and_normalize(layer.after_attention)
            linear(
                plan,
                hidden_states,
                row_count,
                [(layer.up, self._intermediate)],
                activation=layer.activation,
            )
            linear(plan, self._intermediate, row_count, [(layer.down, delta)])
            add_and_normalize(layer.after_mlp)
        return plan
