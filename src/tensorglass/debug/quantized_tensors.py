"""Relates a quantized ONNX model's integer tensors to the real values that they stand for."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from tensorglass.debug.rematerialization import Array

# An operator that takes integers has their scale and their zero point as its next two inputs. ONNX Runtime's own
# operators of this kind mostly share ONNX's prefix.
_TAKES_SCALES = ("DequantizeLinear", "QLinear", "QGemm", "QAttention")
# These move integers about, so their result has their operand's scale.
_KEEPS_SCALE = {"MaxPool", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Resize", "Pad", "Split"}
# These compute with integers whose scale is known only at run time.
_DYNAMIC = {"DynamicQuantizeLinear", "MatMulInteger", "ConvInteger"}
_OTHER_INT8 = {"QuantizeLinear", "DynamicQuantizeMatMul", "DynamicQuantizeLSTM", "MatMulIntegerToFloat", *_DYNAMIC}
_INT4 = {"MatMulNBits", "GatherBlockQuantized"}
_PRECISION_OF_TYPE = {TensorProto.INT4: "int4", TensorProto.UINT4: "int4", TensorProto.FLOAT16: "float16"}
# Where a quantizer replaces an operator, the result's name is the only link to the original that the file keeps.
_QUANTIZED_SUFFIX = "_quantized"


@dataclass(frozen=True)
class QuantizedTensor:
    """An activation of integers with one scale.

    Attributes:
        counterparts: The names that a reference may have for its value, the best first.
        unrounded: The float tensor that is computed only to be quantized into it, if there is one. A quantizer leaves
            a ReLU to the saturation, so that tensor is not the one that has its name in the float model.
    """

    scale: float
    zero_point: int
    counterparts: tuple[str, ...]
    unrounded: str | None

    def quantize(self, values: Array, dtype: np.dtype[Any]) -> Array:
        limits = np.iinfo(dtype)
        integers = np.rint(np.nan_to_num(values.astype(np.float32) / np.float32(self.scale))) + self.zero_point
        return np.asarray(np.clip(integers, limits.min, limits.max)).astype(dtype)

    def dequantize(self, integers: Array) -> Array:
        return np.asarray((integers.astype(np.float32) - self.zero_point) * np.float32(self.scale))


@dataclass(frozen=True)
class Quantization:
    """How a model is quantized.

    Attributes:
        precisions: The precisions below float32 that it has, as `tolerance_for` names them.
        unscaled: The integer tensors that mean nothing without a scale from the same run.
    """

    tensors: dict[str, QuantizedTensor]
    precisions: list[str]
    unscaled: set[str]


def quantization_of(skeleton: bytes) -> Quantization:
    """Find the quantized activations of a model's main graph."""
    graph = onnx.load_model_from_string(skeleton).graph
    readers = defaultdict(list)
    for node in graph.node:
        for name in node.input:
            readers[name].append(node)
    scales = _scales(graph)
    outputs = {x.name for x in graph.output}
    tensors = {}
    for node in graph.node:
        for name in filter(scales.__contains__, node.output):
            source = node.input[0] if node.op_type == "QuantizeLinear" else None
            restored = [x.output[0] for x in readers[name] if x.op_type == "DequantizeLinear"]
            counterparts = (name, source or name.removesuffix(_QUANTIZED_SUFFIX), *restored)
            is_only_quantized = source not in outputs and all(x.op_type == "QuantizeLinear" for x in readers[source])
            tensors[name] = QuantizedTensor(*scales[name], counterparts, source if is_only_quantized else None)
    unscaled = {name for node in graph.node if node.op_type in _DYNAMIC for name in node.output}
    unscaled |= {node.output[0] for node in graph.node if node.op_type == "Cast" and node.input[0] in unscaled}
    return Quantization(tensors, _precisions({node.op_type for node in graph.node}, graph), unscaled)


def _scales(graph: onnx.GraphProto) -> dict[str, tuple[float, int]]:
    """Find the scale and the zero point of each tensor that has one of each, from the operators that read it."""
    constants = {x.name: x for x in graph.initializer}
    constants |= {
        x.output[0]: a.t for x in graph.node if x.op_type == "Constant" for a in x.attribute if a.HasField("t")
    }
    scalars = {name: numpy_helper.to_array(x) for name, x in constants.items() if all(n == 1 for n in x.dims)}
    scalars[""] = np.zeros((), np.int8)  # A zero point that is left out.
    scales = {}
    for node in graph.node:
        if node.op_type.startswith(_TAKES_SCALES):
            names = [*node.input, ""]
            for name, scale, zero_point in zip(names, names[1:], names[2:], strict=False):
                has_scalars = name not in scalars and scale in scalars and zero_point in scalars
                if has_scalars and scalars[scale].dtype.kind == "f" and scalars[zero_point].dtype.kind in "iu":
                    scales[name] = (scalars[scale].item(), scalars[zero_point].item())
    for node in reversed(graph.node):
        if node.op_type in _KEEPS_SCALE and node.output[0] in scales:
            scales.setdefault(node.input[0], scales[node.output[0]])
    return scales


def _precisions(operators: Collection[str], graph: onnx.GraphProto) -> list[str]:
    found = {_PRECISION_OF_TYPE[x.data_type] for x in graph.initializer if x.data_type in _PRECISION_OF_TYPE}
    if any(name in _OTHER_INT8 or name.startswith(_TAKES_SCALES) for name in operators):
        found.add("int8")
    if _INT4.intersection(operators):
        found.add("int4")
    return sorted(found)
