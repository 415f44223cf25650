"""A plan is a list of ops over fixed buffers: built and validated once, run many times."""

import ctypes
import struct
from collections.abc import Callable, Mapping
from typing import Any

import torch

from ..hardware import host
from ..jit import compiler
from . import heartbeat, thread_pool
from .command_buffer import CommandBuffer, PrefetchDescriptor

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


Workspaces = dict[tuple[str, int], torch.Tensor]


class RowCount:
    """A row count that may change between runs of a plan, up to `capacity`."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.storage = ctypes.c_int64(capacity)

    @property
    def value(self) -> int:
        return self.storage.value

    @value.setter
    def value(self, value: int) -> None:
        if not 0 <= value <= self.capacity:
            raise ValueError(f"{value} rows do not fit in buffers with capacity={self.capacity}")
        self.storage.value = value


def check_tensor(
    name: str,
    tensor: torch.Tensor | None,
    shape: tuple[int, ...],
    dtypes: tuple[torch.dtype, ...] = (torch.float32,),
) -> None:
    """Validate the shape, dtype and layout of `tensor`, since a kernel gets only its address."""
    if tensor is None:
        return
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {tuple(tensor.shape)}; expected {shape}")
    if tensor.dtype not in dtypes:
        raise TypeError(
            f"{name} has dtype {tensor.dtype}; expected {' or '.join(map(str, dtypes))}"
        )
    if not (tensor.is_cpu and tensor.is_contiguous()):
        raise ValueError(f"{name} must be a contiguous tensor on the CPU")


class Plan:
    """A list of kernel launches and torch calls. `backends` maps op names to backend names."""

    def __init__(
        self,
        backends: Mapping[str, str],
        isa: host.Isa | None = None,
        workspaces: Workspaces | None = None,  # shared among plans that never run concurrently
    ) -> None:
        self.backends = backends
        self.num_torch_calls = 0
        self._isa = isa or host.get_isa()
        self._steps: list[CommandBuffer | Callable[[], object]] = []
        self._operands: list[object] = []  # keeps alive the memory that launches point to
        self._workspaces = {} if workspaces is None else workspaces

    @property
    def isa(self) -> host.Isa:
        if self._isa is None:
            raise RuntimeError("this host has no instruction set that the kernels support")
        return self._isa

    def add_kernel(
        self,
        op: str,
        kernel: compiler.Kernel,
        *arguments: torch.Tensor | RowCount | int | float | None,
        barrier: bool = True,
        serial_row_count: RowCount | None = None,
        weights: PrefetchDescriptor | None = None,
        **options: Any,
    ) -> None:
        """Append a kernel launch. Without `barrier`, the next launch may overlap this one.

        `op` is a key of `DISABLED_OPS`. It selects what falls back to torch if the kernel crashes.
        While `serial_row_count` is 1, the kernel takes less time than a barrier. It then runs on
        one thread, and two such launches need no barrier between them. Threads that wait at a
        barrier prefetch the next launch's `weights`.
        """
        argument_types, words = zip(*map(self._encode_argument, arguments), strict=True)
        specialization = compiler.KernelSpecialization(
            kernel, self.isa, argument_types, tuple(options.items())
        )
        commands = self._steps[-1] if self._steps else None
        if not isinstance(commands, CommandBuffer):
            self._steps.append(commands := CommandBuffer())
        _, row_count_address = self._encode_argument(serial_row_count)
        address, op_id = compiler.get_kernel_address(specialization), heartbeat.OP_IDS.index(op)
        commands.append(address, words, op_id, barrier, row_count_address, weights)

    def _encode_argument(self, argument: object) -> tuple[torch.dtype | str | None, int]:
        if argument is None:
            return None, 0
        if isinstance(argument, int):
            return "int", argument
        if isinstance(argument, float):
            return "float", struct.unpack("i", struct.pack("f", argument))[0]
        if isinstance(argument, RowCount):
            self._operands.append(argument)
            return "count", ctypes.addressof(argument.storage)
        assert isinstance(argument, torch.Tensor)
        self._operands.append(argument.untyped_storage())  # outlives `parameter.data = ...`
        return argument.dtype, argument.data_ptr()

    def add_torch_call(self, function: Callable[[], object]) -> None:
        """Append torch code. The parallel region ends before it and a new one starts after."""
        self._steps.append(function)
        self.num_torch_calls += 1

    def get_workspace(self, name: str, size: int) -> torch.Tensor:
        """Return a float32 buffer that ops share by `name`. Any op may overwrite its contents."""
        if (name, size) not in self._workspaces:
            self._workspaces[name, size] = allocate_float32(size)
        return self._workspaces[name, size]

    def run(self, thread_count: int | None = None) -> None:
        if not self.num_torch_calls:
            self._run_steps(thread_count)
            return
        with torch.inference_mode(), torch.autocast("cpu", enabled=False):
            self._run_steps(thread_count)

    def _run_steps(self, thread_count: int | None) -> None:
        for step in self._steps:
            if isinstance(step, CommandBuffer):
                address = step.words.buffer_info()[0]
                thread_pool.run_commands(
                    self.isa, address, len(step), thread_count or thread_pool.get_thread_count()
                )
            else:
                step()


def allocate_float32(*shape: int) -> torch.Tensor:
    """Return an uninitialized float32 CPU tensor, whatever torch's default dtype and device."""
    return torch.empty(shape, dtype=torch.float32, device="cpu")
