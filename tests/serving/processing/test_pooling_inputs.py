import pytest
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers.processors import RobertaProcessing

from cpullm_ipex.serving.processing.pooling_inputs import InputLayout, truncate_longest_first


@pytest.fixture(scope="module", params=["bert", "roberta"])
def tokenizer(request):
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name).backend_tokenizer
    if request.param == "roberta":
        tokenizer.post_processor = RobertaProcessing(("[SEP]", 102), ("[CLS]", 101))
    return tokenizer


@settings(max_examples=300)
@given(
    texts=st.lists(st.text("abcdef", max_size=14).map(" ".join), min_size=1, max_size=2),
    max_length=st.integers(6, 24),
    side=st.sampled_from(["left", "right"]),
    add_special_tokens=st.booleans(),
)
def test_truncation_equals_tokenizer(tokenizer, texts, max_length, side, add_special_tokens):
    tokenizer.enable_truncation(max_length, direction=side)
    expected = tokenizer.encode(*texts, add_special_tokens=add_special_tokens)
    tokenizer.no_truncation()
    layout = InputLayout(tokenizer, len(texts), add_special_tokens)
    token_ids = [tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    truncated = truncate_longest_first(token_ids, max_length - layout.special_token_count, side)
    assert layout.assemble(truncated) == (expected.ids, expected.type_ids)
