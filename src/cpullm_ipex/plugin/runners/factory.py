"""Build an engine on the fastest supported runner, for a model whose weights will not change."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ...engine.engine import Engine
from ...engine.runner import ModelRunner
from ...options import CapacityOptions
from ..capacity import build_scheduler_config, get_max_model_len
from ..fallback import UnsupportedError, logger
from ..lowering.lora import Adapter
from ..model_config import get_longrope_threshold
from ..state import PatchState, get_patch_state
from .packed import PackedModelRunner
from .sequential import SequentialModelRunner

DEFAULT_CAPACITY = CapacityOptions()


def _require_patch_state(model: Any) -> PatchState:
    if state := get_patch_state(model):
        return state
    raise ValueError("the model is not patched")


def build_runner(
    model: Any, capacity: CapacityOptions = DEFAULT_CAPACITY, adapters: Sequence[Adapter] = ()
) -> ModelRunner:
    state = _require_patch_state(model)
    max_model_len = get_max_model_len(model, capacity)
    try:
        return _build_paged_runner(model, state, capacity, adapters)
    except UnsupportedError as reason:
        if adapters:
            raise ValueError(f"adapters cannot be served: {reason}") from None
        if state.int8_kv_cache or state.draft_model:
            raise ValueError(
                f"kv_cache_dtype and a draft model need the paged cache: {reason}"
            ) from None
        logger.warning("Running one sequence at a time, with no prefix cache: %s.", reason)
    max_model_len = min(max_model_len, get_longrope_threshold(model.config) or max_model_len)
    return SequentialModelRunner(model, max_model_len, capacity.max_num_seqs)


def _build_paged_runner(
    model: Any, state: PatchState, capacity: CapacityOptions, adapters: Sequence[Adapter]
) -> ModelRunner:
    try:
        dimensions = state.get_dimensions(model)
    except (AttributeError, TypeError, ValueError) as error:
        raise UnsupportedError("the model's config does not describe attention heads") from error
    scheduler_config = build_scheduler_config(model, dimensions, capacity)
    try:
        return state.build_program(model, scheduler_config, adapters)
    except UnsupportedError:
        if adapters:
            raise
    # The model's rotary embedding would select every row's frequencies from the longest sequence.
    if dimensions.original_max_position_embeddings:
        scheduler_config = dataclasses.replace(
            scheduler_config,
            max_model_len=min(
                scheduler_config.max_model_len, dimensions.original_max_position_embeddings
            ),
        )
    try:
        return PackedModelRunner(model, dimensions, scheduler_config)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        raise UnsupportedError(f"the model cannot run packed batches: {error}") from error


def build_engine(
    model: Any, capacity: CapacityOptions = DEFAULT_CAPACITY, adapters: Sequence[Adapter] = ()
) -> Engine:
    runner = build_runner(model, capacity, adapters)
    draft_proposer = (
        _require_patch_state(model).build_draft_proposer(runner)
        if runner.supports_prefix_caching
        else None
    )
    return Engine(
        runner, runner.supports_prefix_caching and capacity.enable_prefix_caching, draft_proposer
    )
