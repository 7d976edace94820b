"""Runs an ONNX model in ONNX Runtime as a comparison's reference, and reads its intermediate tensors."""

import importlib.util
import os
from collections import Counter
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.debug.rematerialization import Array
from tensorglass.errors import InputError, OptionError, UnsupportedSystem

# ONNX Runtime's level for logging only what is fatal. Its errors reach the user as ours.
_QUIET = 4


def session_class() -> Any:
    """Give ONNX Runtime's own session class, or None if it is not installed.

    It is taken from where it is defined, since a program may have put ours in the package's namespace.
    """
    try:
        from onnxruntime.capi.onnxruntime_inference_collection import InferenceSession
    except ImportError:
        return None
    return InferenceSession


def source_of(reference: Any) -> str | bytes | None:
    """Give the path or the bytes of an ONNX model, from those, a `ModelProto` or a session. None for anything else."""
    if hasattr(reference, "opset_import"):
        return bytes(reference.SerializeToString())
    if isinstance(reference, bytes):
        return reference
    if isinstance(reference, str | os.PathLike):
        return os.fspath(reference)
    if hasattr(reference, "get_modelmeta"):
        # A session gives only its model's outputs, so the model is opened again from what the session keeps.
        source: str | bytes | None = getattr(reference, "_model_path", None) or getattr(reference, "_model_bytes", None)
        if source is None:
            raise OptionError("This session does not say where its model is from. Give the model's path instead.")
        return source
    return None


class OnnxReference:
    """An ONNX model that ONNX Runtime runs node by node, as it is written.

    Attributes:
        inputs: The names of the inputs that a call must give.
        tensors: The names of the tensors that the main graph computes.
        clamped: For each tensor that only a `Relu` or a `Clip` reads, the name of that operator's result.
    """

    def __init__(self, source: str | bytes) -> None:
        if session_class() is None:
            raise UnsupportedSystem("Comparing with an ONNX model needs the package onnxruntime. Install it.")
        if importlib.util.find_spec("onnx") is None:
            raise UnsupportedSystem("Comparing with an ONNX model needs the package onnx. Install it.")
        from tensorglass.frontends.onnx.model import read_message

        self._path = None if isinstance(source, bytes) else Path(source)
        self._message = read_message(source)
        graph = self._message.graph
        initialized = {x.name for x in graph.initializer}
        self.inputs = [x.name for x in graph.input if x.name not in initialized]
        self.outputs = [x.name for x in graph.output]
        self.tensors = {name for node in graph.node for name in node.output if name}
        reads = Counter([*self.outputs, *(name for node in graph.node for name in node.input)])
        clamps = [node for node in graph.node if node.op_type in ("Relu", "Clip") and node.input and node.output]
        self.clamped = {node.input[0]: node.output[0] for node in clamps if reads[node.input[0]] == 1}

    def weights(self, names: Collection[str]) -> dict[str, Array]:
        """Read those of the main graph's initializers that have one of the `names`."""
        from tensorglass.frontends.onnx.tensors import DTYPES, read_tensor

        initializers = (x for x in self._message.graph.initializer if x.name in names and x.data_type in DTYPES)
        return {x.name: read_tensor(x, self._path) for x in initializers}

    def run(self, feed: Mapping[str, Array], wanted: Collection[str], threads: int) -> dict[str, Array]:
        """Give the model's outputs and the `wanted` tensors, by name. Call it once, since it changes the message."""
        from onnxruntime.capi import _pybind_state as runtime

        further = [name for name in wanted if name in self.tensors and name not in self.outputs]
        for name in further:
            self._message.graph.output.add().name = name
        options = runtime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = _QUIET
        # Its fusions would change what a quantized node computes, depending on which tensors are asked for.
        options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_DISABLE_ALL
        if self._path:
            folder = str(self._path.absolute().parent)
            options.add_session_config_entry("session.model_external_initializers_file_folder_path", folder)
        try:
            session = session_class()(self._message.SerializeToString(), options, ["CPUExecutionProvider"])
            values = session.run(None, dict(feed))
        except MemoryError:
            raise
        except Exception as error:  # ONNX Runtime's errors have no common base.
            raise InputError(f"ONNX Runtime can't run the reference: {error}") from None
        named = zip([*self.outputs, *further], values, strict=True)
        return {name: x for name, x in named if isinstance(x, np.ndarray)}
