"""Symbolic integers, which represent both dynamic sizes and indices.

A `Size` is an `int` or an `Expr`. An `Expr` is a polynomial whose factors (atoms) are variables, floor divisions,
maxima and minima. It is kept in a normal form, so that equal polynomials compare equal. A remainder is written as
`x - d * (x // d)`, so splitting an index and flattening it again cancels by plain algebra.

A chain of pools, slices or reshapes uses each link's result several times in the next. Such a size is small as a DAG
and exponential as a tree, so nothing here may print or walk all of its tree.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

# A longer key or text is cut here, and ends in a digest. No size or index of an ordinary model is that long.
MAX_SPELLING = 1024


class Atom:
    """An indivisible factor of a polynomial: a variable, or a floor division, maximum or minimum.

    `key` identifies and orders it, `text` is how it prints, and `variables` are those that it depends on.
    """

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
        """This atom as a polynomial, on which arithmetic can be done."""
        return _as_polynomial(self)


class Variable(Atom):
    """A named integer unknown: the base class of `Symbol` (a dynamic size) and `Axis` (an index)."""

    def __init__(self, name: str, key: str) -> None:
        """Make a variable. Its `key` must not change afterwards, since `variables` holds the hash."""
        if not isinstance(name, str):  # It may come from a damaged file.
            raise TypeError("a size's name is not text")
        self.name = self.text = name
        self.key = key
        self.variables = frozenset([self])


class Symbol(Variable):
    """A dynamic size, such as a batch size, which each call sets to a value from `low` to `high` inclusive.

    `hint` is a typical value. It guides the compiler's heuristics, and never affects results.
    """

    def __init__(self, name: str, low: int = 0, high: int | None = None, hint: int = 64, key_suffix: str = "") -> None:
        super().__init__(name, f"{name}<{low},{high},{hint}>{key_suffix}")
        self.low = low
        self.high = high
        self.hint = hint


class LateSymbol(Symbol):
    """A size that a kernel computes during the call. If it has a `bound`, it is never larger than that."""

    def __init__(self, name: str, low: int = 0, hint: int = 64, bound: Size | None = None) -> None:
        key_suffix = f"late<{'' if bound is None else abbreviated(_key(bound))}>"
        super().__init__(name, low, bound if isinstance(bound, int) else None, hint, key_suffix)
        self.bound = bound


class Axis(Variable):
    """An index variable that ranges over `range(extent)`: a loop counter, or a position read from a tensor."""

    def __init__(self, name: str, extent: Size, key_suffix: str = "") -> None:
        super().__init__(name, f"{name}<{_key(extent)}>{key_suffix}")
        self.extent = extent


class BinaryAtom(Atom):
    """An operation that no polynomial expresses: `left // right` ("div"), or the "max" or "min" of the two.

    If it `is_large`, its key is abbreviated, and `interpret` evaluates it only once for all its uses in a size.
    """

    def __init__(self, function: str, left: Size, right: Size) -> None:
        self.function = function
        self.left = left
        self.right = right
        key = f"{function}({_key(left)},{_key(right)})"
        self.is_large = len(key) > MAX_SPELLING
        self.key = abbreviated(key)
        self.text = abbreviated(f"{function}({left}, {right})")
        self.variables = variables(left, right)


class Expr:
    """A symbolic integer: an immutable polynomial over atoms, which supports `+`, `-`, `*`, `//` and `%`.

    It always has at least one atom, since arithmetic returns an `int` when the atoms cancel.
    """

    __slots__ = ("axes", "key", "terms", "variables")

    def __init__(self, terms: Terms) -> None:
        # The normal form lists the terms of the highest degree first.
        self.terms = dict(sorted(terms.items(), key=lambda term: (-len(term[0]), term[0])))
        self.key: str = "+".join(itertools.starmap(_term_key, self.terms.items()))
        self.variables: frozenset[Variable] = frozenset().union(
            *[atom.variables for monomial in terms for atom in monomial]
        )
        self.axes = frozenset([variable for variable in self.variables if isinstance(variable, Axis)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        text = " + ".join(itertools.starmap(_term_text, self.terms.items()))
        return text.replace("+ -1*", "- ").replace("+ -", "- ")

    def __add__(self, other: Size) -> Size:
        return self if type(other) is int and other == 0 else _add(self, other)

    def __mul__(self, other: Size) -> Size:
        return self if type(other) is int and other == 1 else _multiply(self, other)

    __radd__ = __add__
    __rmul__ = __mul__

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
# A product of atoms, sorted. The empty one is the constant 1.
Monomial = tuple[Atom, ...]
# A polynomial, as the coefficient of each monomial.
Terms = dict[Monomial, int]

# Equal layers repeat the same arithmetic, so a bounded cache of results saves most of the compile time.
_memoized = functools.lru_cache(maxsize=1 << 14)


@_memoized
def _as_polynomial(atom: Atom) -> Expr:
    return Expr({(atom,): 1})


def abbreviated(spelling: str) -> str:
    """Cut a spelling that is longer than `MAX_SPELLING`, and end it in a digest so that it stays unique."""
    if len(spelling) <= MAX_SPELLING:
        return spelling
    digest = hashlib.blake2b(spelling.encode(errors="backslashreplace"), digest_size=16).hexdigest()
    return f"{spelling[:MAX_SPELLING]}...#{digest}"


def _key(size: Size) -> str:
    return size.key if isinstance(size, Expr) else str(size)


def _term_key(monomial: Monomial, coefficient: int) -> str:
    return f"{coefficient}*{'*'.join(atom.key for atom in monomial)}"


def _term_text(monomial: Monomial, coefficient: int) -> str:
    factors = [atom.text for atom in monomial]
    if coefficient != 1 or not monomial:
        factors.insert(0, str(coefficient))
    return "*".join(factors)


def terms_of(size: Size) -> Terms:
    """Give the coefficient of each monomial in `size`. Zero has no terms."""
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def _from_terms(terms: Terms) -> Size:
    """Build a size from terms. Zero terms are dropped, and the result is an `int` if no atom is left."""
    terms = {monomial: c for monomial, c in terms.items() if c}
    return Expr(terms) if any(terms) else terms.get((), 0)


@_memoized
def _add(left: Expr, right: Size) -> Size:
    terms = dict(left.terms)
    for monomial, c in terms_of(right).items():
        terms[monomial] = terms.get(monomial, 0) + c
    return _from_terms(terms)


@_memoized
def _multiply(left: Expr, right: Size) -> Size:
    terms: Terms = {}
    for left_atoms, left_coefficient in left.terms.items():
        for right_atoms, right_coefficient in terms_of(right).items():
            monomial = tuple(sorted(left_atoms + right_atoms))
            terms[monomial] = terms.get(monomial, 0) + left_coefficient * right_coefficient
    return _from_terms(terms)


def variables(*sizes: Size) -> frozenset[Variable]:
    """Collect the symbols and the index variables that `sizes` depend on."""
    return frozenset().union(*[size.variables for size in sizes if isinstance(size, Expr)])


def axes_in(*sizes: Size) -> frozenset[Axis]:
    """Collect the index variables that `sizes` depend on."""
    return frozenset().union(*[size.axes for size in sizes if isinstance(size, Expr)])


def binary_atoms_in(size: Size) -> Iterator[BinaryAtom]:
    """Yield each distinct floor division, maximum and minimum in `size`, nested ones included, in preorder."""
    seen: set[BinaryAtom] = set()
    pending = _outermost_binary_atoms(size)[::-1]
    while pending:
        atom = pending.pop()
        if atom not in seen:
            seen.add(atom)
            yield atom
            pending += reversed(_outermost_binary_atoms(atom.left, atom.right))


def _outermost_binary_atoms(*sizes: Size) -> list[BinaryAtom]:
    return [atom for size in sizes for monomial in terms_of(size) for atom in monomial if isinstance(atom, BinaryAtom)]


@_memoized
def nesting_depth(size: Size, functions: tuple[str, ...]) -> int:
    """Count how deeply `functions` are nested in `size`. Only those that depend on an index variable count."""
    deepest = 0
    for atom in _outermost_binary_atoms(size):
        if any(isinstance(variable, Axis) for variable in atom.variables):
            below = max(nesting_depth(atom.left, functions), nesting_depth(atom.right, functions))
            deepest = max(deepest, below + 1 if atom.function in functions else below)
    return deepest


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result *= size
    return result


def ceil_divide(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def maximum(left: Size, right: Size) -> Size:
    """Take the larger of two sizes, as a symbolic `max` if their order can't be proved."""
    if at_least(left, right):
        return left
    if at_least(right, left):
        return right
    return BinaryAtom("max", left, right).expr


def minimum(left: Size, right: Size) -> Size:
    """Take the smaller of two sizes, as a symbolic `min` if their order can't be proved."""
    if at_least(left, right):
        return right
    if at_least(right, left):
        return left
    return BinaryAtom("min", left, right).expr


@_memoized
def floor_divide(size: Size, divisor: Size) -> Size:
    """Compute `size // divisor` for a positive divisor, simplified as far as the variables' ranges allow.

    A divisor is zero only when a tensor is empty, and then any answer will do.
    """
    if divisor == 0:
        return 0
    if isinstance(size, int) and isinstance(divisor, int):
        return size // divisor
    quotient, remainder = _long_divide(size, divisor)
    if remainder == 0 or _within(remainder, divisor):
        return quotient
    if len(terms_of(divisor)) > 1:
        return BinaryAtom("div", size, divisor).expr
    # Cancel a common factor g: (g*a + b) // (g*d) is a // d when b lies in range(g).
    for monomial, c in terms_of(remainder).items():
        without_axes = tuple(atom for atom in monomial if not axes_in(atom.expr))
        factor = _from_terms({without_axes: abs(c)})
        reduced_divisor, left_over = _long_divide(divisor, factor)
        if factor != 1 and left_over == 0:
            high, low = _long_divide(remainder, factor)
            if low == 0 or _within(low, factor):
                return quotient + high // reduced_divisor
    # Merge nested divisions: (a // b) // d is a // (b*d).
    match list(terms_of(remainder).items()):
        case [((BinaryAtom(function="div") as inner,), 1)]:
            return quotient + inner.left // (inner.right * divisor)
    return quotient + BinaryAtom("div", remainder, divisor).expr


def _long_divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    """Do polynomial long division: return `quotient, remainder` with `size == quotient * divisor + remainder`."""
    lead_atoms, lead_coefficient = next(iter(terms_of(divisor).items()))
    quotient: Size = 0
    remainder = size
    while True:
        for monomial, c in terms_of(remainder).items():
            other_atoms = list(monomial)
            for atom in lead_atoms:
                if atom in other_atoms:
                    other_atoms.remove(atom)
            atoms_divide = len(other_atoms) + len(lead_atoms) == len(monomial)
            # Only the constant term may be divided inexactly.
            coefficient_divides = c % lead_coefficient == 0 or not monomial
            if atoms_divide and coefficient_divides and c // lead_coefficient != 0:
                term = _from_terms({tuple(other_atoms): c // lead_coefficient})
                quotient += term
                remainder -= term * divisor
                break
        else:
            return quotient, remainder


def _within(size: Size, extent: Size) -> bool:
    """Tell whether `size` provably lies in `range(extent)`."""
    return at_least(size, 0) and at_least(extent - 1, size)


@_memoized
def at_least(left: Size, right: Size) -> bool:
    """Tell whether `left >= right` provably holds for every value of the variables. False means only "not proved"."""
    difference = left - right
    if interval(difference)[0] >= 0:
        return True
    # Put each axis at its worse end, so that an axis and its symbolic extent can cancel.
    lowest: Size = 0
    for monomial, c in terms_of(difference).items():
        if any(interval(atom.expr)[0] < 0 for atom in monomial):
            return False
        lowest += c * product(_at_worst(atom, c) for atom in monomial)
    return interval(lowest)[0] >= 0


def _at_worst(atom: Atom, coefficient: int) -> Size:
    """Replace an index variable or a late size with the end of its range that minimizes a term of this coefficient."""
    if isinstance(atom, LateSymbol) and atom.bound is not None and coefficient < 0:
        return atom.bound
    if not isinstance(atom, Axis):
        return atom.expr
    return 0 if coefficient > 0 else atom.extent - 1


@_memoized
def interval(size: Size) -> tuple[float, float]:
    """Compute inclusive lower and upper bounds on `size` by interval arithmetic. They may be infinite."""
    low: float = 0
    high: float = 0
    for monomial, c in terms_of(size).items():
        ends: list[float] = [c]
        for atom in monomial:
            # Zero times an infinite bound must be zero, not NaN.
            ends = [a * b if a and b else 0 for a in (min(ends), max(ends)) for b in _atom_interval(atom)]
        low += min(ends)
        high += max(ends)
    return low, high


def _atom_interval(atom: Atom) -> tuple[float, float]:
    """Compute inclusive lower and upper bounds on one atom."""
    if isinstance(atom, Symbol):
        return atom.low, math.inf if atom.high is None else atom.high
    if isinstance(atom, Axis):
        return 0, max(0, interval(atom.extent)[1] - 1)
    assert isinstance(atom, BinaryAtom)
    left_low, left_high = interval(atom.left)
    right_low, right_high = interval(atom.right)
    if atom.function != "div":
        pick = max if atom.function == "max" else min
        return pick(left_low, right_low), pick(left_high, right_high)
    ends = [x if math.isinf(x) else x // max(y, 1) for x in (left_low, left_high) for y in (right_low, right_high)]
    return min(ends), max(ends)


_FUNCTIONS: dict[str, Callable[[Size, Size], Size]] = {"div": floor_divide, "max": maximum, "min": minimum}
_NUMERIC: dict[str, Callable[[Any, Any], Any]] = {"div": lambda a, b: a // max(b, 1), "max": max, "min": min}


def interpret(size: Size, value_of: Callable[[Variable], Any], functions: Mapping[str, Callable[..., Any]]) -> Any:
    """Evaluate `size` over any kind of value that has `+` and `*`: numbers, arrays, other sizes or generated code.

    `value_of` gives each variable's value, and `functions` implements "div", "max" and "min".
    """
    return _interpret(size, value_of, functions, {})


def _interpret(
    size: Size,
    value_of: Callable[[Variable], Any],
    functions: Mapping[str, Callable[..., Any]],
    shared: dict[Atom, Any],
) -> Any:
    """Do the work of `interpret`. `shared` collects the values of the large atoms."""
    total: Any = 0
    for monomial, c in terms_of(size).items():
        term: Any = c
        for atom in monomial:
            if isinstance(atom, Variable):
                factor = value_of(atom)
            elif atom in shared:
                factor = shared[atom]
            else:
                assert isinstance(atom, BinaryAtom)
                left = _interpret(atom.left, value_of, functions, shared)
                right = _interpret(atom.right, value_of, functions, shared)
                factor = functions[atom.function](left, right)
                if atom.is_large:
                    shared[atom] = factor
            term = term * factor
        total = total + term
    return total


def substitute(size: Size, values: Mapping[Any, Size]) -> Size:
    """Replace the variables in `size` with their `values`, all at once. Variables that have no value stay."""
    if isinstance(size, int) or size.variables.isdisjoint(values):
        return size
    return _substitute(size, values, {})


def _substitute(size: Size, values: Mapping[Any, Size], done: dict[Atom, Size]) -> Size:
    """Do the work of `substitute`. `done` collects the atoms' replacements, since a size may use one many times."""
    total: Size = 0
    for monomial, c in terms_of(size).items():
        term: Size = c
        for atom in monomial:
            if atom not in done:
                done[atom] = _substitute_in_atom(atom, values, done)
            term *= done[atom]
        total += term
    return total


def _substitute_in_atom(atom: Atom, values: Mapping[Any, Size], done: dict[Atom, Size]) -> Size:
    if not isinstance(atom, BinaryAtom):
        return values.get(atom, atom.expr)
    if atom.variables.isdisjoint(values):
        return atom.expr
    return _FUNCTIONS[atom.function](_substitute(atom.left, values, done), _substitute(atom.right, values, done))


def evaluate(size: Size, values: Mapping[Any, int]) -> int:
    """Compute `size` as an integer, given a value for each of its variables."""
    return size if isinstance(size, int) else int(interpret(size, values.__getitem__, _NUMERIC))


def typical(size: Size) -> int:
    """Evaluate `size` with each symbol at its hint. Unless `size` is static, this is only an estimate."""
    return size if isinstance(size, int) else _at_hints(size)


@_memoized
def _at_hints(size: Expr) -> int:
    return evaluate(size, {v: v.hint for v in variables(size) if isinstance(v, Symbol)})


def stride_along(offset: Size, axis: Variable) -> Size | None:
    """Compute how much `offset` grows when `axis` grows by one, or None if that varies from one index to another."""
    stride: Size = 0
    for monomial, c in terms_of(offset).items():
        if any(axis in atom.variables for atom in monomial):
            others = tuple(atom for atom in monomial if atom != axis)
            if len(others) != len(monomial) - 1 or any(axes_in(atom.expr) for atom in others):
                return None
            stride += _from_terms({others: c})
    return stride
