"""The ways to run an ONNX file, and inputs for it. None of them needs PyTorch."""

import importlib.util
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.cli.arrays import Arrays, gather_inputs, made_up_array
from tensorglass.cli.contenders import Call, first_result
from tensorglass.cli.models import ModelError, require

ONNX_PEERS = ("onnxruntime", "openvino")


@dataclass(frozen=True)
class OnnxEntry:
    """An ONNX file with the inputs that every contender gets."""

    path: str
    feed: Arrays

    def prepare(self, name: str, threads: int, folder: Path) -> tuple[Call, dict[str, Any]]:
        """Get a contender ready. Its facts have its `outputs`, since the reference runs in another process."""
        module, build = _CONTENDERS[name]
        sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]  # Or it would report on the user.
        package = importlib.import_module(module)  # Importing is no part of the time to be ready.
        facts: dict[str, Any] = {}
        call, outputs = first_result(lambda: build(package, self.path, self.feed, threads), facts)
        return call, facts | {"outputs": [np.array(x) for x in outputs]}


def _tensorglass(package: Any, path: str, feed: Arrays, threads: int) -> Call:
    engine = package.compile(path, feed, threads=threads)
    arrays = [*feed.values()]
    if isinstance(engine(*arrays), tuple):
        return lambda: engine(*arrays)
    return lambda: (engine(*arrays),)


def _onnxruntime(package: Any, path: str, feed: Arrays, threads: int) -> Call:
    options = package.SessionOptions()
    options.intra_op_num_threads = threads
    session = package.InferenceSession(path, options, ["CPUExecutionProvider"])
    return lambda: session.run(None, feed)


def _openvino(package: Any, path: str, feed: Arrays, threads: int) -> Call:
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads}
    request = package.compile_model(path, "CPU", config).create_infer_request()
    return lambda: request.infer(feed, share_inputs=True, share_outputs=True).to_tuple()


# The package of each, and the function that gets the file ready and gives the call to time.
_CONTENDERS = {
    "tensorglass": ("tensorglass", _tensorglass),
    "onnxruntime": ("onnxruntime", _onnxruntime),
    "openvino": ("openvino", _openvino),
}


def missing_for_onnx(peer: str) -> list[str]:
    return [] if importlib.util.find_spec(peer) else [peer]


def feed_for(path: str, files: Sequence[str], batch: int, length: int) -> Arrays:
    """Read a model's inputs from `files`, or else make them up, with `batch` and `length` for the dynamic axes."""
    require("onnx")
    from tensorglass.frontends.onnx.inputs import input_dtype
    from tensorglass.frontends.onnx.model import read_model
    from tensorglass.runtime.tensors import NUMPY

    inputs = read_model(path).inputs
    feed = {}
    if files:
        for declared, x in zip(inputs, gather_inputs(files, [x.name for x in inputs]), strict=True):
            NUMPY.validate(x, declared.name, input_dtype(declared), written=False)
            feed[declared.name] = NUMPY.conform(x, input_dtype(declared))
        return feed
    # A recurrent state has its batch on the second axis, under the name that another input has on its first.
    batch_names = {x.shape[0] for x in inputs if x.shape and isinstance(x.shape[0], str)}

    def size(axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        return batch if axis == 0 or dim in batch_names else length

    for declared in inputs:
        if declared.shape is None:
            raise ModelError(f"'{path}' does not declare the rank of '{declared.name}'. Give its inputs in files.")
        shape = [size(axis, dim) for axis, dim in enumerate(declared.shape)]
        feed[declared.name] = made_up_array(shape, input_dtype(declared).numpy, seed=len(feed))
    return feed


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    """Give the largest relative L2 distance of any output. The same infinity, or NaN in both, counts as equal."""
    if [x.shape for x in actual] != [x.shape for x in expected]:
        return math.inf
    errors = [0.0]
    with np.errstate(all="ignore"):
        for ours, theirs in ((x.astype(float), y.astype(float)) for x, y in zip(actual, expected, strict=True)):
            differs = (ours != theirs) & ~(np.isnan(ours) & np.isnan(theirs))
            if differs.any():
                distance = np.linalg.norm((ours - theirs)[differs])
                errors.append(float(distance / np.linalg.norm(theirs[np.isfinite(theirs)])))
    return float(np.nan_to_num(errors, nan=math.inf, posinf=math.inf).max())
