"""Attention for depth "layers", registered with transformers' `AttentionInterface`."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import AttentionInterface

from ... import torch_op  # noqa: F401  (registers torch.ops.cpullm_ipex.paged_attention)
from ...attention.kv_cache import KVCache, LayerCache, write_cache
from ...attention.metadata import AttentionMetadata, Chunk, count_blocks
from ...attention.paged import AttentionParams, paged_attention
from ...backend_table import get_backends
from ...ops.dispatch.backends import BackendOption
from ...ops.gemm import bf16
from ...ops.runtime.plan import Plan, allocate_float32
from .replacements import can_use_kernels

ATTENTION_IMPLEMENTATION = "cpullm"
PAGED_ATTENTION_KWARG = (
    "cpullm_paged"  # `model.forward` passes this keyword to every attention call
)
MIN_PAGED_TOKENS = 16  # below this, writing the paged KV cache costs more than the kernel saves


class ConfigView:
    """A config proxy for a patched attention module, which overrides `_attn_implementation`.

    The original config is unchanged, so the model builds the same attention masks as before, and
    another model that shares the config is unaffected.
    """

    def __init__(self, config: Any, backend: BackendOption) -> None:
        vars(self).update(original_config=config, backend=backend)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # copy and pickle probe these before `original_config` is set
            raise AttributeError(name)
        value = getattr(self.original_config, name)
        return (
            ATTENTION_IMPLEMENTATION
            if name == "_attn_implementation" and value in ("sdpa", "eager")
            else value
        )

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.original_config, name, value)


def is_attention(module: nn.Module) -> bool:
    """Return whether the module selects its attention function by `_attn_implementation`."""
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    return "config" in vars(module) and bool(code and "ALL_ATTENTION_FUNCTIONS" in code.co_names)


def run_paged_attention(
    backend: BackendOption,
    cache: LayerCache,
    metadata: AttentionMetadata,
    attention_params: AttentionParams,
    *qkv: torch.Tensor,
) -> torch.Tensor:
    """Write keys and values to `cache`, and compute attention over it.

    The inputs are `[batch, heads, tokens, dim]` and the output is `[batch, tokens, heads, dim]`.
    """
    query, key, value = (x.transpose(1, 2).flatten(0, 1).float().contiguous() for x in qkv)
    plan = Plan(get_backends(qkv[0].dtype, backend).select_for_rows(len(query)))
    write_cache(plan, key, value, cache, metadata)
    paged_attention(
        plan, query, cache, metadata, attention_params, out := allocate_float32(*query.shape)
    )
    plan.run()
    return out.to(qkv[0].dtype).unflatten(0, (len(qkv[0]), -1))


def _get_original_function(module: Any) -> Callable[..., Any]:
    if module.config.original_config._attn_implementation == "sdpa":
        return AttentionInterface()["sdpa"]
    return sys.modules[inspect.unwrap(type(module).forward).__module__].eager_attention_forward


def attention_forward(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: torch.Tensor | None,
    *args: Any,
    **kwargs: Any,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Run causal prefill on the paged kernel, and any other call on the original function."""
    if paged_function := kwargs.get(PAGED_ATTENTION_KWARG):
        return paged_function(module, query, key, value, kwargs), None
    original_function, config_view = _get_original_function(module), module.config
    is_sdpa = config_view.original_config._attn_implementation == "sdpa"
    unsupported_names = ("position_bias", "softcap", "s_aux")
    has_unsupported_arguments = (
        args
        or kwargs.get("dropout")
        or any(kwargs.get(name) is not None for name in unsupported_names)
    )
    if has_unsupported_arguments or not is_sdpa or not can_use_kernels(query, key, value):
        return original_function(module, query, key, value, attention_mask, *args, **kwargs)

    (num_sequences, num_heads, num_tokens, head_dim), num_kv_heads = query.shape, key.shape[1]
    backends = get_backends(query.dtype, config_view.backend).selected
    is_causal = kwargs.get("is_causal")
    if (
        (getattr(module, "is_causal", True) if is_causal is None else is_causal)
        and attention_mask is None
        and backends["attention"] != "torch"
        and num_tokens >= MIN_PAGED_TOKENS
        and key.shape == value.shape == (num_sequences, num_kv_heads, num_tokens, head_dim)
    ):
        blocks_per_sequence = count_blocks(num_tokens)
        metadata = AttentionMetadata(
            num_sequences * num_tokens,
            num_sequences,
            num_sequences * blocks_per_sequence,
            num_tokens,
            num_heads // num_kv_heads,
        )
        metadata.set_chunks(
            [
                Chunk(0, num_tokens, range(i * blocks_per_sequence, (i + 1) * blocks_per_sequence))
                for i in range(num_sequences)
            ]
        )
        cache = KVCache(
            num_sequences * blocks_per_sequence, 1, num_kv_heads, head_dim, query.dtype
        ).layers[0]
        attention_params = AttentionParams(
            head_dim**-0.5 if kwargs.get("scaling") is None else kwargs["scaling"]
        )
        return run_paged_attention(
            config_view.backend, cache, metadata, attention_params, query, key, value
        ), None
    if backends["linear_many_rows"] in ("torch", *bf16.FORMATS):  # fastest in the model's dtype
        return original_function(module, query, key, value, attention_mask, **kwargs)
    if attention_mask is not None and attention_mask.is_floating_point():
        attention_mask = attention_mask.float()
    out, _ = original_function(
        module, query.float(), key.float(), value.float(), attention_mask, **kwargs
    )
    return out.to(query.dtype), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, attention_forward)
