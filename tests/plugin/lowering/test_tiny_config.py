import transformers

from cpullm_ipex.plugin.lowering.tiny_config import get_size_attributes


def test_size_attributes_include_aliases_and_omit_missing_dimensions():
    sizes = {"hidden_size": 8, "intermediate_size": 24, "num_experts": 4}
    actual = get_size_attributes(transformers.OPTConfig(), sizes)
    assert actual == {"hidden_size": 8, "word_embed_proj_dim": 8, "ffn_dim": 24}


def test_size_attributes_include_unset_attributes_only_on_request():
    config, sizes = transformers.GPT2Config(n_inner=None), {"intermediate_size": 24}
    assert get_size_attributes(config, sizes) == {}
    assert get_size_attributes(config, sizes, include_unset=True) == {"n_inner": 24}
