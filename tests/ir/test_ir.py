from dataclasses import replace

import pytest

from tensorglass.errors import InvalidGraph
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import GraphBuilder
from tensorglass.ir.graph import Graph, Source
from tensorglass.ir.operators import Input, MatMul
from tensorglass.ir.printer import format_graph
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import BlockScales, DType, TensorType
from tensorglass.ir.verifier import verify


def small_graph():
    g = GraphBuilder()
    g.sources = (Source("aten.relu", "block.act", "/models/net.py", 12),)
    x = g.add(Input("x", TensorType((Symbol("n").expr, 4), DType.F32)))
    return g, Graph(g.nodes, [x], [g.apply(pw.RELU, g.permute(x, (1, 0)))])


def test_printer_shows_types_index_maps_and_sources():
    assert format_graph(small_graph()[1]).splitlines() == [
        "%0: float32[n, 4] = input(name=x)  # block.act net.py:12",
        "%1: float32[4, n] = view(%0, index=(i1, i0))  # block.act net.py:12",
        "%2: float32[4, n] = relu(%1)  # block.act net.py:12",
        "return %2",
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda nodes: nodes[::-1], "before it is defined"),
        (lambda nodes: nodes[:-1], "not produced"),
        (lambda nodes: [*nodes, nodes[-1]], "listed twice"),
        (lambda nodes: [*nodes, replace(nodes[-1], sources=())], "lost its source"),
        (lambda nodes: [*nodes, replace(nodes[-1], type=nodes[0].type)], "is marked"),
    ],
)
def test_verifier_names_the_damage(damage, message):
    graph = small_graph()[1]
    verify(graph, blame="nothing")
    with pytest.raises(InvalidGraph, match=f"after my_pass.*{message}"):
        verify(replace(graph, nodes=damage(graph.nodes)), blame="my_pass")


def test_operators_refuse_operands_that_do_not_fit():
    g, graph = small_graph()
    with pytest.raises(InvalidGraph, match="matmul needs equal inner sizes"):
        g.add(MatMul(), graph.inputs[0], graph.inputs[0])


def test_block_scales_count_in_a_weights_size():
    assert TensorType((8, 70), DType.I8, BlockScales(axis=1, block=32)).nbytes == 8 * 70 + 8 * 3 * 4
