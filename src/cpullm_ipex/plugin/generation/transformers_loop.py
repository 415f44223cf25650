"""transformers' decoding loops, with the step program in place of the model's `forward`.

This path supports beam search, arbitrary logits processors and returned scores. The loop runs on a
shallow copy of the model, so that other threads are unaffected.
"""

import copy
from typing import Any

import torch
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutput

from ...attention.metadata import count_blocks
from ...engine.beam_cache import BeamCacheManager, TokenSequence
from ...engine.program.step_program import StepProgram
from ..fallback import UnsupportedError

LOOP_METHOD_NAMES = {
    "greedy_search": "_sample",
    "sample": "_sample",
    "beam_search": "_beam_search",
    "beam_sample": "_beam_search",
}


def run_transformers_loop(
    program: StepProgram,
    model: Any,
    input_ids: torch.Tensor,
    lengths: list[int],
    streamer: Any,
    loop_kwargs: dict[str, Any],
) -> Any:
    """Run the loop for the generation mode. `lengths` are the unpadded prompt lengths."""
    config, scheduler_config = loop_kwargs["generation_config"], program.scheduler_config
    if (method_name := LOOP_METHOD_NAMES.get(mode := config.get_generation_mode().value)) is None:
        raise UnsupportedError(f"generation mode {mode} is not supported")
    if config.prefill_chunk_size:
        raise UnsupportedError("prefill_chunk_size is set")
    if streamer is not None and method_name != "_sample":
        raise UnsupportedError("beam search does not support a streamer")
    longrope_threshold = program.dimensions.original_max_position_embeddings
    max_model_len = min(
        scheduler_config.max_model_len, longrope_threshold or scheduler_config.max_model_len
    )
    if config.max_length > max_model_len:
        raise UnsupportedError(f"max_length exceeds the limit of {max_model_len} tokens")
    if len(lengths) * (count_blocks(config.max_length) + 1) > scheduler_config.num_blocks:
        raise UnsupportedError(
            f"the batch may exceed the KV cache's {scheduler_config.num_blocks} blocks"
        )

    cache_manager = BeamCacheManager(program)
    pad_lengths = [input_ids.shape[1] - length for length in lengths]
    sequences: list[TokenSequence] = []

    def forward(input_ids: torch.Tensor, **_: Any) -> CausalLMOutput:
        sequences[:] = (
            tuple(row[pad_length:])
            for row, pad_length in zip(input_ids.tolist(), pad_lengths, strict=True)
        )
        logits: Any = cache_manager.compute_logits(sequences)[:, None]
        return CausalLMOutput(logits=logits)

    def reorder_cache(cache: Cache, beam_indices: torch.Tensor) -> Cache:
        sequences[:] = [sequences[beam] for beam in beam_indices.tolist()]
        return cache

    proxy_model = copy.copy(model)
    vars(proxy_model).update(
        forward=forward,
        prepare_inputs_for_generation=lambda input_ids, **_: {"input_ids": input_ids},
        _reorder_cache=reorder_cache,
    )
    if streamer is not None:
        streamer.put(input_ids.cpu())
        loop_kwargs = loop_kwargs | {"streamer": streamer}
    result = getattr(proxy_model, method_name)(input_ids, **loop_kwargs)

    # The loop returns its cache object, which is still empty; fill it from the paged cache.
    for cache in result.values() if config.return_dict_in_generate else ():
        if isinstance(cache, Cache):
            for layer_index in range(program.dimensions.num_layers):
                keys, values = cache_manager.read_layer_cache(
                    layer_index, sequences, len(sequences[0]) + pad_lengths[0]
                )
                cache.update(keys.to(model.dtype), values.to(model.dtype), layer_index)
    return result
