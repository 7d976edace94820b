"""Recognition of attention, norms, GELU and biases that are written out."""

import pytest
from support.graphs import assert_unchanged, expression, run

from tensorglass.ir import pointwise as pw
from tensorglass.ir.operators import LayerNorm, MatMul, RmsNorm, Softmax
from tensorglass.passes.attention import fuse_attention
from tensorglass.passes.matching import literal_value
from tensorglass.passes.patterns import recognise_patterns


def recognise(graph):
    return recognise_patterns(graph, constant_value=literal_value)


def attention(g, length=8):
    """Give the result and the probabilities."""
    q, k, v = (g.input(name, 1, 2, length, 8) for name in "qkv")
    scores = g.apply(pw.MULTIPLY, g.add(MatMul(), q, g.move_axis(k, -1, -2)), 0.25)
    probabilities = g.add(Softmax(), scores)
    return g.add(MatMul(), probabilities, v), probabilities


def rms_norm(g, x, axis=1):
    power = g.mean(g.apply(pw.MULTIPLY, x, x), [axis])
    return g.apply(pw.DIVIDE, x, g.apply(pw.SQRT, g.apply(pw.ADD, power, 0.25)))


def gelu(g, x, scale=0.5**0.5):
    gate = g.apply(pw.ADD, g.apply(pw.FUNCTIONS["erf"], g.apply(pw.MULTIPLY, x, scale)), 1)
    return g.apply(pw.MULTIPLY, g.apply(pw.MULTIPLY, x, 0.5), gate)


@pytest.mark.parametrize("graph_pass", [recognise, fuse_attention])
def test_two_matmuls_around_a_softmax_become_attention(g, graph_pass):
    result = run(graph_pass, g.finish(attention(g)[0]))
    (y,) = result.outputs
    assert (expression(y), y.base.op.scale) == ("view(attention(q, k, v))", 0.25)


def test_attention_with_too_few_queries_to_fill_a_vector_stays(g):
    assert_unchanged(fuse_attention, g.finish(attention(g, length=7)[0]))


def test_attention_whose_probabilities_are_an_output_stays(g):
    assert_unchanged(recognise, g.finish(*attention(g)))


def test_two_linear_layers_around_a_softmax_are_no_attention(g):
    probabilities = g.add(Softmax(), g.linear("a", g.input("x", 1, 9, 8), 8))
    assert_unchanged(fuse_attention, g.finish(g.linear("b", probabilities, 8)))


def test_norms_and_gelu_become_one_operator_each(g):
    x = g.input("x", 8, 8)
    centred = g.apply(pw.SUBTRACT, x, g.mean(x, [1]))
    result = run(recognise, g.finish(rms_norm(g, x), rms_norm(g, centred), gelu(g, x)))
    assert [y.op for y in result.outputs] == [RmsNorm(0.25), LayerNorm(0.25), pw.GELU]
    assert [y.inputs for y in result.outputs] == [tuple(result.inputs)] * 3


def test_a_norm_along_another_axis_and_a_gelu_with_another_constant_stay(g):
    x = g.input("x", 8, 8)
    assert_unchanged(recognise, g.finish(rms_norm(g, x, axis=0), gelu(g, x, scale=0.7)))


def test_fusing_attention_leaves_norms_and_gelu_as_they_were_written(g):
    x = g.input("x", 8, 8)
    assert_unchanged(fuse_attention, g.finish(rms_norm(g, x), gelu(g, x)))


def test_a_weight_added_to_each_row_becomes_the_matmuls_bias(g):
    y = g.apply(pw.ADD, g.linear("a", g.input("x", 8, 8), 8), g.weight("bias", 8))
    assert expression(run(recognise, g.finish(y)).outputs[0]) == "matmul(x, a.weight, bias)"


def test_a_weight_added_to_each_column_is_no_bias(g):
    y = g.apply(pw.ADD, g.linear("a", g.input("x", 8, 8), 8), g.weight("offsets", 8, 1))
    assert_unchanged(recognise, g.finish(y))
