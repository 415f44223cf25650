"""Read dimensions and limits from a model's config and modules."""

from typing import Any

import torch

from ..engine.runner import ModelDimensions
from .fallback import UnsupportedError

DEFAULT_CONTEXT_LENGTH = 8192  # for a config with no limit, such as a recurrent model's


def get_vocab_size(model: Any) -> int:
    """Return the number of token ids that both the embedding and the LM head cover."""
    embeddings = (model.get_input_embeddings(), model.get_output_embeddings())
    return min(len(embedding.weight) for embedding in embeddings if embedding is not None)


def get_model_dimensions(model: Any, kv_dtype: torch.dtype) -> ModelDimensions:
    config = model.config.get_text_config(decoder=True)
    num_heads = config.num_attention_heads
    return ModelDimensions(
        vocab_size=get_vocab_size(model),
        num_layers=config.num_hidden_layers,
        num_heads=num_heads,
        num_kv_heads=getattr(config, "num_key_value_heads", None) or num_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // num_heads,
        kv_dtype=kv_dtype,
        original_max_position_embeddings=get_longrope_threshold(config),
    )


def get_longrope_threshold(config: Any) -> int | None:
    """Return the sequence length above which longrope uses `long_factor`, or None."""
    rope_parameters = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return (
        rope_parameters["original_max_position_embeddings"]
        if rope_parameters.get("rope_type") == "longrope"
        else None
    )


def get_context_length(config: Any) -> int:
    """Return the maximum length at which cached keys do not depend on earlier sequence lengths."""
    # Only Phi-3 recomputes its KV cache when longrope switches frequencies.
    if (threshold := get_longrope_threshold(config)) and config.model_type != "phi3":
        return threshold
    config = config.get_text_config(decoder=True)
    max_positions = getattr(config, "max_position_embeddings", None) or 0
    return max_positions if max_positions > 0 else DEFAULT_CONTEXT_LENGTH


def get_sliding_window(config: Any, layer_index: int) -> int | None:
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer_index] not in ("full_attention", "sliding_attention"):
        raise UnsupportedError(
            f"layer {layer_index} is {layer_types[layer_index]}, which the paged cache cannot hold"
        )
    is_sliding = not layer_types or layer_types[layer_index] == "sliding_attention"
    return getattr(config, "sliding_window", None) if is_sliding else None
