"""A description reports speculation only if the decoding path that it describes uses it."""

import pytest
import transformers
from servers import save_with_tokenizer
from support import build_tiny_model

import cpullm_ipex
from cpullm_ipex.plugin.description import describe_engine
from cpullm_ipex.plugin.runners.factory import build_engine


def get_speculation(model):
    return cpullm_ipex.describe(model).settings["speculation"]


def test_describe_reports_speculation_option_for_step_program():
    model = build_tiny_model()
    assert get_speculation(cpullm_ipex.patch(model)) == "from the context"
    assert get_speculation(cpullm_ipex.patch(model, speculation="off")) == "off"
    cpullm_ipex.patch(model, speculation=build_tiny_model())
    assert get_speculation(model) == "with a draft model"


def test_describe_reports_no_speculation_for_encoder():
    config = transformers.BertConfig(hidden_size=48, num_hidden_layers=1, intermediate_size=70)
    assert get_speculation(cpullm_ipex.patch(transformers.BertModel(config).eval())) == "off"


def test_describe_reports_no_speculation_without_step_program():
    model = cpullm_ipex.patch(build_tiny_model("cohere"), speculation=build_tiny_model())
    assert get_speculation(model) == "off"


def test_describe_reports_no_speculation_for_custom_generate():
    model = build_tiny_model()
    model.generate = model.generate
    assert get_speculation(cpullm_ipex.patch(model)) == "off"


@pytest.mark.parametrize("setting", [{"num_beams": 2}, {"cache_implementation": "static"}], ids=str)
def test_generation_config_disables_speculation_for_generate_only(setting):
    model = cpullm_ipex.patch(build_tiny_model())
    model.generation_config.update(**setting)
    assert get_speculation(model) == "off"
    assert describe_engine(model, build_engine(model)).settings["speculation"] == "from the context"


@pytest.mark.parametrize(
    ("model_type", "expected_speculation", "expected_reason"),
    [
        ("cohere", "from the context", "on packed batches"),
        ("bloom", "off", "one sequence at a time"),
    ],
)
def test_llm_describes_its_runner(model_type, expected_speculation, expected_reason, tmp_path):
    save_with_tokenizer(tmp_path, build_tiny_model(model_type, vocab_size=49152))
    actual = str(cpullm_ipex.LLM(str(tmp_path)))
    assert f"speculation {expected_speculation}\n" in actual
    assert expected_reason in actual
    assert "generate()" not in actual
