"""Dot products of int8 or bfloat16: the primitives whose instructions differ by target.

Each 32-bit lane sums the products of its four bytes, over any number of `accumulate` calls within a
quantization group of 32.
"""

import torch

from .emitter import Emitter
from .values import F32, I8, I16, I32, Pointer, Value, get_vector_type


class PortableDot:
    """An int32 accumulator in generic LLVM IR, for any target and vector width."""

    weight_offset = 0  # `accumulate` adds this to every weight; the caller must subtract its effect

    def __init__(self, e: Emitter, initial: Value) -> None:
        self.e, self._accumulator = e, initial

    def accumulate(self, weights: Value, inputs: Value) -> None:
        """Add `weights * inputs`. `weights` are 0 to 15 or any int8; `inputs` are -127 to 127."""
        self._accumulator += self._compute_products(weights, inputs)

    def pin_accumulator(self) -> None:
        self._accumulator = self.e.pin_register(self._accumulator)

    def get_sum(self) -> Value:
        return self._accumulator

    def _accumulate_fused(self, instruction: str, weights: Value, inputs: Value) -> None:
        """Accumulate with an instruction whose first operand is the accumulator."""
        operands = self._accumulator.ir, weights.ir, inputs.ir
        self._accumulator = self.e.call_intrinsic(
            f"llvm.{instruction}", self._accumulator.ir.type, *operands
        )

    def _compute_products(self, weights: Value, inputs: Value) -> Value:
        products = (weights.to(I16) * inputs.to(I16)).to(I32)
        return products[::4] + products[1::4] + products[2::4] + products[3::4]


class X86ByteDot(PortableDot):
    """Move the weights' signs to the inputs. With an offset instead, 2 * 255 * 127 saturates."""

    def _compute_products(self, weights: Value, inputs: Value) -> Value:
        magnitudes = (weights < 0).select(-weights, weights)
        if self.e.lanes == 8:
            signed = _call_x86_intrinsic(self.e, "psign.b", "", I8, inputs, weights)
        else:
            signed = (weights < 0).select(-inputs, inputs)
        return _sum_int16_pairs(self.e, _multiply_add_bytes(self.e, magnitudes, signed))


class X86NibbleDot(PortableDot):
    """Accumulate a whole group in int16, which holds 16 * 15 * 127."""

    def __init__(self, e: Emitter, initial: Value) -> None:
        super().__init__(e, e.constant(0, 2 * e.lanes, I16))
        self._initial = initial

    def get_sum(self) -> Value:
        return _sum_int16_pairs(self.e, self._accumulator) + self._initial

    def _compute_products(self, weights: Value, inputs: Value) -> Value:
        return _multiply_add_bytes(self.e, weights, inputs)


class VnniDot(PortableDot):
    """Multiply and accumulate unsigned weights with one `vpdpbusd`."""

    def accumulate(self, weights: Value, inputs: Value) -> None:
        unsigned = (weights ^ -self.weight_offset).view(I32)
        self._accumulate_fused(
            f"x86.avx512.vpdpbusd.{32 * self.e.lanes}", unsigned, inputs.view(I32)
        )


class OffsetVnniDot(VnniDot):
    """Offset signed weights to make them unsigned, since `vpdpbusd` does not saturate."""

    weight_offset = 128


class NeonDot(PortableDot):
    def accumulate(self, weights: Value, inputs: Value) -> None:
        self._accumulate_fused("aarch64.neon.sdot.v4i32.v16i8", weights, inputs)


class Int16Dot(PortableDot):
    """For int16 `inputs` in two halves: those for the even weight bytes, then the odd ones."""

    def accumulate(self, weights: Value, inputs: Value) -> None:
        pairs, half = weights.view(I16), inputs.lanes // 2
        even, odd = (pairs << 8).shift_signed(8), pairs.shift_signed(8)
        for a, b in ((even, inputs[:half]), (odd, inputs[half:])):
            if _has_vnni(self.e):
                self._accumulate_fused(
                    f"x86.avx512.vpdpwssd.{32 * self.e.lanes}", a.view(I32), b.view(I32)
                )
            else:
                super().accumulate(a, b)

    def _compute_products(self, weights: Value, inputs: Value) -> Value:
        if self.e.is_x86:
            return _call_x86_intrinsic(self.e, "pmadd.wd", "pmaddw.d", I32, weights, inputs)
        products = weights.to(I32) * inputs.to(I32)
        return products[::2] + products[1::2]


def _has_vnni(e: Emitter) -> bool:
    return e.is_x86 and bool({"avxvnni", "avx512vnni"} & set(e.isa.features))


def _call_x86_intrinsic(
    e: Emitter, avx2_name: str, avx512_name: str, element: object, a: Value, b: Value
) -> Value:
    name = f"avx2.{avx2_name}" if e.lanes == 8 else f"avx512.{avx512_name}.512"
    return e.call_intrinsic(
        f"llvm.x86.{name}", get_vector_type(element, a.view(element).lanes), a.ir, b.ir
    )


def _multiply_add_bytes(e: Emitter, unsigned: Value, signed: Value) -> Value:
    """Emit `pmaddubsw`, which multiplies bytes and adds adjacent products in int16."""
    return _call_x86_intrinsic(e, "pmadd.ub.sw", "pmaddubs.w", I16, unsigned, signed)


def _sum_int16_pairs(e: Emitter, pairs: Value) -> Value:
    return _call_x86_intrinsic(
        e, "pmadd.wd", "pmaddw.d", I32, pairs, e.constant(1, pairs.lanes, I16)
    )


def dot_bf16_pairs(e: Emitter, accumulator: Value, a: Value, b: Value) -> Value:
    """Return `accumulator` plus the dot product of the bfloat16 pair in each 32-bit lane."""
    if "avx512bf16" in e.isa.features:
        name = f"llvm.x86.avx512bf16.dpbf16ps.{32 * accumulator.lanes}"
        return e.call_intrinsic(name, accumulator.ir.type, accumulator.ir, a.ir, b.ir)
    accumulator = e.fma((a & -0x10000).view(F32), (b & -0x10000).view(F32), accumulator)
    return e.fma((a << 16).view(F32), (b << 16).view(F32), accumulator)


def store_rounded(e: Emitter, target: Pointer, values: Value) -> None:
    """Like `target.store`, with a native bfloat16 conversion if the ISA has one.

    That instruction flushes subnormals to zero.
    """
    if target.dtype == torch.bfloat16 and "avx512bf16" in e.isa.features and values.lanes == 32:
        name, halves = "llvm.x86.avx512bf16.cvtne2ps2bf16.512", (values[16:].ir, values[:16].ir)
        target.view(torch.int16).store(e.call_intrinsic(name, get_vector_type(I16, 32), *halves))
    else:
        target.store(values)


def select_dot_class(e: Emitter, bits: int, wide: bool = False) -> type[PortableDot]:
    if wide:
        return Int16Dot
    if _has_vnni(e):
        return VnniDot if bits == 4 else OffsetVnniDot
    if e.is_x86:
        return X86NibbleDot if bits == 4 else X86ByteDot
    return NeonDot if "dotprod" in e.isa.features and e.lanes == 4 else PortableDot
