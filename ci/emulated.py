"""What ci/qemu.sh runs on each CPU: emulated.py INTERPRETER EXPECTED_ISA EXPECTED_ATTENTION."""

import copy
import multiprocessing
import sys

import torch
import transformers

import cpullm_ipex
from cpullm_ipex.ops.dispatch import probe
from cpullm_ipex.ops.hardware import host

sys.executable, expected_isa, expected_attention = sys.argv[1:]
multiprocessing.set_executable(sys.executable)
probe.TIMEOUT = 3600  # LLVM itself is emulated, and the host may be busy
assert getattr(host.get_isa(), "name", "none") == expected_isa, host.get_isa()
# "jit" raises unless every kernel matches its PyTorch reference in the probe.
backend = "auto" if expected_isa == "none" else "jit"

torch.manual_seed(0)
sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
config = transformers.LlamaConfig(**sizes, num_attention_heads=2, initializer_range=0.2)
original, ids = transformers.LlamaForCausalLM(config).eval(), torch.randint(3, 200, (1, 40))
expected = original.generate(ids, min_new_tokens=8, max_new_tokens=8)

model = cpullm_ipex.patch(copy.deepcopy(original), backend=backend)
print(description := cpullm_ipex.describe(model), flush=True)
assert (description.depth, description.attention) == ("program", expected_attention)
assert model.generate(ids, min_new_tokens=8, max_new_tokens=8).equal(expected)

model = cpullm_ipex.patch(model, "int4", backend=backend)
assert model.generate(ids, min_new_tokens=8, max_new_tokens=8).shape == expected.shape
print("Greedy tokens equal the unpatched model's, and int4 generates.")
