"""Write a GGUF file with random weights, for timing both cpullm_ipex and llama.cpp.

As a command, write a Q4_0 model with the dimensions of Llama 3 8B.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np

QuantizationType = gguf.GGMLQuantizationType


class LlamaDimensions(NamedTuple):
    hidden_size: int = 4096
    intermediate_size: int = 14336
    num_heads: int = 32
    num_kv_heads: int = 8
    head_dim: int = 128
    num_layers: int = 32
    vocab_size: int = 128256


def write_gguf(path: str | Path, dimensions: LlamaDimensions) -> None:
    """Write Q4_0 with a Q8_0 head, or F16 if the dimensions are not multiples of 32."""
    hidden_size, intermediate_size, num_heads, num_kv_heads, head_dim, num_layers, vocab_size = (
        dimensions
    )
    query_size, kv_size = num_heads * head_dim, num_kv_heads * head_dim
    matrices = {
        "attn_q": (query_size, hidden_size),
        "attn_k": (kv_size, hidden_size),
        "attn_v": (kv_size, hidden_size),
    }
    matrices |= {
        "attn_output": (hidden_size, query_size),
        "ffn_down": (hidden_size, intermediate_size),
    }
    matrices |= {
        "ffn_gate": (intermediate_size, hidden_size),
        "ffn_up": (intermediate_size, hidden_size),
    }
    writer, random = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_key_length(head_dim)
    writer.add_value_length(head_dim)
    writer.add_context_length(8192)
    writer.add_embedding_length(hidden_size)
    writer.add_feed_forward_length(intermediate_size)
    writer.add_block_count(num_layers)
    writer.add_head_count(num_heads)
    writer.add_head_count_kv(num_kv_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_vocab_size(vocab_size)
    writer.add_tokenizer_model("none")

    def add_matrix(name: str, shape: tuple[int, int], quantization_type: QuantizationType) -> None:
        if hidden_size % 32 or intermediate_size % 32:
            writer.add_tensor(f"{name}.weight", random.normal(0, 0.02, shape).astype(np.float16))
            return
        block_bytes, block_count = (
            gguf.GGML_QUANT_SIZES[quantization_type][1],
            shape[0] * shape[1] // 32,
        )
        blocks = random.integers(2**16, size=(block_count, block_bytes // 2), dtype=np.uint16)
        blocks[:, 0] = np.float16(0.002).view(np.uint16) | blocks[:, 0] & 0x8000
        writer.add_tensor(
            f"{name}.weight",
            blocks.view(np.uint8).reshape(shape[0], -1),
            raw_dtype=quantization_type,
        )

    for name in ("token_embd", "output"):
        add_matrix(name, (vocab_size, hidden_size), QuantizationType.Q8_0)
    writer.add_tensor("output_norm.weight", np.ones(hidden_size, np.float32))
    for layer in range(num_layers):
        for name in ("attn_norm", "ffn_norm"):
            writer.add_tensor(f"blk.{layer}.{name}.weight", np.ones(hidden_size, np.float32))
        for name, shape in matrices.items():
            add_matrix(f"blk.{layer}.{name}", shape, QuantizationType.Q4_0)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_path")
    write_gguf(parser.parse_args().output_path, LlamaDimensions())


if __name__ == "__main__":
    main()
