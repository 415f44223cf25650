"""Load a model, and build the worker for its task and rank."""

import functools

from ...engine.kv_prefault import KVCachePrefaulter
from ...engine.runner import PagedModelRunner
from ...ops import numa
from ...options import EngineOptions, RankInfo
from ...plugin.checkpoints import memory_estimate
from ...plugin.description import describe, describe_engine
from ...plugin.distributed import loader
from ...plugin.loading import load
from ...plugin.lowering.lora import read_adapter
from ...plugin.runners import pooling
from ...plugin.runners.factory import build_engine
from ..processing.tokenizer import load_tokenizer
from .base import Worker
from .generation import GenerationWorker
from .pooling import PoolingWorker
from .secondary_rank import SecondaryRankWorker


def build_worker(options: EngineOptions, rank_info: RankInfo, owns_process: bool) -> Worker:
    thread_nodes = numa.bind_threads(rank_info) if owns_process else []
    load_options = options.hub_options | options.load_options
    get_tokenizer = functools.partial(load_tokenizer, options)
    config = memory_estimate.read_config(options.model, options.hub_options)
    is_pooling = pooling.is_pooling_model(options, config)
    for feature, is_requested in (
        ("an embedding or rerank model", is_pooling),
        ("adapters", options.adapters),
    ):
        if is_requested and options.world_size > 1:
            raise ValueError(f"{feature} cannot be used with tensor or pipeline parallelism")
    if is_pooling and options.adapters:
        raise ValueError("an embedding or rerank model cannot be used with --lora-modules")
    memory_estimate.check_model_fits(
        options, config, rank_info.local_world_size / options.world_size
    )

    if is_pooling:
        runner = pooling.PoolingModelRunner(options, config)
        return PoolingWorker(runner, str(describe(runner.model)))
    if options.world_size > 1:
        rank_model = loader.load_rank_model(options, rank_info)
        rank_model.program.bind_to_numa_nodes(thread_nodes)
        if rank_model.engine is None:
            return SecondaryRankWorker(rank_model)
        engine, generation_config, description = (
            rank_model.engine,
            rank_model.generation_config,
            rank_model.description,
        )
    else:
        adapters = [
            read_adapter(name, path, options.hub_options) for name, path in options.adapters.items()
        ]
        model = load(options.model, **load_options)
        engine = build_engine(model, options.capacity, adapters)
        engine.runner.bind_to_numa_nodes(thread_nodes)
        generation_config = model.generation_config
        description = str(describe_engine(model, engine))
    # With NUMA nodes, first-touch placement needs the reading thread to fault each page in.
    prefaulter = None
    if isinstance(engine.runner, PagedModelRunner) and not thread_nodes:
        prefaulter = KVCachePrefaulter(engine.scheduler, engine.runner.cache)
    return GenerationWorker(engine, generation_config, description, get_tokenizer, prefaulter)
