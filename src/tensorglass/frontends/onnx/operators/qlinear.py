"""Lowers ONNX Runtime's quantized forms of float operators, as those operators between conversions.

That is how a QDQ file writes them, and `passes/quantization.py` brings both back to integers where it can.
"""

import functools
from typing import Any

from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.operators.quantization import dequantize, quantize
from tensorglass.frontends.onnx.registry import LOWERINGS, lowers
from tensorglass.ir.graph import Node
from tensorglass.ir.operators import Softmax
from tensorglass.ir.quantization import Dequantize
from tensorglass.ir.sizes import product
from tensorglass.ir.types import DType


def _float_operator(g: OnnxLowering, name: str, *inputs: Node | None, **attributes: Any) -> Node:
    """Lower the operator `name`, and give its first result."""
    results = LOWERINGS[name](g, *inputs, **attributes)
    first: Node = results if isinstance(results, Node) else results[0]
    return first


def _dequantize_each(g: OnnxLowering, *triples: Any) -> list[Node]:
    """Dequantize operands that are each given as its integers, its scale and its zero point."""
    if len(triples) % 3:
        raise ValueError("each operand needs a scale and a zero point")
    return [dequantize(g, *triples[start : start + 3]) for start in range(0, len(triples), 3)]


def _quantize_like(g: OnnxLowering, y: Node, x: Node, scale: Node, zero: Node | None = None) -> Node:
    """Quantize the result `y` to the type of the operand `x`."""
    return quantize(g, y, scale, zero or g.full((), 0, x.dtype))


def _between_conversions(
    name: str, operands: int, g: OnnxLowering, *inputs: Any, channels_last: int = 0, **attributes: Any
) -> Node:
    """Lower the operator `name`. The `inputs` are three for each operand, and the result's scale and zero point."""
    floats = _dequantize_each(g, *inputs[: 3 * operands])
    if channels_last:
        floats = [g.move_axis(x, -1, 1) for x in floats]
    result = _quantize_like(g, _float_operator(g, name, *floats, **attributes), inputs[0], *inputs[3 * operands :])
    return g.move_axis(result, 1, -1) if channels_last else result


for _name in ("Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool", "ReduceMean"):
    lowers(f"com.microsoft.QLinear{_name}")(functools.partial(_between_conversions, _name, 1))
for _name in ("Add", "Mul"):
    lowers(f"com.microsoft.QLinear{_name}")(functools.partial(_between_conversions, _name, 2))


@lowers("com.microsoft.QLinearConcat")
def concat(g: OnnxLowering, scale: Node, zero: Node, *triples: Node, axis: int) -> Node:
    return quantize(g, _float_operator(g, "Concat", *_dequantize_each(g, *triples), axis=axis), scale, zero)


@lowers("com.microsoft.QLinearWhere")
def where(g: OnnxLowering, condition: Node, *inputs: Node) -> Node:
    return quantize(g, _float_operator(g, "Where", condition, *_dequantize_each(g, *inputs[:6])), *inputs[6:])


@lowers("com.microsoft.QLinearSoftmax")
def softmax(
    g: OnnxLowering, x: Node, x_scale: Node, x_zero: Node | None, scale: Node, zero: Node, *, opset: int, axis: int = -1
) -> Node:
    """Take the softmax along `axis`, or before `opset` 13 over all the axes from that one on."""
    axis = axis_in(axis, x.rank)
    floats = dequantize(g, x, x_scale, x_zero)
    if opset < 13:
        floats = g.reshape(floats, (*x.shape[:axis], product(x.shape[axis:])))
    result = g.move_axis(g.add(Softmax(), g.move_axis(floats, axis, -1)), -1, axis)
    return quantize(g, g.reshape(result, x.shape), scale, zero)


@lowers("com.microsoft.NhwcMaxPool")
def channels_last_max_pool(g: OnnxLowering, x: Node, **settings: Any) -> Node:
    return g.move_axis(_float_operator(g, "MaxPool", g.move_axis(x, -1, 1), **settings), 1, -1)


@lowers("com.microsoft.QAttention")
def attention(
    g: OnnxLowering,
    x: Node,
    weights: Node,
    bias: Node,
    x_scale: Node,
    weights_scale: Node,
    padding: Node | None = None,
    x_zero: Node | None = None,
    weights_zero: Node | None = None,
    past: Node | None = None,
    **settings: Any,
) -> Any:
    """Lower ONNX Runtime's `Attention` with a projection of 8-bit integers."""
    operands = _dequantize_each(g, x, x_scale, x_zero, weights, weights_scale, weights_zero)
    return LOWERINGS["com.microsoft.Attention"](g, *operands, bias, padding, past, **settings)


@lowers("com.microsoft.QEmbedLayerNormalization")
def embed_layer_norm(g: OnnxLowering, ids: Node, segment_ids: Node | None, *inputs: Any, **settings: Any) -> Any:
    """Lower `EmbedLayerNormalization` with its five weights quantized. Their scales and zero points follow the mask."""
    triples = zip(inputs[:5], inputs[6:11], inputs[11:], strict=True)
    weights = [values and dequantize(g, values, scale, zero) for values, scale, zero in triples]
    return LOWERINGS["com.microsoft.EmbedLayerNormalization"](g, ids, segment_ids, *weights, inputs[5], **settings)


@lowers("com.microsoft.DynamicQuantizeLSTM")
def lstm(g: OnnxLowering, x: Node, w_input: Node, w_hidden: Node, *inputs: Any, **settings: Any) -> Any:
    """Lower an LSTM whose weights are 8-bit, and transposed. Unlike in ONNX Runtime, its states are not quantized."""
    *others, input_scale, input_zero, hidden_scale, hidden_zero = inputs

    def decoded(w: Node, scale: Node, zero: Node) -> Node:
        """Dequantize `w[direction, feature, gate]`, which has a scale for each direction or each column."""
        parameters = (g.reshape(y, (y.shape[0], 1, product(y.shape[1:]))) for y in (g.cast(scale, DType.F32), zero))
        return g.move_axis(g.apply(Dequantize(), w, *parameters), 1, 2)

    weights = (decoded(w_input, input_scale, input_zero), decoded(w_hidden, hidden_scale, hidden_zero))
    return LOWERINGS["LSTM"](g, x, *weights, *others, **settings)
