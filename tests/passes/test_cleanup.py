"""The passes that name, drop, merge and order nodes."""

import pytest
from support.graphs import assert_unchanged, live, run

from tensorglass.ir import pointwise as pw
from tensorglass.ir.operators import Choice, HostCall
from tensorglass.ir.types import DType
from tensorglass.passes.cleanup import drop_dead_nodes, merge_common_subexpressions, track_values
from tensorglass.passes.clusters import cluster_native_nodes


def test_track_values_numbers_computed_nodes_but_no_view_or_literal(g):
    x = g.input("x", 2, 3)
    y = g.apply(pw.ADD, g.permute(x, (1, 0)), 1)
    names = run(track_values, g.finish(y)).names
    assert {name: alias.node for name, alias in names.items()} == {"0": x, "3": y}


def test_a_dead_node_is_dropped_with_its_name(g):
    x = g.input("x", 4)
    g.apply(pw.EXP, x)
    y = g.apply(pw.RELU, x)
    result = run(drop_dead_nodes, track_values(g.finish(y)))
    assert result.nodes == [x, y] and list(result.names) == ["0", "2"]


def test_unused_inputs_weights_updates_and_effects_are_not_dead(g):
    x = g.input("x", 4)
    g.input("unused", 4)
    g.weight("w", 4)
    g.add(HostCall("print", 0, "", True), x)
    assert_unchanged(drop_dead_nodes, g.finish(updates={x: g.apply(pw.EXP, x)}))


def test_equal_chains_merge_and_keep_both_sources(g):
    x = g.input("x", 4)
    outputs = []
    for module in "ab":
        g.in_module(module)
        outputs.append(g.apply(pw.RELU, g.apply(pw.EXP, x)))
    first, second = run(merge_common_subexpressions, g.finish(*outputs)).outputs
    assert first is second and [source.module for source in first.sources] == ["a", "b"]


def test_fallbacks_and_zeros_of_either_sign_do_not_merge(g):
    x = g.input("x", 4)
    draws = [g.fallback("rand_like", x) for _ in range(2)]
    sums = [g.apply(pw.ADD, x, zero) for zero in (0.0, -0.0)]
    assert_unchanged(merge_common_subexpressions, g.finish(*draws, *sums))


def test_equal_nodes_in_different_branches_do_not_merge(g):
    x = g.input("x", 4)
    choices = [g.add(Choice(), g.input(name, dtype=DType.BOOL), g.apply(pw.EXP, x), x) for name in "pq"]
    assert_unchanged(merge_common_subexpressions, g.finish(*choices))


def test_independent_fallbacks_gather_between_two_native_clusters(g):
    x = g.input("x", 4)
    outputs = [g.apply(pw.RELU, g.fallback(name, g.apply(pw.EXP, x))) for name in "ab"]
    labels = [node.op.label for node in run(cluster_native_nodes, g.finish(*outputs)).nodes]
    assert labels == ["input", "exp", "exp", "hostcall", "adopt", "hostcall", "adopt", "relu", "relu"]


@pytest.mark.parametrize(("has_effects", "order"), [(False, "acb"), (True, "abc")])
def test_a_fallback_moves_past_another_only_if_it_has_no_effects(g, has_effects, order):
    x = g.input("x", 4)
    late = g.fallback("b", g.apply(pw.EXP, g.fallback("a", x)), has_effects)
    independent = g.fallback("c", x, has_effects)
    result = run(cluster_native_nodes, g.finish(late, independent))
    assert "".join(node.op.name for node in live(result, HostCall)) == order
