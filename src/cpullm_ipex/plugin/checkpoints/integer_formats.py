"""Convert GPTQ, AWQ and compressed-tensors weights.

All three define a weight as `scale * (value - zero_point)`, per group of input features.
"""

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch

from ...ops.gemm.quantized import QuantizedWeight
from ...ops.gemm.weight_layout import QuantizedValues, WeightLayout
from .assemble import CheckpointError

TensorGetter = Callable[[str], Any]  # returns a module's tensor by name suffix, or None
Converter = Callable[[TensorGetter, tuple[int, ...]], QuantizedWeight | None]
AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # the nibble that holds each of eight outputs


def _check_supported(description: str, value: Any, supported_values: Collection[Any]) -> None:
    if value not in supported_values:
        supported = ", ".join(str(option) for option in supported_values if option is not None)
        raise CheckpointError(
            f"{description} {value} is not supported (supported: {supported or 'none'})"
        )


def build_converter(config: dict[str, Any]) -> Converter:
    method = config.get("quant_method")
    _check_supported("the quantization method", method, ("gptq", "awq", "compressed-tensors"))
    if method == "compressed-tensors":
        for key in ("transform_config", "sparsity_config"):
            if config.get(key) and config[key].get("format") != "dense":
                raise CheckpointError(f"compressed-tensors with a {key} is not supported")
        schemes = [
            group["weights"] for group in config["config_groups"].values() if group.get("weights")
        ]
        for scheme in schemes:
            _check_supported("the weight type", scheme["type"], ("int",))
            _check_supported("a bit width of", scheme["num_bits"], (4, 8))
            _check_supported("the strategy", scheme["strategy"], ("group", "channel", "tensor"))
        return functools.partial(_convert_compressed_tensors, schemes)

    _check_supported("a bit width of", config.get("bits"), (4, 8) if method == "gptq" else (4,))
    _check_supported("the rotation", config.get("rotation"), (None,))
    group_sizes = {config.get("group_size") or -1}
    if method == "awq":
        _check_supported("the AWQ version", str(config.get("version", "gemm")).lower(), ("gemm",))
        return functools.partial(_convert_awq, group_sizes)
    checkpoint_format = config.get("checkpoint_format") or config.get("format") or "gptq"
    _check_supported("the GPTQ format", checkpoint_format, ("gptq", "gptq_v2"))
    needs_g_idx = (
        bool(config.get("desc_act")) and not config.get("static_groups") and -1 not in group_sizes
    )
    return functools.partial(_convert_gptq, group_sizes, checkpoint_format == "gptq", needs_g_idx)


def _unpack_int32(packed: torch.Tensor, bits: int, value_count: int) -> torch.Tensor:
    """Return the first `value_count` unsigned fields of each int32 row, lowest bits first."""
    if (
        packed.dtype != torch.int32
        or bits not in (4, 8)
        or packed.shape[1] != -(-value_count * bits // 32)
    ):
        raise CheckpointError(
            f"a {packed.dtype} tensor of shape {tuple(packed.shape)} does not pack "
            f"{value_count} 4-bit or 8-bit values per row"
        )
    packed_bytes = packed.contiguous().view(torch.uint8)
    if bits == 8:
        return packed_bytes[:, :value_count]
    return torch.stack([packed_bytes & 15, packed_bytes >> 4], dim=-1).flatten(1)[:, :value_count]


def _get_required_tensor(get_tensor: TensorGetter, name: str) -> torch.Tensor:
    if (tensor := get_tensor(name)) is None:
        raise CheckpointError(f"the module has no {name}")
    return tensor


def _convert_gptq(
    group_sizes: set[int],
    has_zero_offset: bool,
    needs_g_idx: bool,
    get_tensor: TensorGetter,
    shape: tuple[int, ...],
) -> QuantizedWeight | None:
    if (packed := get_tensor("qweight")) is None:
        return None
    (out_features, in_features), zero_points = shape, _get_required_tensor(get_tensor, "qzeros")
    bits = 32 * len(packed) // in_features
    if has_zero_offset:
        # GPTQ v1 subtracts 1 from each field of the packed int32, so a zero point of 0 borrows
        # from the next field. Add it back before unpacking.
        zero_points = zero_points + (0x11111111 if bits == 4 else 0x01010101)
    values = _unpack_int32(packed.T, bits, in_features)
    zero_points = _unpack_int32(zero_points, bits, out_features).T
    group_indices = (
        _get_required_tensor(get_tensor, "g_idx") if needs_g_idx else get_tensor("g_idx")
    )
    return _build_quantized_weight(
        values,
        bits,
        _get_required_tensor(get_tensor, "scales").T,
        zero_points,
        group_sizes,
        group_indices,
    )


def _convert_awq(
    group_sizes: set[int], get_tensor: TensorGetter, shape: tuple[int, ...]
) -> QuantizedWeight | None:
    if (packed := get_tensor("qweight")) is None:
        return None
    values, zero_points = (
        _unpack_int32(tensor, 4, shape[0]).unflatten(1, (-1, 8))[..., AWQ_ORDER].flatten(1).T
        for tensor in (packed, _get_required_tensor(get_tensor, "qzeros"))
    )
    return _build_quantized_weight(
        values, 4, _get_required_tensor(get_tensor, "scales").T, zero_points, group_sizes, None
    )


def _convert_compressed_tensors(
    schemes: list[dict[str, Any]], get_tensor: TensorGetter, shape: tuple[int, ...]
) -> QuantizedWeight | None:
    out_features, in_features = shape
    scales = get_tensor("weight_scale")
    zero_points = get_tensor("weight_zero_point")
    if (values := get_tensor("weight_packed")) is not None:
        bits = 32 * values.shape[1] // in_features
        values = _unpack_int32(values, bits, in_features)
    elif (
        scales is not None
        and (signed := _get_required_tensor(get_tensor, "weight")).dtype == torch.int8
    ):
        bits, values = 8, signed.view(torch.uint8) ^ 128
    else:
        return None
    scales = torch.atleast_2d(_get_required_tensor(get_tensor, "weight_scale")).expand(
        out_features, -1
    )
    candidates = [scheme for scheme in schemes if scheme["num_bits"] == bits] or schemes
    if not any(scheme.get("symmetric", True) for scheme in candidates):
        _get_required_tensor(get_tensor, "weight_zero_point")
    if all(scheme.get("actorder") in (True, "group", "dynamic") for scheme in candidates):
        _get_required_tensor(get_tensor, "weight_g_idx")
    if zero_points is not None and zero_points.dtype == torch.int32:
        zero_points = _unpack_int32(zero_points.T, bits, out_features).T
    elif zero_points is not None:
        zero_points = (zero_points.int() + (1 << bits - 1)).expand_as(scales)
    group_sizes = {scheme.get("group_size") or -1 for scheme in schemes}
    return _build_quantized_weight(
        values, bits, scales, zero_points, group_sizes, get_tensor("weight_g_idx")
    )


def _build_quantized_weight(
    values: torch.Tensor,
    bits: int,
    scales: torch.Tensor,
    zero_points: torch.Tensor | None,
    group_sizes: set[int],
    group_indices: torch.Tensor | None,
) -> QuantizedWeight:
    """Pack unsigned `values` of shape `[out_features, in_features]`.

    `scales` and the unsigned `zero_points` have shape `[out_features, group_count]`.
    """
    (out_features, in_features), group_count = values.shape, scales.shape[1]
    padded_in_features = in_features + -in_features % 32
    matching_sizes = [
        size
        for size in (*sorted(group_sizes), in_features // group_count)
        if size > 0 and -(-in_features // size) == group_count
    ]
    group_size = padded_in_features if group_count == 1 else next(iter(matching_sizes), 0)
    if not group_size or group_size % 32 or len(scales) != out_features:
        raise CheckpointError(
            f"scales of shape {tuple(scales.shape)} do not match a weight of shape "
            f"{(out_features, in_features)} with a group size that is a multiple of 32"
        )
    if zero_points is not None and zero_points.shape != scales.shape:
        raise CheckpointError(
            f"the zero points have shape {tuple(zero_points.shape)}, "
            f"but the scales have shape {tuple(scales.shape)}"
        )
    order = None
    if group_indices is not None and not group_indices.long().equal(
        sorted_indices := torch.arange(in_features) // group_size
    ):
        # Act-order: sort the columns, so that each group is contiguous.
        order = group_indices.argsort(stable=True)
        if not group_indices[order].long().equal(sorted_indices):
            raise CheckpointError(
                f"g_idx does not assign {group_size} input features to each group"
            )
    if zero_points is not None and (zero_points == 1 << bits - 1).all():
        zero_points = None
    layout_group_size = next(size for size in (128, 64, 32) if group_size % size == 0)
    layout = WeightLayout(
        bits, layout_group_size, scales.dtype, None if zero_points is None else torch.int8
    )
    scale_columns = torch.arange(layout.count_groups(in_features)) * layout_group_size // group_size

    def convert_to_int8(unsigned: torch.Tensor) -> torch.Tensor:
        return (unsigned.to(torch.uint8) ^ (128 if bits == 8 else 0)).view(torch.int8)

    def read_rows(rows: slice) -> QuantizedValues:
        return QuantizedValues(
            convert_to_int8(values[rows] if order is None else values[rows][:, order]),
            scales[rows][:, scale_columns],
            None if zero_points is None else convert_to_int8(zero_points[rows][:, scale_columns]),
        )

    return QuantizedWeight(
        layout.pack(out_features, in_features, read_rows),
        layout,
        (out_features, in_features),
        order,
    )
