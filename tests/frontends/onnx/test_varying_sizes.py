"""Loops in which no guard on a size holds for all the iterations, with ONNX Runtime as the oracle."""

import numpy as np
import pytest
from support.onnx_models import check_calls, floats, onnx_runtime, parse

import tensorglass as tg

CONSTANTS = "<int64[1] first = {0}, int64[1] one = {1}, int64[1] rows = {20}, int64[1] any = {-1}, float zero = {0}>"


def loop_over(body, inputs="float[n] x, int64[k, 1] values"):
    """Make a model that stacks the scalar `t`, which `body` computes from `x` and from each row `v` of `values`."""
    return parse(f"""m ({inputs}) => (y) {CONSTANTS} {{
        count = Size (values)
        y = Loop (count, "") <body = step (int64 i, bool c) => (bool more, float t) {{
            more = Identity (c)
            v = Gather (values, i)
            {body}
        }}>
    }}""")


def column(*values):
    return np.int64(values).reshape(-1, 1)


@pytest.mark.parametrize("reduction", ["ReduceMax", "ReduceMin", "ReduceMean", "ReduceSum"])
def test_a_slice_may_be_empty_or_count_from_the_end(reduction, tmp_path):
    model = loop_over(f"s = Slice (x, first, v)  t = {reduction} <keepdims = 0> (s)")
    tg.compile(model).save(tmp_path / "a.tg")
    calls = [floats(6), column(2, 9)], [floats(6), column(3, 0, -2, -9, 1)], [floats(3), column(-1, 2)]
    check_calls(model, *calls, specializations=2)
    feed = dict(zip(["x", "values"], calls[1], strict=True))
    np.testing.assert_allclose(tg.load(tmp_path / "a.tg")(**feed), onnx_runtime(model, feed)[0], atol=1e-6)


def test_a_size_that_is_negative_only_for_the_guess():
    model = loop_over("left = Sub (rows, v)  filler = ConstantOfShape (left)  s = Size (filler)  t = Cast <to = 1> (s)")
    check_calls(model, [floats(1), column(3, 20, 7)], [floats(1), column()])


def test_a_broadcast_in_only_some_iterations():
    model = loop_over("s = Slice (x, first, v)  total = Add (s, x)  t = ReduceL1 <keepdims = 0> (total)")
    engine = check_calls(model, [floats(4), column(4, 1, 4)], [floats(5), column(1, 5)], specializations=2)
    with pytest.raises(tg.InputError, match="do not broadcast"):
        engine(floats(4), column(4, 2))


def test_a_slice_of_offsets_bounds_another_slice():
    model = loop_over(
        """
        following = Add (v, one)
        start = Slice (offsets, v, following)
        s = Slice (x, start, rows)
        t = ReduceSum <keepdims = 0> (s)
        """,
        inputs="float[n] x, int64[k, 1] values, int64[3] offsets",
    )
    check_calls(model, [floats(6), column(0, 2, 1), np.int64([1, 4, 6])])


def test_sides_of_different_ranks_are_refused_where_each_iteration_picks_one():
    model = loop_over("""
        picked = Gather (x, i)
        is_positive = Greater (picked, zero)
        w = If (is_positive) <then_branch = a () => (p) { p = Neg (x) }, else_branch = b () => (q) { q = Neg (picked) }>
        t = ReduceSum <keepdims = 0> (w)
    """)
    with pytest.raises(tg.UnsupportedOperator, match="each iteration's data picks a side"):
        tg.compile(model)


def test_one_specialization_serves_every_negative_position():
    model = parse(f"m (float[9] x, int64[1] start) => (y) {CONSTANTS} {{ y = Slice (x, start, rows) }}")
    check_calls(model, *([floats(9), [start]] for start in (-2, -5, -30, -3)), specializations=2)
