"""The sections of an engine file from which further specializations of an ONNX model are compiled."""

import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from tensorglass.ir.types import DType, TensorType
from tensorglass.memory.planner import aligned
from tensorglass.program import schema
from tensorglass.program.container import Section
from tensorglass.program.encoding import decode, encode
from tensorglass.program.engine_file import ONNX, EngineFile
from tensorglass.weights.store import StoredTensors, TensorLocation, Weights

_INDEX = "onnx_index"
ONNX_WEIGHTS = "onnx_weights"
# Protobuf's own limit, which also bounds what a damaged section can inflate to.
MAX_SKELETON_BYTES = 2**31 - 1


@dataclass(frozen=True)
class OnnxSource:
    """What an engine file keeps of an ONNX model, besides one specialization.

    Attributes:
        skeleton: The model's message, with a stub in place of each weight.
        weights: Those that the file's specialization has not packed, such as the weights of another branch.
        settings: The options that shape the graph, by name.
    """

    skeleton: bytes
    weights: Weights
    settings: Mapping[str, Any]

    def sections(self) -> dict[str, Section]:
        pieces: list[bytes | memoryview] = []
        locations = {}
        end = 0
        for name, array in self.weights.items():
            dtype = next(x for x in DType if x.label == array.dtype.name)
            locations[name] = TensorLocation(end, TensorType(array.shape, dtype))
            pieces += [np.ravel(array).view(np.uint8).data, bytes(aligned(array.nbytes) - array.nbytes)]
            end += aligned(array.nbytes)
        index = encode((locations, dict(self.settings)), schema.graph_schema())
        return {ONNX: [zlib.compress(self.skeleton)], _INDEX: [index], ONNX_WEIGHTS: pieces}


def read_onnx_source(file: EngineFile) -> OnnxSource:
    """Read and check a file's ONNX sections. The weights stay mapped."""
    container = file.container
    with file.reading("ONNX graph"):
        skeleton = zlib.decompressobj().decompress(container.section(ONNX), MAX_SKELETON_BYTES)
        locations, settings = decode(bytes(container.section(_INDEX)), schema.graph_schema())
        weights = StoredTensors(np.frombuffer(container.section(ONNX_WEIGHTS), np.uint8), dict(locations))
        return OnnxSource(skeleton, dict(weights), dict(settings))


def copy_onnx_sections(file: EngineFile) -> dict[str, Section]:
    return {name: [file.container.section(name)] for name in (ONNX, _INDEX, ONNX_WEIGHTS)}
