import pytest
import torch
from attention_cases import AttentionCase
from hypothesis import example, given, settings
from hypothesis import strategies as st
from support import (
    FLOAT_DTYPES,
    TARGETS,
    assert_close,
    build_plan,
    has_brgemm,
    needs_kernels,
    run_plan,
    run_python,
)

from cpullm_ipex.attention.kv_cache import KVCache, LayerCache, write_cache
from cpullm_ipex.attention.metadata import AttentionMetadata, Chunk
from cpullm_ipex.attention.paged import BF16_BRGEMM, AttentionParams
from cpullm_ipex.attention.paged import paged_attention as add_paged_attention
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.ops.gemm import brgemm
from cpullm_ipex.torch_op import paged_attention

MIXED_LENGTHS = [(0, 5), (700, 1), (33, 130), (0, 1), (31, 2)]
FLOAT16_BRGEMM_SCRIPT = """
import cpullm_ipex, torch
from attention_cases import AttentionCase
from cpullm_ipex.backend_table import get_backends
from cpullm_ipex.ops.gemm import brgemm
from support import assert_close
if get_backends(torch.float16, "auto").selected["attention"] == "brgemm":
    a, b = torch.randn(2, 5, 64).half().float()
    assert_close(brgemm.run_gemm(a, b.T.contiguous()), a @ b.T)
# Five tokens alone run on the decode kernel; as the last tile of 101 they run on brgemm.
for lengths in ([(0, 5)], [(0, 101), (70, 1)]):
    case = AttentionCase(lengths, num_kv_heads=12, queries_per_kv=1, dtype=torch.float16)
    out = torch.ops.cpullm_ipex.paged_attention(*case.arguments, 0.125)
    assert_close(out, case.compute_expected(0.125))
"""


def build_metadata(case):
    chunks = [
        Chunk(cached_count, cached_count + query_count, table.tolist())
        for (cached_count, query_count), table in zip(case.lengths, case.block_tables, strict=True)
    ]
    metadata = AttentionMetadata(
        len(case.query), len(chunks), case.block_tables.numel(), 10_000, case.queries_per_kv
    )
    metadata.set_chunks(chunks)
    return metadata


def run_attention(target, case, params, threads=None, backend=None):
    plan, actual = build_plan(target), torch.empty_like(case.query)
    plan.backends["attention"] = backend or plan.backends["attention"]
    add_paged_attention(
        plan,
        case.query,
        LayerCache(case.key_cache, case.value_cache),
        build_metadata(case),
        params,
        actual,
    )
    run_plan(plan, target, threads)
    return actual


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("queries_per_kv", "head_dim", "dtype"),
    [
        (3, 64, torch.bfloat16),
        (1, 80, torch.float16),
        (7, 33, torch.float32),
        (4, 6, torch.bfloat16),
    ],
    ids=str,
)
@settings(max_examples=10)
@given(
    lengths=st.lists(
        st.tuples(st.integers(0, 300), st.integers(0, 2) | st.integers(3, 110)), max_size=3
    ),
    window=st.none() | st.integers(1, 300),
    threads=st.integers(1, 4),
)
@example(lengths=MIXED_LENGTHS, window=None, threads=2)
@example(lengths=[(4500, 1), (600, 1), (600, 40)], window=8, threads=2)
@example(lengths=[(4500, 2)], window=None, threads=2)
def test_ragged_batch_matches_float64(
    target, queries_per_kv, head_dim, dtype, lengths, window, threads
):
    case = AttentionCase([*lengths, (7, 1)], 2, queries_per_kv, head_dim, dtype)
    actual = run_attention(target, case, AttentionParams(0.2, window), threads)
    assert_close(actual, case.compute_expected(0.2, window))


@needs_kernels
@pytest.mark.parametrize("target", ["neon", "avx2", "avx512"])
@pytest.mark.parametrize(
    ("queries_per_kv", "head_dim", "dtype", "options"),
    [(3, 64, torch.bfloat16, (0.2,)), (7, 33, torch.float32, (0.2, 40))],
    ids=str,
)
def test_jit_prefill_matches_reference_without_brgemm(
    target, queries_per_kv, head_dim, dtype, options, monkeypatch
):
    monkeypatch.delattr(brgemm, "emit_call")
    case = AttentionCase([*MIXED_LENGTHS, (250, 333)], 2, queries_per_kv, head_dim, dtype)
    assert_close(
        run_attention(target, case, AttentionParams(*options), backend="jit"),
        case.compute_expected(*options),
    )


@needs_kernels
@pytest.mark.parametrize("threads", [1, 3, 12])  # tasks of 3 or 4 KV heads, of 2 or 3, and of one
@pytest.mark.parametrize("window", [None, 300])
def test_decode_handles_uneven_head_partitions(threads, window):
    case = AttentionCase([(2100, 1), (40, 1)], 7, 7, 33, torch.float32)
    actual = run_attention("avx2", case, AttentionParams(0.2, window), threads)
    assert_close(actual, case.compute_expected(0.2, window))


@pytest.mark.parametrize("head_dim", [32, 64, 96, 256])
@pytest.mark.parametrize("options", [(0.2,), (0.3, 40, 2.5, torch.arange(6.0))], ids=["", "all"])
def test_bfloat16_queries_are_multiplied_in_bfloat16(head_dim, options):
    if get_backends(torch.bfloat16, "auto").selected["attention"] != BF16_BRGEMM:
        pytest.skip("this host has no bfloat16 products")
    case = AttentionCase([*MIXED_LENGTHS, (250, 333)], head_dim=head_dim, dtype=torch.bfloat16)
    case.query.copy_(case.query.bfloat16())
    expected, other_arguments = case.compute_expected(*options), case.arguments[1:]
    float32_output = paged_attention(case.query, *other_arguments, *options)
    bfloat16_output = paged_attention(case.query.bfloat16(), *other_arguments, *options)
    assert_close(float32_output, expected)
    assert_close(bfloat16_output, expected, 2**-7)
    assert not bfloat16_output.equal(float32_output.bfloat16())


@pytest.mark.parametrize("target", TARGETS)
def test_softcap_and_sinks_match_float64(target):
    case, options = AttentionCase(MIXED_LENGTHS, head_dim=16), (0.9, 40, 2.5, 3 * torch.randn(6))
    assert_close(
        run_attention(target, case, AttentionParams(*options)), case.compute_expected(*options)
    )


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
@pytest.mark.parametrize("threads", [2, 9])
def test_write_cache_fills_only_mapped_slots(target, dtype, threads):
    case = AttentionCase([(0, 70), (0, 1)], head_dim=21, dtype=dtype)
    cache = KVCache(case.block_tables.numel(), 3, 2, 21, dtype)
    key, value = torch.cat(case.keys).float(), torch.cat(case.values).float()
    write_cache(plan := build_plan(target), key, value, cache.layers[1], build_metadata(case))
    run_plan(plan, target, threads)
    assert cache.layers[1].keys.equal(case.key_cache.nan_to_num())
    assert cache.layers[1].values.equal(case.value_cache.nan_to_num())
    assert not any(cache.layers[i].keys.any() or cache.layers[i].values.any() for i in (0, 2))


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("head_dim", [1, 256, 600])
def test_torch_op_accepts_any_head_dim(backend, head_dim):
    case = AttentionCase(MIXED_LENGTHS, 1, 2, head_dim)
    assert_close(
        paged_attention(*case.arguments, 0.05, backend=backend), case.compute_expected(0.05)
    )


def test_torch_op_passes_opcheck():
    options = {"sliding_window": 9, "softcap": 5.0, "sinks": torch.randn(6)}
    arguments = [x.nan_to_num() for x in AttentionCase([(3, 9), (40, 1)], head_dim=16).arguments]
    results = torch.library.opcheck(paged_attention, (*arguments, 0.1), options)
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(
    ("index", "change", "message"),
    [
        (0, lambda query: query[:, :5], "num_heads=5 must be a positive multiple"),
        (0, lambda query: query[..., :8], "query has shape"),
        (0, lambda query: query[:-1], "query_start_loc must be nondecreasing"),
        (1, lambda keys: keys.double(), "float64"),
        (1, lambda keys: keys.mT.contiguous(), "key block has shape"),
        (2, lambda values: values[:1], "same blocks"),
        (3, lambda tables: tables + 99, "block .* is out of range"),
        (3, lambda tables: -tables - 1, "block -. is out of range"),
        (3, lambda tables: tables.float(), "block_tables must be"),
        (5, lambda lengths: lengths + 99, "out of range for a block table of 2 blocks"),
        (5, lambda lengths: lengths - 10, "positions -7"),
    ],
)
def test_torch_op_error_names_invalid_argument(index, change, message):
    arguments = list(AttentionCase([(3, 9), (40, 1)], head_dim=16).arguments)
    arguments[index] = change(arguments[index])
    with pytest.raises((ValueError, TypeError, IndexError), match=message):
        paged_attention(*arguments, 0.1)


def test_float16_5x5x64_runs_on_onednn_jit_kernel(tmp_path):
    if not has_brgemm():
        pytest.skip("this host has no brgemm")
    result = run_python(FLOAT16_BRGEMM_SCRIPT, cwd=tmp_path, ONEDNN_JIT_DUMP="1")
    # The standalone GEMM and attention's GEMMs.
    assert len(list(tmp_path.glob("dnnl_dump_*brgemm*"))) > 1
    assert "plain torch" not in result.stderr


@needs_kernels
def test_attention_falls_back_to_jit_without_brgemm_kernel(tmp_path):
    code = FLOAT16_BRGEMM_SCRIPT + 'print(get_backends(torch.float16, "jit").selected["attention"])'
    result = run_python(code, cwd=tmp_path, ONEDNN_JIT_DUMP="1", ONEDNN_MAX_CPU_ISA="SSE41")
    assert not list(tmp_path.glob("dnnl_dump_*brgemm*"))
    assert result.stdout.splitlines()[-1] == "jit"
    assert "plain torch" not in result.stderr


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("head_dim", [64, 21])
def test_int8_cache_matches_float64(target, head_dim):
    case = AttentionCase([(0, 300), (0, 1), (0, 7)], head_dim=head_dim)
    # Make the values representable in int8, so that the reference is exact.
    for x in (*case.keys, *case.values):
        x *= torch.rand(*x.shape[:2], 1) + 0.5
        scale = x.abs().amax(-1, keepdim=True) / 127
        x.copy_((x / scale).round() * scale)
    cache, metadata = (
        KVCache(case.block_tables.numel(), 1, 2, head_dim, torch.int8).layers[0],
        build_metadata(case),
    )
    cache.keys.fill_(-1)  # a scale with all bits set is NaN
    cache.values.fill_(-1)
    plan, actual = build_plan(target), torch.empty_like(case.query)
    write_cache(plan, torch.cat(case.keys), torch.cat(case.values), cache, metadata)
    add_paged_attention(plan, case.query, cache, metadata, AttentionParams(0.2), actual)
    run_plan(plan, target)
    assert_close(actual, case.compute_expected(0.2))
    assert_close(
        paged_attention(case.query, cache.keys, cache.values, *case.arguments[3:], 0.2), actual
    )
