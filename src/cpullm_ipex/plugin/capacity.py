"""Size an engine's KV cache, context length and token budget from its options and free memory."""

import dataclasses
from typing import Any

from ..engine.runner import ModelDimensions
from ..engine.scheduling.scheduler import SchedulerConfig
from ..ops.hardware import host
from ..options import CapacityOptions
from .model_config import get_context_length
from .quantization import get_stored_bytes

DEFAULT_KV_BYTES = 4 << 30  # kept small, because cached prefixes fill all available blocks
SMALL_MODEL_BYTES = 512 << 20  # smaller models get half the token budget, so half-size buffers


def get_max_model_len(model: Any, capacity: CapacityOptions) -> int:
    supported_length, requested_length = get_context_length(model.config), capacity.max_model_len
    if requested_length is not None and not 2 <= requested_length <= supported_length:
        raise ValueError(
            f"max_model_len must be from 2 to {supported_length}, not {requested_length}"
        )
    return requested_length or supported_length


def build_scheduler_config(
    model: Any, dimensions: ModelDimensions, capacity: CapacityOptions, local_rank_count: int = 1
) -> SchedulerConfig:
    """Fit the KV cache in this rank's share of the free memory."""
    max_model_len = get_max_model_len(model, capacity)
    free_bytes = host.get_available_memory() // local_rank_count
    if (requested_bytes := capacity.kv_cache_memory_bytes) and requested_bytes > free_bytes:
        raise MemoryError(
            f"kv_cache_memory_bytes is {requested_bytes >> 20} MiB, "
            f"but only {free_bytes >> 20} MiB are free"
        )
    max_bytes = requested_bytes or int(free_bytes * (capacity.memory_fraction or 0.5))
    is_explicit = requested_bytes or capacity.memory_fraction
    kv_bytes = max_bytes if is_explicit else min(max_bytes, DEFAULT_KV_BYTES)
    config = dimensions.build_scheduler_config(max_model_len, kv_bytes, capacity.max_num_seqs)
    if capacity.max_model_len and config.max_model_len < max_model_len:
        config = dimensions.build_scheduler_config(max_model_len, max_bytes, capacity.max_num_seqs)
        if config.max_model_len < max_model_len:
            raise MemoryError(
                f"max_model_len={max_model_len} exceeds the KV cache capacity of "
                f"{config.max_model_len} tokens; lower max_model_len or raise kv_cache_memory_bytes"
            )
    is_small = sum(map(get_stored_bytes, model.parameters())) < SMALL_MODEL_BYTES
    default_token_budget = config.max_num_batched_tokens // (2 if is_small else 1)
    token_budget = capacity.max_num_batched_tokens or default_token_budget
    return dataclasses.replace(
        config, max_num_batched_tokens=max(token_budget, capacity.max_num_seqs)
    )
