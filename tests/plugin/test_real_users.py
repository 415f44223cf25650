"""Libraries built on transformers, unmodified, on real weights."""

import copy

import pytest
import sentence_transformers
import torch
import transformers
from evaluation import run_evaluation
from lm_eval.models.huggingface import HFLM
from support import SMALL_MODEL_NAME

import cpullm_ipex

TEXTS = ["A cat sat on the mat.", "Interest rates rose again, " * 20, "Où est la gare ?", "a"]


def test_lm_eval_scores_match_unpatched_model(tmp_path, steps):
    model = transformers.AutoModelForCausalLM.from_pretrained(SMALL_MODEL_NAME, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMALL_MODEL_NAME)
    expected = run_evaluation(tmp_path, HFLM(model, tokenizer=tokenizer, batch_size=4))
    cpullm_ipex.patch(model)
    steps.clear()
    scores, likelihoods, texts = run_evaluation(
        tmp_path, HFLM(model, tokenizer=tokenizer, batch_size=4)
    )
    assert (scores, texts) == (expected[0], expected[2])
    assert likelihoods == pytest.approx(expected[1], abs=1e-3)
    assert scores[0] > 0.5
    assert steps


def test_sentence_transformers_outputs_match_unpatched_model():
    reference_model = sentence_transformers.SentenceTransformer(
        "sentence-transformers/all-MiniLM-L6-v2"
    )
    model = cpullm_ipex.patch(copy.deepcopy(reference_model))
    assert cpullm_ipex.describe(model).replaced["BertEncoder"] == 1
    assert model.encode(TEXTS) == pytest.approx(reference_model.encode(TEXTS), abs=1e-5)

    reference_model = sentence_transformers.CrossEncoder("cross-encoder/ms-marco-MiniLM-L6-v2")
    pairs = [("Where did the cat sit?", text) for text in TEXTS]
    actual = cpullm_ipex.patch(copy.deepcopy(reference_model)).predict(pairs)
    assert actual == pytest.approx(reference_model.predict(pairs), abs=1e-3)
