"""Map model dimensions to the config attributes that store them, to build tiny configs."""

from collections.abc import Mapping
from typing import Any

# The other attribute names that transformers' configs use for each dimension.
DIMENSION_ALIASES = {
    "hidden_size": ("d_model", "n_embd", "word_embed_proj_dim", "embedding_size", "lru_width"),
    "intermediate_size": (
        "ffn_dim",
        "n_inner",
        "decoder_ffn_dim",
        "dff",
        "intermediate_size_mlp",
        "ffn_hidden_size",
    ),
    "moe_intermediate_size": ("shared_expert_intermediate_size", "shared_intermediate_size"),
    "num_attention_heads": ("decoder_attention_heads",),
    "head_dim": ("global_head_dim", "v_head_dim"),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "sliding_window": ("attention_chunk_size",),
    "vocab_size": ("vocab_size_per_layer_input",),
}


def get_size_attributes(
    config: Any, sizes: Mapping[str, int], include_unset: bool = False
) -> dict[str, int]:
    """Return `sizes` keyed by every attribute of `config` that stores each dimension.

    A dimension that `config` lacks is omitted. So is an attribute whose value is None, which
    usually means a disabled feature or a derived size, unless `include_unset` is true.
    """
    return {
        name: size
        for dimension, size in sizes.items()
        for name in (dimension, *DIMENSION_ALIASES.get(dimension, ()))
        if hasattr(config, name) and (include_unset or getattr(config, name) is not None)
    }
