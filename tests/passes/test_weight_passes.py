"""The passes that merge, shard, narrow, quantize and fold weights."""

import numpy as np
import pytest
from support.graphs import assert_unchanged, expression, live, run

from tensorglass.compiler.precision import apply_precision
from tensorglass.errors import TensorglassWarning
from tensorglass.ir import pointwise as pw
from tensorglass.ir.operators import (
    HostCall,
    MatMul,
    State,
)
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType, TensorType
from tensorglass.ir.verifier import verify
from tensorglass.options import Options
from tensorglass.passes.constants import fold_constants
from tensorglass.passes.narrowing import narrow_weights
from tensorglass.passes.precision import narrow_activations, quantize_in_blocks
from tensorglass.passes.projections import merge_projections
from tensorglass.passes.sharding import shard_weights
from tensorglass.weights.sources import ShardedWeights


def precisions(graph):
    return {node.sources[0].module: node.op.precision for node in live(graph, MatMul)}


def test_projections_of_one_tensor_become_slices_of_one_matmul(g):
    x = g.input("x", 5, 8)
    result = run(merge_projections, g.finish(g.linear("q", x, 6), g.linear("k", x, 4)))
    (merged,) = live(result, MatMul)
    assert (expression(merged), merged.shape) == ("matmul(x, concat(q.weight, k.weight))", (5, 10))
    assert [source.module for source in merged.sources] == ["q", "k"]
    assert [y.op for y in result.outputs] == [g.slice(merged, 1, 0, 6).op, g.slice(merged, 1, 6, 4).op]


def test_a_projection_with_an_epilogue_another_input_or_no_weight_is_not_merged(g):
    x = g.input("x", 5, 8)
    outputs = [
        g.linear("plain", x, 6),
        g.apply(pw.RELU, g.linear("activated", x, 6)),
        g.linear("other", g.input("y", 5, 8), 6),
        g.add(MatMul(), x, g.input("w", 8, 6)),
    ]
    result = run(merge_projections, g.finish(*outputs))
    assert [expression(y) for y in result.outputs] == [expression(y) for y in outputs]


def test_the_shards_of_an_mlp_sum_to_it_with_one_all_reduce(g):
    graph = g.finish(g.linear("down", g.apply(pw.RELU, g.linear("up", g.input("x", 3, 4), 12)), 4))
    whole = {"up.weight": np.arange(48).reshape(4, 12) - 20, "down.weight": np.arange(48).reshape(12, 4)}
    total = 0
    for rank in range(2):
        weights = ShardedWeights(whole)
        result = run(shard_weights, graph, shards=weights.shards, rank=rank, ranks=2, granule=1)
        assert [call.op.function.operator for call in live(result, HostCall)] == ["all_reduce"]
        up, down = (weights.part(node.inputs[1].op.name, ()) for node in live(result, MatMul))
        assert (up.shape, down.shape) == ((4, 6), (6, 4))
        total += up.clip(0) @ down
    assert np.array_equal(total, whole["up.weight"].clip(0) @ whole["down.weight"])


def test_a_matmul_with_fewer_granules_than_ranks_is_not_sharded(g):
    graph = g.finish(g.linear("a", g.input("x", 3, 32), 4))
    assert_unchanged(shard_weights, graph, shards={}, rank=0, ranks=2, granule=32)


@pytest.mark.parametrize(("value", "dtype"), [(1.5, DType.BF16), (1 + 2**-10, DType.F16)])
def test_a_matrix_that_16_bits_hold_exactly_is_narrowed(g, value, dtype):
    weights = {"a.weight": np.full((8, 4), value, np.float32)}
    result = run(narrow_weights, g.finish(g.linear("a", g.input("x", 3, 8), 4)), weights=weights, tables_only=False)
    assert expression(result.outputs[0]) == "matmul(x, cast(a.weight))"
    assert result.weights["a.weight"].node.dtype is dtype


@pytest.mark.parametrize(("last", "tables_only"), [(1.1, False), (1.5, True)], ids=["inexact", "no table"])
def test_other_matrices_are_not_narrowed(g, last, tables_only):
    weights = {"a.weight": np.full((8, 4), 1.5, np.float32)}
    weights["a.weight"][-1, -1] = last
    graph = g.finish(g.linear("a", g.input("x", 3, 8), 4))
    assert_unchanged(narrow_weights, graph, weights=weights, tables_only=tables_only)


def test_a_lower_precision_skips_kept_layers_and_a_short_k(g):
    x = g.input("x", 3, 32)
    graph = g.finish(g.linear("a", x, 4), g.linear("kept", x, 4), g.linear("short", g.input("y", 3, 8), 4))
    options = Options(precision="int8", keep_float32=["ke*"])
    result = run(apply_precision, graph, options=options, is_whole_model=True)
    assert precisions(result) == {"a": "int8", "kept": "float32", "short": "float32"}


def test_a_matmul_of_two_activations_keeps_float32_with_a_warning(g):
    x = g.input("x", 32, 32)
    graph = g.finish(g.add(MatMul(), x, x))
    with pytest.warns(TensorglassWarning, match="that int8 applies to"):
        assert_unchanged(apply_precision, graph, options=Options(precision="int8"), is_whole_model=True)


def test_int8_layers_and_an_int4_head_get_int8_blocks(g):
    x = g.input("x", 3, 32)
    graph = g.finish(g.linear("a", x, 4, "int8"), g.linear("head", x, 4, "int4"))
    assert precisions(run(quantize_in_blocks, graph, head="head")) == {"a": "int8 blocks", "head": "int8 blocks"}
    only_head = run(quantize_in_blocks, graph, head="head", only_head=True)
    assert precisions(only_head) == {"a": "int8", "head": "int8 blocks"}


def test_only_int4_layers_get_8_bit_activations(g):
    x = g.input("x", 3, 32)
    graph = g.finish(g.linear("a", x, 4, "int4"), g.linear("head", x, 4, "int8 blocks"))
    assert precisions(run(narrow_activations, graph)) == {"a": "w4a8", "head": "int8 blocks"}


def test_other_int4_layers_and_a_float32_head_keep_their_precision(g):
    x = g.input("x", 3, 32)
    assert_unchanged(quantize_in_blocks, g.finish(g.linear("a", x, 4, "int4"), g.linear("head", x, 4)), head="head")


def fold(graph):
    folded = fold_constants(graph)
    for part in folded.prepare, folded.main:
        verify(part, blame="fold_constants")
    return folded


def test_work_on_weights_alone_moves_to_the_graph_that_runs_once(g):
    x = g.input("x", 4)
    folded = fold(g.finish(g.apply(pw.ADD, x, g.apply(pw.EXP, g.weight("w", 4)))))
    # The weight itself is kept too, so that it can be read back from the engine.
    assert [expression(node) for node in folded.prepare.outputs] == ["exp(w)", "w"]
    assert folded.main.outputs[0].inputs == (x, folded.prepared[0])


def test_state_dynamic_sizes_and_results_far_larger_than_their_weights_are_not_folded(g):
    state = g.add(State("state", TensorType((4,), DType.F32)))
    column = g.weight("w", 2048, 1)
    graph = g.finish(
        g.apply(pw.EXP, state),
        g.cast(g.positions((Symbol("n").expr,), 0), DType.F32),
        g.apply(pw.ADD, column, g.permute(column, (1, 0))),
    )
    folded = fold(graph)
    assert [expression(node) for node in folded.prepare.outputs] == ["w"]
    assert [expression(node) for node in folded.main.outputs] == ["exp(state)", "cast(iota)", "add(view(w), view(w))"]
