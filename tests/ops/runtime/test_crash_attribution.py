"""A crash in any kernel must disable an op that stops the kernel from being launched again."""

import pytest
import torch
from support import build_prompts, build_tiny_model, needs_kernels

import cpullm_ipex
from cpullm_ipex.ops.dispatch.backends import BackendSpec
from cpullm_ipex.ops.runtime import heartbeat
from cpullm_ipex.ops.runtime.command_buffer import CommandBuffer


@needs_kernels
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_disabling_attributed_ops_removes_their_kernels(quantization, monkeypatch):
    launched, append = set(), CommandBuffer.append

    def record_launch(self, kernel, arguments, op_id, *rest):
        launched.add(heartbeat.KernelHeartbeat(0, op_id).ops)
        append(self, kernel, arguments, op_id, *rest)

    def run_model(disabled_ops):
        launched.clear()
        model = build_tiny_model(
            "granitemoe", torch.bfloat16, intermediate_size=64, logits_scaling=2.0
        )
        cpullm_ipex.patch(model, quantization, BackendSpec("auto", frozenset(disabled_ops)))
        model.generate(**build_prompts(40), max_new_tokens=2)
        return set(launched)

    monkeypatch.setattr(CommandBuffer, "append", record_launch)
    attributions = run_model([])
    assert () not in attributions
    assert {("attention",), ("norm",), ("rope",), ("experts",)} <= attributions
    for ops in attributions:
        assert ops not in run_model(ops)
