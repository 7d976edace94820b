"""The routes that describe the server: its health, its metrics and its models."""

from typing import Any

import prometheus_client
from fastapi import APIRouter, Request, Response

from tensorglass.server.catalog import ModelCatalog
from tensorglass.server.exchange import Exchange
from tensorglass.server.responses import json_response

router = APIRouter()


@router.get("/health")
async def health() -> Response:
    return json_response({"status": "ok"})


@router.get("/metrics")
async def metrics(request: Request) -> Response:
    text = prometheus_client.generate_latest(Exchange.of(request).service.metrics.registry)
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/models")
async def list_models(request: Request) -> Response:
    models = Exchange.of(request).service.models
    return json_response({"object": "list", "data": [_describe(models, name) for name in models.by_name]})


@router.get("/v1/models/{name:path}")
async def retrieve_model(request: Request, name: str) -> Response:
    models = Exchange.of(request).service.models
    return json_response(_describe(models, models.resolve(name, object)))


def _describe(models: ModelCatalog, name: str) -> dict[str, Any]:
    return {
        "id": name,
        "object": "model",
        "created": models.created,
        "owned_by": "tensorglass",
        "task": models.kind_of(name).task,
    }
