"""OpenAI's embeddings, and reranking in the form that Cohere and Jina share."""

import base64
from collections.abc import Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

import tensorglass as tg
from tensorglass.server import glass_box
from tensorglass.server.bodies import RequestFields
from tensorglass.server.exchange import Exchange
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import json_response

router = APIRouter()


class _EncoderBody(RequestFields):
    ignored = ("user",)
    model: str | None = None
    prompt_name: str | None = None
    tensors: glass_box.TensorNames = Field(default_factory=list)


class _EmbeddingBody(_EncoderBody):
    input: str | Annotated[list[Any], Field(min_length=1)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None


class _RerankBody(_EncoderBody):
    query: str
    documents: list[Any]
    top_n: Annotated[int, Field(ge=1)] | None = None
    return_documents: bool = False


@router.post("/v1/embeddings")
async def embeddings(request: Request) -> Response:
    exchange = Exchange.of(request)
    body = await _EmbeddingBody.read(exchange.body, exchange.service.limits)
    embedder = exchange.use_model(body.model, tg.Embedder)
    texts = [body.input] if isinstance(body.input, str) else body.input
    _check_batch(exchange, texts, "input")
    if not all(isinstance(text, str) for text in texts):
        # Clients that send ids make them with OpenAI's tokenizer, and those would give meaningless vectors.
        raise HttpRefusal(400, "input should be text. Token ids are not taken.", param="input")
    if body.dimensions and body.dimensions > (width := embedder.get_embedding_dimension()):
        raise HttpRefusal(400, f"This model's vectors have {width} dimensions.", param="dimensions")
    # As OpenAI's, a vector that is cut short is normalized afterwards.
    settings = {"truncate_dim": body.dimensions, "normalize_embeddings": body.dimensions is not None}

    def answer(vectors: Any) -> dict[str, Any]:
        is_base64 = body.encoding_format == "base64"
        rows = [base64.b64encode(row.tobytes()) for row in vectors] if is_base64 else vectors.tolist()
        data = [{"object": "embedding", "index": index, "embedding": row} for index, row in enumerate(rows)]
        return {"object": "list", "data": data}

    return await _respond(exchange, body, embedder, texts, settings, answer)


@router.post("/v1/rerank")
async def rerank(request: Request) -> Response:
    exchange = Exchange.of(request)
    limits = exchange.service.limits
    body = await _RerankBody.read(exchange.body, limits)
    reranker = exchange.use_model(body.model, tg.Reranker)
    if reranker.num_labels != 1:
        raise HttpRefusal(400, f"This model gives {reranker.num_labels} scores for a pair, so it can't rank.")
    _check_batch(exchange, body.documents, "documents")
    texts = [x.get("text") if isinstance(x, dict) else x for x in body.documents]
    if not all(isinstance(text, str) for text in texts):
        raise HttpRefusal(400, "A document is a string, or an object with a text.", param="documents")
    if len(body.query) * len(texts) > limits.max_body_bytes:
        what = "The query is too long to repeat for each document"
        raise over_limit(413, what, "max_body_bytes", limits.max_body_bytes, "query")

    def answer(scores: Any) -> dict[str, Any]:
        results = [{"index": index, "relevance_score": score} for index, score in enumerate(scores.tolist())]
        if body.return_documents:
            results = [result | {"document": {"text": text}} for result, text in zip(results, texts, strict=True)]
        results.sort(key=lambda result: result["relevance_score"], reverse=True)
        return {"id": exchange.id, "results": results[: body.top_n]}

    return await _respond(exchange, body, reranker, [(body.query, text) for text in texts], {}, answer)


def _check_batch(exchange: Exchange, items: list[Any], param: str) -> None:
    limit = exchange.service.limits.max_batch
    if len(items) > limit:
        raise over_limit(400, f"{param} has {len(items):,} texts", "max_batch", limit, param)


async def _respond(
    exchange: Exchange,
    body: _EncoderBody,
    model: Any,
    inputs: list[Any],
    settings: dict[str, Any],
    answer: Callable[[Any], dict[str, Any]],
) -> Response:
    """Run the inputs in the model's shared batches, and answer with the fields that `answer` makes of the result."""

    def submit() -> tuple[Any, Any]:
        recording = glass_box.start_recording(exchange, model, body.tensors)
        request = model.submit(inputs, prompt_name=body.prompt_name, request_id=exchange.id, **settings)
        exchange.on_end(request.cancel)
        return request, recording

    request, recording = await exchange.run_blocking(submit)
    result = await request
    exchange.service.metrics.prompt_tokens.labels(exchange.model).inc(request.token_count)

    def encode() -> Response:
        usage = {"prompt_tokens": request.token_count, "total_tokens": request.token_count}
        fields = answer(result) | {"model": exchange.model, "usage": usage}
        if recording is not None:
            fields["tensors"] = glass_box.encode(glass_box.collect(exchange, recording), body.tensors)
        return json_response(fields)

    return await exchange.run_blocking(encode)
