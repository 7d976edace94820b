"""Turns the constants in a loop kernel's indices into arguments, so that several kernels share one's code.

Packing a convolutional network's weights takes a different copy for nearly every layer. Each runs once and for
microseconds, so compiling it would take a thousand times as long as it runs. And a Python loop over a tensor's rows
gives a kernel for each row, which differ only in where they start.
"""

import functools
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from tensorglass.backends.interface import CompiledKernel
from tensorglass.ir.sizes import (
    Atom,
    Axis,
    BinaryAtom,
    Size,
    Symbol,
    binary_atoms_in,
    product,
    substitute,
    terms_of,
    variables,
)
from tensorglass.schedule.kernels import Kernel, LoopKernel, Store
from tensorglass.schedule.terms import Body, Load, Lookup, Reduction

# Up to this many elements, even a division for each of them takes less time than compiling one kernel.
MAX_ELEMENTS = 1 << 19
# With no such division, a larger kernel's launches may come to this many elements.
MAX_UNDIVIDED_ELEMENTS = 1 << 23
# Fewer kernels than this keep their offsets in their code, where they cost no register.
MIN_SHIFTED_KERNELS = 4

Constants = dict[Symbol, int]


@functools.lru_cache(maxsize=1024)
def _generalized(kernel: LoopKernel) -> tuple[Kernel, Constants]:
    """Give a kernel with symbols in place of its extents and coefficients, and the value of each symbol."""
    generalizer = _Generalizer()
    row = generalizer.axis(kernel.row)
    column = generalizer.axis(kernel.column)
    store = kernel.store
    general = Store(store.body.with_sizes(generalizer.size), store.value, generalizer.size(store.offset))
    return replace(kernel, row=row, column=column, store=general, transposed=None), generalizer.constants


def general_forms(kernels: Iterable[Kernel], runs_once: bool) -> dict[Kernel, tuple[Kernel, Constants]]:
    """Choose the form to compile for the kernel of each of a program's launches, with the values of its symbols."""
    if runs_once:
        return {
            x: _generalized(x) if isinstance(x, LoopKernel) and _should_generalize(x, launches) else (x, {})
            for x, launches in Counter(kernels).items()
        }
    shifted = {kernel: _with_symbolic_starts(kernel) for kernel in dict.fromkeys(kernels)}
    counts = Counter(general for general, _ in shifted.values())
    return {
        kernel: (general, constants) if counts[general] >= MIN_SHIFTED_KERNELS else (kernel, {})
        for kernel, (general, constants) in shifted.items()
    }


def _with_symbolic_starts(kernel: Kernel) -> tuple[Kernel, Constants]:
    """Give a loop kernel with symbols for the constant terms of its offsets. Equal offsets stay equal."""
    if not isinstance(kernel, LoopKernel):
        return kernel, {}
    symbols: dict[int, Symbol] = {}

    def shifted(offset: Size) -> Size:
        start = terms_of(offset).get((), 0)
        if start < 0:  # A symbol can't be.
            return offset
        return offset - start + symbols.setdefault(start, Symbol(f"start{len(symbols)}")).expr

    store = kernel.store
    terms = [replace(x, sizes=(shifted(x.sizes[0]), *x.sizes[1:])) if isinstance(x, Load) else x for x in store.body]
    general = replace(kernel, store=Store(Body(terms), store.value, shifted(store.offset)))
    return general, {symbol: start for start, symbol in symbols.items()}


def with_constants(compiled: CompiledKernel, constants: Constants) -> CompiledKernel:
    """Bind the symbols of a generalized kernel in the sizes that its launch needs. The code stays the same."""
    return replace(
        compiled,
        tasks=substitute(compiled.tasks, constants),
        work=substitute(compiled.work, constants),
        sizes=tuple(substitute(size, constants) for size in compiled.sizes),
    )


def _should_generalize(kernel: LoopKernel, launches: int) -> bool:
    """Tell whether a kernel is static, pointwise, and so small that general code costs less than compiling its own."""
    body = kernel.store.body
    elements = kernel.row.extent * kernel.column.extent
    if not isinstance(elements, int) or kernel.ordered or any(isinstance(term, Reduction | Lookup) for term in body):
        return False
    indices = [kernel.store.offset, *(size for term in body for size in term.sizes)]
    if not variables(*indices) <= {kernel.row, kernel.column}:
        return False
    if elements <= MAX_ELEMENTS:
        return True
    divides_columns = any(kernel.column in atom.variables for index in indices for atom in binary_atoms_in(index))
    return not divides_columns and launches * elements <= MAX_UNDIVIDED_ELEMENTS


class _Generalizer:
    """Rewrites sizes with a new symbol for each constant other than 0, 1 and -1, which decide how memory is read."""

    def __init__(self) -> None:
        self.constants: Constants = {}
        self._atoms: dict[Atom, Size] = {}

    def axis(self, axis: Axis) -> Axis:
        general = Axis(axis.name, self._constant(axis.extent))
        self._atoms[axis] = general.expr
        return general

    def size(self, size: Size) -> Size:
        return sum(self._constant(c) * product(map(self._atom, atoms)) for atoms, c in terms_of(size).items())

    def _atom(self, atom: Atom) -> Size:
        if atom not in self._atoms:
            assert isinstance(atom, BinaryAtom)
            self._atoms[atom] = BinaryAtom(atom.function, self.size(atom.left), self.size(atom.right)).expr
        return self._atoms[atom]

    def _constant(self, value: Size) -> Size:
        assert isinstance(value, int)
        if abs(value) <= 1:
            return value
        symbol = Symbol(f"constant{len(self.constants)}", low=2)
        self.constants[symbol] = abs(value)
        return symbol.expr if value > 0 else -symbol.expr
