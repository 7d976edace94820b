"""Stores float32 weights in 16 bits where that changes no value, as for a checkpoint that was saved so."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.ir.operators import Gather, Weight
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.weights.sources import Weights, boxes_covering, read_part


def narrow_weights(graph: Graph, weights: Weights, tables_only: bool) -> Graph:
    """Store as bfloat16, or else as float16, each float32 weight matrix that loses nothing by it.

    A use of `w` becomes `cast(w, float32)`. With `tables_only`, only embedding tables are narrowed, since a matrix that
    is to be quantized gains nothing.
    """
    gathered = (node.inputs[0].op for node in graph.nodes if isinstance(node.op, Gather))
    tables = {op.name for op in gathered if isinstance(op, Weight)}
    experts = {node.inputs[1].base for node in graph.nodes if isinstance(node.op, GroupedMatMul)}
    dtypes = {}
    for name, alias in graph.weights.items():
        holds_matrices = alias.node.rank == 2 or alias.node in experts
        if holds_matrices and alias.node.dtype is DType.F32 and (name in tables or not tables_only):
            boxes = list(boxes_covering([*map(typical, alias.node.shape)]))
            for dtype in DType.BF16, DType.F16:
                if all(_fits(read_part(weights, name, box), dtype) for box in boxes):
                    dtypes[name] = dtype
                    break
    return _narrow(graph, dtypes)


def _fits(array: NDArray[Any], dtype: DType) -> bool:
    """Tell whether `dtype` holds every element of `array` exactly."""
    if array.dtype == dtype.numpy:
        return True
    with np.errstate(all="ignore"):
        # The first row alone rules most matrices out.
        return all(np.array_equal(x.astype(dtype.numpy).astype(x.dtype), x) for x in (array[:1], array))


def _narrow(graph: Graph, dtypes: Mapping[str, DType]) -> Graph:
    """Change the types of the named weights, and cast them back to float32 where they are used."""
    narrow: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Weight) and node.op.name in dtypes:
            narrow[node] = g.add(Weight(node.op.name, replace(node.type, dtype=dtypes[node.op.name])))
            return g.cast(narrow[node], DType.F32)
        if isinstance(node.op, Gather) and node.inputs[0] in narrow:  # Or else the whole table would be widened.
            return g.cast(g.add(node.op, narrow[node.inputs[0]], *inputs[1:]), DType.F32)
        return None

    result = rewrite(graph, rule)
    locations = {name: Alias.of(narrow[graph.weights[name].node]) for name in dtypes}
    return replace(result, weights=result.weights | locations)
