"""A process forks while another of its threads is stopped at a chosen point of generation."""

import os

import pytest
from support import needs_kernels, run_python

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires os.fork")

HELPERS = """
import faulthandler, os, threading, traceback
import torch, cpullm_ipex.forking

def assert_in_child(check):
    if (pid := os.fork()) == 0:
        faulthandler.dump_traceback_later(120, exit=True)
        try:
            check()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0

# Set when a fork begins: this hook runs before those of cpullm_ipex, which may wait for a lock.
fork_started = threading.Event()
os.register_at_fork(before=fork_started.set)

def fork_during(owner, name, check, child_check=None, resume_on_fork=False):
    '''Stop a thread that runs `check` in its first call of `owner.name`, and fork meanwhile.'''
    original, errors = getattr(owner, name), []
    stopped, resume = threading.Event(), fork_started if resume_on_fork else threading.Event()
    resume.clear()

    def stop_once(*args, **kwargs):
        setattr(owner, name, original)
        stopped.set()
        resume.wait()
        return original(*args, **kwargs)

    setattr(owner, name, stop_once)
    threading.excepthook = errors.append
    (thread := threading.Thread(target=check, daemon=True)).start()
    assert stopped.wait(300), (name, errors)
    assert_in_child(child_check or check)
    resume.set()
    thread.join()
    assert not errors, errors
"""

MODEL = """
import copy
from support import assert_close, build_prompts, build_tiny_model
from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.engine.scheduling.scheduler import Scheduler
from cpullm_ipex.ops.runtime.plan import Plan
from cpullm_ipex.plugin.state import PatchState

reference_model, options = build_tiny_model(), build_prompts(40, 3) | {"max_new_tokens": 6}
expected = reference_model.generate(**options)
model = cpullm_ipex.patch(copy.deepcopy(reference_model))

def check_generate():
    assert model.generate(**options).equal(expected)
    assert cpullm_ipex.describe(model).depth == "program"
"""


def test_child_generates_after_fork_during_generate():
    code = """
expected_beams = reference_model.generate(**options, num_beams=2)
with torch.no_grad():
    expected_logits = reference_model(options["input_ids"][:1]).logits

def check_beams():
    assert model.generate(**options, num_beams=2).equal(expected_beams)

@torch.no_grad()
def check_forward():
    assert_close(model(options["input_ids"][:1]).logits, expected_logits, 1e-4)

check_generate()  # the forking thread now has an OpenMP team
model.config.unused_field = 1  # invalidates the engine
fork_during(PatchState, "build_program", check_generate)  # holds the state's lock
fork_during(Scheduler, "add_request", check_generate)  # holds the engine's lock
fork_during(StepProgram, "run", check_generate)  # within a step
fork_during(StepProgram, "run", check_beams)
fork_during(Plan, "run", check_forward)

# The stopped thread has read its prompt into the KV cache, which the child then overwrites.
cache = model._cpullm_ipex.get_engine(model).engine.runner.cache
values = cache.layers[0].values
fork_during(Scheduler, "append_token", check_generate, lambda: values.fill_(torch.nan))
"""
    run_python(HELPERS + MODEL + code)


def test_generate_that_forks_during_other_threads_step_raises_in_child():
    code = """
import pytest
from cpullm_ipex.engine.scheduling.request import Request, SamplingConfig
shared = model._cpullm_ipex.get_engine(model)

def continue_call():
    shared.add_requests([request := Request([5, 6], SamplingConfig(max_tokens=1), b"")])
    with pytest.raises(RuntimeError, match="forked during this generate"):
        shared.run_until(lambda: bool(request.finish_reason))

fork_during(StepProgram, "run", check_generate, continue_call)
"""
    run_python(HELPERS + MODEL + code)


@needs_kernels
def test_child_compiles_after_fork_during_compilation():
    code = """
from llvmlite import binding
from cpullm_ipex.ops.jit import compiler
from cpullm_ipex.ops.runtime.plan import Plan

def fill_kernel(e, out, *, value):
    out[0] = e.constant(value)

def check_kernel(value):
    plan, out = Plan({}), torch.zeros(1, dtype=torch.int64)
    plan.add_kernel("other", fill_kernel, out, value=value)
    plan.run()
    assert out.item() == value

class LlvmCall:
    @staticmethod
    def run():
        pass

def hold_llvm_lock():
    with binding.ffi.lib._lock:
        LlvmCall.run()

fork_during(compiler, "_load_kernel", lambda: check_kernel(1), lambda: check_kernel(2), True)
fork_during(LlvmCall, "run", hold_llvm_lock, lambda: check_kernel(3), True)
"""
    run_python(HELPERS + code)


def test_child_uses_llm_after_fork_during_llm_generate(tiny):
    code = f"""
import transformers
from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.offline.local_engine import LocalEngine
llm, prompt = cpullm_ipex.LLM({str(tiny)!r}), list(range(5, 45))
reference_model = transformers.AutoModelForCausalLM.from_pretrained({str(tiny)!r})
expected = reference_model.generate(torch.tensor([prompt]), max_new_tokens=60)[0, 40:].tolist()

def check_generate():
    params = cpullm_ipex.SamplingParams(temperature=0, max_tokens=60)
    assert llm.generate([prompt], params, use_tqdm=False)[0].outputs[0].token_ids == expected
    assert not llm._engine.worker.has_work

fork_during(LocalEngine, "_abort_unfinished", check_generate)  # holds only the call lock
fork_during(StepProgram, "run", check_generate, resume_on_fork=True)  # within a step
"""
    run_python(HELPERS + code)
