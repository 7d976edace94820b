"""What a fused kernel computes for one element: a list of terms, each of which refers to earlier ones by number."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tensorglass.ir.operators import Combine
from tensorglass.ir.pointwise import Elementwise
from tensorglass.ir.sizes import Axis, Size, axes_in
from tensorglass.ir.types import DType

# Sizes that are all non-negative where something applies.
Guards = tuple[Size, ...]


@dataclass(frozen=True)
class Term:
    dtype: DType
    operands: tuple[int, ...] = ()
    sizes: tuple[Size, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Load(Term):
    """Buffer number `buffer` at the offset `sizes[0]`. Where the guards `sizes[1:]` fail, nothing is read."""

    buffer: int


@dataclass(frozen=True, kw_only=True)
class Constant(Term):
    literal: str


@dataclass(frozen=True)
class Position(Term):
    """The integer `sizes[0]`."""


@dataclass(frozen=True)
class Accumulator(Term):
    """In a matmul's epilogue, the product's element at the batch, row and column in `sizes`."""


@dataclass(frozen=True, kw_only=True)
class Apply(Term):
    op: Elementwise


@dataclass(frozen=True)
class Choose(Term):
    """The first operand where the guards `sizes` hold, and the second elsewhere."""


@dataclass(frozen=True, kw_only=True)
class Lookup(Term):
    """Gives `axis` the operand's value, once it is checked against the extent. If `wraps`, -1 means the last."""

    axis: Axis
    wraps: bool


@dataclass(frozen=True, kw_only=True)
class Reduction(Term):
    """Combines the operand's values all along `axis`. Within the operand, `axis` hides any outer one of its name."""

    combine: Combine
    axis: Axis


class Body(tuple[Term, ...]):
    def needs(self) -> list[tuple[int, ...]]:
        """For each term, the terms that it uses: its operands, and the lookups that its sizes mention."""
        lookups = {term.axis: n for n, term in enumerate(self) if isinstance(term, Lookup)}
        return [(*term.operands, *sorted(lookups[a] for a in axes_in(*term.sizes) if a in lookups)) for term in self]

    def free_axes(self) -> list[frozenset[Axis]]:
        """For each term, the loop axes along which its value changes."""
        lookups = {term.axis for term in self if isinstance(term, Lookup)}
        free: list[frozenset[Axis]] = []
        for term, needs in zip(self, self.needs(), strict=True):
            axes = (axes_in(*term.sizes) - lookups).union(*(free[n] for n in needs))
            free.append(axes - {term.axis} if isinstance(term, Reduction) else axes)
        return free

    def cone(self, root: int) -> set[int]:
        """The terms that are evaluated in the same loop as `root` or outside it: folds are not entered."""
        reached = {root}
        for n, needs in reversed(list(enumerate(self.needs()))):
            if n in reached and not isinstance(self[n], Reduction):
                reached.update(needs)
        return reached

    def with_sizes(self, change: Callable[[Size], Size]) -> "Body":
        return Body(replace(term, sizes=tuple(map(change, term.sizes))) if term.sizes else term for term in self)
