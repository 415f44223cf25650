"""Kernel launches, encoded as 64-bit words for the thread pool's interpreter."""

import array
from collections.abc import Sequence
from typing import NamedTuple

# A launch is this header followed by its arguments. SERIAL_ROW_COUNT and PREFETCH are addresses, or
# 0.
HEADER_WORDS = 6
KERNEL, ARGUMENT_COUNT, OP_ID, BARRIER, SERIAL_ROW_COUNT, PREFETCH = range(HEADER_WORDS)


class PrefetchDescriptor(NamedTuple):
    """The addresses of a GEMM's weights: task `i` starts `i * stride` bytes into each stream."""

    task_count: int
    stride: int
    streams: list[int]  # addresses


class CommandBuffer:
    """A sequence of kernel launches that run in one parallel region."""

    def __init__(self) -> None:
        self.words = array.array("q")
        self._launch_offsets: list[int] = []
        self._prefetch_tables: list[array.array] = []

    def __len__(self) -> int:
        return len(self._launch_offsets)

    def append(
        self,
        kernel_address: int,
        arguments: Sequence[int],
        op_id: int,
        barrier: bool,
        row_count_address: int,
        prefetch: PrefetchDescriptor | None,
    ) -> None:
        words = self.words
        self._launch_offsets.append(len(words))
        words.extend(
            (kernel_address, len(arguments), op_id, barrier, row_count_address, 0, *arguments)
        )
        if prefetch:
            table = array.array(
                "q",
                (prefetch.task_count, prefetch.stride, len(prefetch.streams), *prefetch.streams),
            )
            self._prefetch_tables.append(table)
            for offset in reversed(
                self._launch_offsets
            ):  # this launch, and all since the previous GEMM
                if words[offset + PREFETCH]:
                    break
                words[offset + PREFETCH] = table.buffer_info()[0]
