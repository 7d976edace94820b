"""Algebraic simplification, and the expansion of normalizations."""

import pytest
from support.graphs import assert_unchanged, expression, live, run

from tensorglass.ir import pointwise as pw
from tensorglass.ir.operators import Attention, LayerNorm, Reduce, RmsNorm, Softmax
from tensorglass.ir.types import DType
from tensorglass.passes.matching import literal_value
from tensorglass.passes.normalizations import expand_normalizations
from tensorglass.passes.simplify import simplify


@pytest.mark.parametrize(
    ("op", "number", "dtype"), [(pw.MULTIPLY, 1, DType.F32), (pw.DIVIDE, 1, DType.F32), (pw.ADD, 0, DType.I32)]
)
def test_a_neutral_operand_is_dropped(g, op, number, dtype):
    x = g.input("x", 4, dtype=dtype)
    assert run(simplify, g.finish(g.apply(op, x, number))).outputs == [x]


def test_algebra_that_fails_for_nan_or_negative_zero_is_not_applied(g):
    x = g.input("x", 4)
    outputs = g.apply(pw.ADD, x, 0), g.apply(pw.MULTIPLY, x, 0), g.apply(pw.SUBTRACT, x, x), g.apply(pw.DIVIDE, 1, x)
    assert_unchanged(simplify, g.finish(*outputs))


def test_a_comparison_of_positions_is_decided_only_if_all_agree(g):
    positions = g.positions((5,), 0)
    graph = g.finish(*(g.apply(pw.LESS, positions, bound) for bound in (5, 0, 4)))
    assert [literal_value(x) for x in run(simplify, graph).outputs] == [1, 0, None]


def test_a_function_of_a_broadcast_is_computed_before_the_broadcast(g):
    graph = g.finish(g.apply(pw.EXP, g.broadcast(g.input("x", 1, 4), (9, 4))))
    (y,) = run(simplify, graph).outputs
    assert (expression(y), y.shape, y.base.shape) == ("view(exp(x))", (9, 4), (1, 4))


@pytest.mark.parametrize(("bias", "operands"), [(0, 3), (-1, 4)])
def test_attention_loses_its_mask_only_if_that_is_zero(g, bias, operands):
    x = g.input("x", 1, 2, 5, 8)
    graph = g.finish(g.add(Attention(1.0, False), x, x, x, g.full((1, 2, 5, 5), bias, DType.F32)))
    assert len(run(simplify, graph).outputs[0].inputs) == operands


@pytest.mark.parametrize(
    ("op", "reductions"), [(Softmax(), ["max", "sum"]), (LayerNorm(0.25), ["sum", "sum"]), (RmsNorm(0.25), ["sum"])]
)
def test_a_normalization_becomes_reductions_along_its_rows(g, op, reductions):
    result = run(expand_normalizations, g.finish(g.add(op, g.input("x", 3, 8))))
    assert not live(result, type(op))
    assert [(x.op.combine, x.shape) for x in live(result, Reduce)] == [(combine, (3,)) for combine in reductions]


def test_the_softmax_inside_attention_is_not_expanded(g):
    x = g.input("x", 1, 2, 5, 8)
    assert_unchanged(expand_normalizations, g.finish(g.add(Attention(1.0, False), x, x, x)))
