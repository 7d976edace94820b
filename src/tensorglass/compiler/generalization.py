"""Turns the constants in a small loop kernel's indices into arguments, so that layers of any shape share its code.

Packing a convolutional network's weights takes a different copy for nearly every layer. Each runs once and for
microseconds, so compiling it would take a thousand times as long as it runs.
"""

import functools
from dataclasses import replace

from tensorglass.backends.interface import CompiledKernel
from tensorglass.ir.sizes import Atom, Axis, BinaryAtom, Size, Symbol, product, substitute, terms_of, variables
from tensorglass.schedule.kernels import Kernel, LoopKernel, Store
from tensorglass.schedule.terms import Lookup, Reduction

# Up to this many elements, even a division for each of them takes less time than compiling one kernel.
MAX_ELEMENTS = 1 << 19

Constants = dict[Symbol, int]


@functools.lru_cache(maxsize=1024)
def generalized(kernel: Kernel) -> tuple[Kernel, Constants]:
    """Give a kernel with symbols in place of its extents and coefficients, and the value of each symbol.

    Any kernel but a small, static and purely pointwise one is returned as it is.
    """
    if not isinstance(kernel, LoopKernel) or not _is_small_and_pointwise(kernel):
        return kernel, {}
    generalizer = _Generalizer()
    row = generalizer.axis(kernel.row)
    column = generalizer.axis(kernel.column)
    store = kernel.store
    general = Store(store.body.with_sizes(generalizer.size), store.value, generalizer.size(store.offset))
    return replace(kernel, row=row, column=column, store=general, transposed=None), generalizer.constants


def with_constants(compiled: CompiledKernel, constants: Constants) -> CompiledKernel:
    """Bind the symbols of a generalized kernel in the sizes that its launch needs. The code stays the same."""
    return replace(
        compiled,
        tasks=substitute(compiled.tasks, constants),
        work=substitute(compiled.work, constants),
        sizes=tuple(substitute(size, constants) for size in compiled.sizes),
    )


def _is_small_and_pointwise(kernel: LoopKernel) -> bool:
    body = kernel.store.body
    elements = kernel.row.extent * kernel.column.extent
    if not isinstance(elements, int) or elements > MAX_ELEMENTS or kernel.ordered:
        return False
    used = variables(kernel.store.offset, *(size for term in body for size in term.sizes))
    return used <= {kernel.row, kernel.column} and not any(isinstance(term, Reduction | Lookup) for term in body)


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
