"""Evaluates shape arithmetic at compile time.

ONNX computes shapes and axes with ordinary operators, so they are read back from our graph. A value is an array of
numbers, or of objects if some are symbolic sizes. No output of the model is computed here.
"""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorglass.frontends.onnx.size_arithmetic import Ratio, SizeOracle, apply_symbolically, is_size_arithmetic
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, identity
from tensorglass.ir.operators import (
    Choice,
    Concat,
    Full,
    Gather,
    Input,
    Iota,
    Operator,
    Reduce,
    Scan,
    Scatter,
    ViewOp,
    Weight,
)
from tensorglass.ir.sizes import Expr, Size, axes_in, substitute, typical, variables
from tensorglass.ir.types import DType

# Shapes, axes and paddings are far smaller. An input that is larger is data, and would compile again on every call.
MAX_ELEMENTS = 256
# Arithmetic on the data is followed for vectors up to this long. Each of their elements may become a late size.
MAX_FOLLOWED_ELEMENTS = 8

Array = NDArray[Any]


class NeedsValue(Exception):
    """Raised when the elements of an input decide a shape and are not known. The argument is its name."""


def _divide_towards_zero(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


# Pointwise formulas, by name, on NumPy arrays.
_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in pw.FORMULAS if isinstance(getattr(np, name, None), np.ufunc)},
    pw.Where().label: np.where,
    pw.Copy().label: np.copy,
    "negate": np.negative,
    "truncate_divide": _divide_towards_zero,
    "pow": np.power,
    "integer_power": np.power,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
}


@dataclass(frozen=True)
class _Unknown:
    """The element at `position` of `node`, which only a kernel can compute."""

    node: Node
    position: tuple[int, ...]


class LateSizes(Protocol):
    """Turns what a kernel computes into sizes."""

    def depends_on_input(self, x: Node) -> bool:
        """Tell whether `x` depends on the elements of an input, and not just on weights and sizes."""

    def read_element(self, x: Node, position: tuple[int, ...]) -> Size:
        """Give one element of `x` as a late size."""


class ShapeEvaluator:
    """An interpreter for the small tensors of a graph, whose elements may be symbolic sizes.

    `weight` looks up a weight's elements by name, and `pinned` has those of the inputs that are known. What no size
    expresses is read at run time if there is `late`. Otherwise the sizes that it depends on are specialized.
    """

    def __init__(
        self,
        oracle: SizeOracle,
        weight: Callable[[str], Array],
        pinned: Mapping[str, Array],
        late: LateSizes | None = None,
    ) -> None:
        self._oracle = oracle
        self._weight = weight
        self._pinned = pinned
        self._late = late
        self._values: dict[Node, Array] = {}

    def forget(self) -> None:
        """Drop the values computed so far, since the shape guards that they rest on no longer apply."""
        self._values.clear()

    def sizes(self, x: Node) -> list[Size]:
        """Compute the elements of the integer tensor `x` as sizes."""
        elements = map(self._read, self.evaluate(x).reshape(-1).tolist())
        return [size if isinstance(size, Expr) else int(size) for size in elements]

    def numbers(self, x: Node) -> list[Any]:
        """Compute the elements of `x` as numbers. With `late`, those that differ between calls are None."""
        elements = self.evaluate(x).reshape(-1).tolist()
        if self._late:
            return [None if isinstance(element, _SYMBOLIC) else element for element in elements]
        return [*map(self._number, elements)]

    def evaluate(self, root: Node) -> Array:
        """Compute the elements of `root`, and remember them with those of every node that it depends on."""
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._values:
                pending.pop()
                continue
            if typical(node.type.count) > MAX_ELEMENTS:
                raise Unsupported("a shape or an axis depends on the data")
            shape = tuple(map(self._oracle.specialize, node.shape))
            if self._late and not self._is_transparent(node, self._late):
                self._values[node] = _unknown(node, shape)
            elif missing := [x for x in node.inputs if x not in self._values]:
                pending += missing
            else:
                self._values[node] = self._value(node, shape)
        return self._values[root]

    def _is_transparent(self, node: Node, late: LateSizes) -> bool:
        """Tell whether to compute `node` from its operands, and not leave it to a kernel.

        Integer arithmetic on the data is followed, so that sizes such as `n` and `2 * n` stay related.
        """
        op = node.op
        if not all(isinstance(x.type.count, int) and x.type.count <= MAX_ELEMENTS for x in node.inputs):
            return False
        if isinstance(op, ViewOp) and variables(*op.index) != axes_in(*op.index):
            return False
        if not late.depends_on_input(node) or isinstance(op, ViewOp | Concat):
            return True
        is_short = typical(node.type.count) <= MAX_FOLLOWED_ELEMENTS
        is_integer = not any(x.dtype.is_float for x in (node, *node.inputs))
        return isinstance(op, pw.Elementwise) and is_size_arithmetic(op) and is_short and is_integer

    def _value(self, node: Node, shape: tuple[int, ...]) -> Array:
        """Compute one node whose operands have values, or with `late` leave it to a kernel if that fails."""
        operands = [self._values[x] for x in node.inputs]
        if self._late and not _can_take(node.op, operands):
            return _unknown(node, shape)
        try:
            with np.errstate(all="ignore"):
                value = self._compute(node, shape, operands)
        except Unsupported:
            if not self._late:
                raise
            return _unknown(node, shape)
        return _numeric_if_possible(np.asarray(value).reshape(shape), node.dtype)

    def _compute(self, node: Node, shape: tuple[int, ...], operands: list[Array]) -> Any:
        """Compute one node from the values of its operands. The result may be flat."""
        op = node.op
        if isinstance(op, Input):
            if op.name not in self._pinned:
                raise NeedsValue(op.name)
            return self._pinned[op.name]
        if isinstance(op, Weight):
            return self._weight(op.name)
        if isinstance(op, Full):
            return np.full(shape, op.value, node.dtype.numpy)
        if isinstance(op, Concat):
            return np.concatenate(operands, op.axis)
        if isinstance(op, Choice):
            return operands[1] if self._number(operands[0].item()) else operands[2]
        if isinstance(op, pw.Elementwise):
            return self._elementwise(op, node, shape, operands)
        return self._compute_by_position(node, shape, operands)

    def _compute_by_position(self, node: Node, shape: tuple[int, ...], operands: list[Array]) -> Array:
        """Compute, one element at a time, a node whose elements depend on their positions."""
        op = node.op
        oracle = self._oracle
        positions = list(np.ndindex(*(operands[1].shape if isinstance(op, Scatter) else shape)))
        if isinstance(op, Iota):
            return _objects([_index_at((op.value,), node, position)[0] for position in positions])
        if isinstance(op, ViewOp):
            indices = (_index_at(op.index, node, position) for position in positions)
            return _objects([operands[0].item(*map(oracle.specialize, index)) for index in indices])
        if isinstance(op, Reduce | Scan) and op.combine != "logsumexp":
            combiner = pw.COMBINERS[op.combine]

            def step(x: Any, y: Any) -> Any:
                if (result := self._symbolic(combiner, node.dtype, (x, y))) is None:
                    raise Unsupported("a shape or an axis depends on a reduction of fractions")
                return result

            if isinstance(op, Scan):
                rows = [operands[0][position[:-1]][: position[-1] + 1] for position in positions]
            else:
                rows = [operands[0][position] for position in positions]
            return _objects([functools.reduce(step, row.tolist()) for row in rows])
        if isinstance(op, Gather):
            indices = (self._table_index(op, node, operands[1:], position) for position in positions)
            return _objects([operands[0].item(*index) for index in indices])
        if isinstance(op, Scatter) and op.combine is None:
            table = operands[0].astype(object)
            for position in positions:
                table[self._table_index(op, node.inputs[1], operands[2:], position)] = operands[1].item(*position)
            return table
        raise Unsupported(f"a shape or an axis depends on the result of a {op.label}")

    def _table_index(
        self, op: Gather | Scatter, picked: Node, indices: list[Array], position: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Find where in the table a gather reads, or a scatter writes, the element of `picked` at `position`."""
        specialize = self._oracle.specialize
        looked_up = []
        for lookup, values in zip(op.lookups, indices, strict=True):
            valid = range(specialize(lookup.extent))  # Indexing this wraps a negative index, and refuses a bad one.
            looked_up.append(valid[specialize(values.item(*position))])
        return tuple(map(specialize, op.table_index(picked.shape, position, looked_up)))

    def _elementwise(self, op: pw.Elementwise, node: Node, shape: tuple[int, ...], operands: list[Array]) -> Any:
        """Apply a pointwise operator: with NumPy, or element by element if any operand is symbolic."""
        if all(x.dtype != object for x in operands):
            return _numeric(op, node.dtype, operands)
        rows = zip(*(x.reshape(-1).tolist() for x in operands), strict=True)
        results = (self._symbolic(op, node.dtype, row) for row in rows)
        return _objects(
            [_Unknown(node, at) if x is None else x for at, x in zip(np.ndindex(*shape), results, strict=True)]
        )

    def _symbolic(self, op: pw.Elementwise, dtype: DType, row: tuple[Any, ...]) -> Any:
        """Apply a pointwise operator to one element of each operand. Returns None to leave that to a kernel."""
        unknown = [x.node.dtype for x in row if isinstance(x, _Unknown)]
        if unknown and not (is_size_arithmetic(op) and all(x.is_integer and x.size >= 4 for x in unknown)):
            return None
        row = tuple(map(self._read, row))
        if any(isinstance(x, _SYMBOLIC) for x in row):
            result = apply_symbolically(self._oracle, op, dtype, row)
            if result is not None or self._late:
                return result
        numbers = [np.array(self._number(x)) for x in row]
        rounded = [x.astype(dtype.numpy) if dtype.is_float and x.dtype != bool else x for x in numbers]
        return np.asarray(_numeric(op, dtype, rounded)).item()

    def _read(self, element: Any) -> Any:
        """Turn an element that only a kernel can compute into a late size."""
        if not isinstance(element, _Unknown):
            return element
        assert self._late is not None
        return self._late.read_element(element.node, element.position)

    def _number(self, element: Any) -> Any:
        """Specialize an element that is symbolic."""
        if isinstance(element, Ratio):
            return self._oracle.specialize(element.numerator) / element.denominator
        return self._oracle.specialize(element) if isinstance(element, Expr) else element


_SYMBOLIC = (Expr, Ratio, _Unknown)


def _can_take(op: Operator, operands: list[Array]) -> bool:
    """Tell whether `op` can be applied to these elements without specializing a size."""
    if isinstance(op, Reduce | Scan):
        return not any(isinstance(x, _Unknown | Ratio) for x in operands[0].flat)
    if isinstance(op, Gather | Scatter):
        return all(x.dtype != object for x in operands[len(operands) - len(op.lookups) :])
    return not isinstance(op, Choice) or operands[0].dtype != object


def _numeric(op: pw.Elementwise, dtype: DType, operands: list[Array]) -> Any:
    """Apply a pointwise operator to arrays of numbers."""
    if isinstance(op, pw.Cast):
        return operands[0].astype(dtype.numpy)
    if op.label not in _NUMERIC:
        raise Unsupported(f"a shape or an axis depends on the result of {op.label}")
    if op.can_fail and dtype.is_integer and not operands[1].all():
        raise ValueError("its shape arithmetic divides by zero")
    return _NUMERIC[op.label](*operands)


def _unknown(node: Node, shape: tuple[int, ...]) -> Array:
    return _objects([_Unknown(node, position) for position in np.ndindex(*shape)]).reshape(shape)


def _index_at(index: Index, node: Node, position: tuple[int, ...]) -> Index:
    """Evaluate `index`, which is written in the axes of `node`, at one of its positions."""
    values = {axis: at for loop, at in zip(identity(node.shape), position, strict=True) for axis in axes_in(loop)}
    return tuple(substitute(size, values) for size in index)


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _numeric_if_possible(value: Array, dtype: DType) -> Array:
    """Convert `value` to `dtype`, unless it holds a symbolic size."""
    symbolic = value.dtype == object and any(isinstance(x, _SYMBOLIC) for x in value.flat)
    return value if symbolic else value.astype(dtype.numpy)
