"""The graph builder that the lowerings of ONNX's operators use."""

import functools
import hashlib
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import zip_longest
from typing import Any

import numpy as np

from tensorglass.frontends.onnx.model import OnnxConstant
from tensorglass.frontends.onnx.size_arithmetic import Ratio
from tensorglass.frontends.onnx.sub_byte import as_bytes, as_sub_byte, packed_weight
from tensorglass.frontends.onnx.values import Array, NeedsValue, ShapeEvaluator
from tensorglass.frontends.shared import selection
from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported
from tensorglass.ir.control import Control, is_late
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity, reshaped
from tensorglass.ir.operators import Concat, Full, Gather, Input, Operator, State, ViewOp, Weight
from tensorglass.ir.pointwise import Elementwise, Where
from tensorglass.ir.quantization import Dequantize, Quantize
from tensorglass.ir.sizes import Expr, Size, at_least, axes_in, maximum, minimum, product, typical
from tensorglass.ir.types import DType, TensorType
from tensorglass.program.abi import MAX_TAPE_VALUE

# Integers that are an attribute in older operator sets, and an input in newer ones.
AttributeOrInput = Node | Sequence[Size]

# Integers up to this many are written into the code, since they are nearly always a shape.
MAX_LITERALS = 8


class NeedsExample(Exception):
    """Raised when the graph can't be built for every size, and no call has given real sizes yet."""


class _StaticSizeOracle:
    """A `SizeOracle` that refuses symbolic sizes, so that a value is computed only if it is the same for all sizes."""

    def non_negative(self, size: Size) -> bool:
        return self.specialize(size) >= 0

    def specialize(self, size: Size) -> int:
        if isinstance(size, Expr):
            raise NeedsExample
        return size


class _ExampleSizeOracle:
    """A `SizeOracle` that answers for the example alone, and guards nothing."""

    def non_negative(self, size: Size) -> bool:
        return typical(size) >= 0

    def specialize(self, size: Size) -> int:
        return typical(size)


@dataclass(frozen=True)
class Example:
    """What is known of the call that a model is compiled for, besides its shapes. With no `values` there is no call.

    `late_sizes` has those that earlier attempts at the call have read, by name. `loop_sizes` has those that broke a
    guard in some iteration of a loop.
    """

    values: Mapping[str, Array] | None = None
    late_sizes: Mapping[str, int] = field(default_factory=dict)
    loop_sizes: Mapping[str, int] = field(default_factory=dict)
    has_guessed_shapes: bool = False

    @property
    def needs_general_loops(self) -> bool:
        """Whether loops must be built for every value of their sizes, since a guard in one has failed."""
        return bool(self.loop_sizes)


class OnnxLowering(SizedBuilder):
    """The graph builder for ONNX, which can also evaluate the tensors that hold shapes and axes.

    It answers a question about symbolic sizes from their hints, and adds a shape guard so that each call agrees.
    `pinned` has the values of the inputs that decide what no late size can, such as a rank or an axis.
    """

    # The current operation's.
    opset: int
    output_count: int

    def __init__(
        self, weights: Mapping[str, Array], pinned: Mapping[str, Array], example: Example, has_control: bool
    ) -> None:
        super().__init__(has_control)
        # The random generator's state, once a node draws from it, and the number of nodes that have their own stream.
        self.generator: Node | None = None
        self.random_streams = 0
        self._inline_arrays: dict[str, Array] = {}
        self._weight_arrays = weights
        self._pinned = pinned
        self._example = example
        self._weight_nodes: dict[str, Node] = {}
        self._input_dependent: set[Node] = set()
        # For each 16-bit float that an operator gave, the float32 that it was rounded from.
        self._unrounded: dict[Node, Node] = {}
        self._late_dependent: set[Node] = set()
        self._evaluator = ShapeEvaluator(self, self.array, pinned)
        self._size_evaluator = ShapeEvaluator(self, self.array, pinned, self) if has_control else self._evaluator
        self._example_evaluator = ShapeEvaluator(_ExampleSizeOracle(), self.array, example.values or {})
        self._static_evaluator = ShapeEvaluator(_StaticSizeOracle(), self.array, {})

    def add(self, op: Operator, *inputs: Node) -> Node:
        node = super().add(op, *inputs)
        is_pinned = isinstance(op, Input) and op.name in self._pinned
        is_data = isinstance(op, Input | State | Control) and not is_pinned
        if is_data or not self._input_dependent.isdisjoint(node.inputs):
            self._input_dependent.add(node)
        only_moves = isinstance(op, ViewOp | Concat | Gather | Where)
        if only_moves and any(x in self._unrounded for x in inputs):
            self._unrounded[node] = self.add(op, *(self.cast(x, x.dtype.arithmetic) for x in inputs))
        late = self._late_dependent
        if isinstance(op, Control) or (late and (node.late_symbols or not late.isdisjoint(node.inputs))):
            late.add(node)
        return node

    def cast(self, x: Node, dtype: DType) -> Node:
        """Convert `x` to `dtype`. A float32 that is narrowed to 16 bits and widened again comes back unrounded.

        So a 16-bit model computes in float32 between its nodes, as it does in ONNX Runtime.
        """
        if dtype is DType.F32 and x in self._unrounded:
            return self._unrounded[x]
        result = self.rounded(x, dtype)
        if x.dtype is DType.F32 and dtype.is_half:
            self._unrounded[result] = x
        return result

    def rounded(self, x: Node, dtype: DType) -> Node:
        """Convert `x` to `dtype` where the model asks for that, so that whatever reads the result sees the rounding."""
        if x.dtype is dtype:
            return x
        x = as_bytes(self, self._unrounded.get(x, x))
        return as_sub_byte(self, x, dtype) if dtype.is_sub_byte else super().cast(x, dtype)

    def is_unrounded(self, x: Node) -> bool:
        """Tell whether the 16-bit float `x` is an operator's result, which is still known in float32."""
        return x in self._unrounded

    def apply(self, op: Elementwise, *operands: Node | float) -> Node:
        """Apply `op` with broadcasting, and refuse operands of different types, since ONNX promotes none."""
        values = operands[1:] if isinstance(op, Where) else operands
        dtypes = dict.fromkeys(x.dtype for x in values if isinstance(x, Node))
        if len(dtypes) > 1 and not isinstance(op, Quantize | Dequantize):
            raise TypeError(f"it mixes {' and '.join(map(str, dtypes))}")
        return super().apply(op, *operands)

    def depends_on_input(self, x: Node) -> bool:
        """Tell whether `x` depends on the elements of an input, and not just on weights and sizes."""
        return x in self._input_dependent

    def depends_on_late_size(self, x: Node) -> bool:
        return x in self._late_dependent

    def array(self, name: str) -> Array:
        """Look up the elements of the `Weight` node called `name`."""
        return self._inline_arrays[name] if name in self._inline_arrays else self._weight_arrays[name]

    def constant(self, constant: OnnxConstant) -> Node:
        """Build the node for a constant: a literal if it is simple enough, and otherwise a weight."""
        name = constant.name
        array = constant.array
        if array is not None:
            if literal := self._literal(array, constant.type):
                return literal
            name = name or "constant." + hashlib.sha256(f"{constant.type}".encode() + array.tobytes()).hexdigest()[:12]
            self._inline_arrays[name] = array
        elif constant.type.dtype.is_sub_byte and name not in self._weight_nodes:
            self._weight_nodes[name] = packed_weight(self, name, constant.type)
        if name not in self._weight_nodes:
            self._weight_nodes[name] = self.add(Weight(name, constant.type))
        return self._weight_nodes[name]

    def _literal(self, array: Array, tensor_type: TensorType) -> Node | None:
        """Build a node that writes `array` into the code, or return None if it should be a weight.

        Most floats are weights, so that layers that differ only in a scale share their kernels.
        """
        dtype = tensor_type.dtype
        if array.size == 0 or (array.size == 1 and (dtype.size > 1 or dtype is DType.BOOL)):
            value = array.item() if array.size else 0
            if not dtype.is_float or abs(value) in (0, 1, math.inf):
                return self.full(tensor_type.shape, value, dtype)
        elif dtype is DType.I64 and array.size <= MAX_LITERALS:
            return self.reshape(self.size_vector(array.reshape(-1).tolist()), tensor_type.shape)
        return None

    def constant_from(self, values: Any, dtype: DType) -> Node:
        """Build a constant from a Python number or a list of them."""
        array = np.array(values, dtype.numpy)
        return self.constant(OnnxConstant("", TensorType(array.shape, dtype), array))

    def size_vector(self, sizes: Sequence[Size]) -> Node:
        """Build an int64 vector of sizes, which may be symbolic."""
        pieces = [self.reshape(self.scalar(size, DType.I64), (1,)) for size in sizes]
        return self.concat(pieces, 0) if pieces else self.full((0,), 0, DType.I64)

    def varies(self, size: Size) -> bool:
        """Tell whether the code must serve every value of `size`, since no guard on it would hold in all iterations.

        That costs speed, so a loop is first built with guards, and in this way only once one of those has failed.
        """
        return self._is_in_general_loop() and is_late(size)

    def _is_in_general_loop(self) -> bool:
        return bool(self.loops) and self._example.needs_general_loops

    def from_end(self, position: Size, extent: Size) -> Size:
        """Resolve a position, which counts from the end of its axis if it is negative."""
        if self.varies(position):
            return selection.from_end(position, extent)
        return position if self.non_negative(position) else position + extent

    def common_shape(self, *shapes: Shape) -> Shape:
        common = list(super().common_shape(*shapes))
        for axis, sizes in enumerate(zip_longest(*(shape[::-1] for shape in shapes), fillvalue=1), 1):
            others = [*dict.fromkeys(size for size in sizes if size != 1)]
            if len(others) > 1 and any(map(self.varies, others)):
                fixed = [size for size in others if isinstance(size, int)]
                is_filled = minimum(functools.reduce(minimum, others), 1)
                common[-axis] = fixed[0] if fixed else is_filled * functools.reduce(maximum, others)
        return tuple(common)

    def broadcast(self, x: Node, shape: Shape) -> Node:
        if x.rank <= len(shape) and any(map(self.varies, (*x.shape, *shape))):
            x = self.stretch(x, shape, lambda extent: isinstance(extent, Expr))
        return super().broadcast(x, shape)

    def non_negative(self, size: Size) -> bool:
        """Tell whether `size` is at least 0 for the hints, and guard that each call has the same answer."""
        answer = at_least(size, 0) or (typical(size) >= 0 and not at_least(-1, size))
        self.require(size if answer else -1 - size, "its shape arithmetic would take another turn")
        return answer

    def specialize(self, size: Size) -> int:
        """Fix `size` at its hint, with a guard. Raises `NeedsExample` if that hint is only a guess."""
        if not isinstance(size, Expr):
            return size
        if self._example.has_guessed_shapes:
            raise NeedsExample
        # A slice at a guessed position may lie past the end, where a real one seldom does.
        value = max(typical(size), 1) if self.is_guessed(size) else typical(size)
        self.require_equal(size, value)
        return value

    def require_equal(self, size: Size, other: Size) -> None:
        """Guard that two sizes are equal. Raises `ValueError` if their hints already differ."""
        if not self.may_be_equal(size, other):
            raise ValueError(f"the sizes {typical(size)} and {typical(other)} should be equal")
        for difference in (size - other, other - size):
            self.require(difference, f"{size} should be {other}")

    def require_valid(self, size: Size, otherwise: str) -> None:
        """Guard that `size` is at least 0. Raises `ValueError(otherwise)` if the hints already break that."""
        if typical(size) < 0 and not self.is_guessed(size):
            raise ValueError(otherwise)
        self.require(size, otherwise)

    def reshape(self, x: Node, shape: Shape) -> Node:
        count = product(shape)
        if count == x.type.count or not self.may_be_equal(count, x.type.count):
            return super().reshape(x, shape)
        self.require_equal(count, x.type.count)
        return self.view(x, shape, reshaped(identity(shape), shape, x.shape))

    def read_size(self, x: Node, bound: Size | None = None) -> Size:
        return self._read(x, bound, None)

    def read_element(self, x: Node, position: tuple[int, ...]) -> Size:
        """Give one element of `x` as a late size. Unless it has been seen to be negative, a guard says it is not."""
        element = self.cast(self.view(x, (), position), DType.I64)
        if self._is_in_general_loop() and self.next_name() not in self._example.late_sizes:
            return self.late_symbol(element, hint=self._value_in_example(element), low=-MAX_TAPE_VALUE).expr
        size = self._read(element, None, self._value_in_example(element))
        if isinstance(size, Expr) and typical(size) > 0:
            self.check(size, "a value that decides a shape is negative")
        return size

    def assume(self, condition: Node, likely: bool) -> bool:
        """Give the value that a bool has in the example, or else `likely`, with a guard that each call has it too."""
        x = self.cast(condition, DType.I64)
        known = self._example.loop_sizes.get(self.next_name(), self._value_in_example(x))
        return self.non_negative(self._read(x, 1, int(likely) if known is None else known) - 1)

    def _read(self, x: Node, bound: Size | None, hint: int | None) -> Size:
        """Read a late size, whose hint is what an earlier attempt at the example's call found, or else `hint`.

        A value of 0 or -1 is made a constant, with a guard, since those have meanings of their own in shapes.
        """
        hint = self._example.late_sizes.get(self.next_name(), hint)
        symbol = self.late_symbol(x, bound, hint, low=-MAX_TAPE_VALUE if hint is not None and hint < 1 else 0)
        if symbol.hint not in (0, -1):
            return symbol.expr
        for difference in (symbol.expr - symbol.hint, symbol.hint - symbol.expr):
            self.require(difference, f"{symbol} should be {symbol.hint}")
        return symbol.hint

    def _value_in_example(self, x: Node) -> int | None:
        """Compute the integer `x` for the example, if that takes only small tensors and no guess."""
        if self.depends_on_late_size(x):
            return None
        try:
            (value,) = self._example_evaluator.sizes(x)
        except (NeedsValue, Unsupported):
            return None
        return max(-MAX_TAPE_VALUE, min(typical(value), MAX_TAPE_VALUE))

    def remove(self, nodes: Collection[Node]) -> None:
        super().remove(nodes)
        self.forget_values()

    def forget_values(self) -> None:
        """Evaluate shapes afresh from now on, since the guards that the old values rest on may not apply."""
        self._evaluator.forget()
        self._size_evaluator.forget()

    def sizes(self, x: AttributeOrInput) -> list[Size]:
        """Evaluate `x` as a flat list of sizes, which stay symbolic."""
        return self._size_evaluator.sizes(self.cast(x, DType.I64)) if isinstance(x, Node) else list(x)

    def decide(self, condition: Node) -> bool:
        """Evaluate one bool for the example, with a guard that each call has the same."""
        (value,) = self._evaluator.sizes(self.cast(condition, DType.I64))
        return self.non_negative(value - 1)

    def integers(self, x: AttributeOrInput) -> list[int]:
        """Evaluate `x` as a flat list of integers, specializing any symbolic size."""
        return [*map(int, self._evaluator.numbers(x) if isinstance(x, Node) else map(self.specialize, x))]

    def floats(self, x: Node) -> list[float]:
        """Evaluate `x` as a flat list of floats, specializing any symbolic size."""
        return [*map(float, self._evaluator.numbers(x))]

    def constant_elements(self, x: Node) -> list[float | None]:
        """Evaluate `x` as a flat list of numbers, with None for each that is left for a kernel to compute."""
        return self._size_evaluator.numbers(x)

    def axes(self, x: AttributeOrInput, rank: int) -> list[int]:
        """Evaluate `x` as distinct, non-negative axes of a tensor of `rank`."""
        axes = [axis_in(axis, rank) for axis in self.integers(x)]
        if len(set(axes)) < len(axes):
            raise ValueError(f"the axes {axes} repeat")
        return axes

    def constant_value(self, x: Node) -> float | None:
        """Find the one value that all the elements of `x` have in every call, or None if that is not evident."""
        is_broadcast_scalar = isinstance(x.op, ViewOp) and not axes_in(*x.op.index)
        if self.depends_on_input(x) or (x.type.count != 1 and not is_broadcast_scalar):
            return x.op.value if isinstance(x.op, Full) else None
        try:
            values = self._static_evaluator.evaluate(x.base)
            index = x.op.index if isinstance(x.op, ViewOp) else ()
            value = values.item(*map(_StaticSizeOracle().specialize, index))
        except (NeedsExample, NeedsValue, Unsupported):
            return None
        return None if isinstance(value, Expr | Ratio) else value


def axis_in(axis: int, rank: int) -> int:
    """Check `axis` against `rank`, and resolve it if it is negative."""
    if not -rank <= axis < rank:
        raise ValueError(f"there is no axis {axis} among {rank}")
    return axis % rank
