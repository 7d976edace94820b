"""Builds the tape: the straight-line arithmetic with which generated code computes sizes, offsets and task counts.

Its registers are words of the step table. It has a section for the sizes that a call's shapes decide, and then one for
each late size, which holds all that can be computed once that is known. `backends/cpu/sizing.py` runs it.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Mapping, Sequence

from tensorglass.ir.sizes import Size, Symbol, interpret
from tensorglass.program.abi import MAX_TAPE_VALUE, TapeOp

_ON_CONSTANTS: dict[TapeOp, Callable[[int, int], int]] = {
    TapeOp.ADD: operator.add,
    TapeOp.MULTIPLY: operator.mul,
    TapeOp.DIVIDE: lambda x, y: x // max(y, 1),
    TapeOp.MAXIMUM: max,
    TapeOp.MINIMUM: min,
}
_IDENTITIES = {TapeOp.ADD: 0, TapeOp.MULTIPLY: 1, TapeOp.DIVIDE: 1}


class Register:
    """A value that the tape computes in its `section`. Arithmetic on it adds instructions."""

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

    __radd__ = __add__
    __rmul__ = __mul__


# A word of the step table, which is a constant or comes from the tape.
Word = int | Register


def section_of(word: Word) -> int:
    return word.section if isinstance(word, Register) else 0


class Tape:
    """The instructions so far, by section. Constants are folded, and equal instructions are shared.

    `late` are the late sizes, in the order in which a call reads them. `known` symbols are constants.
    """

    def __init__(self, late: Sequence[Symbol], known: Mapping[Symbol, int]) -> None:
        self._known = known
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

    def symbol(self, symbol: Symbol) -> Word:
        if symbol in self._known:
            return self._known[symbol]
        if symbol not in self.symbols:
            self.symbols[symbol] = self._allocate(0, 0)
        return self.symbols[symbol]

    def maximum(self, *words: Word) -> Word:
        return functools.reduce(self._functions["max"], words)

    def minimum(self, x: Word, y: Word) -> Word:
        return self.apply(TapeOp.MINIMUM, x, y)

    def at_least(self, x: Word, y: Word) -> Word:
        """Compute 1 if `x >= y`, and otherwise 0."""
        return self.minimum(self.maximum(x + (y * -1 + 1), 0), 1)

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
