"""Patching for depth "layers": a faster `forward` for each linear, norm and gated MLP."""

import dataclasses
import math
import threading
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from ...backend_table import get_backends
from ...ops.dispatch.backends import BackendOption
from ...ops.gemm.dense import DenseWeight
from ...ops.gemm.linear import LinearWeight, linear
from ...ops.moe.experts import experts
from ...ops.moe.routing import ExpertRouting
from ...ops.rowwise.norm import norm
from ...ops.runtime.plan import FLOAT_DTYPES, Plan, RowCount, Workspaces, allocate_float32
from ..fallback import has_forward_hooks, warn_once
from . import matchers
from .quantized_tensor import QuantizedTensor

MIN_FLOAT32_WEIGHT_NUMEL = 1 << 20
MAX_CACHED_PLAN_ROWS = 64  # up to this row count, building a plan costs about as much as running it


class _ThreadWorkspaces(threading.local):
    """The workspaces shared by all the plans that layers cache on one thread."""

    def __init__(self) -> None:
        self.workspaces: Workspaces = {}


_thread_local = _ThreadWorkspaces()


def can_use_kernels(*tensors: torch.Tensor) -> bool:
    """Return whether these are dense CPU tensors of one float dtype and no tracing is active."""
    if (
        torch.compiler.is_compiling()
        or torch.jit.is_tracing()
        or torch.is_autocast_enabled("cpu")
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors):
        warn_once(
            "Running unpatched layers because gradients are enabled. "
            "Call the model under torch.no_grad() or torch.inference_mode() to use the kernels."
        )
        return False
    dtype = tensors[0].dtype
    return dtype in FLOAT_DTYPES and all(
        type(tensor) in (torch.Tensor, nn.Parameter, QuantizedTensor)
        and tensor.is_cpu
        and tensor.dtype is dtype
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and tensor.numel()
        for tensor in tensors
    )


def get_tensor_key(tensor: torch.Tensor) -> tuple[object, ...]:
    """Return the tensor properties that a plan depends on. A plan reads the values in place."""
    if type(tensor) is QuantizedTensor:
        return tensor.weights, tensor.dtype
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()


def get_linear_weight(module: Any) -> LinearWeight:
    weight, bias = module.weight, getattr(module, "bias", None)
    if isinstance(weight, QuantizedTensor):
        return dataclasses.replace(weight.weights, bias=bias, dtype=weight.dtype)
    return DenseWeight(weight.T if type(module) is Conv1D else weight, bias)


def _get_direct_parameters(module: nn.Module) -> list[torch.Tensor]:
    """Return the weight and bias, or [] if they are computed per call (pruning, weight norm)."""
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or "bias" in vars(module):
        return []
    return [weight] if bias is None else [weight, bias]


class _PreparedPlan(NamedTuple):
    key: object
    plan: Plan
    rows: RowCount
    buffers: tuple[torch.Tensor, torch.Tensor]  # input and output, at full row capacity
    x: torch.Tensor  # views of the buffers, in the shape of one call
    out: torch.Tensor


def _get_buffer(plan: Plan, name: str, rows: RowCount, column_count: int) -> torch.Tensor:
    return plan.get_workspace(name, rows.capacity * column_count).view(-1, column_count)


class FastForward:
    """Replaces one module's `forward`, and delegates unsupported calls to the original.

    It reads the parameters on each call, so in-place edits and new weights take effect immediately.
    """

    op: str

    def __init__(self, module: nn.Module, backend: BackendOption) -> None:
        self.module: Any = module
        self.backend = backend
        self._cached_plan: _PreparedPlan | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_plan": None}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        x = args[0] if len(args) == 1 and not kwargs else None
        parameters = self.get_parameters() if isinstance(x, torch.Tensor) else []
        is_supported = (
            x is not None
            and parameters
            and self._is_profitable(x, parameters[0])
            and can_use_kernels(x, *parameters)
        )
        if is_supported and (result := self._try_run(args[0], parameters)) is not None:
            return result
        return type(self.module).forward(self.module, *args, **kwargs)

    def _is_profitable(self, x: torch.Tensor, weight: torch.Tensor) -> bool:
        """Return False for a small float32 layer that is one torch op and needs a plan per call."""
        return (
            weight.dtype is not torch.float32
            or type(weight) is QuantizedTensor
            or weight.numel() >= MIN_FLOAT32_WEIGHT_NUMEL
            or type(self.module) not in (nn.Linear, Conv1D, nn.LayerNorm)
            or math.prod(x.shape[:-1]) <= MAX_CACHED_PLAN_ROWS
        )

    def _try_run(self, x: torch.Tensor, parameters: list[torch.Tensor]) -> torch.Tensor | None:
        """Run the layer, or return None if the original `forward` is at least as fast."""
        mkldnn_enabled = torch._C._get_mkldnn_enabled()  # the backend table depends on it
        key = (
            id(_thread_local.workspaces),
            mkldnn_enabled,
            self.get_settings(),
            *map(get_tensor_key, parameters),
        )
        prepared = self._cached_plan
        if prepared is None or prepared.key != key or prepared.x.shape != x.shape:
            if (prepared := self._prepare_plan(key, x, parameters)) is None:
                return None
            self._cached_plan = prepared if prepared.rows.capacity == MAX_CACHED_PLAN_ROWS else None
        if prepared.x.data_ptr() != x.data_ptr():
            prepared.x.copy_(x)
        prepared.plan.run()
        return prepared.out.to(x.dtype, copy=prepared.rows.capacity == MAX_CACHED_PLAN_ROWS)

    def _prepare_plan(
        self, key: object, x: torch.Tensor, parameters: list[torch.Tensor]
    ) -> _PreparedPlan | None:
        row_count, first_weight, cached = math.prod(x.shape[:-1]), parameters[0], self._cached_plan
        backends = get_backends(x.dtype, self.backend).select_for_rows(row_count)
        if (
            x.shape[-1:] != first_weight.shape[-1:]
            or not all(parameter.is_contiguous() for parameter in parameters)
            or (backends[self.op] == "torch" and not isinstance(first_weight, QuantizedTensor))
        ):
            return None
        with torch.inference_mode(False), torch.no_grad():  # the buffers outlive the caller's mode
            if (
                row_count <= MAX_CACHED_PLAN_ROWS
                and cached
                and (cached.key, cached.plan.backends) == (key, backends)
            ):
                plan, rows, buffers = cached.plan, cached.rows, cached.buffers
            else:
                plan = Plan(
                    backends,
                    workspaces=_thread_local.workspaces
                    if row_count <= MAX_CACHED_PLAN_ROWS
                    else None,
                )
                rows = RowCount(max(row_count, MAX_CACHED_PLAN_ROWS))
                in_place = (
                    row_count > MAX_CACHED_PLAN_ROWS
                    and x.dtype is torch.float32
                    and x.is_contiguous()
                )
                inputs = (
                    x.view(row_count, -1) if in_place else _get_buffer(plan, "x", rows, x.shape[-1])
                )
                buffers = inputs, self.build_plan(plan, inputs, rows)
            rows.value = row_count
            inputs, out = (buffer[:row_count].view(*x.shape[:-1], -1) for buffer in buffers)
        return _PreparedPlan(key, plan, rows, buffers, inputs, out)

    def get_parameters(self) -> list[torch.Tensor]:
        """Return the tensors that `build_plan` reads, or [] to decline the call.

        The first is the weight that is applied to the input.
        """
        return _get_direct_parameters(self.module)

    def get_transposed_weights(self) -> list[torch.Tensor]:
        """Return the weights that the module stores as `[in_features, out_features]`."""
        return []

    def get_settings(self) -> object:
        """Return the values other than parameters that `build_plan` reads."""
        return None

    def build_plan(self, plan: Plan, x: torch.Tensor, rows: RowCount) -> torch.Tensor:
        raise NotImplementedError


class FastLinear(FastForward):
    op = "linear"

    def get_transposed_weights(self) -> list[torch.Tensor]:
        return [self.module.weight] if type(self.module) is Conv1D else []

    def get_parameters(self) -> list[torch.Tensor]:
        parameters = super().get_parameters()
        if not parameters or type(self.module) is not Conv1D:
            return parameters
        weight, *bias = parameters
        if isinstance(weight, QuantizedTensor):  # torch would transpose a float copy
            return [QuantizedTensor(weight.weights, weight.dtype), *bias]
        return [weight.T, *bias]

    def build_plan(self, plan: Plan, x: torch.Tensor, rows: RowCount) -> torch.Tensor:
        weights = get_linear_weight(self.module)
        linear(plan, x, rows, [(weights, out := _get_buffer(plan, "out", rows, weights.shape[0]))])
        return out


class FastNorm(FastForward):
    op = "norm"

    def __init__(self, module: nn.Module, backend: BackendOption, spec: matchers.NormSpec) -> None:
        super().__init__(module, backend)
        self.spec = spec

    def get_settings(self) -> object:
        return getattr(self.module, self.spec.eps_name)

    def build_plan(self, plan: Plan, x: torch.Tensor, rows: RowCount) -> torch.Tensor:
        out = _get_buffer(plan, "out", rows, x.shape[1])
        norm(plan, x, rows, self.spec.get_weights(self.module), out)
        return out


class FastMlp(FastForward):
    op = "linear"

    def __init__(self, module: nn.Module, backend: BackendOption, activation: str) -> None:
        super().__init__(module, backend)
        self.activation = activation
        self._children = dict(module.named_children())

    def is_unchanged(self) -> bool:
        """Return False if a child is replaced or hooked: fusion skips the children's calls."""
        return self._children == self.module._modules and not any(
            has_forward_hooks(child)
            or is_overridden(child)
            or (child.training and "p" in vars(child))
            for child in self._children.values()
        )

    def get_parameters(self) -> list[torch.Tensor]:
        projections = [_get_direct_parameters(self._children[name]) for name in matchers.MLP_PARTS]
        return (
            [parameter for projection in projections for parameter in projection]
            if all(projections) and self.is_unchanged()
            else []
        )

    def build_plan(self, plan: Plan, x: torch.Tensor, rows: RowCount) -> torch.Tensor:
        gate, up, down = (get_linear_weight(self._children[name]) for name in matchers.MLP_PARTS)
        intermediate = _get_buffer(plan, "inner", rows, gate.shape[0])
        out = _get_buffer(plan, "out", rows, down.shape[0])
        linear(plan, x, rows, [(gate, intermediate)], activation=self.activation, up=up)
        linear(plan, intermediate, rows, [(down, out)])
        return out


class FastExperts(FastForward):
    """Replaces the experts only. The model still runs the router."""

    def __init__(
        self, module: nn.Module, backend: BackendOption, spec: matchers.ExpertsSpec
    ) -> None:
        super().__init__(module, backend)
        self.spec = spec

    def get_transposed_weights(self) -> list[torch.Tensor]:
        return [self.module.gate_up_proj, self.module.down_proj] if self.spec.transposed else []

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self.module
        if (
            len(args) == 3
            and not kwargs
            and can_use_kernels(args[0], *module.parameters())
            and not args[2].requires_grad
        ):
            x, topk_ids, topk_weights = args
            plan = Plan(get_backends(x.dtype, self.backend).select_for_rows(len(x)))
            out = allocate_float32(*x.shape)
            try:
                weights = self.spec.get_weights(module)
                routing = ExpertRouting(RowCount(len(x)), weights.dimensions[0], topk_ids.shape[1])
                routing.set_routing(topk_ids, topk_weights)
                experts(plan, x.float().contiguous(), weights, routing, out)
            except (ValueError, IndexError):  # unsupported weight layout or expert ids
                pass
            else:
                plan.run()
                return out.to(x.dtype)
        return type(module).forward(module, *args, **kwargs)


def is_overridden(module: nn.Module) -> bool:
    """Return whether other code, such as accelerate, has set this module's `forward`."""
    return not isinstance(vars(module).get("forward"), FastForward | None)


def build_replacement(module: nn.Module, backend: BackendOption) -> FastForward | None:
    if is_overridden(module):
        return None
    if type(module) in (nn.Linear, Conv1D):
        return FastLinear(module, backend)
    if spec := matchers.match_norm(module):
        return FastNorm(module, backend, spec)
    if activation := matchers.match_gated_mlp(module):
        return FastMlp(module, backend, activation)
    if experts_spec := matchers.match_experts(module):
        return FastExperts(module, backend, experts_spec)
    return None


def replace_layers(model: nn.Module, backend: BackendOption) -> None:
    transposed_weights = []
    for module in model.modules():
        if forward := build_replacement(module, backend):
            module.forward = forward
            transposed_weights += _filter_float_weights(forward.get_transposed_weights())
    for weight in transposed_weights:  # same shape and values, but contiguous along in_features
        weight.data = weight.data.mT.contiguous().mT
    if transposed_weights:
        copy_mmap_parameters(model)


def _filter_float_weights(weights: list[torch.Tensor]) -> list[torch.Tensor]:
    return [weight for weight in weights if not isinstance(weight, QuantizedTensor)]


def copy_mmap_parameters(model: nn.Module) -> None:
    """Copy the parameters that are still memory-mapped: one view keeps the whole file mapped."""
    for parameter in model.parameters():
        if type(parameter) is nn.Parameter and not parameter.untyped_storage().resizable():
            parameter.data = parameter.data.clone()


def restore_layers(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(forward := vars(module).get("forward"), FastForward):
            del module.forward
            for weight in _filter_float_weights(forward.get_transposed_weights()):
                weight.data = weight.data.contiguous()
