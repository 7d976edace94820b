"""The official client gets, from the embedding and reranking routes, the very numbers that the library gives."""

import numpy as np
import openai
import pytest
from openai.types import CreateEmbeddingResponse
from support.serving import finish, serving, wait_until

pytestmark = pytest.mark.long  # For the time that the two models take to compile.

TEXTS = ["the river is cold", "", "a stone", "Łódź " * 200]


@pytest.fixture(scope="module")
def server(embedder, reranker):
    with serving({"vectors": embedder, "scores": reranker}, max_batch=500, max_body_bytes=100_000) as endpoint:
        yield endpoint


@pytest.mark.parametrize("fields", [{}, {"encoding_format": "float"}], ids=["base64", "float"])
def test_embeddings_have_the_librarys_bits(client, embedder, fields):
    reply = client.embeddings.create(model="vectors", input=TEXTS, **fields)
    CreateEmbeddingResponse.model_validate(reply.to_dict())
    assert [x.embedding for x in reply.data] == embedder.encode(TEXTS).tolist()
    assert [x.index for x in reply.data] == [0, 1, 2, 3]
    long = client.embeddings.create(model="vectors", input=TEXTS[-1])
    assert long.usage.prompt_tokens == embedder.max_seq_length < reply.usage.total_tokens


def test_a_shortened_vector_has_unit_length(client, embedder):
    (short,) = client.embeddings.create(model="vectors", input=TEXTS[0], dimensions=5).data
    start = embedder.encode(TEXTS[0])[:5]
    np.testing.assert_allclose(short.embedding, start / np.linalg.norm(start), rtol=1e-6)


def test_documents_come_back_best_first(client, reranker):
    body = {"model": "scores", "query": "river", "documents": [*TEXTS[:3], {"text": TEXTS[3]}], "top_n": 3}
    reply = client.post("/rerank", body=body | {"return_documents": True}, cast_to=object)
    assert reply["results"] == [
        {"index": x["corpus_id"], "relevance_score": x["score"], "document": {"text": x["text"]}}
        for x in reranker.rank("river", TEXTS, top_k=3, return_documents=True)
    ]
    assert client.post("/rerank", body={"query": "river", "documents": []}, cast_to=object)["results"] == []


def test_clients_texts_share_a_batch(server, embedder, valve):
    batches = valve(embedder._loop._batcher, "_call_engine")
    connections = [server.begin("/v1/embeddings", {"input": "first"})]
    wait_until(lambda: batches.calls)
    texts = [f"text {n}" for n in range(6)]
    connections += [server.begin("/v1/embeddings", {"input": text}) for text in texts]
    wait_until(lambda: len(embedder._loop._unfinished) == 7)
    batches.open()
    vectors = [finish(x).json["data"][0]["embedding"] for x in connections]
    assert batches.calls == 2
    assert vectors == [embedder.encode(text).tolist() for text in ["first", *texts]]


def test_the_texts_of_a_client_that_leaves_are_dropped(server, embedder, valve):
    batches = valve(embedder._loop._batcher, "_call_engine")
    connection = server.begin("/v1/embeddings", {"input": ["a stone " * 20] * 400})
    wait_until(lambda: batches.calls)
    connection.close()
    wait_until(lambda: server.metric("requests_total", status=499))
    batches.open()
    assert server.ask("/v1/embeddings", {"input": "next"}).status == 200
    assert batches.calls == 2


@pytest.mark.parametrize(
    ("path", "body", "status", "message"),
    [
        ("/embeddings", {"input": []}, 400, "input"),
        ("/embeddings", {"input": [[1, 2]]}, 400, "Token ids"),
        ("/embeddings", {"input": ["x"] * 501}, 400, "max_batch is 500"),
        ("/embeddings", {"input": "x", "dimensions": 10_000}, 400, "dimensions"),
        ("/embeddings", {"input": "x", "prompt_name": "absent"}, 400, "no prompt named"),
        ("/rerank", {"query": "x", "documents": [1]}, 400, "A document is"),
        ("/rerank", {"query": "x", "documents": ["x"] * 501}, 400, "max_batch"),
        ("/rerank", {"query": "x" * 1000, "documents": ["x"] * 200}, 413, "query is too long"),
    ],
)
def test_bad_inputs_are_refused(client, path, body, status, message):
    with pytest.raises(openai.APIStatusError, match=message) as raised:
        client.post(path, body=body, cast_to=object)
    assert raised.value.status_code == status
