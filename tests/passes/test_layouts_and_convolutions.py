"""The choice of layouts, and the rewrites of convolutions."""

import pytest
from support.graphs import assert_unchanged, expression, live, run

from tensorglass.ir import pointwise as pw
from tensorglass.ir.winograd import WinogradInput, WinogradOutput
from tensorglass.passes.convolutions import simplify_convolutions
from tensorglass.passes.layouts import choose_layouts
from tensorglass.passes.winograd import forbid_winograd, use_winograd

TARGET = {"panel_width": lambda columns: 32, "lanes": 16}


def test_a_transpose_moves_past_a_pointwise_operator_and_cancels(g):
    channels_first = g.move_axis(g.input("x", 2, 5, 6, 8), -1, 1)
    graph = g.finish(g.move_axis(g.apply(pw.RELU, channels_first), 1, -1))
    assert expression(run(choose_layouts, graph).outputs[0]) == "relu(x)"


def test_a_small_transposed_operand_does_not_decide_the_layout(g):
    x = g.input("x", 9, 4, 6)
    assert_unchanged(choose_layouts, g.finish(g.apply(pw.ADD, x, g.permute(g.input("y", 6, 4), (1, 0)))))


def test_an_outer_product_keeps_its_layout(g):
    positions = g.broadcast(g.reshape(g.input("positions", 64), (64, 1)), (64, 32))
    assert_unchanged(choose_layouts, g.finish(g.apply(pw.MULTIPLY, positions, g.input("frequencies", 32))))


def test_zero_padding_moves_into_the_convolution(g):
    padded = g.pad(g.pad(g.input("x", 1, 6, 6, 4), 1, 2, 1), 2, 1, 0)
    (y,) = run(simplify_convolutions, g.finish(g.convolve(padded, 3))).outputs
    assert (expression(y), y.shape) == ("convolution(x, kernel)", (1, 7, 5, 4))
    assert [window.before for window in y.op.windows] == [2, 1]


def test_padding_with_another_value_stays(g):
    padded = g.pad(g.input("x", 1, 6, 6, 4), 1, 1, 1, value=3)
    assert_unchanged(simplify_convolutions, g.finish(g.convolve(padded, 3)))


def test_a_1x1_convolution_becomes_a_matmul_of_the_pixels_that_it_reads(g):
    (y,) = run(simplify_convolutions, g.finish(g.convolve(g.input("x", 1, 6, 6, 4), 1, stride=2))).outputs
    assert (expression(y), y.shape) == ("matmul(view(x), view(kernel))", (1, 3, 3, 4))


def test_a_1x1_convolution_that_reads_its_padding_stays(g):
    assert_unchanged(simplify_convolutions, g.finish(g.convolve(g.input("x", 1, 6, 6, 4), 1, padding=1)))


def test_a_wide_3x3_convolution_takes_winograds_form(g):
    result = run(use_winograd, g.finish(g.convolve(g.input("x", 1, 16, 16, 256), 3, padding=1)), **TARGET)
    assert live(result, WinogradOutput) == result.outputs
    assert [expression(node.inputs[0]) for node in live(result, WinogradInput)] == ["x"]


@pytest.mark.parametrize(
    ("side", "channels", "size", "stride"),
    [(16, 16, 3, 1), (8, 64, 3, 1), (16, 64, 3, 2), (16, 64, 5, 1)],
    ids=["few channels", "small image", "small and strided", "5x5"],
)
def test_winograd_is_not_used_where_it_does_not_pay(g, side, channels, size, stride):
    x = g.input("x", 1, side, side, channels)
    assert_unchanged(use_winograd, g.finish(g.convolve(x, size, stride, padding=size // 2)), **TARGET)


def test_forbidding_winograd_marks_the_convolution(g):
    result = run(forbid_winograd, g.finish(g.convolve(g.input("x", 1, 16, 16, 64), 3, padding=1)))
    assert result.outputs[0].op.direct
    assert_unchanged(use_winograd, result, **TARGET)


def test_forbidding_winograd_leaves_a_matmul(g):
    assert_unchanged(forbid_winograd, g.finish(g.linear("a", g.input("x", 4, 64), 64)))
