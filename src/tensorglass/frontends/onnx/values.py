"""Shape arithmetic. ONNX computes shapes and axes with ordinary operators, so they are read back from our graph.

A value is an array of numbers, or of objects if some are symbolic sizes. No output of the model is computed here.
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
    """The input that is named decides a shape."""


class Decider(Protocol):
    """Answers questions about symbolic sizes."""

    def holds(self, margin: Size) -> bool:
        """Whether `margin` is not negative."""

    def integer(self, size: Size) -> int: ...


def _divide_towards_zero(x: Array, y: Array) -> Any:
    return np.trunc(x / y) if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y


_NUMERIC: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in (*pw.FORMULAS, "where") if isinstance(getattr(np, name, None), np.ufunc)},
    "where": np.where,
    "copy": np.copy,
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
_SYMBOLIC: dict[str, Callable[..., Any]] = {
    "add": lambda d, x, y: x + y,
    "subtract": lambda d, x, y: x - y,
    "multiply": lambda d, x, y: x * y,
    "negate": lambda d, x: -x,
    "absolute": lambda d, x: x if d.holds(x) else -x,
    "relu": lambda d, x: x if d.holds(x) else 0,
    "maximum": lambda d, x, y: x if d.holds(x - y) else y,
    "minimum": lambda d, x, y: x if d.holds(y - x) else y,
    "less": lambda d, x, y: d.holds(y - x - 1),
    "less_equal": lambda d, x, y: d.holds(y - x),
    "greater": lambda d, x, y: d.holds(x - y - 1),
    "greater_equal": lambda d, x, y: d.holds(x - y),
    "equal": lambda d, x, y: _equal(d, x, y),
    "not_equal": lambda d, x, y: not _equal(d, x, y),
    "where": lambda d, condition, x, y: x if condition else y,
    **dict.fromkeys(("copy", *pw.ROUNDINGS), lambda d, x: x),
}
_DIVISIONS = {"truncate_divide": operator.floordiv, "remainder": operator.mod, "fmod": operator.mod}


def _equal(decider: Decider, x: Size, y: Size) -> bool:
    distance = x - y if decider.holds(x - y) else y - x
    return not decider.holds(distance - 1)


class Values:
    def __init__(self, decider: Decider, known: Callable[[str], Array], pinned: Mapping[str, Array]) -> None:
        self._decider, self._known, self._pinned = decider, known, pinned
        self._values: dict[Node, Array] = {}

    def of(self, root: Node) -> Array:
        pending = [root]
        while pending:
            node = pending[-1]
            if node in self._values:
                pending.pop()
                continue
            shape = tuple(map(self._decider.integer, self._small(node).shape))
            if missing := [x for x in node.inputs if x not in self._values]:
                pending += missing
            else:
                with np.errstate(all="ignore"):
                    value = self._compute(node, shape, [self._values[x] for x in node.inputs])
                self._values[node] = _settled(np.asarray(value).reshape(shape), node.dtype)
        return self._values[root]

    def _small(self, node: Node) -> Node:
        if typical(node.type.count) > MAX_ELEMENTS:
            raise Unsupported("a shape or an axis depends on the data")
        return node

    def _compute(self, node: Node, shape: tuple[int, ...], operands: list[Array]) -> Any:
        op, decider = node.op, self._decider
        if isinstance(op, Input):
            if op.name not in self._pinned:
                raise NeedsValue(op.name)
            return self._pinned[op.name]
        if isinstance(op, Weight):
            return self._known(op.name)
        if isinstance(op, Full):
            return np.full(shape, op.value, node.dtype.numpy)
        if isinstance(op, Concat):
            return np.concatenate(operands, op.axis)
        if isinstance(op, Choice):
            return operands[1] if operands[0] else operands[2]
        if isinstance(op, pw.Elementwise):
            return self._elementwise(op, node.dtype, operands)
        places = list(np.ndindex(*(operands[1].shape if isinstance(op, Scatter) else shape)))
        if isinstance(op, Iota):
            return _objects([_at((op.value,), node, place)[0] for place in places])
        if isinstance(op, ViewOp):
            return _objects([operands[0].item(*map(decider.integer, _at(op.index, node, p))) for p in places])
        if isinstance(op, Reduce | Scan):
            step = functools.partial(_SYMBOLIC[pw.COMBINERS[op.combine].name], decider)
            rows = (operands[0][(*p[:-1], slice(p[-1] + 1)) if isinstance(op, Scan) else p] for p in places)
            return _objects([functools.reduce(step, row.tolist()) for row in rows])
        if isinstance(op, Gather):
            return _objects([operands[0].item(*self._look_up(op, node, operands[1:], p)) for p in places])
        if isinstance(op, Scatter) and op.combine is None:
            table = operands[0].astype(object)
            for place in places:
                table[self._look_up(op, node.inputs[1], operands[2:], place)] = operands[1].item(*place)
            return table
        raise Unsupported(f"a shape or an axis depends on the result of a {op.label}")

    def _look_up(
        self, op: Gather | Scatter, over: Node, indices: list[Array], place: tuple[int, ...]
    ) -> tuple[int, ...]:
        integer, positions = self._decider.integer, []
        for lookup, values in zip(op.lookups, indices, strict=True):
            positions.append(range(integer(lookup.extent))[integer(values.item(*place))])
        return tuple(map(integer, op.table_index(over.shape, place, positions)))

    def _elementwise(self, op: pw.Elementwise, dtype: DType, operands: list[Array]) -> Any:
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
        """A size stays symbolic through floats for as long as it meets only whole numbers."""
        decider, name = self._decider, op.label
        if all(isinstance(x, Expr) or float(x).is_integer() for x in row) and any(isinstance(x, Expr) for x in row):
            sizes = [x if isinstance(x, Expr) else int(x) for x in row]
            if isinstance(op, pw.Cast) and (dtype.size >= 4 or dtype is DType.BOOL):
                return not _equal(decider, sizes[0], 0) if dtype is DType.BOOL else sizes[0]
            if name in _SYMBOLIC:
                return _SYMBOLIC[name](decider, *sizes)
            if name in _DIVISIONS and decider.holds(sizes[0]) and decider.holds(sizes[1] - 1):
                return _DIVISIONS[name](*sizes)
        numbers = [np.array(decider.integer(x) if isinstance(x, Expr) else x) for x in row]
        rounded = [x.astype(dtype.numpy) if dtype.is_float and x.dtype != bool else x for x in numbers]
        return np.asarray(self._elementwise(op, dtype, rounded)).item()


def _at(index: Index, node: Node, place: tuple[int, ...]) -> Index:
    values = {axis: at for position, at in zip(identity(node.shape), place, strict=True) for axis in axes_in(position)}
    return tuple(substitute(size, values) for size in index)


def _objects(items: list[Any]) -> Array:
    return np.fromiter(items, object, len(items))


def _settled(value: Array, dtype: DType) -> Array:
    symbolic = value.dtype == object and any(isinstance(x, Expr) for x in value.flat)
    return value if symbolic else value.astype(dtype.numpy)
