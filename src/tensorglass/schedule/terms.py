"""The scalar IR of a fused kernel's body: a list of terms in SSA form, which refer to earlier terms by number."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorglass.ir.operators import ReductionKind
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Axis, Size, axes_in
from tensorglass.ir.types import DType

# A predicate, written as index expressions. It holds where all of them are non-negative.
Guards = tuple[Size, ...]


@dataclass(frozen=True)
class Term:
    """One scalar operation in a kernel's body, whose result has the type `dtype`."""

    dtype: DType
    # The positions in the body of the terms that are its inputs.
    operands: tuple[int, ...] = ()
    # Index expressions in the kernel's axes. Each subclass says what they mean.
    sizes: tuple[Size, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Load(Term):
    """A load from buffer number `buffer` at the element offset `sizes[0]`, masked by the guards `sizes[1:]`."""

    buffer: int


@dataclass(frozen=True, kw_only=True)
class Constant(Term):
    """A number. It is held as text, so that 0.0 differs from -0.0 and NaN equals itself."""

    literal: str


@dataclass(frozen=True)
class IndexValue(Term):
    """The value of the index expression `sizes[0]`, as an integer."""


@dataclass(frozen=True)
class Accumulator(Term):
    """The input to a matmul's epilogue: the element of the matmul's result at the batch, row and column in `sizes`."""


@dataclass(frozen=True, kw_only=True)
class Apply(Term):
    """The pointwise operator `op`, applied to the operands."""

    op: Elementwise


@dataclass(frozen=True)
class Select(Term):
    """A select: the first operand where the guards `sizes` hold, and the second elsewhere."""


@dataclass(frozen=True, kw_only=True)
class Lookup(Term):
    """A bounds-checked index for a gather or a scatter, which is the operand's value."""

    # The variable by which other terms' `sizes` refer to this index. Its extent is the bound that is checked.
    axis: Axis
    # Whether a negative index counts from the end.
    wraps: bool


@dataclass(frozen=True, kw_only=True)
class Reduction(Term):
    """The sum, product, maximum or minimum of the operand over all positions of `axis`.

    Within the operand, `axis` shadows any outer axis of the same name. If there is a `sizes[0]`, only that many of its
    positions count. That number may not differ between the lanes of a vector.
    """

    combine: ReductionKind
    axis: Axis


class Body(tuple[Term, ...]):
    """The terms that compute one element of a kernel's output, each after those that it uses."""

    def needs(self) -> list[tuple[int, ...]]:
        """For each term, list the terms that it depends on: its operands, and the lookups that its sizes mention."""
        lookups = {term.axis: n for n, term in enumerate(self) if isinstance(term, Lookup)}
        dependencies = []
        for term in self:
            used_lookups = sorted(lookups[axis] for axis in axes_in(*term.sizes) if axis in lookups)
            dependencies.append((*term.operands, *used_lookups))
        return dependencies

    def free_axes(self) -> list[frozenset[Axis]]:
        """For each term, find the loop axes along which its value changes."""
        lookup_axes = {term.axis for term in self if isinstance(term, Lookup)}
        free: list[frozenset[Axis]] = []
        for term, needs in zip(self, self.needs(), strict=True):
            own_axes = axes_in(*term.sizes) - lookup_axes
            axes = own_axes.union(*(free[n] for n in needs))
            free.append(axes - {term.axis} if isinstance(term, Reduction) else axes)
        return free

    def cone(self, root: int) -> set[int]:
        """Find term number `root` and the terms that it depends on, without following the operands of reductions.

        These are the terms that are evaluated in the same loop as `root`, or outside it.
        """
        reached = {root}
        for n, needs in reversed(list(enumerate(self.needs()))):
            if n in reached and not isinstance(self[n], Reduction):
                reached.update(needs)
        return reached

    def with_sizes(self, change: Callable[[Size], Size]) -> "Body":
        """Return a copy in which `change` is applied to every term's index expressions."""
        return Body(replace(term, sizes=tuple(map(change, term.sizes))) if term.sizes else term for term in self)
