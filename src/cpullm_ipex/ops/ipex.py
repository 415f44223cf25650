"""The eager backend on IPEX's fused ops. The package is imported only when one of them runs."""

import functools
import importlib
from typing import Any, override

import torch

from ..package_conflicts import IPEX_PACKAGE
from .eager import EagerBackend, LinearParameters

TILE_SIZE = 32  # IPEX's GEMMs take weights in square tiles


@functools.cache
def get_ipex_ops() -> Any:
    importlib.import_module(IPEX_PACKAGE)
    return torch.ops.torch_ipex


def _tile_weight(weight: torch.Tensor) -> torch.Tensor:
    """Return a tiled float32 copy. Caching it would double memory and miss edits to `weight`."""
    tiles = weight.view(-1, TILE_SIZE, weight.shape[1] // TILE_SIZE, TILE_SIZE).permute(0, 2, 3, 1)
    return tiles.to(torch.float32, memory_format=torch.contiguous_format).contiguous()


def _convert_bias(bias: torch.Tensor | None) -> torch.Tensor:
    return torch.empty(0, dtype=torch.float32) if bias is None else bias.float()


class IpexBackend(EagerBackend):
    weight_multiple = TILE_SIZE

    @override
    def gemm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return get_ipex_ops().tpp_linear(x[None], _tile_weight(weight), len(weight))[0]

    @override
    def fused_gated_gemm(
        self, x: torch.Tensor, gate: LinearParameters, up: LinearParameters, activation: str | None
    ) -> torch.Tensor | None:
        if activation != "silu":
            return None
        return get_ipex_ops().tpp_fused_gate_up_proj(
            x[None],
            _tile_weight(gate.data),
            _convert_bias(gate.bias),
            _tile_weight(up.data),
            _convert_bias(up.bias),
            len(gate.data),
        )[0]

    @override
    def norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, centered: bool
    ) -> torch.Tensor:
        if centered:
            x = x - x.mean(-1, keepdim=True)
        return get_ipex_ops().rmsnorm(x, weight, eps)

    @override
    def rope(self, x: torch.Tensor, cos_sin: torch.Tensor) -> None:
        (row_count, num_heads, head_dim), pair_count = x.shape, cos_sin.shape[-1]
        sin_cos, positions = cos_sin.flip(1).flatten(1), torch.arange(row_count)[None]
        rotated = get_ipex_ops().rotary_position_embedding(
            x[None], sin_cos, positions, num_heads, head_dim, pair_count, 2 * pair_count
        )[0]
        x.copy_(rotated.view_as(x))

    @override
    def attention(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """Run IPEX's paged kernel, which is used only for causal attention without sinks."""
        if options["sinks"] is not None or options["kv_len"]:
            return super().attention(query, keys, values, **options)
        stop, window = options["start"] + len(query), options["window"]
        keys[..., stop:], values[:, stop:] = 0, 0  # an unwritten slot may hold a NaN
        # IPEX requires pages of `[tokens, head_dim]`, so the keys are transposed.
        key_pages, value_pages = (
            x.unflatten(1, (-1, options["block_size"])).transpose(0, 1).contiguous()
            for x in (keys.mT, values)
        )
        # IPEX's window excludes the query's own key, and -1 disables it.
        window_left, window_right = (window - 1, 0) if window and window < stop else (-1, -1)
        out = torch.empty_like(query)
        get_ipex_ops().flash_attn_varlen_func(
            out,
            query,
            key_pages,
            value_pages,
            torch.tensor([0, len(query)], dtype=torch.int32),  # cu_seqlens_q
            torch.tensor([0, stop], dtype=torch.int32),  # cu_seqlens_kv
            len(query),  # max_seqlen_q
            stop,  # max_seqlen_kv
            options["scale"],
            True,  # is_causal
            torch.arange(len(key_pages), dtype=torch.int32)[None],  # block_table
            None,  # alibi_slopes
            window_left,
            window_right,
            "auto",  # kv_cache_dtype
            1.0,  # k_scale
            1.0,  # v_scale
            options["softcap"] or -1.0,
        )
        return out
