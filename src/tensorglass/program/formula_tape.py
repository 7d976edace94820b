"""Compiles size formulas to instructions of a tape, with Python's rules for integers, floats and their errors."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from tensorglass.ir.sizes import Expr, Size
from tensorglass.program.abi import TapeOp
from tensorglass.program.formulas import FUNCTIONS, SizeFormula, as_word
from tensorglass.program.tape import Register, Tape, TapeCheck, Word


class BeyondTape(Exception):
    """A formula that only Python can compute. The message names it."""


class _FloatRegister(NamedTuple):
    """A register that holds the bits of a float64."""

    bits: Word


# What a formula gives: a constant, an integer's register, or a float's. A bool is the integer 0 or 1.
_Number = int | float | Register | _FloatRegister

_ROUNDINGS = {"floor": TapeOp.FLOOR, "ceil": TapeOp.CEIL, "round": TapeOp.RINT, "trunc": TapeOp.MOVE}
_MATH = {"sqrt": TapeOp.SQRT, "exp": TapeOp.EXP, "log": TapeOp.LOG, "log2": TapeOp.LOG2}
_MATH |= {"sin": TapeOp.SIN, "cos": TapeOp.COS}
# Any higher power of a size above 1 saturates.
_MAX_INTEGER_EXPONENT = 64


class FormulaCompiler:
    """Adds formulas to a tape. Where Python would raise an error, it collects a check."""

    def __init__(self, tape: Tape) -> None:
        self._tape = tape
        self._checks: list[TapeCheck] = []

    def word(self, formula: SizeFormula) -> Word:
        """Compute the word that a kernel receives, which for a float is its bits."""
        x = self._compile(formula)
        return x.bits if isinstance(x, _FloatRegister) else x if isinstance(x, Register) else as_word(x)

    def truth(self, formula: SizeFormula) -> Word:
        """Compute 1 if the formula holds, and otherwise 0."""
        return self._truth(self._compile(formula))

    def take_checks(self) -> list[TapeCheck]:
        """Give the checks that the formulas since the last call of this need."""
        checks = self._checks
        self._checks = []
        return checks

    def _compile(self, x: SizeFormula | Size | float) -> _Number:
        if not isinstance(x, SizeFormula):
            return self._tape.size(x) if isinstance(x, Expr) else x
        operands = [self._compile(operand) for operand in x.operands]
        if any(isinstance(operand, Register | _FloatRegister) for operand in operands):
            result = self._apply(x.function, operands)
            if result is None:
                raise BeyondTape(str(x))
            return result
        try:
            folded = FUNCTIONS[x.function](*operands)
            return folded if isinstance(folded, float) else int(folded)
        except (ArithmeticError, ValueError, TypeError) as error:
            self._require(0, str(error))
            return 0

    def _apply(self, function: str, operands: list[_Number]) -> _Number | None:
        """Emit one of `FUNCTIONS`. Returns None if the tape has no instructions for it."""
        variadic: dict[str, Callable[[_Number, _Number], _Number]] = {
            "+": self._add,
            "*": self._multiply,
            "max": lambda x, y: self._select(self._less(x, y), y, x),
            "min": lambda x, y: self._select(self._less(y, x), y, x),
        }
        match function, operands:
            case "+" | "*" | "max" | "min", _:
                return functools.reduce(variadic[function], operands)
            case "and", _:
                return functools.reduce(self._tape.minimum, map(self._truth, operands))
            case "or", _:
                return self._tape.maximum(*map(self._truth, operands))
            case "not", [x]:
                return 1 - self._truth(x)
            case "where", [condition, x, y]:
                return self._select(self._truth(condition), x, y)
            case "==" | "!=" | "<" | "<=" | ">" | ">=", [x, y]:
                return self._compare(function, x, y)
            case "/" | "//" | "%", [x, y]:
                return self._divide(function, x, y)
            case "**", [x, y]:
                return self._power(x, y)
            case "abs", [x]:
                return self._select(self._less(0, x), x, self._add(self._multiply(x, -1), 0))
            case "float", [x]:
                return _FloatRegister(self._bits(x))
            case _, [x] if function in _ROUNDINGS:
                return self._round(_ROUNDINGS[function], x)
            case _, [x] if function in _MATH:
                return self._finite(self._on_floats(_MATH[function], x, x), f"{function} has no finite value there")
        return None

    def _add(self, x: _Number, y: _Number) -> _Number:
        if isinstance(x, Word) and isinstance(y, Word):
            return x + y
        return self._on_floats(TapeOp.FLOAT_ADD, x, y)

    def _multiply(self, x: _Number, y: _Number) -> _Number:
        if isinstance(x, Word) and isinstance(y, Word):
            return x * y
        return self._on_floats(TapeOp.FLOAT_MULTIPLY, x, y)

    def _divide(self, function: str, x: _Number, y: _Number) -> _Number:
        self._require(self._truth(y), "division by zero")
        if function == "/":
            return self._on_floats(TapeOp.FLOAT_DIVIDE, x, y)
        if isinstance(x, Word) and isinstance(y, Word):
            quotient = self._tape.floor_divide(x, y)
            return quotient if function == "//" else x - quotient * y
        # C's remainder has the sign of `x`, and Python's that of `y`.
        remainder = self._on_floats(TapeOp.FMOD, x, y)
        signs_differ = 1 - self._tape.equal(self._less(remainder, 0), self._less(y, 0))
        wraps = self._truth(remainder) * signs_differ
        if function == "%":
            return self._select(wraps, self._add(remainder, y), remainder)
        multiple = self._add(x, self._multiply(remainder, -1))
        nearly_whole = self._add(self._on_floats(TapeOp.FLOAT_DIVIDE, multiple, y), wraps * -1)
        return self._on_floats(TapeOp.RINT, nearly_whole, nearly_whole)

    def _power(self, x: _Number, y: _Number) -> _Number:
        """Emit `x ** y`. With an exponent that varies it is a float, which is exact as far as any size goes."""
        if isinstance(x, Word) and isinstance(y, int) and 0 <= y <= _MAX_INTEGER_EXPONENT:
            factors: list[_Number] = [1, *[x] * y]
            return functools.reduce(self._multiply, factors)
        return self._finite(self._on_floats(TapeOp.POW, x, y), "a power has no finite value there")

    def _round(self, op: TapeOp, x: _Number) -> Word:
        if isinstance(x, Word):
            return x
        whole = self._finite(self._on_floats(op, x, x), "a number that is not finite can't be rounded")
        return self._tape.apply(TapeOp.TO_INTEGER, whole.bits, whole.bits)

    def _compare(self, function: str, x: _Number, y: _Number) -> Word:
        if function in ("==", "!="):
            differ = self._less(x, y) + self._less(y, x)
            return differ if function == "!=" else 1 - differ
        strictly = self._less(x, y) if function in ("<", ">=") else self._less(y, x)
        return strictly if function in ("<", ">") else 1 - strictly

    def _less(self, x: _Number, y: _Number) -> Word:
        if isinstance(x, Word) and isinstance(y, Word):
            return self._tape.less(x, y)
        return self._tape.apply(TapeOp.FLOAT_LESS, self._bits(x), self._bits(y))

    def _truth(self, x: _Number) -> Word:
        return int(bool(x)) if isinstance(x, int | float) else self._compare("!=", x, 0)

    def _select(self, condition: Word, x: _Number, y: _Number) -> _Number:
        """Emit `x if condition else y`, for a condition of 0 or 1. If either is a float, so is the result."""
        if isinstance(x, Word) and isinstance(y, Word):
            return x * condition + y * (1 - condition)
        then = self._tape.apply(TapeOp.KEEP_IF, self._bits(x), condition)
        otherwise = self._tape.apply(TapeOp.KEEP_IF, self._bits(y), 1 - condition)
        return _FloatRegister(self._tape.apply(TapeOp.BITWISE_OR, then, otherwise))

    def _on_floats(self, op: TapeOp, x: _Number, y: _Number) -> _FloatRegister:
        return _FloatRegister(self._tape.apply(op, self._bits(x), self._bits(y)))

    def _bits(self, x: _Number) -> Word:
        """Convert a number to a float, in a register."""
        if isinstance(x, _FloatRegister):
            return x.bits
        if isinstance(x, Register):
            return self._tape.apply(TapeOp.TO_FLOAT, x, x)
        return self._tape.new_register(as_word(float(x)))

    def _finite(self, x: _FloatRegister, otherwise: str) -> _FloatRegister:
        self._require(self._less(x, math.inf) * self._less(-math.inf, x), otherwise)
        return x

    def _require(self, holds: Word, error: str) -> None:
        if holds != 1:
            self._checks.append(TapeCheck(holds, f"the model's arithmetic on them fails ({error})"))
