"""Kernels, their torch reference implementations, and their compiler, probes and runtime."""
