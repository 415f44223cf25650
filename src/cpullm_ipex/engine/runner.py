"""The interface between the engine and a model, at either depth of patching."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from ..attention.kv_cache import KVCache
from ..attention.metadata import BLOCK_SIZE, Chunk, count_blocks
from .scheduling.scheduler import SchedulerConfig


class SequenceOptions(NamedTuple):
    """Per-sequence settings that change how the model computes a chunk."""

    adapter: int | None = None
    uses_long_rope: bool = False  # the sequence is longer than original_max_position_embeddings


DEFAULT_OPTIONS = SequenceOptions()


@dataclass
class ModelInput:
    """A ragged batch: the chunks' concatenated tokens, and the rows that need logits."""

    token_ids: list[int]
    chunks: list[Chunk]
    logits_indices: list[int]
    # One per chunk. May be empty if all are DEFAULT_OPTIONS.
    sequence_options: list[SequenceOptions] = field(default_factory=list)

    def add_chunk(
        self,
        token_ids: Iterable[int],
        chunk: Chunk,
        num_logits: int,
        options: SequenceOptions = DEFAULT_OPTIONS,
    ) -> None:
        self.token_ids.extend(token_ids)
        self.chunks.append(chunk)
        self.logits_indices.extend(range(len(self.token_ids) - num_logits, len(self.token_ids)))
        self.sequence_options.append(options)

    @property
    def row_options(self) -> list[SequenceOptions]:
        pairs = zip(self.sequence_options, self.chunks, strict=True)
        return [options for options, chunk in pairs for _ in range(chunk.start, chunk.stop)]

    @property
    def positions(self) -> list[int]:
        return [position for chunk in self.chunks for position in range(chunk.start, chunk.stop)]


@dataclass(frozen=True)
class ModelDimensions:
    """The model sizes that the engine and the KV cache depend on."""

    vocab_size: int
    num_layers: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    kv_dtype: torch.dtype
    # Past this length longrope switches frequencies, which changes every token's keys.
    original_max_position_embeddings: int | None = None

    @property
    def kv_bytes_per_token(self) -> int:
        sizes = (self.num_layers, self.num_kv_heads, self.head_dim)
        return KVCache.compute_block_bytes(*sizes, self.kv_dtype) // BLOCK_SIZE

    def build_scheduler_config(
        self, max_model_len: int, kv_bytes: int, max_num_seqs: int = 64
    ) -> SchedulerConfig:
        """Fit as many blocks as can be used into `kv_bytes`, lowering `max_model_len` if needed."""
        block_bytes = self.kv_bytes_per_token * BLOCK_SIZE
        num_blocks = min(kv_bytes // block_bytes, max_num_seqs * count_blocks(max_model_len))
        if not num_blocks:
            raise MemoryError(
                f"the KV cache needs at least {block_bytes} bytes for one block, "
                f"but only {kv_bytes} bytes are available"
            )
        length = min(max_model_len, num_blocks * BLOCK_SIZE)
        return SchedulerConfig(num_blocks, BLOCK_SIZE, length, max_num_seqs=max_num_seqs)


class ModelRunner(ABC):
    supports_prefix_caching = True
    num_pipeline_stages = 1  # the maximum number of in-flight steps

    def __init__(
        self,
        dimensions: ModelDimensions,
        scheduler_config: SchedulerConfig,
        weight_bytes: int,
        expert_bytes: int = 0,
    ) -> None:
        self.dimensions, self.scheduler_config = dimensions, scheduler_config
        self.weight_bytes = weight_bytes  # bytes that a step with one row reads
        self.expert_bytes = expert_bytes  # the part of weight_bytes that each further row may add

    @abstractmethod
    def run(self, model_input: ModelInput) -> NDArray[np.float32]:
        """Write the KV cache and return logits of shape `[len(logits_indices), vocab_size]`.

        The array is valid until the next step.
        """

    def submit(self, model_input: ModelInput) -> Callable[[], NDArray[np.float32]]:
        """Start a step and return a function that waits for its logits. Steps finish in order."""
        logits = self.run(model_input)
        return lambda: logits

    def bind_to_numa_nodes(self, nodes: list[int]) -> None:  # noqa: B027
        """Move the weights that thread `i` reads to NUMA node `nodes[i]`."""

    def retain_sequences(self, first_blocks: Iterable[int]) -> None:  # noqa: B027
        """Drop any state held outside the KV cache, except for sequences in `first_blocks`."""


class PagedModelRunner(ModelRunner):
    """A runner that holds a paged KV cache in this process."""

    def __init__(
        self,
        dimensions: ModelDimensions,
        scheduler_config: SchedulerConfig,
        weight_bytes: int,
        expert_bytes: int = 0,
    ) -> None:
        super().__init__(dimensions, scheduler_config, weight_bytes, expert_bytes)
        self.cache = KVCache(
            scheduler_config.num_blocks,
            dimensions.num_layers,
            dimensions.num_kv_heads,
            dimensions.head_dim,
            dimensions.kv_dtype,
        )
