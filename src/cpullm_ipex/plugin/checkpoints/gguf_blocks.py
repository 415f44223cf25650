"""Decode GGUF's block types into quantized values and scales.

Each decoder takes a uint8 tensor of shape `[rows, blocks, block_bytes]`.
"""

from collections.abc import Callable

import torch

from ...ops.gemm.weight_layout import QuantizedValues, WeightLayout

F16, I8 = torch.float16, torch.int8


def _view_as_float16(blocks: torch.Tensor) -> torch.Tensor:
    return blocks.contiguous().view(F16)


def _unpack_bit_planes(blocks: torch.Tensor, group_bytes: int, bits: int) -> torch.Tensor:
    """Unpack fields of `bits` bits from groups of `group_bytes` bytes.

    The lowest bits of a group hold its first `group_bytes` values, the next bits the next ones.
    """
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8)[:, None]
    return (
        (blocks.unflatten(-1, (-1, 1, group_bytes)) >> shifts & (1 << bits) - 1).flatten(1).view(I8)
    )


def _decode_q8_0(blocks: torch.Tensor) -> QuantizedValues:
    return QuantizedValues(
        blocks[..., 2:].flatten(1).view(I8), _view_as_float16(blocks[..., :2]).flatten(1)
    )


def _decode_q4_0(blocks: torch.Tensor) -> QuantizedValues:
    return QuantizedValues(
        _unpack_bit_planes(blocks[..., 2:], 16, 4), _view_as_float16(blocks[..., :2]).flatten(1)
    )


def _decode_q4_1(blocks: torch.Tensor) -> QuantizedValues:
    scales, minimums = _view_as_float16(blocks[..., :4]).unbind(-1)
    return QuantizedValues(_unpack_bit_planes(blocks[..., -16:], 16, 4), scales, -minimums)


def _decode_q5_0(blocks: torch.Tensor) -> QuantizedValues:
    values = (
        _unpack_bit_planes(blocks[..., 6:], 16, 4) | _unpack_bit_planes(blocks[..., 2:6], 1, 1) << 4
    )
    return QuantizedValues(values - 16, _view_as_float16(blocks[..., :2]).flatten(1))


def _decode_q5_1(blocks: torch.Tensor) -> QuantizedValues:
    low_bits = _decode_q4_1(blocks)
    return low_bits._replace(
        values=low_bits.values | _unpack_bit_planes(blocks[..., 4:8], 1, 1) << 4
    )


def _decode_q4_k(blocks: torch.Tensor) -> QuantizedValues:
    # Eight 6-bit scales and eight 6-bit minimums. The top two bits of the last four of each are
    # stored in the top bits of the bytes of the first four.
    scales, minimums, shared_bytes = blocks[..., 4:16].chunk(3, dim=-1)
    scales = torch.cat([scales & 63, shared_bytes & 15 | scales >> 6 << 4], dim=-1)
    minimums = torch.cat([minimums & 63, shared_bytes >> 4 | minimums >> 6 << 4], dim=-1)
    values = _unpack_bit_planes(blocks[..., -128:], 32, 4)
    superblock_scales = _view_as_float16(blocks[..., :4]).float()
    return QuantizedValues(values, scales.flatten(1), minimums.flatten(1), superblock_scales)


def _decode_q5_k(blocks: torch.Tensor) -> QuantizedValues:
    low_bits = _decode_q4_k(blocks)
    return low_bits._replace(
        values=low_bits.values | _unpack_bit_planes(blocks[..., 16:48], 32, 1) << 4
    )


def _decode_q6_k(blocks: torch.Tensor) -> QuantizedValues:
    values = (
        _unpack_bit_planes(blocks[..., :128], 64, 4)
        | _unpack_bit_planes(blocks[..., 128:192], 32, 2) << 4
    )
    superblock_scales = _view_as_float16(blocks[..., 208:]).float().expand(-1, -1, 2)
    return QuantizedValues(
        values - 32, blocks[..., 192:208].flatten(1).view(I8), None, superblock_scales
    )


# 5-bit and 6-bit values are widened to int8. llama.cpp uses the `_1` and `5_0` types in otherwise
# K-quantized files, wherever in_features is not a multiple of 256.
BLOCK_TYPES: dict[str, tuple[WeightLayout, Callable[[torch.Tensor], QuantizedValues]]] = {
    "Q8_0": (WeightLayout(8, 32, F16), _decode_q8_0),
    "Q4_0": (WeightLayout(4, 32, F16), _decode_q4_0),
    "Q4_1": (WeightLayout(4, 32, F16, F16), _decode_q4_1),
    "Q5_0": (WeightLayout(8, 32, F16), _decode_q5_0),
    "Q5_1": (WeightLayout(8, 32, F16, F16), _decode_q5_1),
    "Q4_K": (WeightLayout(4, 32, I8, I8), _decode_q4_k),
    "Q5_K": (WeightLayout(8, 32, I8, I8), _decode_q5_k),
    "Q6_K": (WeightLayout(8, 16, I8), _decode_q6_k),
}
