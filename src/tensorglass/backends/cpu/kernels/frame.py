"""The prologue that every CPU kernel shares: its buffers, symbolic sizes, scratch space, task index and error path."""

import functools
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from tensorglass.backends.cpu.builder import Builder, Integer, Pointer, Value
from tensorglass.ir.sizes import (
    Atom,
    Axis,
    BinaryAtom,
    Size,
    axes_in,
    interval,
    product,
    stride_along,
    terms_of,
    variables,
)
from tensorglass.ir.types import DType
from tensorglass.memory.booking import Registry
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import SCRATCH_WORDS, CallField
from tensorglass.program.program import THREADS
from tensorglass.schedule.kernels import Access

# The current index along each loop axis, and the value of any quotient of one that the caller has already computed.
Positions = Mapping[Any, Integer]


@dataclass(frozen=True)
class CpuWorkload:
    """What an emitter tells the runtime about its kernel.

    `tasks` is how many times to call the kernel. `work` estimates the operations on single elements in all of them,
    from which the runtime decides whether to use the thread pool. Only `tasks` may depend on the thread count, as
    `grain.py` makes it.
    """

    tasks: Size
    work: Size

    def __post_init__(self) -> None:
        assert THREADS not in variables(self.work), "a kernel's work is the same at any thread count"


class KernelFrame:
    """An emitter's access to the arguments of `kernel(call, arguments, task, thread)`, as `program/abi.py` has them.

    It records the symbolic sizes that the kernel reads and the scratch space that it books, for the runtime to supply.
    """

    def __init__(self, b: Builder, dtypes: tuple[DType, ...]) -> None:
        call, arguments, self.task, self._thread = b.parameters
        self.b = b
        self._call = b.pointer(call)
        self._arguments = b.pointer(arguments)
        self.buffers = [self._buffer(n, dtype) for n, dtype in enumerate(dtypes)]
        self.sizes: dict[Size, Value] = {}
        self._passes_constants = False
        self.registry = Registry()
        self._registrar = self.registry.registrar()

    def _buffer(self, number: int, dtype: DType) -> Pointer:
        slot = self._arguments[2 * number]
        offset = self._arguments[2 * number + 1]
        return self.b.pointer(self._call[slot] + offset, dtype)

    def book(self, name: str, count: Size, dtype: DType = DType.F32) -> Pointer:
        """Reserve `count` elements of per-thread scratch space in the arena, and return the current thread's copy."""
        assert THREADS not in variables(count), "scratch space is booked for the largest task at any thread count"
        self._registrar.book(name, count, dtype.numpy, preferred=ALIGNMENT)
        first_word = -SCRATCH_WORDS * len(self.registry)
        slot, offset, thread_stride = (self._arguments[first_word + n] for n in range(SCRATCH_WORDS))
        return self.b.pointer(self._call[slot] + offset + self._thread * thread_stride, dtype)

    @contextmanager
    def scratch_namespace(self, name: str) -> Iterator[None]:
        """Prefix with `name` the key of all scratch space that is booked inside the `with` block."""
        outer = self._registrar
        self._registrar = outer.nested(name)
        yield
        self._registrar = outer

    def pass_constants(self) -> None:
        """Make `size` give arguments from now on for static extents, strides and offsets too, other than 0, 1 and -1.

        Layers that differ only in those then have the same IR, which is compiled once. That suits a kernel whose inner
        loops are in a helper, and which seldom divides by a size.
        """
        self._passes_constants = True

    def size(self, size: Size, positions: Positions | None = None) -> Integer:
        """Emit code that evaluates a symbolic size or index, with its axes at `positions`.

        An int stays an int, unless `pass_constants` was called.
        """
        return self._evaluate(size, positions or {}, {})

    def _evaluate(self, size: Size, positions: Positions, atoms: dict[Atom, Integer]) -> Integer:
        """Do the work of `size`. `atoms` collects the values of the atoms, which a size may use many times."""
        if isinstance(size, int):
            return self._argument(size) if self._passes_constants and abs(size) > 1 else size
        if not axes_in(size):
            return self._argument(size)
        terms = []
        for factors, coefficient in _by_index_atoms(size):
            term = self.b.value(self._evaluate(coefficient, positions, atoms))
            for atom in factors:
                if atom not in atoms:
                    atoms[atom] = self._evaluate_atom(atom, positions, atoms)
                term *= atoms[atom]
            terms.append(term)
        # What changes least often is added first, so that partial sums stay outside loops. Constants come last, where
        # neighbouring addresses share all the rest.
        terms.sort(key=lambda term: (term.lanes, term.known is not None, term.region.depth))
        return sum(terms[1:], terms[0])

    def _evaluate_atom(self, atom: Atom, positions: Positions, atoms: dict[Atom, Integer]) -> Integer:
        if isinstance(atom, Axis) or atom in positions:
            return positions[atom]
        assert isinstance(atom, BinaryAtom)
        b = self.b
        left = self._evaluate(atom.left, positions, atoms)
        right = self._evaluate(atom.right, positions, atoms)
        if atom.function != "div":
            return b.maximum(left, right) if atom.function == "max" else b.minimum(left, right)
        divisor = b.maximum(right, 1)
        if interval(atom.left)[0] >= 0:
            return b.binary("//", left, divisor)  # Unsigned division is quicker.
        dividend = b.where(b.binary("<", left, 0), b.binary("-", left, divisor) + 1, left)
        return b.binary("quotient", dividend, divisor)

    def _argument(self, size: Size) -> Value:
        """Return the value of a size that depends on no axis. Its first use makes it the kernel's next argument.

        The runtime evaluates it, so kernels that differ only in such sizes have the same code.
        """
        if size not in self.sizes:
            with self.b.at_entry():
                arguments = self.b.pointer(self.b.parameters[1])
                self.sizes[size] = arguments[2 * len(self.buffers) + len(self.sizes)]
        return self.sizes[size]

    def at(self, access: Access, positions: Positions) -> Pointer:
        """Compute the address of an operand's element at `positions`."""
        return self.buffers[access.buffer] + self.size(access.offset, positions)

    def stride(self, access: Access, axis: Axis) -> Integer:
        """Compute an operand's stride along `axis`, in elements."""
        stride = stride_along(access.offset, axis)
        assert stride is not None, "the schedule copies operands that have no even stride"
        return self.size(stride)

    def unravel_task(self, *shape: Size) -> list[Value]:
        """Turn the task's number into its index in a row-major grid of `shape`."""
        return self.unravel(self.task, *shape)

    def unravel(self, flat: Value, *shape: Size) -> list[Value]:
        """Turn a flat index into one index for each dimension of a row-major `shape`."""
        rest = flat
        inner_first = []
        for extent in reversed(shape[1:]):
            inner_first.append(rest % self.size(extent))
            rest = rest // self.size(extent)
        return [rest, *reversed(inner_first)]

    def block_range(self, block: Value, block_size: Size, extent: Size) -> tuple[Value, Value]:
        """Compute the start and the end of block number `block`, when `0..extent` is cut into blocks of that size."""
        start = block * self.size(block_size)
        end = self.b.minimum(start + self.size(block_size), self.size(extent))
        return start, end

    def fail_if(self, bad: Value, check: int, value: Value, limit: Integer) -> None:
        """Emit a run-time check that ends the task if any lane of `bad` is on.

        The call's first failure is recorded: the number `check`, the first bad lane of `value`, and `limit`.
        """
        b = self.b
        with b.when(b.any(bad), likely=False):
            with b.when(self._call.compare_exchange(CallField.FAULT, 0, check + 1)):
                bad_lanes = b.where(bad, b.lane_indices(), b.lanes) if value.lanes > 1 else b.constant(0)
                first_bad_lane = b.reduce_lanes(bad_lanes, b.minimum)
                self._call[CallField.FAULT_VALUE] = b.convert(b.lane(value, first_bad_lane), DType.I64)
                self._call[CallField.FAULT_LIMIT] = limit
            b.return_early()


@functools.lru_cache(maxsize=1024)
def _by_index_atoms(size: Size) -> list[tuple[tuple[Atom, ...], Size]]:
    """Write `size` as a polynomial in the atoms that depend on an axis. List each monomial with its coefficient."""
    coefficients: dict[tuple[Atom, ...], Size] = {}
    for monomial, c in terms_of(size).items():
        factors = tuple(atom for atom in monomial if any(isinstance(x, Axis) for x in atom.variables))
        coefficient = c * product(atom.expr for atom in monomial if atom not in factors)
        coefficients[factors] = coefficients.get(factors, 0) + coefficient
    return list(coefficients.items())
