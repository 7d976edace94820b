"""The Open Inference Protocol's REST routes for plain engines, with Triton's extension for binary tensors."""

from typing import Annotated, Any

import numpy as np
import pydantic_core
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field

import tensorglass as tg
from tensorglass.server import glass_box, tensors
from tensorglass.server.bodies import FailFast, RequestFields
from tensorglass.server.exchange import Exchange
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import json_response

router = APIRouter(prefix="/v2")

# The header that gives the length of a body's JSON, where tensors' bytes follow it.
JSON_LENGTH = "Inference-Header-Content-Length"
# A model has just this one.
VERSION = "1"
Count = Annotated[int, Field(ge=0, lt=1 << 63)]


class _InputParameters(RequestFields):
    binary_data_size: Count | None = None


class _RequestInput(RequestFields):
    name: str
    datatype: str
    shape: Annotated[list[Count], Field(max_length=32)]
    data: list[Any] | None = None
    parameters: _InputParameters = _InputParameters()


class _OutputParameters(RequestFields):
    binary_data: bool | None = None


class _RequestOutput(RequestFields):
    name: str
    parameters: _OutputParameters = _OutputParameters()


class _InferenceParameters(RequestFields):
    ignored = ("priority", "timeout")
    binary_data_output: bool = False


class _InferenceBody(RequestFields):
    id: str | None = None
    inputs: FailFast[list[_RequestInput]]
    outputs: FailFast[list[_RequestOutput]] = Field(default_factory=list)
    parameters: _InferenceParameters = _InferenceParameters()


@router.get("")
async def server_metadata() -> Response:
    return json_response({"name": "tensorglass", "version": tg.__version__, "extensions": ["binary_tensor_data"]})


@router.get("/health/live")
async def server_live() -> Response:
    return json_response({"live": True})


@router.get("/health/ready")
async def server_ready() -> Response:
    return json_response({"ready": True})


@router.get("/models/{name:path}/ready")
async def model_ready(request: Request, name: str) -> Response:
    exchange = Exchange.of(request)
    _use_engine(exchange, name)
    return json_response({"name": exchange.model, "ready": True})


@router.get("/models/{name:path}")
async def model_metadata(request: Request, name: str) -> Response:
    exchange = Exchange.of(request)
    engine = _use_engine(exchange, name)
    metadata = {"name": exchange.model, "versions": [VERSION], "platform": "tensorglass"}
    described = {"inputs": [*map(_describe, engine.inputs)], "outputs": [*map(_describe, engine.outputs)]}
    return json_response(metadata | described)


@router.post("/models/{name:path}/infer")
async def infer(request: Request, name: str) -> Response:
    exchange = Exchange.of(request)
    engine = _use_engine(exchange, name)
    json_length = _json_length(request, exchange)
    return await exchange.run_blocking(lambda: _infer(exchange, engine, json_length))


def _use_engine(exchange: Exchange, name: str) -> tg.Engine:
    """Look up the engine in a path. A name may have slashes, so the version is parted from it here."""
    return exchange.use_model(name.removesuffix(f"/versions/{VERSION}"), tg.Engine)


def _describe(tensor: Any) -> dict[str, Any]:
    shape = [-1] if tensor.shape is None else [-1 if size is None else size for size in tensor.shape]
    return {"name": tensor.name, "datatype": tensors.datatype_of(tensor.dtype), "shape": shape}


def _json_length(request: Request, exchange: Exchange) -> int:
    """Give the length of the body's JSON part, which is held to the limit of any other JSON."""
    stated = request.headers.get(JSON_LENGTH, str(len(exchange.body)))
    if not stated.isdecimal() or len(stated) > 18 or int(stated) > len(exchange.body):
        raise HttpRefusal(400, f"{JSON_LENGTH} is {stated!r}, and the body has {len(exchange.body)} bytes.")
    limit = exchange.service.limits.max_body_bytes
    if int(stated) > limit:
        raise over_limit(413, "The JSON is too large for tensors that are not binary", "max_body_bytes", limit)
    return int(stated)


def _infer(exchange: Exchange, engine: tg.Engine, json_length: int) -> Response:
    body = _InferenceBody.parse(exchange.body[:json_length], exchange.service.limits)
    inputs = _read_inputs(body.inputs, memoryview(exchange.body)[json_length:])
    own_names = [x.name for x in engine.outputs]
    wanted = body.outputs or [_RequestOutput(name=name) for name in own_names]
    if len({x.name for x in wanted}) < len(wanted):
        raise HttpRefusal(400, "An output is asked for twice.")
    inner_names = [x.name for x in wanted if x.name not in own_names]
    if inner_names and not exchange.service.has_glass_box:
        raise HttpRefusal(400, f"There is no output {inner_names[0]!r}. The outputs are {own_names}.")

    recording = glass_box.start_recording(exchange, engine, inner_names)
    with tg.request_ids([exchange.id]):
        results = engine.run_named(inputs)
    if recording is not None:
        results = glass_box.collect(exchange, recording) | results
    return _response(exchange, body, wanted, results)


def _read_inputs(inputs: list[_RequestInput], binary: memoryview) -> dict[str, NDArray[Any]]:
    """Decode the inputs. The binary ones lie end to end, in their order."""
    arrays = {}
    for x in inputs:
        size = x.parameters.binary_data_size
        if x.name in arrays:
            raise HttpRefusal(400, f"Input '{x.name}' is given twice.")
        if size is not None and x.data is None:
            arrays[x.name] = tensors.from_bytes(x.name, x.datatype, x.shape, binary[:size])
            binary = binary[size:]
        elif size is None and x.data is not None:
            arrays[x.name] = tensors.from_json(x.name, x.datatype, x.shape, x.data)
        else:
            raise HttpRefusal(400, f"Input '{x.name}' should have either data or the parameter binary_data_size.")
    if binary:
        raise HttpRefusal(400, f"The body has {len(binary)} bytes that belong to no input.")
    return arrays


def _response(
    exchange: Exchange, body: _InferenceBody, wanted: list[_RequestOutput], results: dict[str, Any]
) -> Response:
    outputs = []
    blobs = []
    for x in wanted:
        if x.name not in results:
            raise HttpRefusal(400, f"An output is one tensor's whole name, and {x.name!r} is not.")
        array = np.asarray(results[x.name])
        output = {"name": x.name, "datatype": tensors.datatype_of(array.dtype.name), "shape": array.shape}
        is_binary = x.parameters.binary_data
        if body.parameters.binary_data_output if is_binary is None else is_binary:
            blobs.append(array.tobytes())
            outputs.append(output | {"parameters": {"binary_data_size": array.nbytes}})
        else:
            outputs.append(output | {"data": array.reshape(-1).tolist()})
    head = {"model_name": exchange.model, "model_version": VERSION, "id": body.id or exchange.id, "outputs": outputs}
    # Triton writes NaN and Infinity as these words too, and its clients read them.
    text = pydantic_core.to_json(head, inf_nan_mode="constants")
    if not blobs:
        return Response(text, media_type="application/json")
    headers = {JSON_LENGTH: str(len(text))}
    return Response(b"".join([text, *blobs]), headers=headers, media_type="application/octet-stream")
