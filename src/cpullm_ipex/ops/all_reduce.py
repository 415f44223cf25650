"""All-reduce across the ranks of one host through shared memory, inside the parallel region.

Each rank has a counter and two slots, used alternately. It reuses a slot only after every rank has
incremented its counter for the round in between, and so has finished reading that slot.
"""

import torch

from .jit.emitter import Emitter
from .jit.values import Pointer, Value
from .runtime import thread_pool
from .runtime.plan import Plan, RowCount, check_tensor
from .runtime.thread_pool import LINE_WORDS

SPINS_BEFORE_YIELD = 2000  # ranks may outnumber the cores


class ShmAllReduce:
    def __init__(self, memory: torch.Tensor, rank: int, rank_count: int) -> None:
        """`memory` is `compute_buffer_bytes` zeroed bytes, which all the ranks have mapped."""
        self._rank, self._rank_count = rank, rank_count
        self._counters = memory[: rank_count * LINE_WORDS * 8].view(torch.int64)
        self._slots = (
            memory[rank_count * LINE_WORDS * 8 :].view(torch.float32).view(rank_count, 2, -1)
        )

    @staticmethod
    def compute_buffer_bytes(rank_count: int, value_count: int) -> int:
        return rank_count * (LINE_WORDS * 8 + 2 * value_count * 4)

    def __call__(self, plan: Plan, x: torch.Tensor, rows: RowCount) -> None:
        check_tensor("the all-reduce input", x, (rows.capacity, x.shape[1]))
        if x.numel() > (slot_size := self._slots.shape[2]):
            raise ValueError(
                f"the all-reduce input has {x.numel()} values, but a slot holds {slot_size}"
            )
        arguments = (
            x,
            rows,
            x.shape[1],
            self._slots,
            slot_size,
            self._counters,
            self._rank,
            self._rank_count,
        )
        plan.add_kernel("other", exchange_kernel, *arguments, reduces=False)
        plan.add_kernel(
            "other",
            wait_at_barrier_kernel,
            self._counters,
            self._rank,
            self._rank_count,
            thread_pool.get_torch_symbol("sched_yield"),
        )
        plan.add_kernel("other", exchange_kernel, *arguments, reduces=True)


def exchange_kernel(
    e: Emitter,
    x: Pointer,
    rows: Value,
    width: Value,
    slots: Pointer,
    slot_size: Value,
    counters: Pointer,
    rank: Value,
    rank_count: Value,
    *,
    reduces: bool,
) -> None:
    """Copy `x` to this rank's slot or, with `reduces`, replace it with the sum of all slots.

    Every rank adds in the same order, so the results are bitwise identical.
    """
    slot_index = (counters[rank * LINE_WORDS] + int(reduces)) % 2
    start, stop = e.get_thread_range(rows * width)
    for i, lanes in e.vectorized_range(stop - start):
        local, slot = x + start + i, slots + slot_index * slot_size + start + i
        if not reduces:
            (slot + 2 * rank * slot_size).store(local.load(lanes))
            continue
        total = e.variable(0.0, lanes)
        for peer in e.range(0, rank_count):
            total.value += (slot + 2 * peer * slot_size).load(lanes)
        local.store(total.value)


def wait_at_barrier_kernel(
    e: Emitter, counters: Pointer, rank: Value, rank_count: Value, sched_yield: Value
) -> None:
    with e.if_then(e.thread_index.equals(0)):
        previous_round, spin_count = e.atomic_increment(counters + rank * LINE_WORDS), e.variable(0)
        for peer in e.range(0, rank_count):
            peer_counter = counters + peer * LINE_WORDS
            for _ in e.while_loop(lambda: e.atomic_load(peer_counter) <= previous_round):  # noqa: B023
                thread_pool.emit_pause(e)
                spin_count.value += 1
                with e.if_then(spin_count.value > SPINS_BEFORE_YIELD):
                    e.call(sched_yield)
