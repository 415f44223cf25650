"""The float32 GEMM of prefill attention on hosts where oneDNN has no brgemm kernel."""

from ..ops.jit.emitter import Emitter
from ..ops.jit.values import Operand, Pointer, Value
from .metadata import BLOCK_SIZE

ROW_MULTIPLE = 6  # rows of the register tile; rounding to it also limits oneDNN's kernel count


def emit_gemm(
    e: Emitter,
    shape: tuple[Value, Value | int, Operand],
    a: tuple[Pointer, int],
    b: tuple[Pointer, int],
    c: tuple[Pointer, int],
    accumulate: bool,
) -> None:
    """`c[m, n] (+)= a[m, k] @ b[k, n]` for `shape` (m, n, k). Each matrix has its row stride.

    `m` must be a multiple of ROW_MULTIPLE, and a run-time `n` a multiple of BLOCK_SIZE.
    """
    m, n, k = shape
    tile_width = min(e.lanes * e.isa.registers // 8, BLOCK_SIZE)  # accumulators: 3/4 of registers
    remainder = n % tile_width if isinstance(n, int) else 0

    def emit_columns(column: Value | int, width: int) -> None:
        for row in e.range(0, m, ROW_MULTIPLE):
            outputs = [c[0] + (row + i) * c[1] + column for i in range(ROW_MULTIPLE)]
            accumulators = [
                e.variable(out.load(width) if accumulate else 0.0, width) for out in outputs
            ]
            for index in e.range(0, k):
                b_row = (b[0] + index * b[1] + column).load(width)
                for i, accumulator in enumerate(accumulators):
                    accumulator.value = e.fma(
                        b_row, a[0][(row + i) * a[1] + index], accumulator.value
                    )
                    e.compiler_fence()  # one broadcast at a time, or the accumulators spill
            for out, accumulator in zip(outputs, accumulators, strict=True):
                out.store(accumulator.value)

    for column in e.range(0, n - remainder, tile_width):
        emit_columns(column, tile_width)
    if remainder:
        emit_columns(n - remainder, remainder)
