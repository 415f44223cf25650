import openai
import pytest
import sentence_transformers
from servers import start_server

TEXTS = ["A cat sat on the mat.", "Interest rates rose again, " * 30, "Où est la gare ?", "a"] * 20
LONG_TEXT = "word " * 700


def test_embeddings_match_sentence_transformers():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    reference_model = sentence_transformers.SentenceTransformer(name)
    with start_server(name) as server:
        create = server.client.embeddings.create
        for options in ({}, {"encoding_format": "float"}):
            vectors = [item.embedding for item in create(model=name, input=TEXTS, **options).data]
            assert reference_model.encode(TEXTS) == pytest.approx(
                reference_model.encode(TEXTS) * 0 + vectors, abs=1e-5
            )
        ids = reference_model.tokenizer(TEXTS[0])["input_ids"]
        assert create(model=name, input=ids).data[0].embedding == pytest.approx(
            vectors[0], abs=1e-5
        )
        truncated = create(model=name, input=LONG_TEXT, extra_body={"truncate_prompt_tokens": -1})
        assert truncated.data[0].embedding == pytest.approx(
            reference_model.encode(LONG_TEXT), abs=1e-5
        )
        with pytest.raises(openai.BadRequestError, match="input 1 has 702 tokens"):
            create(model=name, input=["a", LONG_TEXT])
        with pytest.raises(openai.BadRequestError, match="does not generate"):
            server.client.completions.create(model=name, prompt="a")
        for mismatched_ids in (ids[1:-1], [*ids[:-1], 100_000, ids[-1]]):
            with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length=False"):
                create(model=name, input=[mismatched_ids])
        long_ids = reference_model.tokenizer(LONG_TEXT)["input_ids"]
        truncated = create(model=name, input=long_ids, extra_body={"truncate_prompt_tokens": -1})
        assert truncated.data[0].embedding == pytest.approx(
            reference_model.encode(LONG_TEXT), abs=1e-5
        )
        assert len(create(model=name, input=["a"] * 600).data) == 600  # over the submission window
        assert "BertEncoder: 1" in server.log


def test_scores_match_cross_encoder():
    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    query, texts = "Where did the cat sit?", [*TEXTS[3::-1], LONG_TEXT]
    expected = sentence_transformers.CrossEncoder(name).predict([(query, text) for text in texts])
    with start_server(name) as server:
        truncation = {"truncate_prompt_tokens": -1}
        scores = server.request_json("/score", {"text_1": query, "text_2": texts} | truncation)[
            "data"
        ]
        assert [item["score"] for item in scores] == pytest.approx(expected, abs=1e-3)
        body = {"query": query, "documents": texts, "top_n": 2} | truncation
        top_results = server.request_json("/v1/rerank", body)["results"]
        assert [item["index"] for item in top_results] == (-expected).argsort()[:2].tolist()
        assert top_results[0]["document"]["text"] == TEXTS[0]
        body = {"query": "cat " * 20_000, "documents": ["mat " * 20_000] * 2}
        response = server.request_json("/v1/rerank", body | {"truncate_prompt_tokens": 16})
        assert response["usage"]["prompt_tokens"] == 32
