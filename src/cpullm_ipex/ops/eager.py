"""The interface of backends that run ops as torch calls, and its PyTorch implementation.

Activations are float32. A subclass overrides the ops for which it has its own implementation.
"""

import math
from typing import Protocol

import torch
from torch.nn import functional

from .runtime.plan import FLOAT_DTYPES

QUERY_TILE_TOKENS = 128  # queries that attention scores at a time, to bound its memory


class LinearParameters(Protocol):
    @property
    def data(self) -> torch.Tensor: ...

    @property
    def bias(self) -> torch.Tensor | None: ...


class EagerBackend:
    """The PyTorch reference implementation of each op that an eager backend can replace."""

    weight_multiple = 1  # `gemm` requires out_features and in_features to be multiples of this
    weight_dtypes: tuple[torch.dtype, ...] = FLOAT_DTYPES  # callers convert others to float32

    def gemm(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        """Return `x @ weight.T` as float32."""
        return functional.linear(x.to(weight.dtype), weight).float()

    def fused_gated_gemm(
        self, x: torch.Tensor, gate: LinearParameters, up: LinearParameters, activation: str | None
    ) -> torch.Tensor | None:
        """Return `activation(gate(x)) * up(x)`, or None if the backend cannot fuse it."""
        return None

    def norm(
        self, x: torch.Tensor, weight: torch.Tensor, eps: float, centered: bool
    ) -> torch.Tensor:
        """Return the layer norm of `x` if `centered`, else its RMS norm, without a bias."""
        if centered:
            return functional.layer_norm(x, weight.shape, weight, eps=eps)
        return functional.rms_norm(x, weight.shape, weight, eps)

    def rope(self, x: torch.Tensor, cos_sin: torch.Tensor) -> None:
        """Rotate `x[rows, num_heads, head_dim]` in place by `cos_sin[rows, 2, pair_count]`."""
        cos, sin = cos_sin[:, None].unbind(2)
        x1, x2 = x[:, :, : 2 * cos_sin.shape[-1]].chunk(2, dim=-1)
        x1_sin = x1 * sin
        x1.mul_(cos).addcmul_(x2, sin, value=-1)
        torch.addcmul(x1_sin, x2, cos, out=x2)

    def attention(
        self,
        query: torch.Tensor,
        keys: torch.Tensor,
        values: torch.Tensor,
        *,
        start: int,
        kv_len: int,
        block_size: int,
        scale: float,
        window: int | None,
        softcap: float | None,
        sinks: torch.Tensor | None,
    ) -> torch.Tensor:
        """Return attention for one sequence's `query[tokens, num_heads, head_dim]`.

        The first query has position `start`. Attention is causal if `kv_len` is 0; otherwise every
        query attends to the first `kv_len` keys. `keys[num_kv_heads, head_dim, slots]` and
        `values[num_kv_heads, slots, head_dim]` are copies of whole blocks of `block_size` slots.
        They may be overwritten, and their unwritten slots may hold NaN.
        """
        num_kv_heads, head_dim, _ = keys.shape
        outputs = []
        for index, tile in enumerate(query.split(QUERY_TILE_TOKENS)):
            tile_start = start + index * QUERY_TILE_TOKENS
            stop = kv_len or tile_start + len(tile)
            grouped = tile.transpose(0, 1).reshape(num_kv_heads, -1, head_dim)
            # [num_heads, tokens, keys]
            scores = torch.bmm(grouped, keys[..., :stop]).view(-1, len(tile), stop)
            scores *= scale
            if softcap:
                scores = scores.div_(softcap).tanh_().mul_(softcap)
            if not kv_len and (len(tile) > 1 or window):
                distance = torch.arange(tile_start, stop)[:, None] - torch.arange(stop)
                mask = (distance < 0) | (distance >= min(window or stop, stop))
                scores.masked_fill_(mask, -math.inf)
            if sinks is not None:
                scores = functional.pad(scores, (0, 1))
                scores[..., -1] = sinks[:, None]
            weights = scores.softmax(-1)[..., :stop].reshape(num_kv_heads, -1, stop)
            output = torch.bmm(weights, values[:, :stop])
            outputs.append(output.view(-1, len(tile), head_dim).transpose(0, 1))
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)


class Float32Backend(EagerBackend):
    """Multiply in float32, which is faster on CPUs without 16-bit multiply instructions."""

    weight_dtypes = (torch.float32,)
