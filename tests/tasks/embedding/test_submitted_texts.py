"""`submit` queues texts for a result that can be waited for, awaited or cancelled."""

import asyncio

import numpy as np
import pytest
from support.text_models import TEXTS, cross_encoder, sentence_model

import tensorglass as tg


def test_submitted_texts_get_what_encode_gives(tmp_path):
    embedder = tg.Embedder(sentence_model(tmp_path), threads=1)
    settings = {"prompt": "find ", "truncate_dim": 7, "normalize_embeddings": True}
    first = embedder.submit(TEXTS, request_id="mine", **settings)
    cancelled = embedder.submit(TEXTS)
    cancelled.cancel()

    async def wait():
        return await asyncio.gather(first, embedder.submit(["ab", "c"]), embedder.submit([]))

    vectors, others, none = asyncio.run(wait())
    np.testing.assert_array_equal(vectors, embedder.encode(TEXTS, **settings))
    np.testing.assert_array_equal(others, embedder.encode(["ab", "c"]))
    assert none.shape == cancelled.result().shape == (0, 32)
    assert (first.id, embedder.submit(["ab", "c"]).token_count) == ("mine", 7)
    with pytest.raises(tg.InputError, match="a list of strings"):
        embedder.submit("one")


@pytest.mark.long
@pytest.mark.parametrize("labels", [1, 3])
def test_submitted_pairs_get_what_predict_gives(tmp_path, labels):
    reranker = tg.Reranker(cross_encoder(tmp_path, labels=labels), threads=1)
    pairs = [("query", text) for text in TEXTS]
    np.testing.assert_array_equal(reranker.submit(pairs).result(), reranker.predict(pairs), strict=True)
