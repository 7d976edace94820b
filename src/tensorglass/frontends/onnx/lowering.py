"""The table of ONNX's operators, and the builder that they are written with."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from tensorglass.frontends.onnx.model import Constant
from tensorglass.frontends.onnx.values import Array, NeedsValue, Values
from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Full, Input, Operator, ViewOp, Weight
from tensorglass.ir.pointwise import Elementwise, Where
from tensorglass.ir.sizes import Expr, Size, axes_in, product, typical
from tensorglass.ir.types import DType, TensorType

Function = TypeVar("Function", bound=Callable[..., Any])
# An attribute in older operator sets, and an input in newer ones.
Setting = Node | Sequence[Size]

# Each takes a `Lowering`, then the inputs by position, with None for one that is left out, and the attributes by name.
LOWERINGS: dict[str, Callable[..., Any]] = {}
# Integers up to this many are written into the code, since they are nearly always a shape.
MAX_LITERALS = 8


class NeedsExample(Exception):
    """The graph can't be built for every size, and no call has given any yet."""


def lowers(names: str, widened: bool = False) -> Callable[[Function], Function]:
    """If `widened`, 16-bit floats arrive as float32, and float results get the first input's type back."""

    def register(function: Function) -> Function:
        @functools.wraps(function)
        def in_float32(g: Lowering, *inputs: Any, **attributes: Any) -> list[Any]:
            wide = (x and g.cast(x, x.dtype.arithmetic) for x in inputs)
            results = function(g, *wide, **attributes)
            listed = [results] if isinstance(results, Node) else results
            return [g.cast(x, inputs[0].dtype) if x.dtype.is_float else x for x in listed]

        LOWERINGS.update(dict.fromkeys(names.split(), in_float32 if widened else function))
        return function

    return register


class _Undecided:
    """Lets a value be computed only if it is the same for all sizes."""

    def holds(self, margin: Size) -> bool:
        return self.integer(margin) >= 0

    def integer(self, size: Size) -> int:
        if isinstance(size, Expr):
            raise NeedsExample
        return size


class Lowering(SizedBuilder):
    """A question about sizes gets the answer for their hints, and each call is then checked to agree.

    If `guessing`, the hints come from no real call. `opset` and `outputs` describe the current node.
    """

    opset: int
    outputs: int

    def __init__(self, weights: Mapping[str, Array], pinned: Mapping[str, Array], guessing: bool) -> None:
        super().__init__()
        self.small: dict[str, Array] = {}
        self._large, self._guessing = weights, guessing
        self._weights: dict[str, Node] = {}
        self._varying: set[Node] = set()
        self._values, self._certain = Values(self, self.array, pinned), Values(_Undecided(), self.array, {})

    def add(self, op: Operator, *inputs: Node) -> Node:
        node = super().add(op, *inputs)
        if isinstance(node.op, Input) or not self._varying.isdisjoint(node.inputs):
            self._varying.add(node)
        return node

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        dtypes = dict.fromkeys(x.dtype for x in operands[isinstance(op, Where) :] if isinstance(x, Node))
        if len(dtypes) > 1:
            raise TypeError(f"it mixes {' and '.join(map(str, dtypes))}")
        return super().apply(op, *operands)

    def varies(self, x: Node) -> bool:
        """Whether it depends on the elements of an input."""
        return x in self._varying

    def array(self, name: str) -> Array:
        return self.small[name] if name in self.small else self._large[name]

    def constant(self, constant: Constant) -> Node:
        """Floats are weights rather than literals, so that layers that differ only in a scale share their kernels."""
        name, array, (shape, dtype) = constant.name, constant.array, (constant.type.shape, constant.type.dtype)
        if array is not None:
            if array.size == 0 or (array.size == 1 and (dtype.size > 1 or dtype is DType.BOOL)):
                value = array.item() if array.size else 0
                if not dtype.is_float or abs(value) in (0, 1, math.inf):
                    return self.full(shape, value, dtype)
            elif dtype is DType.I64 and array.size <= MAX_LITERALS:
                return self.reshape(self.vector(array.reshape(-1).tolist()), shape)
            name = name or "constant." + hashlib.sha256(f"{constant.type}".encode() + array.tobytes()).hexdigest()[:12]
            self.small[name] = array
        if name not in self._weights:
            self._weights[name] = self.add(Weight(name, constant.type))
        return self._weights[name]

    def numbers(self, values: Any, dtype: DType) -> Node:
        array = np.array(values, dtype.numpy)
        return self.constant(Constant("", TensorType(array.shape, dtype), array))

    def vector(self, sizes: Sequence[Size]) -> Node:
        pieces = [self.reshape(self.scalar(size, DType.I64), (1,)) for size in sizes]
        return self.concat(pieces, 0) if pieces else self.full((0,), 0, DType.I64)

    def holds(self, margin: Size) -> bool:
        answer = typical(margin) >= 0
        self.require(margin if answer else -1 - margin, "its shape arithmetic would take another turn")
        return answer

    def integer(self, size: Size) -> int:
        if isinstance(size, Expr):
            if self._guessing:
                raise NeedsExample
            self.require_equal(size, typical(size))
        return typical(size)

    def require_equal(self, size: Size, other: Size) -> None:
        if typical(size) != typical(other):
            raise ValueError(f"the sizes {typical(size)} and {typical(other)} should be equal")
        for margin in (size - other, other - size):
            self.require(margin, f"{size} should be {other}")

    def demand(self, margin: Size, otherwise: str) -> None:
        if typical(margin) < 0:
            raise ValueError(otherwise)
        self.require(margin, otherwise)

    def reshape(self, x: Node, shape: Shape) -> Node:
        if (count := product(shape)) != x.type.count and typical(count) == typical(x.type.count):
            self.require_equal(count, x.type.count)
        return super().reshape(x, shape)

    def sizes(self, x: Setting) -> list[Size]:
        values = self._values.of(x).reshape(-1).tolist() if isinstance(x, Node) else x
        return [value if isinstance(value, Expr) else int(value) for value in values]

    def integers(self, x: Setting) -> list[int]:
        return [*map(self.integer, self.sizes(x))]

    def floats(self, x: Node) -> list[float]:
        values = self._values.of(x).reshape(-1).tolist()
        return [float(self.integer(value) if isinstance(value, Expr) else value) for value in values]

    def axes(self, x: Setting, rank: int) -> list[int]:
        axes = [axis_in(axis, rank) for axis in self.integers(x)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"the axes {axes} repeat")
        return axes

    def number(self, x: Node) -> float | None:
        """The one value that all its elements have in every call, if that is plain to see."""
        if self.varies(x) or (x.type.count != 1 and not (isinstance(x.op, ViewOp) and not axes_in(*x.op.index))):
            return x.op.value if isinstance(x.op, Full) else None
        try:
            values = self._certain.of(x.base)
            value = values.item(*map(_Undecided().integer, x.op.index)) if isinstance(x.op, ViewOp) else values.item()
        except (NeedsExample, NeedsValue, Unsupported):
            return None
        return None if isinstance(value, Expr) else value


def axis_in(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank
