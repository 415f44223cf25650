"""Verify that a runner reproduces the logits of the model's `forward` before it is used."""

import copy
from typing import Any

import torch
from torch import nn

from ...attention.metadata import BLOCK_SIZE, Chunk
from ...engine.program.step_program import StepProgram
from ...engine.runner import ModelInput, ModelRunner
from ...engine.scheduling.scheduler import SchedulerConfig
from ...ops.dispatch.backends import TORCH_BACKENDS
from ..fallback import UnsupportedError, has_forward_hooks
from ..model_config import get_model_dimensions
from ..modules.replacements import can_use_kernels, is_overridden, replace_layers
from ..quantization import count_weights_by_bits
from .decoder_builder import build_decoder
from .tiny_config import get_size_attributes

SEQUENCE_LENGTH = 9  # of a test sequence; longer than the reference model's sliding window
REFERENCE_SIZES = {
    "intermediate_size": 24,
    "moe_intermediate_size": 24,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "vocab_size": 32,
    "pad_token_id": 0,
}


def _build_test_sequences(vocab_size: int) -> torch.Tensor:
    return torch.randint(
        vocab_size, (2, SEQUENCE_LENGTH), generator=torch.Generator().manual_seed(0)
    )


def compute_reference_logits(model: Any, vocab_size: int) -> torch.Tensor:
    with torch.no_grad():
        return (
            model(_build_test_sequences(vocab_size), use_cache=False, return_dict=True)
            .logits[:, -1]
            .float()
        )


def get_logits_tolerance(model: Any, int8_kv_cache: bool = False) -> float:
    """Return the relative L2 error that two correct implementations' logits may differ by."""
    if int8_kv_cache or count_weights_by_bits(model):
        return 0.125
    return max(1e-3, 16 * torch.finfo(model.dtype).eps)


def check_runner(runner: ModelRunner, expected: torch.Tensor, tolerance: float) -> None:
    """Run two sequences in two ragged steps, to detect leaked or lost state."""
    first, second = _build_test_sequences(runner.dimensions.vocab_size).tolist()
    chunks = [Chunk(0, SEQUENCE_LENGTH - 1, [0]), Chunk(0, 3, [1])]
    runner.run(
        ModelInput(first[:-1] + second[:3], chunks, [SEQUENCE_LENGTH - 2, SEQUENCE_LENGTH + 1])
    )
    chunks = [Chunk(SEQUENCE_LENGTH - 1, SEQUENCE_LENGTH, [0]), Chunk(3, SEQUENCE_LENGTH, [1])]
    logits = torch.from_numpy(
        runner.run(ModelInput(first[-1:] + second[3:], chunks, [0, SEQUENCE_LENGTH - 3]))
    )
    if not torch.dist(logits, expected) <= tolerance * expected.norm():
        raise UnsupportedError("the logits of a packed batch differ from the model's forward")


def build_reference_model(model: Any) -> Any:
    """Build the architecture in float32, with tiny sizes, a short window and random weights.

    The weights are scaled so that every layer affects the logits.
    """
    config = copy.deepcopy(model.config)
    # head_dim is unchanged, because the model's rope buffers are reused.
    head_dim = get_model_dimensions(model, torch.float32).head_dim
    if hasattr(type(config), "head_dim"):
        sizes = REFERENCE_SIZES | {"hidden_size": 16, "head_dim": head_dim}
    else:
        sizes = REFERENCE_SIZES | {"hidden_size": REFERENCE_SIZES["num_attention_heads"] * head_dim}
    if getattr(config, "sliding_window", None):
        sizes["sliding_window"] = 4
    config.update(get_size_attributes(config, sizes, include_unset=True))
    config._attn_implementation = config._experts_implementation = "eager"
    with torch.device("meta"):  # also leaves the global RNG state unchanged
        reference_model = type(model)(config).eval()
    generator = torch.Generator().manual_seed(0)
    for name, module in reference_model.named_modules():
        for key, parameter in list(module.named_parameters(recurse=False)):
            values = torch.randn(parameter.shape, generator=generator, dtype=torch.float32)
            is_gain = key == "weight" and values.ndim == 1
            setattr(module, key, nn.Parameter(is_gain + values * values.shape[-1] ** -0.5))
        for key, _ in list(module.named_buffers(recurse=False)):
            setattr(module, key, model.get_buffer(f"{name}.{key}").float())
    return reference_model


def check_program(model: Any) -> None:
    """Raise UnsupportedError unless the step program computes the same function as `model`."""
    try:
        reference_model = build_reference_model(model)
    except (AttributeError, ValueError) as error:
        raise UnsupportedError(f"the model does not match its config: {error}") from error
    for name, module in model.named_modules():
        if has_forward_hooks(module) or is_overridden(module):
            raise UnsupportedError(f"{name or 'the model'} has a hook")
    expected, actual = (
        {name: type(module) for name, module in root.named_modules()}
        for root in (reference_model, model)
    )
    for name in actual | expected:
        if actual.get(name) is not expected.get(name):
            raise UnsupportedError(f"{name} has been added, removed or replaced")
    with torch.no_grad():
        # Parameters that belong to other ranks are on the meta device.
        local_parameters = [parameter for parameter in model.parameters() if not parameter.is_meta]
        if not (local_parameters and can_use_kernels(*local_parameters)):
            raise UnsupportedError("the weights are not CPU tensors of one float dtype")

    logits = compute_reference_logits(reference_model, reference_model.config.vocab_size)
    replace_layers(reference_model, "torch")
    program = StepProgram(
        build_decoder(reference_model, get_model_dimensions(reference_model, torch.float32)),
        SchedulerConfig(2, BLOCK_SIZE, SEQUENCE_LENGTH, 2 * SEQUENCE_LENGTH),
        TORCH_BACKENDS,
    )
    check_runner(program, logits, tolerance=1e-3)
