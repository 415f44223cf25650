"""Emit LLVM IR, compile it, and cache the machine code."""
