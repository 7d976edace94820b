import itertools
import math
import operator

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorglass.ir.indexing import flatten, identity, reshaped
from tensorglass.ir.sizes import Axis, Symbol, at_least, evaluate, interval, maximum, minimum, stride_along, substitute

N, M = Symbol("n", 1, 4), Symbol("m", 1)
I, J = Axis("i", N.expr), Axis("j", 6)  # noqa: E741
POINTS = [{N: n, M: m, I: i, J: j} for n, m, j in itertools.product((1, 3, 4), (1, 2, 7), (0, 2, 5)) for i in range(n)]

leaves = st.sampled_from([N, M, I, J]) | st.integers(-7, 12)
divisors = st.sampled_from([1, 2, 3, 6, 12, N, M, ("*", N, 6), ("+", M, 1), ("*", N, M)])
trees = st.recursive(
    leaves,
    lambda inner: (
        st.tuples(st.sampled_from(["+", "-", "*", "max", "min"]), inner, inner)
        | st.tuples(st.sampled_from(["//", "%"]), inner, divisors)
    ),
    max_leaves=8,
)
ARITHMETIC = {"+": operator.add, "-": operator.sub, "*": operator.mul, "//": operator.floordiv, "%": operator.mod}


def compute(tree, point=None):
    """With a point, in Python's integers. Without, symbolically."""
    if isinstance(tree, tuple):
        functions = ARITHMETIC | ({"max": max, "min": min} if point else {"max": maximum, "min": minimum})
        return functions[tree[0]](compute(tree[1], point), compute(tree[2], point))
    return tree if isinstance(tree, int) else point[tree] if point else tree.expr


@settings(max_examples=600)
@given(trees)
def test_simplifying_keeps_the_value_and_bounds_hold(tree):
    size = compute(tree)
    low, high = interval(size)
    for point in POINTS:
        value = compute(tree, point)
        assert evaluate(size, point) == value == substitute(size, point)
        assert low <= value <= high
        assert value >= 0 or not at_least(size, 0)


@given(st.lists(st.sampled_from([1, 2, 3, 4]), min_size=1, max_size=5), st.randoms())
def test_reshaping_matches_numpy_and_cancels(factors, random):
    def grouped():
        shuffled, cut = random.sample(factors, len(factors)), random.randint(0, len(factors))
        return (math.prod(shuffled[:cut]), *shuffled[cut:])

    shape, other = grouped(), grouped()
    index = reshaped(identity(shape), shape, other)
    assert flatten(index, other) == flatten(identity(shape), shape)
    for offset, position in enumerate(np.ndindex(shape)):
        point = {Axis(f"i{n}", extent): position[n] for n, extent in enumerate(shape)}
        assert tuple(evaluate(size, point) for size in index) == np.unravel_index(offset, other)


def test_symbolic_reshapes_leave_no_division():
    shape, other = (N.expr, M.expr + 1, 12, 32), (N.expr * (M.expr + 1), 384)
    assert "div" not in str(reshaped(identity(shape), shape, other))
    assert "div" not in str(flatten(reshaped(identity(other), other, shape), shape))


def test_strides():
    assert stride_along(I.expr * M.expr * 6 + J.expr, I) == 6 * M.expr
    assert stride_along(I.expr, J) == 0
    assert stride_along(J.expr // 2, J) is None
