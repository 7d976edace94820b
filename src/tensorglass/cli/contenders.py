"""The ways to run a model. Each lives in a process of its own, so that no one's thread pool slows another's."""

import copy
import importlib.util
import math
import os
import shutil
import signal
import statistics
import sys
import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, Protocol

from tensorglass.cli.models import ModelError, ModelSpec
from tensorglass.errors import TensorglassError
from tensorglass.tables import first_line

TURN_SECONDS = 0.3

Call = Callable[[], Any]
Inputs = tuple[Any, ...]


def _tensorglass(model: Any, inputs: Inputs, threads: int, folder: Path, facts: dict[str, Any]) -> Call:
    import tensorglass as tg

    engine = tg.compile(model, inputs, threads=threads)
    facts["fallbacks"] = len(engine.report.fallbacks)
    return lambda: engine(*inputs)


def _eager(model: Any, inputs: Inputs, threads: int, folder: Path, facts: dict[str, Any]) -> Call:
    return lambda: model(*inputs)


def _inductor(model: Any, inputs: Inputs, threads: int, folder: Path, facts: dict[str, Any]) -> Call:
    import torch

    compiled = torch.compile(model, options={"freezing": True, "cpp_wrapper": True})
    return lambda: compiled(*inputs)


def _onnxruntime(model: Any, inputs: Inputs, threads: int, folder: Path, facts: dict[str, Any]) -> Call:
    import onnxruntime
    import torch

    torch.onnx.export(model, inputs, folder / "model.onnx", verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])
    feed = {spec.name: x.numpy() for spec, x in zip(session.get_inputs(), inputs, strict=True)}
    return lambda: session.run(None, feed)


def _openvino(model: Any, inputs: Inputs, threads: int, folder: Path, facts: dict[str, Any]) -> Call:
    sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or it would report on the user.
    import openvino
    import torch

    graph = openvino.convert_model(torch.export.export(model, inputs), input=[list(x.shape) for x in inputs])
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = openvino.compile_model(graph, "CPU", config).create_infer_request()
    feed = [x.numpy() for x in inputs]
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


# Each gets a model ready, and gives the call to time. It may add to `facts`, which go into the results.
_CONTENDERS = {
    "tensorglass": _tensorglass,
    "eager": _eager,
    "inductor": _inductor,
    "onnxruntime": _onnxruntime,
    "openvino": _openvino,
}
_PACKAGES = {"inductor": (), "onnxruntime": ("onnxruntime", "onnx", "onnxscript"), "openvino": ("openvino",)}
PEERS = tuple(_PACKAGES)


def missing_for(peer: str) -> list[str]:
    """List the packages and programs that a peer needs and that are not installed."""
    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    missing = [compiler] if peer == "inductor" and not shutil.which(compiler) else []
    return missing + [package for package in _PACKAGES[peer] if importlib.util.find_spec(package) is None]


class RaceEntry(Protocol):
    """A model with its inputs, as it is sent to each contender's process."""

    def prepare(self, name: str, threads: int, folder: Path) -> tuple[Call, dict[str, Any]]:
        """Get the contender `name` ready. Gives the call to time, and facts for the results."""


@dataclass(frozen=True)
class PyTorchEntry:
    """A PyTorch model, of which eager PyTorch gives the right answer."""

    spec: ModelSpec

    def prepare(self, name: str, threads: int, folder: Path) -> tuple[Call, dict[str, Any]]:
        model, inputs = self.spec.load()
        import torch

        from tensorglass.cli.wrappers import tensors_of

        torch.set_num_threads(threads)
        torch.set_grad_enabled(False)
        try:
            expected = [x.clone() for x in tensors_of(model(*copy.deepcopy(inputs)))]
        except Exception as error:
            raise ModelError(f"The model fails in PyTorch itself: {first_line(error)}") from None
        facts: dict[str, Any] = {}
        call, result = first_result(lambda: _CONTENDERS[name](model, inputs, threads, folder, facts), facts)
        actual = tensors_of(result) or [torch.as_tensor(x) for x in result]
        return call, facts | {"error": max(map(_relative_error, actual, expected), default=0.0)}


def first_result(build: Callable[[], Call], facts: dict[str, Any]) -> tuple[Call, Any]:
    """Build a call and make it once, and put the time that both took in `facts`."""
    start = time.perf_counter()
    call = build()
    result = call()
    facts["ready_s"] = time.perf_counter() - start
    return call, result


def serve(name: str, entry: RaceEntry, threads: int, folder: str, pipe: Connection) -> None:
    """Run one contender in this process. Send its facts, and then a time for each request."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent ends this process.
    os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TENSORGLASS_CACHE_DIR"] = folder
    os.dup2(sys.stderr.fileno() if name == "tensorglass" else os.open(os.devnull, os.O_WRONLY), 1)
    os.dup2(1, 2)  # The peers' exporters are talkative, and standard output is for the results.
    try:
        call, facts = entry.prepare(name, threads, Path(folder))
        pipe.send(facts)
        while pipe.recv():
            pipe.send(_median_seconds(call))
    except Exception as error:  # A peer that fails is a line in the table, not the end of the race.
        message = str(error) if isinstance(error, TensorglassError) else f"{type(error).__name__}: {first_line(error)}"
        pipe.send({"failed": message})


def _relative_error(actual: Any, expected: Any) -> float:
    """Give the relative L2 distance. Elements that are the same infinity or both NaN count as equal."""
    same = (actual == expected) | (actual.isnan() & expected.isnan())
    difference = (actual.double() - expected.double()).masked_fill(same, 0).norm()
    return float(difference and difference / expected.double().nan_to_num(0, 0, 0).norm())


def _median_seconds(call: Call) -> float:
    """Time a call for about one turn, whose length in calls is estimated from a few that warm the caches."""
    warming = min(timeit.repeat(call, number=1, repeat=2))
    return statistics.median(timeit.repeat(call, number=1, repeat=math.ceil(TURN_SECONDS / warming)))
