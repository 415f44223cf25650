"""Translate GGUF metadata to transformers' configs, and reject keys that cannot be applied."""

import math
from typing import Any

import numpy as np

from .gguf_header import GgufError, GgufHeader
from .gguf_special_tokens import SpecialTokens

DENSE_MODEL_TYPES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
MOE_MODEL_TYPES = {"llama": "mixtral", "qwen3moe": "qwen3_moe", "granitemoe": "granitemoe"}
# Keys that do not affect the logits, or only describe tensors, which are validated separately.
INFORMATIONAL_KEYS = {
    *("vocab_size", "embedding_length_out", "pooling_type", "classifier.output_labels"),
    *("attention.layer_norm_epsilon", "attention.sliding_window_pattern"),
    *("rope.freq_base_swa", "rope.scaling.finetuned"),
    *("expert_used_count", "expert_group_used_count", "expert_feed_forward_length"),
    *("expert_shared_count", "expert_shared_feed_forward_length"),
}
# Features that are not implemented, with the values that disable them.
NEUTRAL_VALUES: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    "attention.clamp_kqv": (0,),
    "attention.max_alibi_bias": (0,),
    "attn_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "expert_gating_func": (1,),  # softmax
    "expert_group_count": (0, 1),
    "expert_weights_norm": (True,),
    "expert_weights_scale": (0, 1),
    "final_logit_softcapping": (0,),
    "hidden_activation": ("silu",),
    "logit_scale": (0, 1),
    "nextn_predict_layers": (0,),
    "residual_scale": (0, 1),
    "rope.scaling.alpha": (0,),
    "rope.scaling.yarn_log_multiplier": (0,),
}
SAMPLING_PREFIX = "general.sampling."
SAMPLING_PARAMETERS = {  # key -> (GenerationConfig attribute, maximum value)
    "temp": ("temperature", math.inf),
    "top_k": ("top_k", math.inf),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "penalty_repeat": ("repetition_penalty", math.inf),
}
# Keys outside the architecture's namespace that are rejected unless zero or empty.
UNSUPPORTED_FEATURES = {
    "general.sampling.mirostat": "Mirostat sampling",
    "general.sampling.sequence": "a custom sampler order",
    "general.sampling.xtc_probability": "XTC sampling",
    "prism.hadamard.version": "the Hadamard weight transform",
    "tokenizer.ggml.suppress_tokens": "token suppression",
}
_REQUIRED: Any = object()


class _Hyperparameters:
    """The `<architecture>.*` keys. Records which were read, so that none is ignored."""

    def __init__(self, header: GgufHeader) -> None:
        self._header, self.architecture = header, header.get_required("general.architecture")
        prefix = f"{self.architecture}."
        self._unread_keys = {
            key.removeprefix(prefix) for key in header.metadata if key.startswith(prefix)
        }

    def get_value(self, key: str, default: Any = _REQUIRED) -> Any:
        self._unread_keys.discard(key)
        full_key = f"{self.architecture}.{key}"
        if default is not _REQUIRED and full_key not in self._header.metadata:
            return default
        value = self._header.get_required(full_key)
        if not isinstance(value, list):
            return value
        if len(set(value)) != 1:
            raise self.build_value_error(key, "all layers must have the same value")
        return value[0]

    def check_value(self, key: str, *supported_values: Any) -> None:
        """Reject `key` if it is present and differs from all `supported_values`."""
        value = self.get_value(key, supported_values[0])
        if value not in supported_values and not (
            isinstance(value, float)  # stored as float32
            and any(math.isclose(value, supported, rel_tol=1e-6) for supported in supported_values)
        ):
            raise self.build_value_error(key, f"expected {' or '.join(map(str, supported_values))}")

    def check_unread_keys(self) -> None:
        for key in sorted(self._unread_keys - INFORMATIONAL_KEYS):
            if key not in NEUTRAL_VALUES:
                raise self.build_value_error(key, "the key is not implemented")
            self.check_value(key, *NEUTRAL_VALUES[key])

    def build_value_error(self, key: str, reason: str) -> GgufError:
        return self._header.build_value_error(f"{self.architecture}.{key}", reason)


def build_model_options(header: GgufHeader) -> dict[str, Any]:
    """Return the keywords of `AutoConfig.for_model` that the metadata determines."""
    for key, feature in UNSUPPORTED_FEATURES.items():
        if header.metadata.get(key):
            raise header.build_value_error(key, f"{feature} is not implemented")
    parameters, special_tokens = _Hyperparameters(header), SpecialTokens(header)
    hidden_size = parameters.get_value("embedding_length")
    head_count = parameters.get_value("attention.head_count")
    head_dim = parameters.get_value("attention.key_length", hidden_size // head_count)
    context_length = parameters.get_value("context_length")
    parameters.check_value("attention.value_length", head_dim)
    parameters.check_value("rope.dimension_count", head_dim)
    if 0 < parameters.get_value("attention.sliding_window", 0) < context_length:
        reason = f"expected 0 or at least the context length of {context_length}"
        raise parameters.build_value_error("attention.sliding_window", reason)
    options = {
        **_build_architecture_options(parameters, head_dim),
        "hidden_size": hidden_size,
        "intermediate_size": parameters.get_value("feed_forward_length"),
        "num_hidden_layers": parameters.get_value("block_count"),
        "num_attention_heads": head_count,
        "num_key_value_heads": parameters.get_value("attention.head_count_kv", head_count),
        "head_dim": head_dim,
        "max_position_embeddings": context_length,
        "rms_norm_eps": parameters.get_value("attention.layer_norm_rms_epsilon"),
        "rope_parameters": _build_rope_parameters(parameters, context_length),
        "bos_token_id": special_tokens.get_token_id("bos"),
        "eos_token_id": special_tokens.get_stop_token_ids() or None,
    }
    parameters.check_unread_keys()
    return options


def _build_architecture_options(parameters: _Hyperparameters, head_dim: int) -> dict[str, Any]:
    architecture, default_scale = parameters.architecture, head_dim**-0.5
    if architecture != "granitemoe":
        parameters.check_value("attention.scale", 0, default_scale)
    if architecture in DENSE_MODEL_TYPES and not parameters.get_value("expert_count", 0):
        return {"model_type": DENSE_MODEL_TYPES[architecture]}
    if architecture not in MOE_MODEL_TYPES:
        reason = f"architectures with experts are {', '.join(MOE_MODEL_TYPES)}"
        raise parameters.build_value_error("expert_count", reason)
    options = {
        "model_type": MOE_MODEL_TYPES[architecture],
        "num_local_experts": parameters.get_value("expert_count"),
        "num_experts_per_tok": parameters.get_value("expert_used_count"),
    }
    if architecture == "qwen3moe":
        intermediate_size = parameters.get_value("expert_feed_forward_length")
        options |= {"moe_intermediate_size": intermediate_size, "norm_topk_prob": True}
    if architecture == "granitemoe":
        parameters.check_value("rope.scaling.finetuned", True)  # for Granite, False disables RoPE
        options |= {  # 0 means unset
            "attention_multiplier": parameters.get_value("attention.scale", 0) or default_scale,
            "embedding_multiplier": parameters.get_value("embedding_scale", 0) or 1.0,
            "residual_multiplier": parameters.get_value("residual_scale", 0) or 1.0,
            "logits_scaling": parameters.get_value("logit_scale"),
        }
    return options


def _build_rope_parameters(parameters: _Hyperparameters, context_length: int) -> dict[str, Any]:
    parameters.check_value("rope.scaling.type", "linear", "yarn", "none")
    scaling_type = parameters.get_value("rope.scaling.type", "linear")
    factor = parameters.get_value(
        "rope.scaling.factor", parameters.get_value("rope.scale_linear", 0)
    )
    factor = factor if factor and scaling_type != "none" else 1.0
    original_length = parameters.get_value("rope.scaling.original_context_length", 0)
    beta_fast = parameters.get_value("rope.scaling.yarn_beta_fast", 32.0)
    beta_slow = parameters.get_value("rope.scaling.yarn_beta_slow", 1.0)
    # The weight of YaRN's correction to linear interpolation. -1 selects it by scaling type.
    parameters.check_value("rope.scaling.yarn_ext_factor", -1, 0, 1)
    extrapolation_factor = parameters.get_value("rope.scaling.yarn_ext_factor", -1)
    uses_yarn = scaling_type == "yarn" if extrapolation_factor < 0 else extrapolation_factor > 0

    rope_parameters = {
        "rope_type": "default",
        "rope_theta": parameters.get_value("rope.freq_base", 10000.0),
    }
    if not uses_yarn:
        parameters.check_value("rope.scaling.attn_factor", 1)
        parameters.check_value("rope.scaling.yarn_attn_factor", 1)
        return (
            rope_parameters
            if factor == 1
            else rope_parameters | {"rope_type": "linear", "factor": factor}
        )
    magnitude = 1 + 0.1 * math.log(max(factor, 1))
    # llama.cpp overwrites this key with `magnitude`, while converters store transformers'
    # `attention_factor` in it. Any other value is therefore ambiguous.
    parameters.check_value("rope.scaling.yarn_attn_factor", 1, magnitude)
    return rope_parameters | {
        "rope_type": "yarn",
        "factor": factor,
        "original_max_position_embeddings": original_length or context_length,
        "attention_factor": magnitude * parameters.get_value("rope.scaling.attn_factor", 1.0),
        "beta_fast": beta_fast,
        "beta_slow": beta_slow,
    }


def build_sampling_options(header: GgufHeader) -> dict[str, Any]:
    """Return the `GenerationConfig` attributes that `general.sampling.*` sets."""
    options: dict[str, Any] = {}
    for key, (attribute, maximum) in SAMPLING_PARAMETERS.items():
        if (value := header.metadata.get(SAMPLING_PREFIX + key)) is None:
            continue
        if not math.isfinite(value) or (key == "penalty_repeat" and value <= 0):
            raise header.build_value_error(SAMPLING_PREFIX + key, "it is out of range")
        value = min(max(value, 0), maximum)  # llama.cpp treats values past a bound as the bound
        # The shortest decimal of the float32 value: 0.6, not 0.6000000238.
        options[attribute] = int(value) if key == "top_k" else float(str(np.float32(value)))
    window_key = SAMPLING_PREFIX + "penalty_last_n"
    if (window := header.metadata.get(window_key, -1)) == 0:
        options.pop("repetition_penalty", None)
    elif window > 0 and options.get("repetition_penalty", 1) != 1:
        raise header.build_value_error(window_key, "expected -1 (the whole context) or 0")
    if options.keys() - {"repetition_penalty"}:
        options["do_sample"] = options.get("temperature") != 0
    return options
