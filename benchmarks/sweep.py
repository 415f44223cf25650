"""Patch every causal architecture in transformers as a tiny seeded model, and print a table.

Each row gives the patch depth, the server's runner, and whether the logits, the greedy tokens and
the served tokens match the unpatched model's. It takes minutes, so it is not part of the tests.
"""

import copy
import logging
import signal
import sys
import warnings

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import cpullm_ipex
from cpullm_ipex.engine.program.step_program import StepProgram
from cpullm_ipex.engine.scheduling.request import Request, SamplingConfig
from cpullm_ipex.options import CapacityOptions
from cpullm_ipex.plugin.fallback import UnsupportedError
from cpullm_ipex.plugin.lowering.tiny_config import get_size_attributes
from cpullm_ipex.plugin.runners.factory import build_engine
from cpullm_ipex.plugin.runners.packed import PackedModelRunner
from cpullm_ipex.plugin.runners.sequential import SequentialModelRunner

VOCAB_SIZE = 300
NEW_TOKENS = 6
MAX_PARAMETERS = 30_000_000
TIMEOUT_SECONDS = 30
SIZES = {
    "hidden_size": 64,
    "hidden_size_per_layer_input": 16,
    "intermediate_size": 48,
    "moe_intermediate_size": 48,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "head_dim": 16,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
    "qk_rope_head_dim": 8,
    "qk_nope_head_dim": 8,
    "rotary_dim": 8,
    "sliding_window": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "vocab_size": VOCAB_SIZE,
    "bos_token_id": 1,
    "pad_token_id": 0,
}
RUNNER_LABELS = {
    StepProgram: "program",
    PackedModelRunner: "packed",
    SequentialModelRunner: "one at a time",
}


def build_tiny_model(model_type: str) -> transformers.PreTrainedModel:
    default_config = transformers.AutoConfig.for_model(model_type).get_text_config(decoder=True)
    sizes = get_size_attributes(default_config, SIZES)
    sizes |= {"is_decoder": True} if hasattr(default_config, "is_decoder") else {}
    # Some architectures have a fixed pattern of layers.
    for layer_override in ({"num_hidden_layers": 6}, {}):
        try:
            config = type(default_config)(**sizes | layer_override)
            with torch.device("meta"):
                parameter_count = transformers.AutoModelForCausalLM.from_config(
                    config
                ).num_parameters()
        except Exception:
            continue
        if parameter_count <= MAX_PARAMETERS:
            torch.manual_seed(0)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
            for parameter in model.parameters():
                if parameter.ndim > 1:  # large enough that every layer changes the logits
                    parameter.data.normal_(std=0.1)
            model.generation_config = transformers.GenerationConfig(pad_token_id=0)
            return model.eval()
    raise ValueError("no tiny config")


def serve_prompt(model: transformers.PreTrainedModel, prompt: list[int]) -> tuple[str, list[int]]:
    engine = build_engine(model, CapacityOptions(64))
    engine.add_request(
        request := Request(prompt, SamplingConfig(temperature=0, max_tokens=NEW_TOKENS))
    )
    while engine.scheduler.has_unfinished_requests:
        engine.step()
    return RUNNER_LABELS[type(engine.runner)], list(request.token_ids)


@torch.no_grad()
def check_architecture(model_type: str) -> list[str] | None:
    """Return the table cells, or None if the unpatched model does not run at these sizes."""
    input_ids = torch.randint(3, VOCAB_SIZE, (1, 20), generator=torch.Generator().manual_seed(0))
    try:
        reference_model = build_tiny_model(model_type)
        expected_logits, expected_tokens = (
            reference_model(input_ids).logits,
            reference_model.generate(input_ids, max_new_tokens=NEW_TOKENS),
        )
    except Exception:
        return None
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    patch_matches = (
        torch.dist(model(input_ids).logits, expected_logits) <= 1e-3 * expected_logits.norm()
    )
    patch_matches &= model.generate(input_ids, max_new_tokens=NEW_TOKENS).equal(expected_tokens)
    depth = cpullm_ipex.describe(model).depth
    try:
        runner_label, served_tokens = serve_prompt(model, input_ids[0].tolist())
    except UnsupportedError:
        return [depth, "refused", "NO, cannot be served" if patch_matches else "NO"]
    # In a few architectures `generate` disagrees with the model's `forward`, which serving follows.
    while served_tokens != expected_tokens[0].tolist() and input_ids.shape != expected_tokens.shape:
        input_ids = torch.cat(
            [input_ids, reference_model(input_ids).logits[:, -1:].argmax(-1)], dim=1
        )
    serving_matches = served_tokens in (expected_tokens[0].tolist(), input_ids[0].tolist())
    result = "NO" if not patch_matches else "yes" if serving_matches else "NO, when served"
    return [depth, runner_label, result]


def main() -> None:
    def raise_timeout(*_: object) -> None:
        raise TimeoutError

    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    signal.signal(signal.SIGALRM, raise_timeout)
    print("| Family | Depth | Served | Matches unpatched |\n| --- | --- | --- | --- |")
    skipped = []
    for model_type in sys.argv[1:] or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        signal.alarm(TIMEOUT_SECONDS)
        try:
            cells = check_architecture(model_type)
        except Exception as error:
            cells = ["", "", f"NO: {error!r}"[:200]]
        signal.alarm(0)
        if cells:
            print(f"| {model_type} | {' | '.join(cells)} |", flush=True)
        else:
            skipped.append(model_type)
    print(
        f"\nNot checked, since these sizes give no unpatched model that runs: {', '.join(skipped)}."
    )


if __name__ == "__main__":
    main()
