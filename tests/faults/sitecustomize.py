"""On an engine's PYTHONPATH, this makes certain prompt tokens inject faults into their step."""

import sys

RAISE_TOKEN, CRASH_TOKEN, HANG_TOKEN, SLOW_TOKEN, ROPE_CRASH_TOKEN = range(49001, 49006)

if "--multiprocessing-fork" in sys.orig_argv:
    import ctypes
    import time

    import torch

    from cpullm_ipex.engine.program.step_program import StepProgram
    from cpullm_ipex.ops.rowwise.rope import rope_kernel
    from cpullm_ipex.ops.runtime.plan import Plan

    def run_with_faults(self, model_input, run=StepProgram.run):
        # Only when followed by a 7, so that no generated token triggers a fault.
        tokens = {
            a
            for a, b in zip(model_input.token_ids, model_input.token_ids[1:], strict=False)
            if b == 7
        }
        if RAISE_TOKEN in tokens:
            raise RuntimeError("an injected fault")
        if CRASH_TOKEN in tokens:
            ctypes.string_at(0)
        if HANG_TOKEN in tokens:
            time.sleep(1000)
        deadline = time.monotonic() + 7 * (SLOW_TOKEN in tokens)
        while time.monotonic() < deadline:
            pass
        if ROPE_CRASH_TOKEN in tokens and self._backends.selected["rope"] == "jit":
            plan = Plan({})
            null = torch.empty(0)
            plan.add_kernel("rope", rope_kernel, null, null, 1, 1, 16, 8)
            plan.run()
        return run(self, model_input)

    StepProgram.run = run_with_faults
