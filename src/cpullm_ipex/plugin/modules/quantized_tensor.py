"""A tensor subclass that presents a quantized weight as a float tensor.

Modules keep their types and their weight tying, and code that reads `.weight` gets dequantized
values. The kernels read the integers; a torch op gets a temporary float copy.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from ...ops.gemm.quantized import QuantizedWeight
from ...ops.gemm.weight_layout import iter_row_chunks

aten = torch.ops.aten
READ_ONLY_MESSAGE = (
    "a quantized weight cannot be changed; call cpullm_ipex.unpatch(model) to get floats"
)


class QuantizedTensor(torch.Tensor):
    """`weights` has one row per output feature, per expert if `experts_shape` is not empty.

    A `transposed` tensor has the output features in its last dimension, as in GPT-2 and gpt-oss.
    """

    weights: QuantizedWeight
    transposed: bool

    @staticmethod
    def __new__(
        cls: Any,
        weights: QuantizedWeight,
        dtype: torch.dtype,
        experts_shape: Sequence[int] = (),
        transposed: bool = False,
    ) -> "QuantizedTensor":
        matrix_shape = weights.shape[0] // math.prod(experts_shape), weights.shape[1]
        shape = (*experts_shape, *(matrix_shape[::-1] if transposed else matrix_shape))
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=weights.data.device
        )
        tensor.weights, tensor.transposed = weights, transposed
        return tensor

    def __init__(self, *arguments: Any) -> None:
        pass

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"QuantizedTensor(int{self.weights.layout.bits}, {(*self.shape,)}, {self.dtype})"

    def __setitem__(self, index: Any, value: Any) -> None:
        # torch would write to a float copy, and lose the edit.
        raise RuntimeError(READ_ONLY_MESSAGE)

    def to_float(self) -> torch.Tensor:
        result = torch.empty(self.weights.shape, dtype=self.dtype, device="cpu")
        for rows in iter_row_chunks(*self.weights.shape):
            result[rows] = self.weights.dequantize_rows(rows)
        result = result.view(*self.shape[:-2], -1, result.shape[1])
        return result.mT.contiguous() if self.transposed else result

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs, tensor = kwargs or {}, args[0]
        arguments_by_name = (
            dict(zip((argument.name for argument in func._schema.arguments), args, strict=False))
            | kwargs
        )
        for argument in func._schema.arguments:
            if argument.alias_info and argument.alias_info.is_write:
                tree_map_only(cls, _reject_write, arguments_by_name.get(argument.name))
        if isinstance(tensor, cls):
            dtype = kwargs.get("dtype") or tensor.dtype
            stays_quantized = (
                dtype.is_floating_point and kwargs.get("device", tensor.device) == tensor.device
            )
            if stays_quantized and func in (
                aten.detach.default,
                aten.clone.default,
                aten._to_copy.default,
            ):
                return cls(tensor.weights, dtype, tensor.shape[:-2], tensor.transposed)
            if func is aten.embedding.default:
                token_ids = args[1].flatten()
                if token_ids.numel() and not 0 <= token_ids.min() <= token_ids.max() < len(tensor):
                    raise IndexError(f"token ids must be from 0 to {len(tensor) - 1}")
                return (
                    tensor.weights.dequantize_rows(token_ids.long())
                    .to(dtype)
                    .reshape(*args[1].shape, tensor.shape[1])
                )
        args, kwargs = tree_map_only(cls, cls.to_float, (args, kwargs))
        return func(*args, **kwargs)


def _reject_write(tensor: QuantizedTensor) -> None:
    raise RuntimeError(READ_ONLY_MESSAGE)
