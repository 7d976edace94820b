"""The glass box: a request's own tensors, and profiles of the live server."""

import asyncio
import base64
import fnmatch
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from fastapi import APIRouter, Request, Response
from numpy.typing import NDArray
from pydantic import Field

import tensorglass as tg
from tensorglass.server.bodies import RequestFields
from tensorglass.server.exchange import Exchange
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import json_response

router = APIRouter(prefix="/glass-box")

# Each is matched against all of a model's names.
MAX_PATTERNS = 64
MAX_PROFILE_SECONDS = 60
# An event takes up to 1 KiB, which this holds to a quarter of a GiB.
MAX_PROFILE_EVENTS = 1 << 18
# The input that gives each row's position in its text.
POSITIONS = "positions"

TensorNames = Annotated[list[Annotated[str, Field(max_length=256)]], Field(max_length=MAX_PATTERNS)]


class _ProfileBody(RequestFields):
    seconds: Annotated[float, Field(gt=0, le=MAX_PROFILE_SECONDS)] = 5
    format: Literal["table", "trace"] = "table"
    by: Literal["kernel", "operator", "module"] = "module"
    depth: Annotated[int, Field(ge=1)] | None = None


@router.get("/tensors/{name:path}")
async def tensor_names(request: Request, name: str) -> Response:
    exchange = Exchange.of(request)
    _require_flag(exchange)
    model: Any = exchange.use_model(name, object)
    names = await exchange.run_blocking(lambda: model.tensor_names)
    return json_response({"model": exchange.model, "tensors": names})


@router.post("/profile")
async def profile(request: Request) -> Response:
    """Profile all that the server does for some seconds."""
    exchange = Exchange.of(request)
    _require_flag(exchange)
    body = await _ProfileBody.read(exchange.body or b"{}", exchange.service.limits)
    taken = tg.profile(max_callback_api_events=MAX_PROFILE_EVENTS, max_activity_api_events=MAX_PROFILE_EVENTS)
    try:
        exchange.enter(taken)
    except tg.OptionError:
        raise HttpRefusal(409, "Another profile is being taken.") from None
    await asyncio.sleep(body.seconds)
    taken.stop()
    return await asyncio.to_thread(_profile_response, taken, body)


def _profile_response(taken: Any, body: _ProfileBody) -> Response:
    if body.format == "table":
        return Response(f"{taken.table(body.by, body.depth)}\n", media_type="text/plain")
    with tempfile.TemporaryDirectory() as folder:
        return Response(taken.save(Path(folder, "trace.json")).read_bytes(), media_type="application/json")


def _require_flag(exchange: Exchange, param: str | None = None) -> None:
    if not exchange.service.has_glass_box:
        message = "The glass box is off. Start the server with --glass-box."
        raise HttpRefusal(403, message, param=param, code="glass_box_off")


def start_recording(exchange: Exchange, model: Any, names: list[str]) -> Any:
    """Record this request's own rows of the named tensors until it ends. Returns None if it names none.

    This may compile, so it belongs on a worker thread.
    """
    if not names:
        return None
    _require_flag(exchange, "tensors")
    budget = exchange.service.limits.max_tensor_bytes
    return exchange.enter(model.record(names, request_id=exchange.id, max_bytes=budget))


def collect(exchange: Exchange, recording: Any, is_generation: bool = False) -> dict[str, NDArray[Any]]:
    """Join each recorded tensor's rows from all of a request's iterations."""
    iterations = [x for x in recording.drain() if not x.error]  # One that failed was run again.
    if recording.dropped or any(x.omitted for x in iterations):
        limit = exchange.service.limits.max_tensor_bytes
        raise over_limit(413, "The tensors are too large", "max_tensor_bytes", limit, "tensors")
    if not is_generation:
        return _joined(iterations)
    steps = [x for x in iterations if POSITIONS in x]
    if any((np.diff(x[POSITIONS]) <= 0).any() for x in steps):
        message = "This model searches with beams, whose rows are not all the answer's. Send a temperature."
        raise HttpRefusal(400, message, param="tensors")
    # An encoder reads the whole prompt at once, and again after a preemption. A name that both have is the decoder's.
    encodings = [x for x in iterations if POSITIONS not in x]
    return _joined(encodings[:1]) | _joined(steps, by_position=True)


def _joined(iterations: list[Any], by_position: bool = False) -> dict[str, NDArray[Any]]:
    """Join each tensor's rows. A preempted request computes its positions again, so `by_position` keeps the first."""
    parts = defaultdict(list)
    axes = {}
    next_positions: dict[str, int] = defaultdict(int)
    for iteration in iterations:
        for name, array in iteration.items():
            axes[name] = iteration.rows[name][0] if name in iteration.rows else 0
            if by_position and (count := array.shape[axes[name]]):
                # A tensor with fewer rows than the iteration has tokens, as the logits are, has those of the last.
                positions = iteration[POSITIONS][-count:]
                array = array.compress(positions >= next_positions[name], axes[name])
                next_positions[name] = max(next_positions[name], positions[-1] + 1)
            parts[name].append(array)
    return {name: x[0] if len(x) == 1 else np.concatenate(x, axes[name]) for name, x in parts.items()}


def encode(tensors: dict[str, NDArray[Any]], patterns: list[str]) -> dict[str, Any]:
    """Give the field `tensors` of a response, with those that `patterns` name. The data is row-major, in base64."""
    encoded = {}
    for pattern in patterns:
        names = [pattern] if pattern in tensors else [x for x in tensors if fnmatch.fnmatchcase(x, pattern)]
        if not names:
            raise HttpRefusal(400, f"'{pattern}' has no rows that are this request's alone.", param="tensors")
        for name in names:
            array = tensors[name]
            encoded[name] = {"dtype": array.dtype.name, "shape": array.shape, "data": base64.b64encode(array.tobytes())}
    return encoded
