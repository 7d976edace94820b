"""Stores float32 weights as bfloat16 where that changes no value, as for a checkpoint that was saved in bfloat16."""

from collections.abc import Collection, MutableMapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.ir.builder import GraphBuilder, rewrite
from tensorglass.ir.graph import Alias, Graph, Node
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.ir.operators import Gather, Weight
from tensorglass.ir.types import DType


def narrow_weights(graph: Graph, weights: MutableMapping[str, NDArray[Any]], tables_only: bool) -> Graph:
    """Store as bfloat16 each float32 weight matrix that loses nothing by it, and replace its array in `weights`.

    A use of `w` becomes `cast(w, float32)`. With `tables_only`, only embedding tables are narrowed, since a matrix that
    is to be quantized gains nothing.
    """
    gathered = (node.inputs[0].op for node in graph.nodes if isinstance(node.op, Gather))
    tables = {op.name for op in gathered if isinstance(op, Weight)}
    experts = {node.inputs[1].base for node in graph.nodes if isinstance(node.op, GroupedMatMul)}
    names = []
    for name, alias in graph.weights.items():
        holds_matrices = alias.node.rank == 2 or alias.node in experts
        if holds_matrices and alias.node.dtype is DType.F32 and (name in tables or not tables_only):
            # A bfloat16 is the upper half of a float32, and all supported machines are little-endian.
            halves = np.ascontiguousarray(weights[name]).view(np.uint16)
            if not halves[..., ::2].any():
                weights[name] = halves[..., 1::2].copy().view(DType.BF16.numpy)
                names.append(name)
    return _narrow(graph, names)


def _narrow(graph: Graph, names: Collection[str]) -> Graph:
    """Change the type of the named weights to bfloat16, and cast them back to float32 where they are used."""
    narrow: dict[Node, Node] = {}

    def rule(g: GraphBuilder, node: Node, inputs: list[Node]) -> Node | None:
        if isinstance(node.op, Weight) and node.op.name in names:
            narrow[node] = g.add(Weight(node.op.name, replace(node.type, dtype=DType.BF16)))
            return g.cast(narrow[node], DType.F32)
        if isinstance(node.op, Gather) and node.inputs[0] in narrow:  # Or else the whole table would be widened.
            return g.cast(g.add(node.op, narrow[node.inputs[0]], *inputs[1:]), DType.F32)
        return None

    result = rewrite(graph, rule)
    locations = {name: Alias.of(narrow[graph.weights[name].node]) for name in names}
    return replace(result, weights=result.weights | locations)
