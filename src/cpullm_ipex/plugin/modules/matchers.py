"""Identify a module by its output: compare a float32 proxy module with each candidate op."""

import copy
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.nn import functional

from ...ops.gemm.linear import LinearWeight
from ...ops.moe.experts import ExpertWeights, experts, stack_expert_weights
from ...ops.moe.routing import ExpertRouting
from ...ops.rowwise.activation import ACTIVATIONS, ClampedGate
from ...ops.rowwise.norm import Norm, norm
from ...ops.runtime.plan import Plan, RowCount
from .quantized_tensor import QuantizedTensor

MLP_PARTS = ("gate_proj", "up_proj", "down_proj")
EXPERT_PARTS = ("gate_up_proj", "down_proj")


class NormSpec(NamedTuple):
    eps_name: str
    centered: bool
    offset: float

    def get_weights(self, module: nn.Module) -> Norm:
        """Return the module's current parameters."""
        eps, bias = getattr(module, self.eps_name), getattr(module, "bias", None)
        return Norm(module.get_parameter("weight"), eps, bias, self.centered, self.offset)


class ExpertsSpec(NamedTuple):
    activation: str | ClampedGate
    transposed: bool

    def get_weights(self, module: Any) -> ExpertWeights:
        def get_linear_weight(name: str) -> LinearWeight:
            weight, bias = getattr(module, name), getattr(module, f"{name}_bias", None)
            if isinstance(weight, QuantizedTensor):
                return dataclasses.replace(
                    weight.weights, bias=bias if bias is None else bias.view(-1)
                )
            return stack_expert_weights(weight.mT if self.transposed else weight, bias)

        return ExpertWeights(
            get_linear_weight("gate_up_proj"), get_linear_weight("down_proj"), self.activation
        )


def _build_random_tensor(*shape: int) -> torch.Tensor:
    generator = torch.Generator().manual_seed(sum(shape))  # leaves the global RNG state unchanged
    return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")


def _build_proxy_module(module: nn.Module, **attributes: Any) -> Any:
    """Return a shallow copy of `module` in eval mode, with `attributes` overridden."""
    proxy_module = copy.copy(module)
    vars(proxy_module).update(attributes, training=False)
    return proxy_module


def _try_forward(
    proxy_module: nn.Module, x: torch.Tensor, *routing_args: torch.Tensor
) -> torch.Tensor | None:
    """Call the class's `forward` with exactly these arguments.

    Return None unless it accepts them and returns a tensor with the shape of `x`.
    """
    forward: Callable[..., Any] = type(proxy_module).forward
    if routing_args:  # experts: use the eager loop, not the implementation that the config selects
        forward = inspect.unwrap(forward)
    if len(inspect.signature(forward).parameters) != 2 + len(routing_args):
        return None
    try:
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            result = forward(proxy_module, x, *routing_args)
    except Exception:  # it needs other inputs, so it matches no candidate
        return None
    return result if isinstance(result, torch.Tensor) and result.shape == x.shape else None


def match_norm(module: nn.Module) -> NormSpec | None:
    parameters = dict(module.named_parameters())
    eps_name = next((name for name in ("variance_epsilon", "eps") if name in vars(module)), "")
    if (
        not type(module).__name__.endswith(("RMSNorm", "LayerNorm"))
        or set(parameters) not in ({"weight"}, {"weight", "bias"})
        or parameters["weight"].ndim != 1
        or not isinstance(getattr(module, eps_name, None), float)
    ):
        return None
    hidden_size = len(parameters["weight"])
    weight, bias = _build_random_tensor(2, hidden_size)
    values = {"weight": weight} | ({"bias": bias} if "bias" in parameters else {})
    # eps is large enough to reveal where it is applied.
    x, eps = _build_random_tensor(1, 3, hidden_size) + 1, 0.25
    expected = _try_forward(_build_proxy_module(module, **values, **{eps_name: eps}), x)
    for centered, offset in ((False, 0.0), (True, 0.0), (False, 1.0), (True, 1.0)):
        plan, out = Plan({"norm": "torch"}), torch.empty_like(x)
        norm(
            plan, x[0], RowCount(3), Norm(weight, eps, values.get("bias"), centered, offset), out[0]
        )
        plan.run()
        if expected is not None and torch.allclose(out, expected, atol=1e-5):
            return NormSpec(eps_name, centered, offset)
    return None


def match_gated_mlp(module: nn.Module) -> str | None:
    """Return the activation's name if the module computes `down(activation(gate(x)) * up(x))`."""
    if any(type(getattr(module, name, None)) is not nn.Linear for name in MLP_PARTS):
        return None
    if any(name.partition(".")[0] not in MLP_PARTS for name, _ in module.named_parameters()):
        return None
    gate, up, down = _build_random_tensor(3, 16, 16)
    projections = {
        name: lambda x, weight=weight: functional.linear(x, weight)
        for name, weight in zip(MLP_PARTS, (gate, up, down), strict=True)
    }
    # The wide range of magnitudes reveals clamping.
    x = _build_random_tensor(1, 8, 16) * torch.logspace(-1, 2, 8, dtype=torch.float32)[:, None]
    expected = _try_forward(_build_proxy_module(module, **projections), x)
    for name, activation in ACTIVATIONS.items() if expected is not None else ():
        actual = (activation.reference(x @ gate.T) * (x @ up.T)) @ down.T
        if ((actual - expected).norm(dim=-1) <= 1e-5 * actual.norm(dim=-1)).all():
            return name
    return None


def match_activation(function: Callable[[torch.Tensor], torch.Tensor]) -> str | None:
    x = torch.linspace(-20, 20, 161, dtype=torch.float32)
    if isinstance(function, nn.Module) and list(function.parameters()):
        return None
    with torch.no_grad():
        expected = getattr(function, "forward", function)(x.clone())
    return next(
        (
            name
            for name, activation in ACTIVATIONS.items()
            if torch.allclose(activation.reference(x), expected, atol=2e-6)
        ),
        None,
    )


def match_experts(module: Any) -> ExpertsSpec | None:
    parameters = dict(module.named_parameters())
    if (
        set(parameters)
        not in ({*EXPERT_PARTS}, {*EXPERT_PARTS, *(f"{name}_bias" for name in EXPERT_PARTS)})
        or parameters["down_proj"].ndim != 3
    ):
        return None
    transposed = bool(getattr(module, "is_transposed", False))
    values = {
        "gate_up_proj": _build_random_tensor(3, 10, 8),
        "down_proj": _build_random_tensor(3, 8, 5),
    }
    values = {name: weight.mT if transposed else weight for name, weight in values.items()}
    values |= {
        "gate_up_proj_bias": _build_random_tensor(3, 10),
        "down_proj_bias": _build_random_tensor(3, 8),
    }
    proxy_module = _build_proxy_module(
        module, num_experts=3, **{name: values[name] for name in parameters}
    )
    x = _build_random_tensor(6, 8) * torch.logspace(-1, 2, 6, dtype=torch.float32)[:, None]
    routing = ExpertRouting(RowCount(6), 3, 2)
    topk_weights, topk_ids = _build_random_tensor(6, 3).softmax(-1).topk(2)
    routing.set_routing(topk_ids, topk_weights)
    expected = _try_forward(proxy_module, x, topk_ids, topk_weights)
    if expected is None:
        return None
    clamp_parameters: list[Any] = [getattr(module, name, None) for name in ("limit", "alpha")]
    clamped_gates = (
        [ClampedGate(*clamp_parameters)]
        if all(isinstance(value, float) for value in clamp_parameters)
        else []
    )
    candidates: list[str | ClampedGate] = [*ACTIVATIONS, *clamped_gates]
    for activation in candidates:
        spec, actual = ExpertsSpec(activation, transposed), torch.empty_like(x)
        plan = Plan({"experts": "torch", "linear": "torch"})
        experts(plan, x, spec.get_weights(proxy_module), routing, actual)
        plan.run()
        if ((actual - expected).norm(dim=-1) <= 1e-5 * actual.norm(dim=-1)).all():
            return spec
    return None
