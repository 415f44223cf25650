"""Run every op at odd sizes, on copies of its tensors that are adjacent to guard pages."""

import ctypes
import functools
import mmap
import os
import random

import torch
from attention_cases import AttentionCase
from support import LAYOUTS, build_plan, build_random_weights, has_brgemm, run_plan

from cpullm_ipex.attention.kv_cache import LayerCache, write_cache
from cpullm_ipex.attention.metadata import AttentionMetadata, Chunk
from cpullm_ipex.attention.paged import AttentionParams, paged_attention
from cpullm_ipex.ops.gather import Indices, gather
from cpullm_ipex.ops.gemm.dense import DenseWeight
from cpullm_ipex.ops.gemm.linear import linear
from cpullm_ipex.ops.lora import LoRAMapping, LoRAWeights, add_lora
from cpullm_ipex.ops.moe.experts import ExpertWeights, experts
from cpullm_ipex.ops.moe.routing import ExpertRouting, route_tokens
from cpullm_ipex.ops.rowwise.elementwise import elementwise
from cpullm_ipex.ops.rowwise.norm import Norm, norm
from cpullm_ipex.ops.rowwise.rope import rope
from cpullm_ipex.ops.runtime.plan import Plan, RowCount

PAGE_SIZE = mmap.PAGESIZE
original_encode = Plan._encode_argument
guarded_copies = {}


def add_guard_pages(plan, argument, at_end):
    argument_type, word = original_encode(plan, argument)
    if not isinstance(argument, torch.Tensor):
        return argument_type, word
    storage = argument.untyped_storage()
    start, size = storage.data_ptr(), storage.nbytes()
    if start not in guarded_copies:
        memory = mmap.mmap(-1, size + -size % PAGE_SIZE + 2 * PAGE_SIZE)
        base = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        for guard_page in (base, base + len(memory) - PAGE_SIZE):
            assert not ctypes.CDLL(None).mprotect(
                ctypes.c_void_p(guard_page), ctypes.c_size_t(PAGE_SIZE), 0
            )
        guarded_copies[start] = (
            ctypes.memmove(base + PAGE_SIZE + at_end * (-size % PAGE_SIZE), start, size),
            memory,
        )
    return argument_type, guarded_copies[start][0] + word - start


def main(target):
    random.seed(0)
    for attempt in range(24):
        Plan._encode_argument = functools.partialmethod(add_guard_pages, at_end=attempt % 2)
        plan, randn = build_plan(target), torch.randn
        num_rows, out_features, in_features = (
            random.choice([1, 2, 5, 13, 33]),
            random.randrange(1, 120),
            random.randrange(33, 300),
        )
        x, row_count, indices = (
            randn(num_rows, in_features),
            RowCount(num_rows),
            Indices("row", num_rows, out_features),
        )
        indices.set_indices([out_features - 1] * num_rows)
        dense = DenseWeight(randn(out_features, in_features).bfloat16(), randn(out_features))
        for weights in (
            dense,
            *(
                build_random_weights(layout, out_features, in_features)[0]
                for layout in LAYOUTS[::3]
            ),
        ):
            linear(
                plan,
                x,
                row_count,
                [(weights, randn(num_rows, out_features))],
                activation="silu",
                up=weights,
            )
            gather(plan, weights, indices, randn(num_rows, in_features))
        plan.backends["linear"], vnni_weight = (
            "jit-bfloat16",
            DenseWeight(randn(out_features, 96).bfloat16()),
        )
        linear(plan, randn(num_rows, 96), row_count, [(vnni_weight, randn(num_rows, out_features))])
        plan.backends["linear"] = "jit"
        norm(
            plan,
            x,
            row_count,
            Norm(randn(in_features), 1e-5, randn(in_features), True),
            randn(num_rows, in_features),
            randn(num_rows, in_features),
        )
        elementwise(
            plan,
            x,
            row_count,
            randn(num_rows, in_features),
            multiplier=randn(num_rows, in_features),
            accumulate=True,
        )
        (mapping := LoRAMapping(row_count, [range(2), range(2, 7)])).set_adapters([1] * num_rows)
        add_lora(
            plan,
            x,
            mapping,
            [
                (
                    LoRAWeights(randn(7, in_features), randn(7, out_features)),
                    randn(num_rows, out_features),
                )
            ],
        )
        rope(
            plan, [randn(num_rows, 3, in_features)], row_count, randn(num_rows, 2, in_features // 2)
        )
        route_tokens(plan, randn(num_rows, 5), routing := ExpertRouting(row_count, 5, 2), True)
        dense_experts = ExpertWeights(
            DenseWeight(randn(5 * 74, in_features)), DenseWeight(randn(5 * in_features, 37)), "silu"
        )
        experts(plan, x, dense_experts, routing, randn(num_rows, in_features))
        quantized_weights = (
            build_random_weights(LAYOUTS[0], *shape)[0] for shape in ((5 * 64, 80), (5 * 80, 32))
        )
        experts(
            plan,
            randn(num_rows, 80),
            ExpertWeights(*quantized_weights, "silu"),
            routing,
            randn(num_rows, 80),
        )
        if has_brgemm():
            lengths = [(random.randrange(300), num_rows), (random.randrange(40), 1)]
            case = AttentionCase(lengths, 2, 3, 33, torch.bfloat16)
            metadata = AttentionMetadata(
                num_rows + 1, 2, case.block_tables.numel(), 32 * case.block_tables.shape[1], 3
            )
            metadata.set_chunks(
                [
                    Chunk(cached_count, cached_count + query_count, block_table)
                    for (cached_count, query_count), block_table in zip(
                        lengths, case.block_tables.tolist(), strict=True
                    )
                ]
            )
            cache = LayerCache(case.key_cache, case.value_cache)
            write_cache(
                plan, randn(num_rows + 1, 2, 33), randn(num_rows + 1, 2, 33), cache, metadata
            )
            paged_attention(
                plan, case.query, cache, metadata, AttentionParams(0.1), randn(num_rows + 1, 6, 33)
            )
        run_plan(plan, target, thread_count=random.choice([1, 2, 7]))
        guarded_copies.clear()
    print("in-bounds", flush=True)
    plan = build_plan(target)
    elementwise(plan, randn(1, 5), row_count := RowCount(1), randn(1, 5))
    row_count.storage.value = 2
    if (child := os.fork()) == 0:
        plan.run()
        os._exit(0)
    print(os.waitpid(child, 0)[1] & 127)
