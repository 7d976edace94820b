"""Builds the tape: the straight-line arithmetic with which generated code computes sizes, offsets and task counts.

Its registers are words of the step table. It has a section for the sizes that a call's shapes decide, and then one for
each late size, which holds all that can be computed once that is known. `backends/cpu/sizing.py` runs it.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from tensorglass.ir.sizes import Size, Symbol, interpret
from tensorglass.program.abi import MAX_TAPE_VALUE, TapeOp

_ON_CONSTANTS: dict[TapeOp, Callable[[int, int], int]] = {
    TapeOp.ADD: operator.add,
    TapeOp.MULTIPLY: operator.mul,
    TapeOp.DIVIDE: lambda x, y: x // max(y, 1),
    TapeOp.MAXIMUM: max,
    TapeOp.MINIMUM: min,
    TapeOp.LESS: lambda x, y: int(x < y),
}
_IDENTITIES = {TapeOp.ADD: 0, TapeOp.MULTIPLY: 1, TapeOp.DIVIDE: 1}

# A message that is written before its values are known has a *blank* for each: this character, an index, and a letter.
BLANK = "\x1a"
NUMBER_BLANK = "d"  # The value at that index, which for a tape is a register's.
SHAPE_BLANK = "t"  # The shape of the argument at that index.


class Register:
    """A value that the tape computes in its `section`. Arithmetic on it adds instructions.

    It prints as a blank, so the same f-string makes a message of a constant and of a register.
    """

    __slots__ = ("number", "section", "tape")

    def __init__(self, tape: Tape, number: int, section: int) -> None:
        self.tape = tape
        self.number = number
        self.section = section

    def __add__(self, other: Word) -> Word:
        return self.tape.apply(TapeOp.ADD, self, other)

    def __mul__(self, other: Word) -> Word:
        return self.tape.apply(TapeOp.MULTIPLY, self, other)

    def __floordiv__(self, other: Word) -> Word:
        return self.tape.apply(TapeOp.DIVIDE, self, other)

    def __sub__(self, other: Word) -> Word:
        return self + other * -1

    def __rsub__(self, other: Word) -> Word:
        return self * -1 + other

    def __repr__(self) -> str:
        return blank(self.number, NUMBER_BLANK)

    __radd__ = __add__
    __rmul__ = __mul__


# A word of the step table, which is a constant or comes from the tape.
Word = int | Register


class TapeCheck(NamedTuple):
    """A condition that a call must meet. If `holds` is zero, the call is refused with the message `otherwise`."""

    holds: Word
    otherwise: str


def blank(index: int, kind: str) -> str:
    return f"{BLANK}{index}{kind}"


def without_stray_blanks(message: str, values: int, shapes: int = 0) -> str:
    """Escape each `BLANK` that does not stand for one of so many `values` or `shapes`.

    A message quotes names from the model's file, which may hold any character.
    """
    counts = {NUMBER_BLANK: values, SHAPE_BLANK: shapes}

    def checked(found: re.Match[str]) -> str:
        index, kind = found.groups()
        is_blank = index is not None and int(index) < counts[kind]
        return found[0] if is_blank else found[0].replace(BLANK, BLANK.encode("unicode_escape").decode())

    return re.sub(rf"{BLANK}(?:([0-9]{{1,18}})([{NUMBER_BLANK}{SHAPE_BLANK}]))?", checked, message)


def fill_blanks(message: str, registers: Sequence[int], shapes: Sequence[Sequence[int]]) -> str:
    """Complete a check's message, once its tape has run."""

    def text_of(found: re.Match[str]) -> str:
        index = int(found[1])
        return str(registers[index] if found[2] == NUMBER_BLANK else list(shapes[index]))

    message = without_stray_blanks(message, len(registers), len(shapes))
    return re.sub(rf"{BLANK}(\d+)([{NUMBER_BLANK}{SHAPE_BLANK}])", text_of, message)


def section_of(word: Word) -> int:
    return word.section if isinstance(word, Register) else 0


class Tape:
    """The instructions so far, by section. Constants are folded, and equal instructions are shared.

    `late` are the late sizes, in the order in which a call reads them. `known` symbols have those values, and
    any other gets a register that is set before the tape runs.
    """

    def __init__(self, late: Sequence[Symbol], known: Mapping[Symbol, Word]) -> None:
        self.known = dict(known)
        self.initial: list[int] = []  # Each register's value before the tape runs.
        # Each instruction is an operation, and the registers of its result and its two operands.
        self.sections: list[list[tuple[TapeOp, int, int, int]]] = [[] for _ in range(len(late) + 1)]
        self.symbols = {symbol: self._allocate(0, section) for section, symbol in enumerate(late, 1)}
        self._constants: dict[int, Register] = {}
        self._results: dict[tuple[TapeOp, Word, Word], Register] = {}
        self._sizes: dict[Size, Word] = {}
        operations = {"div": TapeOp.DIVIDE, "max": TapeOp.MAXIMUM, "min": TapeOp.MINIMUM}
        self._functions = {name: functools.partial(self.apply, op) for name, op in operations.items()}

    def size(self, size: Size) -> Word:
        """Compute a symbolic size."""
        if isinstance(size, int):
            return size
        if size not in self._sizes:
            self._sizes[size] = interpret(size, self.symbol, self._functions)  # type: ignore[arg-type]
        return self._sizes[size]

    def size_at(self, size: Size, symbol: Symbol, value: Word) -> Word:
        """Compute a symbolic size with `value` in place of one of its symbols."""
        result: Word = interpret(size, lambda x: value if x == symbol else self.symbol(x), self._functions)  # type: ignore[arg-type]
        return result

    def symbol(self, symbol: Symbol) -> Word:
        if symbol in self.known:
            return self.known[symbol]
        if symbol not in self.symbols:
            self.symbols[symbol] = self.new_register()
        return self.symbols[symbol]

    def new_register(self, bits: int = 0) -> Register:
        """Make a register that no instruction writes. It holds `bits`, unsaturated, unless the tape's user sets it."""
        return self._allocate(bits, 0)

    def maximum(self, *words: Word) -> Word:
        return functools.reduce(self._functions["max"], words)

    def minimum(self, x: Word, y: Word) -> Word:
        return self.apply(TapeOp.MINIMUM, x, y)

    def at_least(self, x: Word, y: Word) -> Word:
        """Compute 1 if `x >= y`, and otherwise 0."""
        return self.less(y - 1, x)

    def less(self, x: Word, y: Word) -> Word:
        return self.apply(TapeOp.LESS, x, y)

    def equal(self, x: Word, y: Word) -> Word:
        return 1 if x is y else self.less(self.less(x, y) + self.less(y, x), 1)

    def floor_divide(self, x: Word, y: Word) -> Word:
        """Compute Python's `x // y`, for a `y` of either sign."""
        sign = self.less(y, 0) * -2 + 1
        return self.apply(TapeOp.DIVIDE, x * sign, y * sign)

    def apply(self, op: TapeOp, x: Word, y: Word) -> Word:
        if isinstance(x, int) and isinstance(y, int):
            return _ON_CONSTANTS[op](x, y)
        if y == _IDENTITIES.get(op):
            return x
        if op is TapeOp.MULTIPLY and y == 0:
            return 0
        if (op, x, y) not in self._results:
            result = self._results[op, x, y] = self._allocate(0, max(section_of(x), section_of(y)))
            self.sections[result.section].append((op, result.number, self.register(x), self.register(y)))
        return self._results[op, x, y]

    def register(self, word: Word) -> int:
        """Give the number of a register that holds `word`."""
        if isinstance(word, Register):
            return word.number
        if word not in self._constants:
            self._constants[word] = self._allocate(saturated(word), 0)
        return self._constants[word].number

    def _allocate(self, initial: int, section: int) -> Register:
        self.initial.append(initial)
        return Register(self, len(self.initial) - 1, section)


def saturated(value: int) -> int:
    return max(-MAX_TAPE_VALUE, min(value, MAX_TAPE_VALUE))
