"""Fake backend checks, for the probe's child process to run."""

import ctypes
import os


def return_timing(backend, dtype):
    return {"jit": 1.0, "torch-float32": 0.9, "torch": 0.5}[backend]


def exit_process(backend, dtype):
    os.write(2, b"Unable to get JIT kernel for brgemm\n")
    os._exit(1)


def crash_process(backend, dtype):
    ctypes.string_at(0)


def raise_mismatch(backend, dtype):
    raise RuntimeError("output mismatch")
