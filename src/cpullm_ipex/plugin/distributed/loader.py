"""Load one rank's shard of a model and connect it to the other ranks."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from ...backend_table import get_backends
from ...distributed.group import RankGroup
from ...distributed.runner import DistributedModelRunner
from ...engine.engine import Engine
from ...engine.program.decoder import Decoder
from ...engine.program.step_program import StepProgram
from ...ops.hardware import host
from ...ops.runtime import thread_pool
from ...options import EngineOptions, RankInfo
from ..capacity import build_scheduler_config
from ..checkpoints.provenance import compute_combined_digest
from ..fallback import UnsupportedError, logger
from ..loading import load_draft, read_model
from ..lowering.decoder_builder import build_decoder
from ..lowering.verification import check_program
from ..modules.replacements import replace_layers
from ..quantization import get_stored_bytes
from ..state import PatchState
from .shard_spec import Shard


@dataclass(frozen=True)
class RankModel:
    program: StepProgram
    runner: DistributedModelRunner
    engine: Engine | None  # None except on rank 0
    generation_config: Any
    description: str


def load_shard(
    options: EngineOptions, pipeline_rank: int, tensor_parallel_rank: int
) -> tuple[Any, Decoder, list[range]]:
    """Load one rank's weights.

    Return the model, its decoder, and the vocabulary range of each tensor-parallel rank.
    """
    load_options = options.hub_options | options.load_options
    quantization = load_options.pop("quantization", None)
    backend = load_options.pop("backend", "auto")
    uses_int8_cache = load_options.pop("kv_cache_dtype", "auto") == "int8"
    load_options.pop("speculation", None)
    shards: list[Shard] = []

    def build_shard(meta_model: Any) -> Shard:
        shards.append(
            Shard(
                meta_model,
                pipeline_rank,
                options.pipeline_parallel_size,
                tensor_parallel_rank,
                options.tensor_parallel_size,
            )
        )
        return shards[-1]

    try:
        model = read_model(options.model, quantization, backend, load_options, build_shard)
        replace_layers(model, backend)
        check_program(model)
        shard = shards[-1]
        dimensions = replace(
            shard.dimensions, kv_dtype=torch.int8 if uses_int8_cache else model.dtype
        )
        decoder = build_decoder(model, dimensions, first_layer=shard.layers.start)
    except UnsupportedError as error:
        raise ValueError(f"only a step program can be split over ranks: {error}") from None
    if options.tensor_parallel_size > 1:
        decoder = replace(decoder, vocabulary=shard.vocab_ranges[tensor_parallel_rank])
    host.trim_heap()
    return model, decoder, shard.vocab_ranges


def check_same_checkpoint(group: RankGroup) -> None:
    digest = compute_combined_digest()
    minimum, negated_maximum = group.all_reduce_min([digest, -digest])
    if minimum != -negated_maximum:
        raise ValueError(
            "the ranks loaded different weight or config files; every host needs an identical copy"
        )


def load_rank_model(options: EngineOptions, rank_info: RankInfo) -> RankModel:
    group = RankGroup(rank_info, options.tensor_parallel_size, options.pipeline_parallel_size)
    load_options = options.load_options
    model, decoder, vocab_ranges = load_shard(
        options, group.pipeline_rank, group.tensor_parallel_rank
    )
    check_same_checkpoint(group)
    dimensions, backend = decoder.shape, load_options.get("backend", "auto")
    scheduler_config = build_scheduler_config(
        model, dimensions, options.capacity, rank_info.local_world_size
    )
    num_blocks, max_model_len, max_num_batched_tokens = group.all_reduce_min(
        [
            scheduler_config.num_blocks,
            scheduler_config.max_model_len,
            scheduler_config.max_num_batched_tokens,
        ]
    )
    scheduler_config = replace(
        scheduler_config,
        num_blocks=num_blocks,
        max_model_len=max_model_len,
        max_num_batched_tokens=max_num_batched_tokens,
    )
    all_reduce, all_reduce_description = group.build_all_reduce(
        max_num_batched_tokens * decoder.hidden_size
    )
    backends = get_backends(model.dtype, backend)
    program = StepProgram(decoder, scheduler_config, backends, all_reduce)
    runner, engine = DistributedModelRunner(program, group, vocab_ranges), None
    weight_bytes = sum(get_stored_bytes(p) for p in model.parameters() if not p.is_meta)
    logger.info("Rank %d holds %.0f MB of weights.", group.rank, weight_bytes / 1e6)
    if not group.rank:
        speculation = load_options.get("speculation", "auto")
        draft_model = load_draft(
            speculation, load_options.get("quantization"), backend, options.hub_options
        )
        state = PatchState(
            backend, dimensions.kv_dtype == torch.int8, speculation != "off", draft_model, None
        )
        engine = Engine(
            runner, options.capacity.enable_prefix_caching, state.build_draft_proposer(runner)
        )
    group.all_reduce_min([0])  # barrier: no step may wait on a rank that is still compiling
    lines = [
        f"{type(model).__name__} over {group.pipeline_parallel_size} stages "
        f"of {group.tensor_parallel_size} ranks",
        f"each rank   {thread_pool.get_thread_count()} threads",
        f"messages    {group.backend}",
        f"sums        {all_reduce_description}",
        f"ops         {', '.join(f'{op}: {name}' for op, name in backends.selected.items())}",
    ]
    return RankModel(program, runner, engine, model.generation_config, "\n  ".join(lines))
