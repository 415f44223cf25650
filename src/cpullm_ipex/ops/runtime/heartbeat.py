"""The progress of this process's kernels, in a structure that another process can read.

This module does not import torch, so that the supervisor can use it.
"""

import ctypes

# For each `op` of `Plan.add_kernel`, the entries of the backend table that its crash disables.
DISABLED_OPS = {
    "linear": ("linear_few_rows", "linear_many_rows", "experts"),
    **{op: (op,) for op in ("quantized", "experts", "norm", "elementwise", "rope", "gather")},
    "attention": ("attention",),
    "other": (),  # a kernel with no torch fallback
}
OP_IDS = [None, *DISABLED_OPS]  # None means that no kernel is running


class KernelHeartbeat(ctypes.Structure):
    _fields_ = [
        ("num_launches", ctypes.c_int64),  # incremented at each kernel launch
        ("current_op_id", ctypes.c_int64),  # the running kernel's op, as an index into OP_IDS
    ]

    @property
    def ops(self) -> tuple[str, ...]:
        """The ops to disable if the running kernel crashes."""
        return DISABLED_OPS[OP_IDS[self.current_op_id] or "other"]


current = KernelHeartbeat()  # an engine process replaces it with one in shared memory
