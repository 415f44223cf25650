"""The probe's checks: each op against its torch reference, at sizes with partial tiles."""

import dataclasses
import time
from collections.abc import Callable

import torch

from ..eager_registry import get_eager_backend
from ..gather import Indices, gather
from ..gemm import bf16
from ..gemm.dense import DenseWeight
from ..gemm.linear import linear
from ..hardware import host
from ..lora import LoRAMapping, LoRAWeights, add_lora
from ..moe.experts import ExpertWeights, experts, stack_expert_weights
from ..moe.routing import ExpertRouting, route_tokens
from ..quantization.quantize import quantize
from ..rowwise.elementwise import elementwise
from ..rowwise.norm import Norm, norm
from ..rowwise.rope import rope
from ..runtime.plan import Plan, RowCount


def compare_backends(
    op: str,
    backend: str,
    build_ops: Callable[[Plan], torch.Tensor],
    reference: str = "torch",
    tolerance: float = 1e-4,
) -> float:
    """Check that `build`'s ops give the same output on `backend` and `reference`.

    Return the CPU time of one single-threaded run on `backend`, in seconds.
    """
    outputs = []
    for name in (reference, backend):
        torch.manual_seed(0)
        plan = Plan({"linear": "jit" if name == "jit" else "torch-float32"} | {op: name})
        outputs.append(build_ops(plan))
        plan.run()
    expected, actual = outputs
    if not torch.dist(expected, actual) <= tolerance * expected.norm():
        raise RuntimeError(
            f"{op} on {backend} differs from {reference} by more than {tolerance=:g}"
        )
    thread_count, times = torch.get_num_threads(), []
    torch.set_num_threads(1)  # the CPU time of one thread hardly depends on the host's load
    for _ in range(3):
        start = time.thread_time()
        plan.run()
        times.append(time.thread_time() - start)
    torch.set_num_threads(thread_count)
    return min(times)


def _check_linear(backend: str, dtype: torch.dtype, row_count: int, out_features: int) -> float:
    # These delegate unaligned shapes to another backend.
    requires_alignment = backend in bf16.FORMATS or get_eager_backend(backend).weight_multiple > 1
    out_features, in_features = (
        (out_features + -out_features % 32, 992) if requires_alignment else (out_features, 1000)
    )

    def build_ops(plan: Plan) -> torch.Tensor:
        out = torch.empty(2, row_count, out_features)
        gate, up = (
            DenseWeight((torch.rand(out_features, in_features) - 0.5).to(dtype)) for _ in range(2)
        )
        x, rows = torch.randn(row_count, in_features), RowCount(row_count)
        linear(plan, x, rows, [(gate, out[0])], activation="silu", up=up)
        linear(plan, x, rows, [(up, out[1])])
        return out

    tolerance = 1e-4 + (backend in ("torch", *bf16.FORMATS)) * 4 * torch.finfo(dtype).eps
    return compare_backends("linear", backend, build_ops, "torch-float32", tolerance)


def check_few_rows(backend: str, dtype: torch.dtype) -> float:
    return _check_linear(backend, dtype, row_count=1, out_features=4001)


def check_many_rows(backend: str, dtype: torch.dtype) -> float:
    return _check_linear(backend, dtype, row_count=125, out_features=479)


def check_quantized(backend: str, dtype: torch.dtype) -> None:
    """Quantize a tied embedding and a layer, and pass rows through both."""

    def build_ops(plan: Plan) -> torch.Tensor:
        table, layer = (
            quantize({"quantized": backend}, weight.__getitem__, (50, 77), bits, torch.bfloat16)
            for bits, weight in zip((8, 4), torch.randn(2, 50, 77).to(dtype), strict=True)
        )
        indices, x, out = Indices("row", 7, 50), torch.empty(7, 77), torch.empty(3, 7, 50)
        indices.set_indices(range(0, 50, 8))
        gather(plan, table, indices, x)
        head = dataclasses.replace(table, uses_int16_activations=True)
        linear(plan, x, indices.row_count, [(head, out[0]), (layer, out[1])])
        linear(plan, x, indices.row_count, [(layer, out[2])], activation="silu", up=layer)
        return out

    # The reference does not quantize activations.
    compare_backends("quantized", backend, build_ops, tolerance=0.02)


def check_torch_layout(backend: str, dtype: torch.dtype) -> float:
    """Time torch's quantized GEMM. Where it is not vectorized, dequantizing is faster."""

    def build_ops(plan: Plan) -> torch.Tensor:
        x, out, shape = torch.randn(2, 500), torch.empty(2, 2, 200), (200, 500)
        for bits, target in zip((4, 8), out, strict=True):
            original = quantize(
                {"quantized": "torch"}, torch.randn(shape).__getitem__, shape, bits, torch.bfloat16
            )
            layer = original.repack_for_backend(
                for_torch=plan.backends["quantized"] == "torch-int4"
            )
            if not layer.dequantize_rows(slice(None)).equal(original.dequantize_rows(slice(None))):
                raise RuntimeError("repacking weights to torch's int4 layout does not round-trip")
            linear(plan, x, RowCount(2), [(layer, target)])
        return out

    return compare_backends("quantized", backend, build_ops, tolerance=0.01)


def check_experts(backend: str, dtype: torch.dtype) -> None:
    def build_ops(plan: Plan) -> torch.Tensor:
        (x, out), routing = torch.randn(2, 50, 77), ExpertRouting(RowCount(50), 5, 2)
        gate_up, down = (torch.randn(5, *shape).to(dtype) for shape in ((80, 77), (77, 40)))
        layer = ExpertWeights(
            stack_expert_weights(gate_up, None), stack_expert_weights(down, None), "silu"
        )
        route_tokens(plan, torch.randn(50, 5), routing, normalize=True)
        experts(plan, x, layer, routing, out)
        return out

    compare_backends("experts", backend, build_ops)


def check_elementwise(backend: str, dtype: torch.dtype) -> None:
    def build_ops(plan: Plan) -> torch.Tensor:
        x, out = torch.randn(2, 5, 77)
        elementwise(plan, x, RowCount(5), out, scale=0.5, softcap=2.0, accumulate=True)
        mapping = LoRAMapping(RowCount(5), [range(2), range(2, 7)])
        mapping.set_adapters([1, None, 0, 1, 1])
        add_lora(plan, x, mapping, [(LoRAWeights(*torch.randn(2, 7, 77).to(dtype)), out)])
        return out

    compare_backends("elementwise", backend, build_ops)


def check_norm(backend: str, dtype: torch.dtype) -> float:
    def build_ops(plan: Plan) -> torch.Tensor:
        x, residual, out = torch.randn(3, 5, 77)
        norm(plan, x, RowCount(5), Norm(torch.randn(77).to(dtype), 1e-5), out, residual)
        return out

    return compare_backends("norm", backend, build_ops)


def check_rope(backend: str, dtype: torch.dtype) -> float:
    def build_ops(plan: Plan) -> torch.Tensor:
        x = torch.randn(5, 3, 40)
        rope(plan, [x], RowCount(5), torch.randn(5, 2, 19))
        return x

    return compare_backends("rope", backend, build_ops)


def check_gather(backend: str, dtype: torch.dtype) -> None:
    def build_ops(plan: Plan) -> torch.Tensor:
        indices, out = Indices("row", 3, 9), torch.empty(3, 77)
        indices.set_indices([8, 0, 4])
        gather(plan, DenseWeight(torch.randn(9, 77).to(dtype)), indices, out)
        return out

    compare_backends("gather", backend, build_ops)


def supports_bf16_gemm(dtype: torch.dtype) -> bool:
    return dtype == torch.bfloat16 and "avx512bf16" in getattr(host.get_isa(), "features", ())
