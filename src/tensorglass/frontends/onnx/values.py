"""Evaluates shape arithmetic at compile time.

ONNX computes shapes and axes with ordinary operators, so they are read back from our graph. A value is an array of
numbers, or of objects if some are symbolic sizes. No output of the model is computed here.
"""

import functools
import operator
from collections.abc import Callable, Mapping
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Index, identity
from tensorglass.ir.operators import Choice, Concat, Full, Gather, Input, Iota, Reduce, Scan, Scatter, ViewOp, Weight
from tensorglass.ir.sizes import Expr, Size, axes_in, substitute, typical
from tensorglass.ir.types import DType

# Shapes, axes and paddings are far smaller. An input that is larger is data, and would compile again on every call.
MAX_ELEMENTS = 256

Array = NDArray[Any]


class NeedsValue(Exception):
    """Raised when the elements of an input decide a shape and are not known. The argument is its name."""


class SizeOracle(Protocol):
    """A source of answers about symbolic sizes."""

    def non_negative(self, size: Size) -> bool:
        """Tell whether `size` is at least 0."""

    def specialize(self, size: Size) -> int:
        """Give the integer that `size` is to be taken for."""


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
# Pointwise formulas, by name, on single sizes that may be symbolic.
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": lambda oracle, x, y: x + y,
    "subtract": lambda oracle, x, y: x - y,
    "multiply": lambda oracle, x, y: x * y,
    "negate": lambda oracle, x: -x,
    "absolute": lambda oracle, x: x if oracle.non_negative(x) else -x,
    "relu": lambda oracle, x: x if oracle.non_negative(x) else 0,
    "maximum": lambda oracle, x, y: x if oracle.non_negative(x - y) else y,
    "minimum": lambda oracle, x, y: x if oracle.non_negative(y - x) else y,
    "less": lambda oracle, x, y: oracle.non_negative(y - x - 1),
    "less_equal": lambda oracle, x, y: oracle.non_negative(y - x),
    "greater": lambda oracle, x, y: oracle.non_negative(x - y - 1),
    "greater_equal": lambda oracle, x, y: oracle.non_negative(x - y),
    "equal": lambda oracle, x, y: _equal(oracle, x, y),
    "not_equal": lambda oracle, x, y: not _equal(oracle, x, y),
    pw.Where().label: lambda oracle, condition, x, y: x if condition else y,
    **dict.fromkeys((pw.Copy().label, *pw.ROUNDINGS), lambda oracle, x: x),
}
_DIVISIONS = {"truncate_divide": operator.floordiv, "remainder": operator.mod, "fmod": operator.mod}


def _equal(oracle: SizeOracle, x: Size, y: Size) -> bool:
    distance = x - y if oracle.non_negative(x - y) else y - x
    return not oracle.non_negative(distance - 1)


class ShapeEvaluator:
    """An interpreter for the small tensors of a graph, whose elements may be symbolic sizes.

    `weight` looks up a weight's elements by name, and `pinned` has those of the inputs that are known.
    """

    def __init__(self, oracle: SizeOracle, weight: Callable[[str], Array], pinned: Mapping[str, Array]) -> None:
        self._oracle = oracle
        self._weight = weight
        self._pinned = pinned
        self._values: dict[Node, Array] = {}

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
            if missing := [x for x in node.inputs if x not in self._values]:
                pending += missing
            else:
                with np.errstate(all="ignore"):
                    value = self._compute(node, shape, [self._values[x] for x in node.inputs])
                self._values[node] = _numeric_if_possible(np.asarray(value).reshape(shape), node.dtype)
        return self._values[root]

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
            return operands[1] if operands[0] else operands[2]
        if isinstance(op, pw.Elementwise):
            return self._elementwise(op, node.dtype, operands)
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
        if isinstance(op, Reduce | Scan):
            step = functools.partial(_SYMBOLIC[pw.COMBINERS[op.combine].name], oracle)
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

    def _elementwise(self, op: pw.Elementwise, dtype: DType, operands: list[Array]) -> Any:
        """Apply a pointwise operator: with NumPy, or element by element if any operand is symbolic."""
        if any(x.dtype == object for x in operands):
            rows = zip(*(x.reshape(-1).tolist() for x in operands), strict=True)
            return _objects([self._symbolic(op, dtype, row) for row in rows])
        if isinstance(op, pw.Cast):
            return operands[0].astype(dtype.numpy)
        if op.label not in _NUMERIC:
            raise Unsupported(f"a shape or an axis depends on the result of {op.label}")
        if op.can_fail and dtype.is_integer and not operands[1].all():
            raise ValueError("its shape arithmetic divides by zero")
        return _NUMERIC[op.label](*operands)

    def _symbolic(self, op: pw.Elementwise, dtype: DType, row: tuple[Any, ...]) -> Any:
        """Apply a pointwise operator to one element of each operand, specializing sizes only if it must.

        A size stays symbolic through floats for as long as it meets only integral values.
        """
        oracle = self._oracle
        name = op.label
        if all(isinstance(x, Expr) or float(x).is_integer() for x in row) and any(isinstance(x, Expr) for x in row):
            sizes = [x if isinstance(x, Expr) else int(x) for x in row]
            if isinstance(op, pw.Cast) and (dtype.size >= 4 or dtype is DType.BOOL):
                return not _equal(oracle, sizes[0], 0) if dtype is DType.BOOL else sizes[0]
            if name in _SYMBOLIC:
                return _SYMBOLIC[name](oracle, *sizes)
            if name in _DIVISIONS and oracle.non_negative(sizes[0]) and oracle.non_negative(sizes[1] - 1):
                return _DIVISIONS[name](*sizes)
        numbers = [np.array(oracle.specialize(x) if isinstance(x, Expr) else x) for x in row]
        rounded = [x.astype(dtype.numpy) if dtype.is_float and x.dtype != bool else x for x in numbers]
        return np.asarray(self._elementwise(op, dtype, rounded)).item()


def _index_at(index: Index, node: Node, position: tuple[int, ...]) -> Index:
    """Evaluate `index`, which is written in the axes of `node`, at one of its positions."""
    values = {axis: at for loop, at in zip(identity(node.shape), position, strict=True) for axis in axes_in(loop)}
    return tuple(substitute(size, values) for size in index)


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _numeric_if_possible(value: Array, dtype: DType) -> Array:
    """Convert `value` to `dtype`, unless it holds a symbolic size."""
    symbolic = value.dtype == object and any(isinstance(x, Expr) for x in value.flat)
    return value if symbolic else value.astype(dtype.numpy)
