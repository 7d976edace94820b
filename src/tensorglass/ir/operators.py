"""The operators, other than pointwise ones. Each holds its attributes, its shape rule and its index arithmetic.

Nothing broadcasts or converts silently, and whatever works along one axis works along the last: views do the rest.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from tensorglass.errors import InvalidGraph
from tensorglass.ir.indexing import Index, Shape, axes_of, compose, flatten, identity
from tensorglass.ir.sizes import Axis, Size, at_least, axes_in, product, substitute
from tensorglass.ir.types import OPAQUE, DType, TensorType

Combine = Literal["sum", "prod", "max", "min"]
Precision = Literal["float32", "bfloat16", "int8", "int4"]
# What one product does. In blocks, as int4 always is, its activations keep 16 bits.
MatMulPrecision = Precision | Literal["int8 blocks"]
# What attention gives a query whose weights are not numbers: zeros only if it sees no key, always NaN, or always zeros.
Undefined = Literal["unseen", "nan", "zero"]


@dataclass(frozen=True)
class Operator:
    def infer(self, *operands: TensorType) -> TensorType:
        """The result's type. Raises `InvalidGraph` if the operands don't fit."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        return type(self).__name__.lower()

    def attributes(self) -> dict[str, Any]:
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr}

    def require(self, condition: object, rule: str, operands: Sequence[TensorType]) -> None:
        if not condition:
            raise InvalidGraph(f"{self.label} needs {rule}, but has ({', '.join(map(str, operands))})")


# Values that come from outside the graph


@dataclass(frozen=True)
class Leaf(Operator):
    name: str
    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(not operands, "no operands", operands)
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    """A tensor that each call brings."""


@dataclass(frozen=True)
class Weight(Leaf):
    """A tensor that is the same from call to call."""


@dataclass(frozen=True)
class State(Leaf):
    """A tensor that the engine keeps and that calls update."""


# Values that are made from nothing


@dataclass(frozen=True)
class Full(Operator):
    """One number everywhere. It is held as text, so that 0.0 differs from -0.0 and NaN equals itself."""

    literal: str
    type: TensorType = field(repr=False)

    @property
    def value(self) -> float:
        return float(self.literal) if self.type.dtype.is_float else int(self.literal)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(not operands and not self.type.dtype.is_half, "no operands and no 16-bit float", operands)
        return self.type


@dataclass(frozen=True)
class Iota(Operator):
    """Each element is a function of its own index and of the symbolic sizes."""

    value: Size
    shape: Shape = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(not operands, "no operands", operands)
        return TensorType(self.shape, DType.I64)


# Moving elements


@dataclass(frozen=True)
class ViewOp(Operator):
    """`result[i0, i1, ...] = x[index]`: any reshape, transpose, slice, broadcast or flip. It copies nothing."""

    index: Index
    shape: Shape = field(repr=False)

    @property
    def label(self) -> str:
        return "view"

    def source_index(self, index: Index) -> Index:
        return compose(self.index, self.shape, index)

    def keeps_order(self, source: TensorType) -> bool:
        """Whether this is a plain reshape of `source`."""
        same_offsets = flatten(self.index, source.shape) == flatten(identity(self.shape), self.shape)
        return same_offsets and TensorType(self.shape, source.dtype).count == source.count

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank == len(self.index), "an index for each axis", operands)
        self.require(axes_in(*self.index) <= axes_in(*identity(self.shape)), "an index in its own axes", operands)
        return TensorType(self.shape, operands[0].dtype)


@dataclass(frozen=True)
class Concat(Operator):
    axis: int

    def slices(self, operands: Sequence[TensorType]) -> list[ViewOp]:
        """Each operand, as a view of the result."""
        views = []
        start: Size = 0
        for operand in operands:
            index = identity(operand.shape)
            views.append(
                ViewOp((*index[: self.axis], index[self.axis] + start, *index[self.axis + 1 :]), operand.shape)
            )
            start += operand.shape[self.axis]
        return views

    def pieces(self, index: Index, operands: Sequence[TensorType]) -> list[tuple[Index, tuple[Size, ...]]]:
        """For each operand, its own index, and the sizes that are all non-negative where `index` lies within it."""
        pieces = []
        position = index[self.axis]
        for n, operand in enumerate(operands):
            extent = operand.shape[self.axis]
            bounds = [position] * (n > 0) + [extent - 1 - position] * (n < len(operands) - 1)
            inner = (*index[: self.axis], position, *index[self.axis + 1 :])
            pieces.append((inner, tuple(bound for bound in bounds if not at_least(bound, 0))))
            position -= extent
        return pieces

    def infer(self, *operands: TensorType) -> TensorType:
        others = {(x.shape[: self.axis], x.shape[self.axis + 1 :], x.dtype) for x in operands}
        self.require(len(others) == 1, "operands that differ only along the axis", operands)
        ((before, after, dtype),) = others
        return TensorType((*before, sum(x.shape[self.axis] for x in operands), *after), dtype)


@dataclass(frozen=True)
class Indexed(Operator):
    """Reaches into a table at `index`, where each of `lookups` stands for an element of an integer operand.

    Kernels check every such element against its lookup's extent. If `wraps`, negative ones count from the end.
    """

    index: Index
    lookups: tuple[Axis, ...]
    wraps: bool

    @property
    def positions(self) -> list[Size]:
        return [lookup.expr for lookup in self.lookups]

    def table_index(self, shape: Shape, index: Index, positions: Sequence[Size]) -> Index:
        values: dict[Axis, Size] = dict(zip(axes_of(shape), index, strict=True))
        values.update(zip(self.lookups, positions, strict=True))
        return tuple(substitute(size, values) for size in self.index)

    def check(self, table: TensorType, shape: Shape, indices: Sequence[TensorType]) -> None:
        self.require(table.rank == len(self.index), "an index for each axis of the table", [table])
        fitting = [TensorType(shape, DType.I64)] * len(self.lookups)
        self.require(list(indices) == fitting, f"an int64{list(shape)} for each lookup", indices)


@dataclass(frozen=True)
class Gather(Indexed):
    """`(table, *indices)`: `result[i0, i1, ...] = table[index]`."""

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) > 1, "a table and indices", operands)
        self.check(operands[0], operands[1].shape, operands[1:])
        return TensorType(operands[1].shape, operands[0].dtype)


@dataclass(frozen=True)
class Scatter(Indexed):
    """`(table, updates, *indices)`: the table with `table[index] = updates[i0, i1, ...]`, done in order.

    With `combine`, an update is combined with what is there.
    """

    combine: Combine | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        table, updates, *indices = operands
        self.require(table.dtype is updates.dtype, "updates of the table's type", operands)
        self.require(not (self.combine and table.dtype.is_half), "a type that has arithmetic", operands)
        self.check(table, updates.shape, indices)
        return table


# Along the last axis


@dataclass(frozen=True)
class Scan(Operator):
    """Each element combined with all before it."""

    combine: Combine

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank and not operands[0].dtype.is_half, "rows", operands)
        return operands[0]


@dataclass(frozen=True)
class Sort(Operator):
    """The positions of each row's `count` least keys, in order. Equal keys keep their order."""

    count: Size

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank and operands[0].dtype is DType.I64, "keys", operands)
        return TensorType((*operands[0].shape[:-1], self.count), DType.I64)


@dataclass(frozen=True)
class Reduce(Operator):
    """Combines each row into one element. `max` and `min` keep NaN."""

    combine: Combine

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank and not operands[0].dtype.is_half, "rows", operands)
        return TensorType(operands[0].shape[:-1], operands[0].dtype)


@dataclass(frozen=True)
class Normalization(Operator):
    """Rescales each row by statistics of that row. Gains and biases are pointwise operators that follow."""

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.rank and x.dtype in (DType.F32, DType.F64), "rows of float32 or float64", operands)
        return x


@dataclass(frozen=True)
class Softmax(Normalization):
    pass


@dataclass(frozen=True)
class LayerNorm(Normalization):
    eps: float


@dataclass(frozen=True)
class RmsNorm(Normalization):
    eps: float


# Products


@dataclass(frozen=True)
class MatMul(Operator):
    """`a[..., K] @ b[K, N]` with an optional `bias[N]`, or `a[..., M, K] @ b[..., K, N]` with equal batches.

    With a lower `precision`, `b` is constant, and the product may be made of roundings of both.
    """

    precision: MatMulPrecision = "float32"

    def infer(self, *operands: TensorType) -> TensorType:
        a, b, *bias = operands
        self.require(all(x.dtype is DType.F32 for x in operands), "float32", operands)
        self.require(a.rank and b.rank >= 2 and a.shape[-1] == b.shape[-2], "equal inner sizes", operands)
        self.require(b.rank == 2 or a.shape[:-2] == b.shape[:-2], "equal batches", operands)
        self.require([x.shape for x in bias] in ([], [b.shape[-1:]]), "a bias for each column", operands)
        return TensorType((*a.shape[:-1], b.shape[-1]), a.dtype)


@dataclass(frozen=True)
class PackedMatMul(Operator):
    """`MatMul` whose `b[K, N]` is stored as `[panel, K, width]`, with the last panel padded.

    The operands may be narrow, and the result is int32 or float32. If one 32-bit word holds several elements of `a`,
    `b` is `[panel, K / several, width, several]`.
    """

    columns: int

    def infer(self, *operands: TensorType) -> TensorType:
        a, panels, *bias = operands
        self.require(panels.rank >= 3 and at_least(panels.shape[0] * panels.shape[2], self.columns), "panels", operands)
        b = TensorType((panels.shape[1] * product(panels.shape[3:]), self.columns), DType.F32)
        return TensorType(MatMul().infer(TensorType(a.shape, DType.F32), b, *bias).shape, panels.accumulator_type)


@dataclass(frozen=True)
class Attention(Operator):
    """`softmax(scale * q @ k.T + mask) @ v` over `[batch, head, position, feature]`.

    The result is `[batch, query, head, feature]`, which the next projection reads as it lies.
    The optional mask is added to the scores and is `[batch, head, key, query]`. Grouped heads are a view of `k` and
    `v`. With `causal`, query `i` sees keys up to `i`.
    """

    scale: float
    causal: bool
    undefined: Undefined = "unseen"

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(all(x.rank == 4 and x.dtype is DType.F32 for x in operands), "float32 of rank 4", operands)
        q, k, v, *mask = operands
        batch, heads, queries, features = q.shape
        keys = k.shape[2]
        self.require(k.shape == (batch, heads, keys, features), "keys that match the queries", operands)
        self.require(v.shape[:3] == k.shape[:3], "a value for each key", operands)
        self.require([x.shape for x in mask] in ([], [(batch, heads, keys, queries)]), "a full mask", operands)
        return TensorType((batch, queries, heads, v.shape[3]), q.dtype)


# Control flow


@dataclass(frozen=True)
class Choice(Operator):
    """`(condition, then, otherwise)`. Whatever is needed only for the operand that is not chosen is not computed."""

    def infer(self, *operands: TensorType) -> TensorType:
        condition, then, otherwise = operands
        self.require(condition == TensorType((), DType.BOOL) and then == otherwise, "a bool and equal types", operands)
        return then


# Fallback


@dataclass(frozen=True)
class Collective:
    """A collective among the ranks of `group`. It is plain data, so unlike a fallback it can be saved."""

    operator: str
    settings: tuple[Any, ...]
    group: str


@dataclass(frozen=True)
class HostCall(Operator):
    """Calls the frontend's function of that number, or a library. The result is an object that the host keeps.

    `reason` says why no kernel does this, and is empty for a library and for plumbing such as unpacking a tuple.
    """

    name: str
    function: int | Collective = field(repr=False)
    reason: str = field(repr=False)
    has_effects: bool = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return OPAQUE


@dataclass(frozen=True)
class Adopt(Operator):
    """Lets kernels read the tensor that a `HostCall` returned."""

    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(operands == (OPAQUE,), "a host call's result", operands)
        return self.type
