"""Lets a model return a sequence, although an engine returns a fixed number of tensors.

The model is rewritten to give two tensors in its place: the sequence's elements, and a vector that says how to cut
them up. That vector starts with a `_Cut`.
"""

import enum
import itertools
import math
from dataclasses import replace

import numpy as np
import onnx
from onnx import TensorProto, helper

from tensorglass.frontends.onnx.lowering import OnnxLowering
from tensorglass.frontends.onnx.model import OnnxModel, read_skeleton
from tensorglass.frontends.onnx.registry import lowers
from tensorglass.frontends.onnx.sequences import Listed, TensorSequence, as_pieces
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.onnx.values import Array
from tensorglass.ir.graph import Node

# A saved engine's graph may hold this operator, so its name and its results never change.
_DOMAIN = "tensorglass"
_OPERATOR = "SequenceToTensors"


class _Cut(enum.IntEnum):
    """How the elements become a sequence, given the rest of the vector."""

    LISTED = 0  # They are flat. Then come each tensor's rank and shape.
    UNSTACK = 1  # Then comes the axis, which each tensor loses.
    CHUNK = 2  # Then come the axis, and the length of every tensor but the last.
    SPLIT = 3  # Then come the axis, and the length of each tensor.


def with_tensor_outputs(model: OnnxModel) -> tuple[OnnxModel, frozenset[str]]:
    """Replace each output that is declared as a sequence by the two of `tensor_names`. Also gives those outputs."""
    message = onnx.load_model_from_string(model.skeleton)
    graph = message.graph
    outputs = []
    sequences = set()
    for declared in graph.output:
        element_type = declared.type.sequence_type.elem_type.tensor_type.elem_type
        if not element_type:
            outputs.append(declared)
        elif declared.name not in sequences:
            sequences.add(declared.name)
            names = tensor_names(declared.name)
            graph.node.append(helper.make_node(_OPERATOR, [declared.name], names, domain=_DOMAIN, dtype=element_type))
            outputs += map(helper.make_tensor_value_info, names, (element_type, TensorProto.INT64), (None, [None]))
    if not sequences:
        return model, frozenset()
    replacement = onnx.GraphProto(output=outputs)
    graph.ClearField("output")
    graph.MergeFrom(replacement)
    rewritten = read_skeleton(model.name, message.SerializeToString(), model.weight_names)
    return replace(rewritten, weights=model.weights), frozenset(sequences)


def tensor_names(sequence: str) -> tuple[str, str]:
    """Name the outputs that hold a sequence's elements and its cuts."""
    return f"{sequence}:elements", f"{sequence}:cuts"


@lowers(f"{_DOMAIN}.{_OPERATOR}")
def sequence_to_tensors(g: OnnxLowering, sequence: TensorSequence, *, dtype: int) -> list[Node]:
    if isinstance(sequence, Listed):
        flat = [g.reshape(x, (x.type.count,)) for x in sequence.items]
        shapes = [size for x in sequence.items for size in (x.rank, *x.shape)]
        elements = g.concat(flat, 0) if flat else g.full((0,), 0, our_dtype(dtype))
        return [elements, g.size_vector([int(_Cut.LISTED), *shapes])]
    pieces = as_pieces(g, sequence)
    if not pieces.keeps_axis:
        cuts = g.size_vector([int(_Cut.UNSTACK), pieces.axis])
    elif isinstance(pieces.lengths, Node):
        start = g.size_vector([int(_Cut.SPLIT), pieces.axis])
        cuts = g.concat([start, g.cast(pieces.lengths, start.dtype)], 0)
    else:
        cuts = g.size_vector([int(_Cut.CHUNK), pieces.axis, pieces.lengths])
    return [pieces.whole, cuts]


def as_list(elements: Array, cuts: Array) -> list[Array]:
    """Make the sequence that two outputs stand for."""
    kind, *rest = cuts.tolist()
    if kind == _Cut.LISTED:
        return _listed(elements, rest)
    axis, *lengths = rest
    extent = elements.shape[axis]
    if kind == _Cut.UNSTACK:
        return [np.asarray(elements.take(n, axis)) for n in range(extent)]
    if kind == _Cut.CHUNK:
        lengths = [min(lengths[0], extent - start) for start in range(0, extent, lengths[0])]
    starts = itertools.accumulate(lengths, initial=0)
    return [elements.take(range(start, end), axis) for start, end in itertools.pairwise(starts)]


def _listed(elements: Array, shapes: list[int]) -> list[Array]:
    items = []
    numbers = iter(shapes)
    start = 0
    for rank in numbers:
        shape = [*itertools.islice(numbers, rank)]
        end = start + math.prod(shape)
        items.append(elements[start:end].reshape(shape))
        start = end
    return items
