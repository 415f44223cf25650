"""Reduce the compile time of another target's tile shapes on this host.

Those shapes use the portable dot products, which a tile inlines hundreds of times, and which LLVM
takes tens of seconds to lower to narrower registers. Here each LLVM module emits them only once.
"""

from llvmlite import ir

from cpullm_ipex.ops.hardware import host
from cpullm_ipex.ops.jit import dot


def _outline_products(dot_class):
    emit_inline = dot_class._compute_products

    def emit_call(self, weights, inputs):
        e, name = self.e, f"{dot_class.__name__}.{weights.lanes}"
        if e.is_x86 or e.lanes == host.get_isa().lanes or e.isa.machine != host.get_isa().machine:
            return emit_inline(self, weights, inputs)
        if name not in e.module.globals:
            result_type = ir.VectorType(ir.IntType(32), e.lanes)
            signature = ir.FunctionType(result_type, [weights.ir.type, inputs.ir.type])
            function, caller = ir.Function(e.module, signature, name), e.builder
            function.linkage = "internal"
            function.attributes.add("noinline")
            e.builder = ir.IRBuilder(function.append_basic_block())
            e.builder.ret(emit_inline(self, *map(e._wrap_value, function.args)).ir)
            e.builder = caller
        return e._wrap_value(e.builder.call(e.module.globals[name], [weights.ir, inputs.ir]))

    dot_class._compute_products = emit_call


_outline_products(dot.PortableDot)
_outline_products(dot.Int16Dot)
