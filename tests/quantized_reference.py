"""Compare a quantized model with an unpatched float model that rounds activations as kernels do.

Float rounding can move an activation across an integer rounding tie, and that difference grows
through the later layers. So the input of each quantized GEMM kernel is recorded. Where a row of the
reference model equals a recorded row within `KERNEL_TOLERANCE`, it rounds the recorded row.
Other rows stay unrounded, as on the torch backend, so a wrong input shows in the logits.
"""

import contextlib
import copy
from unittest import mock

import torch
from support import assert_close
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from cpullm_ipex.attention.metadata import Chunk
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.engine.runner import ModelInput
from cpullm_ipex.ops.runtime.plan import Plan, RowCount
from cpullm_ipex.plugin.modules.quantized_tensor import QuantizedTensor
from cpullm_ipex.plugin.runners.factory import build_runner

# Both are relative to the largest value. The int8 kernel rounds the sum of a group's first half to
# the scale of its second half, which adds about 3e-5 per GEMM. Activation rounding adds about 2e-2.
KERNEL_TOLERANCE = 5e-4
TORCH_TOLERANCE = 2e-5
ACTIVATION_ARGUMENT_INDEX = {"linear": 0, "matmul": 0, "addmm": 1}  # the weight is the next one


def round_activations(x, weight):
    """Round the rows of `x` to integer multiples of a power-of-two scale per group."""
    max_integer = 32767 if weight.uses_int16_activations else 127
    group_size = min(weight.layout.group_size, 32)
    has_half_groups = weight.layout.bits == 8 and max_integer == 127 and group_size == 32
    order = torch.arange(x.shape[1]) if weight.order is None else weight.order
    padded = functional.pad(x[:, order].double(), (0, -x.shape[1] % group_size))
    groups = padded.view(len(x), -1, *((2, 16) if has_half_groups else (1, group_size)))
    min_scales = groups.abs().amax(-1, keepdim=True) / (max_integer + 0.25)
    scales = min_scales.clamp(min=torch.finfo(torch.float32).tiny).log2().ceil().exp2()
    scales = scales.maximum(scales[:, :, :1] / 8)  # the second half is at most 8 times finer
    return ((groups / scales).round() * scales).flatten(1)[:, order.argsort()].float()


@contextlib.contextmanager
def record_kernel_inputs():
    """Yield a list of the float inputs of the quantized kernels in plans built in the block."""
    recorded_inputs, add_kernel = [], Plan.add_kernel

    def add_recorded_kernel(plan, op, kernel, x, *arguments, **options):
        if op == "quantized" and x.is_floating_point():
            # The experts' input is a flat workspace with no row count.
            rows = next((value for value in arguments if isinstance(value, RowCount)), None)
            plan.add_torch_call(
                lambda: recorded_inputs.append((x if rows is None else x[: rows.value]).clone())
            )
        add_kernel(plan, op, kernel, x, *arguments, **options)

    # Uninitialized padding in a workspace could hold rows of an earlier run.
    with (
        mock.patch.object(Plan, "add_kernel", add_recorded_kernel),
        mock.patch.object(torch, "empty", torch.zeros),
    ):
        yield recorded_inputs


class ActivationRounding(TorchFunctionMode):
    """Round the inputs of those GEMMs of `reference_model` that are quantized in `model`."""

    def __init__(self, model, reference_model, recorded_inputs):
        super().__init__()
        self.recorded_inputs = recorded_inputs
        self.weights_by_address = {
            reference_model.get_parameter(name).untyped_storage().data_ptr(): parameter.weights
            for name, parameter in model.named_parameters(remove_duplicate=False)
            if isinstance(parameter, QuantizedTensor)
        }

    def __torch_function__(self, function, types, args=(), kwargs=None):
        args = list(args)
        if (index := ACTIVATION_ARGUMENT_INDEX.get(function.__name__.strip("_"))) is not None:
            weight = self.weights_by_address.get(args[index + 1].untyped_storage().data_ptr())
            if weight is not None:
                x = args[index]
                args[index] = self.round_recorded_rows(x.flatten(0, -2), weight).view(x.shape)
        return function(*args, **kwargs or {})

    def round_recorded_rows(self, x, weight):
        in_features = x.shape[1]
        candidates = [
            tensor.view(-1, in_features)
            for tensor in self.recorded_inputs
            if tensor.shape[-1] % in_features == 0
        ]
        if not candidates:
            return x
        recorded_rows = torch.cat(candidates)
        distances, indices = torch.cdist(x, recorded_rows, p=torch.inf).min(1)
        is_recorded = distances <= KERNEL_TOLERANCE * x.abs().max()
        return round_activations(recorded_rows[indices], weight).where(is_recorded[:, None], x)


def run_prefill_and_decode(model, token_ids):
    tokens, runner = token_ids[0].tolist(), build_runner(model)
    length, block_table = len(tokens) - 1, range(4)
    model_inputs = [
        ModelInput(tokens[:length], [Chunk(0, length, block_table)], list(range(length))),
        ModelInput(tokens[length:], [Chunk(length, length + 1, block_table)], [0]),
    ]
    return torch.cat([torch.tensor(runner.run(model_input)) for model_input in model_inputs])


def run_forward(model, token_ids):
    return model(token_ids).logits[0]


@torch.no_grad()
def assert_logits_match_reference(model, reference_model, token_ids, backend="auto"):
    """Check `forward` and the engine's runner on one sequence, in float32.

    `reference_model` is unpatched and holds the dequantized weights of `model`. The torch-int4
    backend rounds its results to bfloat16, so a copy of `model` is repacked to avoid it.
    """
    reference_model = copy.deepcopy(reference_model)
    reference_model.config._experts_implementation = "eager"  # one GEMM per expert
    uses_kernels = get_backends(torch.float32, backend).selected["quantized"] == "jit"
    for compute_logits in (run_forward, run_prefill_and_decode):
        model_copy = copy.deepcopy(model)  # it has no cached plans
        for parameter in model_copy.parameters():
            if isinstance(parameter, QuantizedTensor):
                parameter.weights = parameter.weights.repack_for_backend(False)
        with record_kernel_inputs() as recorded_inputs:
            actual = compute_logits(model_copy, token_ids)
        assert bool(recorded_inputs) == uses_kernels
        with ActivationRounding(model, reference_model, recorded_inputs):
            expected = run_forward(reference_model, token_ids)
        assert_close(actual, expected, KERNEL_TOLERANCE if uses_kernels else TORCH_TOLERANCE)
