"""Regenerate these checkpoints: one tiny seeded Llama, quantized by each format's own tool.

The tools' dependencies conflict, so run `python make.py TOOL` in a separate environment for each:
`gptqmodel`, `autoawq` (with transformers 4.51) or `llmcompressor`. Each checkpoint also gets
`expected.safetensors`: the float32 logits of an unpatched model with its dequantized weights.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

CHECKPOINTS_DIRECTORY, VOCAB_SIZE = Path(__file__).parent, 64
torch.manual_seed(0)
CALIBRATION_SAMPLES = torch.randint(VOCAB_SIZE, (32, 64))
TOKEN_IDS = CALIBRATION_SAMPLES[:1, :16]


def write_float_model(directory):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE, initializer_range=0.1, **sizes, **heads
    )
    model = transformers.LlamaForCausalLM(config)
    model.model.layers[0].input_layernorm.weight.data.uniform_(0.3, 2)  # makes act-order permute
    model.half().save_pretrained(directory)
    word_level = Tokenizer(
        models.WordLevel({f"w{i}": i for i in range(VOCAB_SIZE)}, unk_token="w0")
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=word_level, pad_token="w0", eos_token="w2"
    )
    tokenizer.save_pretrained(directory)
    return tokenizer


def store_checkpoint(name, quantized_directory, float_directory, weights):
    """Store a checkpoint. `weights` maps each quantized module to its dequantized weight.

    Each weight has shape `[out_features, in_features]`.
    """
    (directory := CHECKPOINTS_DIRECTORY / name).mkdir(exist_ok=True)
    shutil.copy(Path(quantized_directory, "model.safetensors"), directory)
    config = json.loads(Path(quantized_directory, "config.json").read_text())
    config["quantization_config"].pop("meta", None)  # it contains temporary paths
    (directory / "config.json").write_text(json.dumps(config, indent=1) + "\n")
    model = transformers.LlamaForCausalLM.from_pretrained(float_directory).float()
    float_tensors = {
        key: tensor
        for key, tensor in load_file(directory / "model.safetensors").items()
        if key.endswith(".weight")
    }
    model.load_state_dict(
        float_tensors | {f"{module}.weight": weight for module, weight in weights.items()}
    )
    save_file(
        {"ids": TOKEN_IDS.clone(), "logits": model(TOKEN_IDS).logits},
        directory / "expected.safetensors",
    )


def quantize_with_gptqmodel(float_directory, tokenizer, output_directory):
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    for name, options in {
        "gptq-act-order": {"bits": 4, "group_size": 32, "desc_act": True, "sym": False},
        "gptq-8-bit": {"bits": 8, "group_size": 128, "desc_act": False, "sym": True},
    }.items():
        model = GPTQModel.load(
            float_directory, QuantizeConfig(**options, device="cpu", offload_to_disk=False)
        )
        rows = [
            {"input_ids": row, "attention_mask": [1] * len(row)}
            for row in CALIBRATION_SAMPLES.tolist()
        ]
        model.quantize(rows, backend=BACKEND.TORCH)
        model.save(output_directory)
        modules = GPTQModel.load(
            output_directory, backend=BACKEND.TORCH, device="cpu", dtype=torch.float16
        ).model.named_modules()
        store_checkpoint(
            name,
            output_directory,
            float_directory,
            {
                module_name: module.dequantize_weight().T
                for module_name, module in modules
                if hasattr(module, "qweight")
            },
        )


def quantize_with_autoawq(float_directory, tokenizer, output_directory):
    from awq import AutoAWQForCausalLM
    from awq.utils.packing_utils import dequantize_gemm

    model = AutoAWQForCausalLM.from_pretrained(float_directory, device_map="cpu")
    options = {"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"}
    model.quantize(
        tokenizer, options, calib_data=CALIBRATION_SAMPLES.tolist(), max_calib_seq_len=64
    )
    model.save_quantized(output_directory)
    packed = {
        module_name: module
        for module_name, module in model.model.named_modules()
        if hasattr(module, "qweight")
    }
    store_checkpoint(
        "awq",
        output_directory,
        float_directory,
        {
            module_name: dequantize_gemm(module.qweight, module.qzeros, module.scales, 4, 64).T
            for module_name, module in packed.items()
        },
    )


def quantize_with_llmcompressor(float_directory, tokenizer, output_directory):
    from compressed_tensors.quantization import fake_quantize
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    for scheme in ("W4A16", "W4A16_ASYM", "W8A16", "W8A8"):
        model = transformers.LlamaForCausalLM.from_pretrained(float_directory)
        recipe = QuantizationModifier(targets="Linear", scheme=scheme, ignore=["lm_head"])
        oneshot(model=model, tokenizer=tokenizer, recipe=recipe)
        weights = {
            module_name: fake_quantize(
                module.weight,
                module.weight_scale,
                module.weight_zero_point,
                module.quantization_scheme.weights,
            )
            for module_name, module in model.named_modules()
            if hasattr(module, "weight_scale")
        }
        model.save_pretrained(output_directory, save_compressed=True)
        store_checkpoint(scheme.lower(), output_directory, float_directory, weights)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as float_directory,
        tempfile.TemporaryDirectory() as output_directory,
        torch.no_grad(),
    ):
        globals()[f"quantize_with_{sys.argv[1]}"](
            float_directory, write_float_model(float_directory), output_directory
        )
