"""Embedders and rerankers of several families, poolings and precisions, against sentence-transformers."""

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from support.hub import skip_if_hub_is_unreachable
from support.text_models import TEXTS, cross_encoder, sentence_model

import tensorglass as tg
from tensorglass.cli.tasks import detect_task

PAIRS = [("a query", text) for text in TEXTS] + [(TEXTS[6], TEXTS[6])]


def check(run, reference, inputs):
    got = run(inputs)
    np.testing.assert_allclose(got, reference(inputs), atol=1e-5, rtol=0)
    assert np.array_equal(got, [run(x) for x in inputs])


@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "pooling"),
    [
        ("mpnet", ("max", "weightedmean", "cls")),
        ("modernbert", "cls"),
        ("deberta-v2", "mean"),
        ("qwen3", "lasttoken"),
    ],
)
def test_a_family_is_packed_and_agrees(tmp_path, family, pooling):
    model = sentence_model(tmp_path, family, pooling)
    embedder = tg.Embedder(model, strict=True)
    check(embedder.encode, model.encode, TEXTS)
    with embedder.record("token_embeddings") as recording:
        embedder.encode([TEXTS[0], TEXTS[3]])
    (iteration,) = recording
    expected = torch.cat(model.encode([TEXTS[0], TEXTS[3]], output_value="token_embeddings"))
    np.testing.assert_allclose(iteration["token_embeddings"][0], expected, atol=1e-5)


@pytest.mark.long
@pytest.mark.parametrize("family", ["convolving", "deberta"])
def test_a_model_with_no_ragged_form_runs_one_text_at_a_time(tmp_path, family):
    model = sentence_model(tmp_path, family)
    embedder = tg.Embedder(model, strict=True)
    assert "one text at a time" in repr(embedder)
    check(embedder.encode, model.encode, TEXTS)


@pytest.mark.long
def test_int8_has_the_same_bits_in_any_call(tmp_path):
    model = sentence_model(tmp_path)
    embedder = tg.Embedder(model, "int8", max_seq_length=100)
    model.max_seq_length = 100
    got = embedder.encode(TEXTS)
    assert 0.999 < embedder.similarity(got, model.encode(TEXTS)).diagonal().min() < 1 - 1e-6
    assert np.array_equal(got, [embedder.encode(text) for text in TEXTS])


def test_a_reranker_scores_as_a_cross_encoder_does(tmp_path):
    model = cross_encoder(tmp_path / "model")
    assert detect_task(str(tmp_path / "model")) == "rerank"
    tg.Reranker(tmp_path / "model", strict=True).save(tmp_path / "model.tg")
    reranker = tg.load(tmp_path / "model.tg")
    check(reranker.predict, model.predict, PAIRS)
    assert reranker.predict([]).shape == (0,)
    for settings in ({"activation_fn": torch.nn.Identity()}, {"prompt": "so "}):
        np.testing.assert_allclose(reranker.predict(PAIRS, **settings), model.predict(PAIRS, **settings), atol=1e-5)
    expected = model.rank("q", TEXTS, top_k=3, return_documents=True)
    assert reranker.rank("q", TEXTS, top_k=3, return_documents=True) == [
        entry | {"score": pytest.approx(entry["score"], abs=1e-5)} for entry in expected
    ]
    with pytest.raises(tg.InputError, match="Input 0 should be a pair"):
        reranker.predict(["one", "two", "three"])


@pytest.mark.long
def test_a_reranker_with_several_labels(tmp_path):
    model = cross_encoder(tmp_path, "roberta", labels=3)
    got = tg.Reranker(model, strict=True).predict(PAIRS, apply_softmax=True)
    np.testing.assert_allclose(got, model.predict(PAIRS, apply_softmax=True), atol=1e-5)


@pytest.mark.long
@pytest.mark.hub
def test_a_trained_embedder():
    name = "sentence-transformers/all-MiniLM-L6-v2"
    with skip_if_hub_is_unreachable():
        model = SentenceTransformer(name, device="cpu")
    check(tg.Embedder(name, strict=True).encode, model.encode, [*TEXTS, "word " * 400])
