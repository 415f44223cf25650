"""Elementwise float32 functions: their IR emitters and PyTorch reference implementations."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.nn import functional

from ..jit.emitter import Emitter
from ..jit.values import F32, I32, Value

_LN2_HIGH = 0.693359375  # few enough bits that its multiples are exact
_ROUNDING_BIAS = (
    1.5 * 2**23 + 127
)  # added to a number, it leaves a biased exponent in the lowest bits


def _evaluate_polynomial(e: Emitter, x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate by Horner's rule. `coefficients` starts with the constant term."""
    result = e.constant(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        result = e.fma(result, x, coefficient)
    return result


def exp(e: Emitter, x: Value, term_count: int = 7) -> Value:
    """Emit exp(x), with a relative error under 3e-7, or 6e-5 if `term_count` is 5.

    The result is exactly zero for x below -88, as attention masks require.
    """
    clamped = x.max(-88.0).min(87.0)
    biased = e.fma(clamped, math.log2(math.e), _ROUNDING_BIAS)
    power = biased - _ROUNDING_BIAS
    remainder = e.fma(power, _LN2_HIGH - math.log(2), e.fma(power, -_LN2_HIGH, clamped))
    series = _evaluate_polynomial(e, remainder, [1 / math.factorial(n) for n in range(term_count)])
    return series * (biased.view(I32) << 23).view(F32)


def tanh(e: Emitter, x: Value) -> Value:
    return 1.0 - 2.0 / (exp(e, x * 2.0) + 1.0)


def _silu(e: Emitter, x: Value) -> Value:
    return x / (exp(e, -x) + 1.0)


def _gelu_tanh(e: Emitter, x: Value) -> Value:
    return x / (exp(e, e.fma(x * x, 0.044715, 1.0) * x * -math.sqrt(8 / math.pi)) + 1.0)


def _gelu(e: Emitter, x: Value) -> Value:
    """Emit GELU with erfc from Abramowitz and Stegun 7.1.26, whose error is under 1.5e-7."""
    z = e.call_math("fabs", x) * math.sqrt(0.5)
    coefficients = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    half_erfc = (
        _evaluate_polynomial(e, 1.0 / e.fma(z, 0.3275911, 1.0), coefficients)
        * exp(e, -(z * z))
        * 0.5
    )
    return x * (x < 0.0).select(half_erfc, 1.0 - half_erfc)


class Activation(NamedTuple):
    emit: Callable[[Emitter, Value], Value]
    reference: Callable[[torch.Tensor], torch.Tensor]


ACTIVATIONS = {
    "silu": Activation(_silu, functional.silu),
    "gelu": Activation(_gelu, functional.gelu),
    "gelu_tanh": Activation(_gelu_tanh, functools.partial(functional.gelu, approximate="tanh")),
    "relu": Activation(lambda e, x: x.max(0.0), functional.relu),
}


class ClampedGate(NamedTuple):
    """gpt-oss's gate: `gate * sigmoid(alpha * gate) * (up + 1)`, with inputs clamped to `limit`."""

    limit: float
    alpha: float

    def emit(self, e: Emitter, gate: Value, up: Value) -> Value:
        gate = gate.min(self.limit)
        return (
            gate / (exp(e, gate * -self.alpha) + 1.0) * (up.max(-self.limit).min(self.limit) + 1.0)
        )

    def reference(self, gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
        gate = gate.clamp(max=self.limit)
        return gate * torch.sigmoid(gate * self.alpha) * (up.clamp(-self.limit, self.limit) + 1)
