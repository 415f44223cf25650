"""Estimate from a model's config whether it fits in memory, before any weight is read."""

import os
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from ...model_paths import resolve_model_path
from ...ops.hardware import host
from ...options import EngineOptions
from ..quantization import QUANTIZATION_BITS, select_quantization_specs

MEMORY_OVERHEAD_FACTOR = 1.1  # for buffers and the first blocks of the KV cache


def read_config(name: str, hub_options: dict[str, Any]) -> Any:
    """Return the model's config, or None for a GGUF file, which embeds its config."""
    directory, file_options = resolve_model_path(name)
    is_local_path = (
        os.path.isabs(directory) or directory.startswith(".") or directory.count("/") > 1
    )
    if is_local_path and not os.path.exists(name):
        raise FileNotFoundError("no such file or directory")
    return None if file_options else AutoConfig.from_pretrained(directory, **hub_options)


def estimate_weight_bytes(options: EngineOptions, config: Any) -> dict[str | None, float]:
    """Return the size of the weights in bytes, for each value of `quantization`."""
    if config is None:
        return {None: os.path.getsize(options.model)} if os.path.exists(options.model) else {}
    dtype = options.load_options.get("dtype", "auto")
    dtype = config.dtype or torch.float32 if dtype == "auto" else dtype
    itemsize = (getattr(torch, dtype) if isinstance(dtype, str) else dtype).itemsize
    try:
        with torch.device("meta"):
            trust_remote_code = options.hub_options["trust_remote_code"]
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=trust_remote_code)
    except (ImportError, ValueError):  # loading the model reports the error
        return {}

    def estimate_bytes(quantization: str | None) -> float:
        specs = select_quantization_specs(model, quantization) if quantization else {}
        return sum(
            parameter.numel() * ((specs[name].bits + 0.5) / 8 if name in specs else itemsize)
            for name, parameter in model.named_parameters()
        )

    if quantization_config := getattr(config, "quantization_config", None):
        groups = (quantization_config.get("config_groups") or {}).values()
        bit_widths = [
            quantization_config.get("bits"),
            *((group.get("weights") or {}).get("num_bits") for group in groups),
        ]
        return {None: estimate_bytes("int4" if 4 in bit_widths else "int8")}
    return {
        quantization: estimate_bytes(quantization) for quantization in (None, *QUANTIZATION_BITS)
    }


def check_model_fits(options: EngineOptions, config: Any, local_fraction: float) -> None:
    """Raise MemoryError unless `local_fraction` of the model fits in this host's memory."""
    bytes_by_quantization = {
        name: size * local_fraction * MEMORY_OVERHEAD_FACTOR
        for name, size in estimate_weight_bytes(options, config).items()
    }
    available_bytes = host.get_available_memory()
    requested_quantization = options.load_options.get("quantization")
    default_bytes = bytes_by_quantization.get(None, 0)
    required_bytes = bytes_by_quantization.get(requested_quantization, default_bytes)
    if required_bytes <= available_bytes:
        return
    smaller_quantization = next(
        (name for name, size in bytes_by_quantization.items() if size <= available_bytes), None
    )
    advice = "split it over more hosts, or choose a smaller model"
    if smaller_quantization:
        smaller_bytes = bytes_by_quantization[smaller_quantization]
        advice = f"with --quantization {smaller_quantization} it needs {smaller_bytes / 1e9:.1f} GB"
    raise MemoryError(
        f"it needs {required_bytes / 1e9:.1f} GB, "
        f"but {available_bytes / 1e9:.1f} GB are free; {advice}"
    )
