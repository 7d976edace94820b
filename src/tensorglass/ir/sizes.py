"""Symbolic integers, for sizes and for indices.

A `Size` is an `int` or an `Expr`: a polynomial over atoms, in a normal form, so that equal polynomials compare equal.
A remainder is spelled `x - d * (x // d)`, so splitting an index and flattening it again cancels by plain algebra.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any


class Atom:
    """A factor that is not a polynomial. `key` identifies and orders it, and `text` is how it prints."""

    key: str
    text: str
    variables: frozenset[Variable]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Atom) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __lt__(self, other: Atom) -> bool:
        return self.key < other.key

    def __repr__(self) -> str:
        return self.text

    @property
    def expr(self) -> Expr:
        return Expr({(self,): 1})


class Variable(Atom):
    """An atom that is given a value from outside."""

    def __init__(self, name: str, key: str) -> None:
        self.name = self.text = name
        self.key = key
        self.variables = frozenset([self])


class Symbol(Variable):
    """A size that each call decides, in `low..high`. `hint` is a typical value: it guides choices, never results."""

    def __init__(self, name: str, low: int = 0, high: int | None = None, hint: int = 64) -> None:
        super().__init__(name, f"{name}<{low},{high},{hint}>")
        self.low, self.high, self.hint = low, high, hint


class Axis(Variable):
    """A position in `range(extent)`. Its name tells loop counters and values read from a tensor apart."""

    def __init__(self, name: str, extent: Size) -> None:
        super().__init__(name, f"{name}<{_key(extent)}>")
        self.extent = extent


class BinaryAtom(Atom):
    """`left // right`, or the larger or the smaller of the two."""

    def __init__(self, function: str, left: Size, right: Size) -> None:
        self.function, self.left, self.right = function, left, right
        self.key = f"{function}({_key(left)},{_key(right)})"
        self.text = f"{function}({left}, {right})"
        self.variables = variables(left, right)


class Expr:
    """A polynomial with at least one atom. Arithmetic gives an `int` when the atoms cancel."""

    __slots__ = ("key", "terms", "variables")

    def __init__(self, terms: Terms) -> None:
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.key: str = "+".join(f"{c}*{'*'.join(a.key for a in m)}" for m, c in self.terms.items())
        self.variables: frozenset[Variable] = frozenset(v for m in terms for a in m for v in a.variables)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        products = ("*".join([str(c)] * (c != 1 or not m) + [a.text for a in m]) for m, c in self.terms.items())
        return " + ".join(products).replace("+ -1*", "- ").replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return _multiply(self, other)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - other * (self // other)

    def __rmod__(self, other: Size) -> Size:
        return other - self * (other // self)


Size = int | Expr
Monomial = tuple[Atom, ...]
Terms = dict[Monomial, int]

# Equal layers ask the same questions, so a bounded memory of answers takes most of the time out of compiling.
_remembered = functools.lru_cache(maxsize=1 << 14)


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def terms_of(size: Size) -> Terms:
    return size.terms if isinstance(size, Expr) else {(): size} if size else {}


def _from_terms(terms: Terms) -> Size:
    terms = {monomial: c for monomial, c in terms.items() if c}
    return Expr(terms) if any(terms) else terms.get((), 0)


@_remembered
def _add(left: Expr, right: Size) -> Size:
    terms = dict(left.terms)
    for monomial, c in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + c
    return _from_terms(terms)


@_remembered
def _multiply(left: Expr, right: Size) -> Size:
    terms: Terms = {}
    for m, c in left.terms.items():
        for n, d in terms_of(right).items():
            monomial = tuple(sorted(m + n))
            terms[monomial] = terms.get(monomial, 0) + c * d
    return _from_terms(terms)


def variables(*sizes: Size) -> frozenset[Variable]:
    return frozenset(v for size in sizes if isinstance(size, Expr) for v in size.variables)


def axes_in(*sizes: Size) -> frozenset[Axis]:
    return frozenset(v for v in variables(*sizes) if isinstance(v, Axis))


def binary_atoms_in(size: Size) -> Iterator[BinaryAtom]:
    for atom in (atom for monomial in terms_of(size) for atom in monomial if isinstance(atom, BinaryAtom)):
        yield from (atom, *binary_atoms_in(atom.left), *binary_atoms_in(atom.right))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def maximum(left: Size, right: Size) -> Size:
    return left if at_least(left, right) else right if at_least(right, left) else BinaryAtom("max", left, right).expr


def minimum(left: Size, right: Size) -> Size:
    return right if at_least(left, right) else left if at_least(right, left) else BinaryAtom("min", left, right).expr


@_remembered
def floor_divide(size: Size, divisor: Size) -> Size:
    """Divide by a positive size. A divisor is zero only when a tensor is empty, and then any answer will do."""
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    whole, rest = _long_divide(size, divisor)
    if rest == 0 or _within(rest, divisor):
        return whole
    if len(terms_of(divisor)) > 1:
        return BinaryAtom("div", size, divisor).expr
    # (g*a + b) // (g*d) is a // d when b lies in range(g).
    for monomial, c in terms_of(rest).items():
        factor = _from_terms({tuple(a for a in monomial if not axes_in(a.expr)): abs(c)})
        smaller, inexact = _long_divide(divisor, factor)
        if factor != 1 and inexact == 0:
            high, low = _long_divide(rest, factor)
            if low == 0 or _within(low, factor):
                return whole + high // smaller
    match list(terms_of(rest).items()):
        case [((BinaryAtom(function="div") as inner,), 1)]:
            return whole + inner.left // (inner.right * divisor)
    return whole + BinaryAtom("div", rest, divisor).expr


def _long_divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Return `whole, rest` with `size == whole * divisor + rest`, taking out the terms that the divisor leads."""
    lead, scale = next(iter(terms_of(divisor).items()))
    whole: Size = 0
    while True:
        for monomial, c in terms_of(size).items():
            left = list(monomial)
            for atom in lead:
                if atom in left:
                    left.remove(atom)
            if len(left) + len(lead) == len(monomial) and (c % scale == 0 or not monomial) and c // scale:
                part = _from_terms({tuple(left): c // scale})
                whole, size = whole + part, size - part * divisor
                break
        else:
            return whole, size


def _within(size: Size, extent: Size) -> bool:
    return at_least(size, 0) and at_least(extent - 1, size)


@_remembered
def at_least(left: Size, right: Size) -> bool:
    """Whether `left >= right` can be proved for every value of the variables."""
    difference = left - right
    if interval(difference)[0] >= 0:
        return True
    # Put each axis at its worse end, so that an axis and its symbolic extent can cancel.
    lowest: Size = 0
    for monomial, c in terms_of(difference).items():
        if any(interval(atom.expr)[0] < 0 for atom in monomial):
            return False
        ends = ((0 if c > 0 else a.extent - 1) if isinstance(a, Axis) else a.expr for a in monomial)
        lowest += c * product(ends)
    return interval(lowest)[0] >= 0


@_remembered
def interval(size: Size) -> tuple[float, float]:
    """Bounds on the value, which may be infinite."""
    low: float = 0
    high: float = 0
    for monomial, c in terms_of(size).items():
        ends: list[float] = [c]
        for atom in monomial:
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _atom_interval(atom)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _atom_interval(atom: Atom) -> tuple[float, float]:
    if isinstance(atom, Symbol):
        return atom.low, math.inf if atom.high is None else atom.high
    if isinstance(atom, Axis):
        return 0, max(0, interval(atom.extent)[1] - 1)
    assert isinstance(atom, BinaryAtom)
    (a, b), (c, d) = interval(atom.left), interval(atom.right)
    if atom.function != "div":
        pick = max if atom.function == "max" else min
        return pick(a, c), pick(b, d)
    ends = [x if math.isinf(x) else x // max(y, 1) for x in (a, b) for y in (c, d)]
    return min(ends), max(ends)


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"div": floor_divide, "max": maximum, "min": minimum}
_NUMERIC: dict[str, Callable[[Any, Any], Any]] = {"div": lambda a, b: a // max(b, 1), "max": max, "min": min}


def interpret(size: Size, value_of: Callable[[Variable], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Compute `size` in any arithmetic: numbers, arrays, other sizes or generated code."""
    total: Any = 0
    for monomial, c in terms_of(size).items():
        term: Any = c
        for atom in monomial:
            if isinstance(atom, BinaryAtom):
                operands = (interpret(side, value_of, functions) for side in (atom.left, atom.right))
                term = term * functions[atom.function](*operands)
            else:
                assert isinstance(atom, Variable)
                term = term * value_of(atom)
        total = total + term
    return total


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """Replace variables by sizes, all at once."""
    if isinstance(size, int) or size.variables.isdisjoint(values):
        return size
    result: Size = interpret(size, lambda v: values.get(v, v.expr), _FUNCTIONS)
    return result


def evaluate(size: Size, values: Mapping[Any, int]) -> int:
    return size if isinstance(size, int) else int(interpret(size, values.__getitem__, _NUMERIC))


def typical(size: Size) -> int:
    """The value at the symbols' hints."""
    if isinstance(size, int):
        return size
    return evaluate(size, {v: v.hint for v in variables(size) if isinstance(v, Symbol)})


def stride_along(offset: Size, axis: Variable) -> Size | None:
    """What one step along `axis` adds to `offset`, or None if that is not the same everywhere."""
    stride: Size = 0
    for monomial, c in terms_of(offset).items():
        if any(axis in atom.variables for atom in monomial):
            others = tuple(atom for atom in monomial if atom != axis)
            if len(others) != len(monomial) - 1 or any(axes_in(atom.expr) for atom in others):
                return None
            stride += _from_terms({others: c})
    return stride
