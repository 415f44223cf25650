"""The architectures that run on the step program, with their module paths and variations."""

from dataclasses import dataclass, replace
from typing import Any

from ..fallback import UnsupportedError

ModulePath = str | None


@dataclass(frozen=True)
class ArchitectureSpec:
    # Relative to the model:
    embedding: str = "model.embed_tokens"
    positions: ModulePath = None
    rotary: ModulePath = "model.rotary_emb"
    layers: str = "model.layers"
    final_norm: str = "model.norm"
    # Relative to a layer. The norms are before and after attention, then before and after the MLP.
    norms: tuple[ModulePath, ModulePath, ModulePath, ModulePath] = (
        "input_layernorm",
        None,
        "post_attention_layernorm",
        None,
    )
    attention: str = "self_attn"
    mlp: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    activation: str = "mlp.act_fn"
    moe: tuple[str, str] | None = None  # the router and the experts, in MoE layers
    # Relative to the attention module:
    projections: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    head_norms: tuple[str, ...] = ()

    interleaved: bool = False  # the fused projection interleaves query, key and value per head
    uses_sliding_window: bool = False  # applies the config's `sliding_window`
    uses_softcap: bool = False  # applies `attn_logit_softcapping`
    rotary_per_layer_type: bool = False  # each layer type has a separate cos/sin table
    rotary_halves_equal: bool = True  # the two halves of a cos/sin table are equal


_SLIDING_WINDOW = ArchitectureSpec(uses_sliding_window=True)
_QWEN3 = replace(_SLIDING_WINDOW, head_norms=("q_norm", "k_norm"))
_POST_NORMS = ("post_attention_layernorm", "post_feedforward_layernorm")
_GEMMA_NORMS = ("input_layernorm", _POST_NORMS[0], "pre_feedforward_layernorm", _POST_NORMS[1])

ARCHITECTURES = {
    "LlamaForCausalLM": ArchitectureSpec(),
    "GraniteForCausalLM": ArchitectureSpec(),
    "MistralForCausalLM": _SLIDING_WINDOW,
    "Qwen2ForCausalLM": _SLIDING_WINDOW,
    "SmolLM3ForCausalLM": _SLIDING_WINDOW,
    "Qwen3ForCausalLM": _QWEN3,
    "Gemma2ForCausalLM": replace(_SLIDING_WINDOW, norms=_GEMMA_NORMS, uses_softcap=True),
    "Gemma3ForCausalLM": replace(_QWEN3, norms=_GEMMA_NORMS, rotary_per_layer_type=True),
    "Olmo2ForCausalLM": replace(
        _QWEN3, norms=(None, _POST_NORMS[0], None, _POST_NORMS[1]), uses_sliding_window=False
    ),
    "Phi3ForCausalLM": replace(
        _SLIDING_WINDOW,
        projections=("qkv_proj",),
        mlp=("mlp.gate_up_proj", "mlp.down_proj"),
        activation="mlp.activation_fn",
    ),
    "GPT2LMHeadModel": ArchitectureSpec(
        embedding="transformer.wte",
        positions="transformer.wpe",
        rotary=None,
        layers="transformer.h",
        final_norm="transformer.ln_f",
        norms=("ln_1", None, "ln_2", None),
        attention="attn",
        mlp=("mlp.c_fc", "mlp.c_proj"),
        activation="mlp.act",
        projections=("c_attn",),
        output="c_proj",
    ),
    "OPTForCausalLM": ArchitectureSpec(
        embedding="model.decoder.embed_tokens",
        positions="model.decoder.embed_positions",
        rotary=None,
        layers="model.decoder.layers",
        final_norm="model.decoder.final_layer_norm",
        norms=("self_attn_layer_norm", None, "final_layer_norm", None),
        mlp=("fc1", "fc2"),
        activation="activation_fn",
        output="out_proj",
    ),
    "GPTNeoXForCausalLM": ArchitectureSpec(
        embedding="gpt_neox.embed_in",
        rotary="gpt_neox.rotary_emb",
        layers="gpt_neox.layers",
        final_norm="gpt_neox.final_layer_norm",
        attention="attention",
        mlp=("mlp.dense_h_to_4h", "mlp.dense_4h_to_h"),
        activation="mlp.act",
        projections=("query_key_value",),
        output="dense",
        interleaved=True,
    ),
    "MixtralForCausalLM": replace(_SLIDING_WINDOW, moe=("mlp.gate", "mlp.experts")),
    "Qwen3MoeForCausalLM": replace(_QWEN3, moe=("mlp.gate", "mlp.experts")),
    "GraniteMoeForCausalLM": ArchitectureSpec(
        moe=("block_sparse_moe.router", "block_sparse_moe.experts")
    ),
    "GptOssForCausalLM": replace(
        _SLIDING_WINDOW, moe=("mlp.router", "mlp.experts"), rotary_halves_equal=False
    ),
}


def get_architecture_spec(model: Any) -> ArchitectureSpec:
    model_class = type(model)
    if model_class.__name__ not in ARCHITECTURES or not model_class.__module__.startswith(
        "transformers.models."
    ):
        raise UnsupportedError(f"{model_class.__name__} has no step program")
    return ARCHITECTURES[model_class.__name__]
