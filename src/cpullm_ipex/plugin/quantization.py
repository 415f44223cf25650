"""Select the weights to quantize and their bit widths, and replace them in the model."""

import dataclasses
from collections import Counter, OrderedDict
from collections.abc import Callable
from operator import attrgetter
from typing import Any, NamedTuple

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers.pytorch_utils import Conv1D
from transformers.utils.logging import is_progress_bar_enabled

from ..backend_table import get_backends
from ..ops.dispatch.backends import BackendOption
from ..ops.gemm.quantized import QuantizedWeight
from ..ops.gemm.weight_layout import PANEL_SIZE
from ..ops.quantization.quantize import GROUP_SIZE, quantize
from .fallback import logger
from .modules.matchers import EXPERT_PARTS, match_experts
from .modules.quantized_tensor import QuantizedTensor
from .modules.replacements import copy_mmap_parameters, is_overridden

QUANTIZATION_BITS = {"int8": 8, "int4": 4}


class QuantizationSpec(NamedTuple):
    bits: int
    transposed: bool = False  # the output features are the last dimension


def select_quantization_specs(
    model: Any, quantization: str, linears_only: bool = False
) -> dict[str, QuantizationSpec]:
    """Return the spec of each parameter to quantize, by name.

    The token embedding and the LM head keep 8 bits, because 4 bits increase the error by half.
    `linears_only` is for file formats that cannot store quantized experts or `Conv1D`.
    """
    try:
        int8_modules = {model.get_input_embeddings(), model.get_output_embeddings()}
    except NotImplementedError:  # the model has no token embedding
        int8_modules = set()
    bits, specs = QUANTIZATION_BITS[quantization], {}
    for name, module in model.named_modules():
        if is_overridden(module) or "lora_" in name:
            continue
        if type(module) is nn.Linear or (
            module in int8_modules and isinstance(module, nn.Embedding)
        ):
            if getattr(module, "max_norm", None) is None:
                specs[f"{name}.weight"] = QuantizationSpec(8 if module in int8_modules else bits)
        elif linears_only:
            continue
        elif type(module) is Conv1D:
            specs[f"{name}.weight"] = QuantizationSpec(bits, transposed=True)
        elif _has_panel_aligned_experts(module) and (experts_spec := match_experts(module)):
            specs |= {
                f"{name}.{projection}": QuantizationSpec(bits, experts_spec.transposed)
                for projection in EXPERT_PARTS
            }
    # Routers and classifiers are small, and sensitive to quantization error.
    return {
        name: spec
        for name, spec in specs.items()
        if min(attrgetter(name)(model).shape[-2:]) >= GROUP_SIZE
    }


def _has_panel_aligned_experts(module: nn.Module) -> bool:
    """Return whether `module` has stacked experts that each start on a panel boundary."""
    down = module._parameters.get("down_proj")
    return down is not None and all(
        size >= GROUP_SIZE and not size % PANEL_SIZE for size in down.shape[1:]
    )


def quantize_parameter(
    read_rows: Callable[[slice], torch.Tensor],
    template: torch.Tensor,
    spec: QuantizationSpec,
    backend: BackendOption,
) -> nn.Parameter:
    """Quantize the tensor with the shape and dtype of `template` whose rows `read_rows` returns.

    Scales have the model's 16-bit dtype, because other tools load them in that dtype.
    """
    shape = template.shape
    if template.ndim > 2 or spec.transposed:
        matrix = read_rows(slice(None)).detach()
        matrix = (matrix.mT if spec.transposed else matrix).flatten(0, -2)
        read_rows, shape = matrix.__getitem__, matrix.shape
    scale_dtype = torch.float16 if template.dtype == torch.float16 else torch.bfloat16
    backends = get_backends(template.dtype, backend).selected
    weights = quantize(backends, read_rows, (shape[0], shape[1]), spec.bits, scale_dtype)
    return build_parameter(weights, template, spec.transposed)


def create_progress_bar(label: str, parameters: list[torch.Tensor]) -> Any:
    total, is_disabled = sum(p.numel() for p in parameters), not is_progress_bar_enabled()
    return tqdm(desc=label, total=total, unit=" weights", unit_scale=True, disable=is_disabled)


def quantize_model(
    model: Any, quantization: str, backend: BackendOption, linears_only: bool = False
) -> None:
    """Replace the float weights with quantized ones, after all of them have been quantized."""
    if not (counts_by_bits := count_weights_by_bits(model)):
        quantize_float_weights(model, quantization, backend, linears_only)
    elif min(counts_by_bits) != QUANTIZATION_BITS[quantization]:
        raise ValueError(
            f"quantization is {quantization!r}, but the model is already quantized "
            f"to {min(counts_by_bits)} bits"
        )
    warn_if_mostly_float(model)


def quantize_float_weights(
    model: Any, quantization: str, backend: BackendOption, linears_only: bool = False
) -> None:
    specs_by_name = select_quantization_specs(model, quantization, linears_only)
    specs_by_parameter = {
        model.get_parameter(name): (name, spec) for name, spec in specs_by_name.items()
    }
    replacements = {}
    with create_progress_bar("Quantizing", list(specs_by_parameter)) as progress_bar:
        for parameter, (name, spec) in specs_by_parameter.items():
            if not parameter.is_cpu:
                raise ValueError(
                    f"quantization requires weights on the CPU; {name} is on {parameter.device}"
                )
            replacements[parameter] = quantize_parameter(
                parameter.__getitem__, parameter, spec, backend
            )
            progress_bar.update(parameter.numel())
    replace_parameters(model, replacements)
    copy_mmap_parameters(model)


def repack_weights(model: Any, backend: BackendOption) -> None:
    """Repack the weights losslessly, one at a time, into the layout of the selected GEMM."""
    uses_torch_layout = get_backends(model.dtype, backend).selected["quantized"] == "torch-int4"
    for parameter in model.parameters():
        if isinstance(parameter, QuantizedTensor):
            parameter.weights = parameter.weights.repack_for_backend(uses_torch_layout)


def warn_if_mostly_float(model: Any) -> None:
    quantized_fraction = count_weights_by_bits(model).total() / sum(
        p.numel() for p in model.parameters()
    )
    if quantized_fraction < 0.8:
        logger.warning(
            "Only %.0f%% of the weights are quantized; the rest are in unsupported layer types.",
            100 * quantized_fraction,
        )


def build_parameter(
    value: torch.Tensor | QuantizedWeight, template: torch.Tensor, transposed: bool = False
) -> nn.Parameter:
    if isinstance(value, QuantizedWeight):
        tensor = QuantizedTensor(value, template.dtype, template.shape[:-2], transposed)
        return nn.Parameter(tensor, requires_grad=False)
    return nn.Parameter(value.to(template.dtype, copy=True))


def replace_parameters(model: Any, replacements: dict[Any, nn.Parameter]) -> None:
    """Replace the parameters that are keys of `replacements`, preserving weight tying.

    Each module gets a new `_parameters` dict, so that a failed `patch` can restore the old one.
    """
    for module in model.modules():
        if any(parameter in replacements for parameter in module._parameters.values()):
            module._parameters = {
                name: replacements.get(p, p) for name, p in module._parameters.items()
            }
    head = getattr(model.get_output_embeddings(), "weight", None)
    # With 4-bit weights, the LM head's activation error is too small to justify int16's cost.
    if isinstance(head, QuantizedTensor) and not count_weights_by_bits(model)[4]:
        head.weights = dataclasses.replace(head.weights, uses_int16_activations=True)
    hooks = OrderedDict(model._state_dict_hooks)
    hooks.pop(__name__, None)
    model._state_dict_hooks = (
        hooks | {__name__: _dequantize_state_dict} if count_weights_by_bits(model) else hooks
    )


def _dequantize_state_dict(
    model: Any, state_dict: dict[str, Any], prefix: str, metadata: Any
) -> None:
    """Give `state_dict` and `save_pretrained` the dequantized values of the weights."""
    dequantized: dict[QuantizedWeight, torch.Tensor] = {}
    for name, tensor in state_dict.items():
        if isinstance(tensor, QuantizedTensor):
            if tensor.weights not in dequantized:
                dequantized[tensor.weights] = tensor.to_float()
            state_dict[name] = dequantized[tensor.weights]


def dequantize_model(model: Any) -> None:
    quantized = [p for p in model.parameters() if isinstance(p, QuantizedTensor)]
    if quantized:
        replace_parameters(model, {p: nn.Parameter(p.to_float()) for p in quantized})
        logger.warning(
            "The weights were dequantized to floats; they keep their quantization error."
        )


def count_weights_by_bits(model: Any) -> Counter[int]:
    """Return the number of quantized weight elements for each bit width."""
    counts: Counter[int] = Counter()
    for parameter in model.parameters():
        if isinstance(parameter, QuantizedTensor):
            counts[parameter.weights.layout.bits] += parameter.numel()
    return counts


def get_stored_bytes(parameter: torch.Tensor) -> int:
    return (parameter.weights.data if isinstance(parameter, QuantizedTensor) else parameter).nbytes
