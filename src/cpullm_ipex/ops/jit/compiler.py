"""Compile a kernel's Python function, and load its machine code."""

import functools
import gc
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from llvmlite import binding

from ... import forking
from ..hardware.host import Isa
from . import disk_cache
from .emitter import Emitter
from .values import F32, I32, Pointer, Value

Kernel = Callable[..., None]


class KernelSpecialization(NamedTuple):
    """One compiled form of a kernel.

    Each of `argument_types` describes a positional argument: a dtype for a tensor, "int", "float",
    "count" for an integer read through its address, or None for an absent argument. `options` are
    the keyword arguments, which are constants in the machine code.
    """

    kernel: Kernel
    isa: Isa
    argument_types: tuple[torch.dtype | str | None, ...]
    options: tuple[tuple[str, Any], ...] = ()

    @property
    def key(self) -> str:
        return repr((self.kernel.__module__, self.kernel.__name__, *self[1:]))


_lock = threading.Lock()  # LLVM's global context is not thread-safe
# Each kernel's address, and the library that keeps its code mapped.
_loaded_kernels: dict[KernelSpecialization, tuple[int, object]] = {}

# llvmlite holds its own lock during each LLVM call, including those of finalizers.
forking.hold_during_fork(binding.ffi.lib._lock)
forking.hold_during_fork(_lock)


def get_kernel_address(specialization: KernelSpecialization) -> int:
    """Return the kernel's entry point, after reading it from the cache or compiling it."""
    if (entry := _loaded_kernels.get(specialization)) is None:
        with _lock:
            entry = _loaded_kernels[specialization] = _loaded_kernels.get(
                specialization
            ) or _load_kernel(specialization)
    return entry[0]


def generate_assembly(specialization: KernelSpecialization) -> str:
    """Return the kernel's assembly listing. `specialization.isa` need not match the host."""
    with _lock:
        machine = _create_target_machine(specialization.isa)
        return machine.emit_assembly(_build_optimized_module(specialization, machine))


def _load_kernel(specialization: KernelSpecialization) -> tuple[int, object]:
    code = disk_cache.read_entry(specialization.key)
    if code is None:
        with _create_target_machine(specialization.isa) as machine:
            code = machine.emit_object(_build_optimized_module(specialization, machine))
        disk_cache.write_entry(specialization.key, code)
        gc.collect()  # the traced IR holds megabytes in reference cycles
    name = specialization.kernel.__name__
    library = binding.JITLibraryBuilder().add_object_img(code).add_current_process()
    linked = library.export_symbol(name).link(_get_linker(), f"{name}{len(_loaded_kernels)}")
    return linked[name], linked


@functools.cache
def _get_linker() -> binding.LLJIT:
    """Return the process's JIT linker.

    JITLink maps code next to its constants. MCJIT may map them 2 GB apart, and then aborts.
    """
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.create_lljit_compiler(use_jit_link=True)


def _create_target_machine(isa: Isa) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(f"{isa.machine}-unknown-linux-gnu").create_target_machine(
        cpu=isa.cpu,
        features=",".join(f"+{feature}" for feature in isa.features),
        opt=3,
        reloc="pic" if isa.machine == "x86_64" else "default",
        codemodel="small" if isa.machine == "x86_64" else "large",
        jit=True,
    )


def _decode_argument(
    e: Emitter, index: int, argument_type: torch.dtype | str | None
) -> Pointer | Value | None:
    word = e.argument_words[index]
    if isinstance(argument_type, torch.dtype):
        return e.pointer(word, argument_type)
    if argument_type == "count":
        return e.pointer(word, torch.int64).load()
    if argument_type == "float":
        return word.to(I32).view(F32)
    return word if argument_type == "int" else None


def _build_optimized_module(
    specialization: KernelSpecialization, machine: binding.TargetMachine
) -> binding.ModuleRef:
    e = Emitter(specialization.kernel.__name__, specialization.isa)
    arguments = [
        _decode_argument(e, index, argument_type)
        for index, argument_type in enumerate(specialization.argument_types)
    ]
    specialization.kernel(e, *arguments, **dict(specialization.options))
    e.builder.ret_void()
    module = binding.parse_assembly(str(e.module))
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    # Kernels vectorize and unroll explicitly.
    tuning = binding.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    tuning.loop_unrolling = tuning.loop_interleaving = False
    passes = binding.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(module, passes)
    return module
