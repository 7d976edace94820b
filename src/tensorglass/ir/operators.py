"""The core operators, each a frozen dataclass with its attributes, its shape rule and its index arithmetic.

No operator broadcasts or converts its operands implicitly. One that works along an axis always uses the last, whose
slices are called rows; views bring another axis there. The pointwise operators are in `pointwise.py`.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal

from tensorglass.errors import InvalidGraph
from tensorglass.ir.indexing import Index, Shape, axes_of, compose, flatten, identity, nests_too_deeply
from tensorglass.ir.sizes import Axis, Size, at_least, axes_in, product, substitute
from tensorglass.ir.types import OPAQUE, DType, TensorType

# The binary function of a reduction, a scan or an accumulating scatter.
ReductionKind = Literal["sum", "prod", "max", "min"]
# A scan may also take the logarithm of a running sum of exponentials.
ScanKind = ReductionKind | Literal["logsumexp"]
Precision = Literal["float32", "bfloat16", "int8", "int4"]
# The precision of one matmul. Of those with block-quantized weights, "int8 blocks" and "int4" have 16-bit activations
# with a scale for each row, and "w4a8" has 4-bit weights and 8-bit activations with a scale for each block.
MatMulPrecision = Precision | Literal["int8 blocks", "w4a8"]
# What attention returns for a query whose softmax is NaN. "nan" returns NaN and "zero" returns zeros. "unseen" returns
# zeros if every key is masked out, and NaN otherwise.
NanPolicy = Literal["unseen", "nan", "zero"]


@dataclass(frozen=True)
class Operator:
    """The base class of what a node computes. An operator holds only attributes; its operands are the node's inputs."""

    def infer(self, *operands: TensorType) -> TensorType:
        """Compute the result's type from the operands' types. Raise `InvalidGraph` if they don't fit the operator."""
        raise NotImplementedError

    @property
    def label(self) -> str:
        """The operator's name in printed graphs and error messages."""
        return type(self).__name__.lower()

    def attributes(self) -> dict[str, Any]:
        """Return the fields that a printed graph shows, by name."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.repr}

    def require(self, condition: object, rule: str, operands: Sequence[TensorType]) -> None:
        """Raise `InvalidGraph` unless `condition` holds. `rule` completes the message "<operator> needs ..."."""
        if not condition:
            raise InvalidGraph(f"{self.label} needs {rule}, but has ({', '.join(map(str, operands))})")


# Values that come from outside the graph


@dataclass(frozen=True)
class Leaf(Operator):
    """The base class of named tensors that come from outside the graph, and so have no operands."""

    name: str
    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(not operands, "no operands", operands)
        return self.type


@dataclass(frozen=True)
class Input(Leaf):
    """A tensor that the caller passes to each call.

    If it `allows_partial_update`, as a KV cache does, a call that ends early may have written a part of its update.
    """

    allows_partial_update: bool = field(default=False, repr=False)


@dataclass(frozen=True)
class Weight(Leaf):
    """A constant tensor, such as a parameter of the model, which is the same in every call."""


@dataclass(frozen=True)
class State(Leaf):
    """A mutable tensor that the engine keeps between calls, and that calls may update."""


# Values that are generated


@dataclass(frozen=True)
class Full(Operator):
    """A tensor in which every element is the same constant, like `np.full`.

    The constant is held as text, so that when operators are compared 0.0 differs from -0.0 and NaN equals itself.
    """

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
    """An int64 tensor whose elements are computed from their own index: `result[i0, i1, ...] = value`.

    `value` is an expression in `i0, i1, ...` and the symbolic sizes. `arange(n)` is `Iota(i0, (n,))`.
    """

    value: Size
    shape: Shape = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(not operands, "no operands", operands)
        return TensorType(self.shape, DType.I64)


# Data movement


@dataclass(frozen=True)
class ViewOp(Operator):
    """Any reshape, transpose, slice, broadcast or flip, as the index map `result[i0, i1, ...] = x[index]`.

    It copies nothing. For example, the transpose of a 2 by 3 matrix is `ViewOp((i1, i0), (3, 2))`.
    """

    index: Index
    shape: Shape = field(repr=False)

    @property
    def label(self) -> str:
        return "view"

    def source_index(self, index: Index) -> Index:
        """Map an index into this view to the index of the same element in its operand."""
        return compose(self.index, self.shape, index)

    def nests_too_deeply(self, source: TensorType, index: Index) -> bool:
        """Tell whether this view of `source` should be stored before it is read at `index`, and not be composed."""
        return nests_too_deeply(flatten(self.index, source.shape), self.shape, index)

    def keeps_order(self, source: TensorType) -> bool:
        """Tell whether this view is a plain reshape of `source`: all of its elements, in the same row-major order."""
        same_offsets = flatten(self.index, source.shape) == flatten(identity(self.shape), self.shape)
        return same_offsets and TensorType(self.shape, source.dtype).count == source.count

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank == len(self.index), "an index for each axis", operands)
        self.require(axes_in(*self.index) <= axes_in(*identity(self.shape)), "an index in its own axes", operands)
        return TensorType(self.shape, operands[0].dtype)


@dataclass(frozen=True)
class Concat(Operator):
    """Concatenates its operands along `axis`."""

    axis: int

    def slices(self, operands: Sequence[TensorType]) -> list[ViewOp]:
        """Give the slice of the result that each operand fills, as a view of the result."""
        views = []
        start: Size = 0
        for operand in operands:
            index = identity(operand.shape)
            shifted = (*index[: self.axis], index[self.axis] + start, *index[self.axis + 1 :])
            views.append(ViewOp(shifted, operand.shape))
            start += operand.shape[self.axis]
        return views

    def pieces(self, index: Index, operands: Sequence[TensorType]) -> list[tuple[Index, tuple[Size, ...]]]:
        """Work out which operand supplies the result's element at `index`.

        For each operand, give the index into it and a tuple of bounds. The element comes from that operand exactly when
        all of its bounds are non-negative. Bounds that provably hold are left out.
        """
        pieces = []
        position = index[self.axis]
        for n, operand in enumerate(operands):
            extent = operand.shape[self.axis]
            bounds = []
            if n > 0:
                bounds.append(position)
            if n < len(operands) - 1:
                bounds.append(extent - 1 - position)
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
    """The base class of `Gather` and `Scatter`, which address a table at positions that are read from other tensors.

    `index` is the index into the table. It is written in `i0, i1, ...` and in the variables `lookups`, each of which
    stands for the current element of one int64 operand. Kernels check every such element against its lookup's extent.
    If `wraps`, negative ones count from the end.
    """

    index: Index
    lookups: tuple[Axis, ...]
    wraps: bool

    @property
    def positions(self) -> list[Size]:
        """The lookup variables as expressions. Passing them to `table_index` leaves the lookups symbolic."""
        return [lookup.expr for lookup in self.lookups]

    def table_index(self, shape: Shape, index: Index, positions: Sequence[Size]) -> Index:
        """Compute the table index for the element at `index` of `shape`, given each lookup's value in `positions`."""
        values: dict[Axis, Size] = dict(zip(axes_of(shape), index, strict=True))
        values.update(zip(self.lookups, positions, strict=True))
        return tuple(substitute(size, values) for size in self.index)

    def check(self, table: TensorType, shape: Shape, indices: Sequence[TensorType]) -> None:
        """Raise `InvalidGraph` unless the table has the right rank and each lookup has an int64 operand of `shape`."""
        self.require(table.rank == len(self.index), "an index for each axis of the table", [table])
        fitting = [TensorType(shape, DType.I64)] * len(self.lookups)
        self.require(list(indices) == fitting, f"an int64{list(shape)} for each lookup", indices)


@dataclass(frozen=True)
class Gather(Indexed):
    """Reads a table at positions given by integer tensors: `result[i0, i1, ...] = table[index]`.

    The operands are `(table, *indices)`, and each of `indices` has the result's shape. An embedding lookup has the
    index `(token, i1)`, where `token` is its one lookup.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) > 1, "a table and indices", operands)
        self.check(operands[0], operands[1].shape, operands[1:])
        return TensorType(operands[1].shape, operands[0].dtype)


@dataclass(frozen=True)
class Scatter(Indexed):
    """Returns a table with some elements overwritten, at positions given by integer tensors.

    The operands are `(table, updates, *indices)`, and the writes `table[index] = updates[i0, i1, ...]` happen in order.
    With `combine`, each update is combined with the element that is there, as in a scatter-add.
    """

    combine: ReductionKind | None = None

    def infer(self, *operands: TensorType) -> TensorType:
        table, updates, *indices = operands
        self.require(table.dtype is updates.dtype, "updates of the table's type", operands)
        self.require(not (self.combine and table.dtype.is_half), "a type that has arithmetic", operands)
        self.check(table, updates.shape, indices)
        return table


# Along the last axis


@dataclass(frozen=True)
class Scan(Operator):
    """An inclusive cumulative sum, product, maximum, minimum or log-sum-exp along the last axis."""

    combine: ScanKind

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank and not operands[0].dtype.is_half, "rows", operands)
        return operands[0]


@dataclass(frozen=True)
class Sort(Operator):
    """A stable ascending argsort of int32 or int64 keys along the last axis, which returns only `count` positions.

    These are the first ones, unless a second operand gives the rank to start from, as an int64 for each row. That rank
    is clamped so that `count` positions follow it.
    """

    count: Size

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(operands and operands[0].rank and operands[0].dtype in (DType.I32, DType.I64), "keys", operands)
        rows = operands[0].shape[:-1]
        self.require(operands[1:] in ((), (TensorType(rows, DType.I64),)), "one rank for each row", operands)
        return TensorType((*rows, self.count), DType.I64)


@dataclass(frozen=True)
class Reduce(Operator):
    """The sum, product, maximum or minimum along the last axis, which it removes. `max` and `min` propagate NaN."""

    combine: ReductionKind

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(len(operands) == 1 and operands[0].rank and not operands[0].dtype.is_half, "rows", operands)
        return TensorType(operands[0].shape[:-1], operands[0].dtype)

    def extent(self, operand: Shape) -> Size:
        """Give the most elements that one element of the result combines."""
        return operand[-1]

    def operand_index(self, index: Index, position: Size) -> Index:
        """Locate the element at `position` among those that the result's element at `index` combines."""
        return (*index, position)

    def bounds(self, operand: Shape, index: Index) -> tuple[Size, ...]:
        """Give the number of elements that the result combines at `index`, or nothing if that is always `extent`."""
        return ()


@dataclass(frozen=True)
class Normalization(Operator):
    """The base class of operators that normalize each row (the last axis) by that row's own statistics.

    A learned gain or bias is not included: it is a separate pointwise node.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        (x,) = operands
        self.require(x.rank and x.dtype in (DType.F32, DType.F64), "rows of float32 or float64", operands)
        return x


@dataclass(frozen=True)
class Softmax(Normalization):
    """`exp(x) / sum(exp(x))` along the last axis."""


@dataclass(frozen=True)
class LayerNorm(Normalization):
    """`(x - mean(x)) / sqrt(variance(x) + eps)` along the last axis, with no gain or bias."""

    eps: float


@dataclass(frozen=True)
class RmsNorm(Normalization):
    """`x / sqrt(mean(x * x) + eps)` along the last axis, with no gain."""

    eps: float


# Matmul and attention


@dataclass(frozen=True)
class MatMul(Operator):
    """A matrix multiplication in float32 or float64, with an optional bias.

    It is `a[..., K] @ b[K, N]` plus an optional `bias[N]`, or `a[..., M, K] @ b[..., K, N]` with equal batch axes.
    A `precision` below float32 allows the backend to quantize both operands, and is set only when one is a weight.
    """

    precision: MatMulPrecision = "float32"

    def infer(self, *operands: TensorType) -> TensorType:
        a, b, *bias = operands
        self.require({x.dtype for x in operands} in ({DType.F32}, {DType.F64}), "float32 or float64", operands)
        self.require(a.rank and b.rank >= 2 and a.shape[-1] == b.shape[-2], "equal inner sizes", operands)
        self.require(b.rank == 2 or a.shape[:-2] == b.shape[:-2], "equal batches", operands)
        self.require([x.shape for x in bias] in ([], [b.shape[-1:]]), "a bias for each column", operands)
        return TensorType((*a.shape[:-1], b.shape[-1]), a.dtype)


@dataclass(frozen=True)
class PackedMatMul(Operator):
    """A `MatMul` whose weight `b[K, N]` has been packed into the column panels that the CPU's microkernel reads.

    `b` is stored as `[panel, K, width]` with the last panel padded, and `columns` is N. The operands may be narrower
    than float32, and a float32 `a` may go with 8-bit panels. The result is int32, float32 or float64. If a 32-bit word
    holds `pack_factor` elements of `a`, then `b` is `[panel, K / pack_factor, width, pack_factor]`. If `batched`, each
    batch of `a` has its own panels in turn.
    """

    columns: int
    batched: bool = field(default=False, kw_only=True, repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        a, panels, *bias = operands
        all_columns = self.columns * (product(a.shape[:-2]) if self.batched else 1)
        self.require(panels.rank >= 3 and at_least(panels.shape[0] * panels.shape[2], all_columns), "panels", operands)
        floats = DType.F64 if a.dtype is DType.F64 else DType.F32
        b = TensorType((panels.shape[1] * product(panels.shape[3:]), self.columns), floats)
        dtype = floats if a.dtype.is_float else panels.accumulator_type
        return TensorType(MatMul().infer(TensorType(a.shape, floats), b, *bias).shape, dtype)


@dataclass(frozen=True)
class Attention(Operator):
    """Scaled dot-product attention: `softmax(scale * q @ k.T + mask) @ v`.

    `q`, `k` and `v` are `[batch, head, position, feature]`, and the optional mask is `[batch, head, key, query]`.
    The result is `[batch, query, head, feature]`, so that the next projection needs no transpose. For grouped-query
    attention, `k` and `v` are views that repeat heads. With `causal`, query `i` sees only the keys up to `i`.
    """

    scale: float
    causal: bool
    undefined: NanPolicy = "unseen"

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
    """An if-else over the operands `(condition, then, otherwise)`, where the condition is one boolean.

    Unlike `Where` it is lazy: nodes that only the other side needs are not computed.
    """

    def infer(self, *operands: TensorType) -> TensorType:
        condition, then, otherwise = operands
        self.require(condition == TensorType((), DType.BOOL) and then == otherwise, "a bool and equal types", operands)
        return then


# Fallback


@dataclass(frozen=True)
class Collective:
    """A description of a collective operation, such as an all-reduce, among the ranks of `group`.

    It serves as a `HostCall`'s function. It is plain data, so unlike a Python fallback it can be saved.
    """

    operator: str
    settings: tuple[Any, ...]
    group: str


@dataclass(frozen=True)
class HostCall(Operator):
    """Leaves compiled code to call a Python function, such as a fallback to PyTorch, or a collective.

    `function` is a `Collective`, or an index into the frontend's list of functions. The result is an opaque Python
    object, which kernels can read only through an `Adopt`. `reason` tells the user why no kernel does this. It is empty
    for a library call and for plumbing such as unpacking a tuple.
    """

    name: str
    function: int | Collective = field(repr=False)
    reason: str = field(repr=False)
    has_effects: bool = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        return OPAQUE


@dataclass(frozen=True)
class Adopt(Operator):
    """Turns the Python object that a `HostCall` returned into a tensor of a known type, which kernels can read."""

    type: TensorType = field(repr=False)

    def infer(self, *operands: TensorType) -> TensorType:
        self.require(operands == (OPAQUE,), "a host call's result", operands)
        return self.type
