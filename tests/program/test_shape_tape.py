"""Generated code must give a signature's sizes and verdicts exactly as Python's own arithmetic does."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.program.formula_tape import BeyondTape
from tensorglass.program.formulas import FUNCTIONS, ShapeGuard, SizeFormula
from tensorglass.program.signature import Argument, Signature
from tensorglass.runtime.native.shape_tape import ShapeTape

N = Symbol("n")
M = Symbol("m", low=1, high=9)
RESULT = Symbol("result")
ARITIES = dict.fromkeys(FUNCTIONS, 1) | {"where": 3}
ARITIES |= dict.fromkeys(
    ["+", "*", "/", "//", "%", "**", "==", "!=", "<", "<=", ">", ">=", "and", "or", "max", "min"], 2
)
LEAVES = [N.expr, N.expr - 4, 3 - M.expr, SizeFormula("*", (N.expr - 3, 0.7)), SizeFormula("/", (M.expr, -4)), 2, -1.5]


@pytest.fixture(scope="module")
def run_tape():
    engine = tg.compile(torch.nn.ReLU(), (torch.ones(2),))
    return core_of(engine).specializations.current.runner.executable.pool.run_tape


def signature_with(**fields):
    arguments = Argument("x", (N.expr, 2 * M.expr + 1), DType.F32), Argument("y", (N.expr + M.expr, 4), DType.F32)
    return Signature(arguments, (), **fields)


def outcome(sizes_for, *arguments):
    try:
        return sizes_for(*arguments)
    except tg.InputError as error:
        return str(error)


@pytest.mark.parametrize("function", FUNCTIONS)
def test_each_function_computes_and_fails_as_in_python(function, run_tape):
    choices = np.random.default_rng(0).integers(len(LEAVES), size=(25, ARITIES[function]))
    for chosen in choices:
        formula = SizeFormula("float", (SizeFormula(function, tuple(LEAVES[n] for n in chosen)),))
        tape = ShapeTape(signature_with(derived=((RESULT, formula),)))
        for n, m in (0, 1), (3, 3), (4, 2), (8, 9), (18, 4):
            found = outcome(tape.sizes_for, [(n, 2 * m + 1), (n + m, 4)], run_tape)
            try:
                expected = formula.compute({N: n, M: m})
            except (ArithmeticError, ValueError, TypeError):
                assert "the model's arithmetic on them fails" in found, formula
            else:
                is_exact = abs(expected) < 2**53
                assert not is_exact or np.int64(found[RESULT]).view(np.float64) == expected, (str(formula), n, m)


@settings(max_examples=150)
@given(st.lists(st.integers(0, 21), min_size=1, max_size=3), st.integers(-1, 1), st.integers(3, 4))
def test_the_tape_and_its_folded_form_give_the_same_sizes_and_messages(run_tape, x_shape, excess, columns):
    is_even = ShapeGuard(SizeFormula("==", (SizeFormula("%", (N.expr, 2)), 0)), "it is odd")
    signature = signature_with(guards=(is_even,))
    shapes = [x_shape, (x_shape[0] + x_shape[-1] // 2 + excess, columns)]
    assert outcome(ShapeTape(signature).sizes_for, shapes, run_tape) == outcome(signature.sizes_for, shapes)


def test_a_formula_beyond_the_tape_is_named_and_still_works_in_python():
    formula = SizeFormula("round", (SizeFormula("/", (N.expr, 3)), 1))
    signature = signature_with(guards=(ShapeGuard(SizeFormula("==", (formula, 0.7)), "no"),))
    with pytest.raises(BeyondTape, match=r"round\(n / 3, 1\)"):
        ShapeTape(signature)
    assert signature.sizes_for([(2, 3), (3, 4)]) == {N: 2, M: 1}
