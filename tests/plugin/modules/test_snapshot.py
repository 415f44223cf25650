import pytest
import torch
from support import build_tiny_model
from torch import nn

import cpullm_ipex
from cpullm_ipex.plugin.modules.snapshot import Snapshot
from cpullm_ipex.plugin.state import get_patch_state

CHANGES = {
    "attribute": lambda layer: setattr(layer.self_attn, "scaling", 0.3),
    "new attribute": lambda layer: setattr(layer.self_attn, "sliding_window", 4),
    "attribute removed": lambda layer: delattr(layer.self_attn, "scaling"),
    "training": lambda layer: layer.train(),
    "child": lambda layer: setattr(layer.mlp, "act_fn", nn.GELU()),
    "class": lambda layer: setattr(layer.mlp.act_fn, "__class__", nn.GELU),
    "forward": lambda layer: setattr(layer.mlp, "forward", lambda x: x),
    "hook": lambda layer: layer.mlp.register_forward_hook(print),
    "forward pre-hook": lambda layer: layer.mlp.register_forward_pre_hook(print),
    "bias": lambda layer: setattr(layer.mlp.up_proj, "bias", nn.Parameter(torch.ones(1))),
    "dtype": lambda layer: layer.mlp.half(),
    "parameter dict": lambda layer: setattr(layer.mlp.up_proj, "_parameters", {}),
    "buffer": lambda layer: layer.register_buffer("factor", torch.ones(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_snapshot_detects_change(change):
    model = build_tiny_model()
    snapshot = Snapshot(model)
    assert snapshot.is_current()
    CHANGES[change](model.model.layers[-1])
    assert not snapshot.is_current()


def test_global_hook_invalidates_snapshot_only_while_registered():
    snapshot = Snapshot(build_tiny_model())
    with nn.modules.module.register_module_forward_hook(print):
        assert not snapshot.is_current()
    assert snapshot.is_current()


def test_forward_and_generate_reuse_engine():
    model, ids = cpullm_ipex.patch(build_tiny_model()), torch.tensor([[1, 2, 3]])
    engine = get_patch_state(model).get_engine(model)
    with torch.no_grad():
        model.eval()(ids)
        model.lm_head.weight.mul_(2)
    model.generate(ids, max_new_tokens=2)
    model.generate(ids, max_new_tokens=2, num_beams=2)
    assert get_patch_state(model).get_engine(model) is engine
