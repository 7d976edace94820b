"""Which values the scheduler stores, and which share a buffer, on graphs built by hand."""

from support.graphs import expression

from tensorglass.ir import pointwise as pw
from tensorglass.ir.operators import MatMul
from tensorglass.schedule.kernels import LoopKernel, MatMulKernel
from tensorglass.schedule.scheduler import schedule


def launches(graph):
    """Give each launch's class of kernel, and the value that it stores."""
    return [(type(launch.kernel), launch.buffers[0]) for launch in schedule(graph).launches]


def test_pointwise_operators_views_and_a_row_reduction_fuse_into_one_loop(g):
    x = g.apply(pw.EXP, g.permute(g.input("x", 8, 6), (1, 0)))
    y = g.apply(pw.DIVIDE, x, g.reduce("sum", x, [1]))
    assert launches(g.finish(y)) == [(LoopKernel, y)]


def test_a_value_that_fusion_would_compute_for_every_row_is_stored(g):
    row = g.apply(pw.EXP, g.input("row", 6))
    y = g.apply(pw.ADD, g.input("x", 8, 6), row)
    assert launches(g.finish(y)) == [(LoopKernel, row), (LoopKernel, y)]


def test_an_activation_and_a_residual_are_the_matmuls_epilogue(g):
    x = g.input("x", 8, 8)
    y = g.apply(pw.ADD, g.apply(pw.RELU, g.add(MatMul(), x, x)), x)
    assert launches(g.finish(y)) == [(MatMulKernel, y)]


def test_an_epilogue_ends_at_an_output(g):
    x = g.input("x", 8, 8)
    matmul = g.add(MatMul(), x, x)
    y = g.apply(pw.RELU, matmul)
    assert launches(g.finish(matmul, y)) == [(MatMulKernel, matmul), (LoopKernel, y)]


def test_nothing_fuses_across_a_fallback(g):
    y = g.apply(pw.RELU, g.fallback("f", g.apply(pw.EXP, g.input("x", 4))))
    assert [node.op.label for _, node in launches(g.finish(y))] == ["exp", "hostcall", "adopt", "relu"]


def normalized_between_matmuls(g, transposed=False):
    """Give a matmul, a loop that reads it, and a matmul that reads the loop."""
    x = g.input("x", 8, 8)
    first = g.add(MatMul(), x, x)
    rows = g.permute(first, (1, 0)) if transposed else first
    normalized = g.apply(pw.DIVIDE, rows, g.reduce("sum", rows, [1]))
    return first, normalized, g.add(MatMul(), normalized, x)


def test_a_loop_overwrites_an_operand_that_nothing_reads_later(g):
    first, normalized, y = normalized_between_matmuls(g)
    assert schedule(g.finish(y)).aliases == {normalized: first}


def test_an_operand_that_is_read_later_is_not_overwritten(g):
    first, _, y = normalized_between_matmuls(g)
    assert schedule(g.finish(g.add(MatMul(), y, first))).aliases == {}


def test_an_operand_that_is_read_transposed_is_not_overwritten(g):
    *_, y = normalized_between_matmuls(g, transposed=True)
    assert schedule(g.finish(y)).aliases == {}


def test_an_update_is_computed_in_its_target(g):
    x = g.input("x", 8, 8)
    value = g.apply(pw.EXP, x)
    steps = schedule(g.finish(updates={x: value}))
    assert steps.aliases == {value: x} and len(steps.launches) == 1


def test_an_update_that_transposes_its_target_is_copied_back(g):
    x = g.input("x", 8, 8)
    value = g.apply(pw.EXP, g.permute(x, (1, 0)))
    assert launches(g.finish(updates={x: value})) == [(LoopKernel, value), (LoopKernel, x)]


def test_an_output_shares_no_buffer_with_an_input_or_another_output(g):
    x = g.input("x", 4)
    y = g.apply(pw.EXP, x)
    steps = schedule(g.finish(x, y, y))
    assert [expression(node) for node in steps.graph.outputs] == ["copy(x)", "exp(x)", "copy(exp(x))"]
    assert steps.aliases == {}
