"""The table of lowerings from ATen to our IR, and the graph builder and helpers that they use."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported
from tensorglass.ir.graph import Node
from tensorglass.ir.pointwise import Bitcast
from tensorglass.ir.sizes import Expr, Size
from tensorglass.ir.types import DType, TensorType
from tensorglass.program.formulas import Computed
from tensorglass.runtime.pytorch.tensors import DTYPES, TORCH_DTYPES

Function = TypeVar("Function", bound=Callable[..., Any])

# By overload, such as "aten.add.Tensor". Each takes a `Lowering`, then all the schema's arguments by position.
# It returns a node or a list of them, with None for whatever it leaves to the operator's decomposition.
LOWERINGS: dict[str, Callable[..., Any]] = {}


def registering(table: dict[str, Callable[..., Any]], names: str) -> Callable[[Function], Function]:
    """Return a decorator that adds a function to `table` under each of `names`, which are separated by spaces.

    A name is `namespace::operator.overload`. The namespace is `aten` and the overload `default`, unless they are given.
    """

    def register(function: Function) -> Function:
        for name in names.split():
            namespace, _, overload = name.rpartition("::")
            if "." not in overload:
                overload += ".default"
            table[f"{namespace or 'aten'}.{overload}"] = function
        return function

    return register


def lowers(names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a lowering for the operators in `names`, such as `"neg add.Tensor"`."""
    return registering(LOWERINGS, names)


class Lowering(SizedBuilder):
    """The graph builder that lowerings use, which knows PyTorch's type promotion and the current result types.

    The translator converts what a lowering returns to the result's dtype, and checks its shape.
    """

    # The types that PyTorch says the current operator returns.
    results: list[TensorType]
    # Its positional arguments as PyTorch traced them, for the operators whose eager result depends on strides.
    fakes: Sequence[Any]
    # Whether tracing could not work out a size of the result, which the lowering must then do.
    has_unbacked_result = False

    @property
    def result(self) -> TensorType:
        """The type of the current operator's first result."""
        return self.results[0]

    def tensor(self, x: Any, dtype: DType) -> Node:
        """Convert a node, a size or a number to a node of `dtype`."""
        if isinstance(x, Node):
            return self.cast(x, dtype)
        if isinstance(x, Expr):
            return self.scalar(x, dtype)
        if isinstance(x, Computed):
            value = self.scalar(x.symbol.expr, DType.I64)
            if x.kind is float:  # Its symbol holds the bits of a float64.
                value = self.add(Bitcast(DType.F64), value)
            return self.cast(value, dtype)
        if not isinstance(x, bool | int | float):
            raise Unsupported(f"there are no kernels for a {type(x).__name__}")
        if dtype.is_integer and isinstance(x, float):
            return self.cast(self.full((), x, DType.F64), dtype)
        if dtype.is_integer:
            low, high = map(int, dtype.limits)
            x = (int(x) - low) % (high - low + 1) + low  # Wrap around, as a cast would.
        return self.full((), x, dtype)

    def operand(self, x: Any, dtype: DType | None = None) -> Node:
        """Convert `x` to `dtype`, which is the result's by default, and then widen it to the type for arithmetic."""
        dtype = dtype or self.result.dtype
        return self.cast(self.tensor(x, dtype), dtype.arithmetic)

    def factor(self, x: Any) -> Node:
        """Convert `x` as `operand` does, but without first rounding a scalar to a 16-bit result's type."""
        is_scalar = not isinstance(x, Node) or x.rank == 0
        return self.tensor(x, self.result.dtype.arithmetic) if is_scalar else self.operand(x)


def common_dtype(x: Any, y: Any) -> DType:
    """Return the dtype to which PyTorch promotes two operands, for operators whose result does not show it."""

    def example(value: Any) -> Any:
        if isinstance(value, Node):
            shape = [1] if value.rank else []  # A tensor of rank 0 has a lower priority.
            return torch.empty(shape, dtype=TORCH_DTYPES[value.dtype], device="meta")
        if isinstance(value, Expr):
            return 1
        return value.kind() if isinstance(value, Computed) else value

    return our_dtype(torch.result_type(example(x), example(y)))


def our_dtype(dtype: torch.dtype) -> DType:
    """Convert a PyTorch dtype to ours. Raises `Unsupported` if there are no kernels for it."""
    if dtype not in DTYPES:
        raise Unsupported(f"there are no kernels for {dtype}")
    return DTYPES[dtype]


def axis_of(x: Node, dim: int) -> int:
    """Turn a `dim` that may be negative into an axis of `x`. A scalar counts as having one axis."""
    return dim % max(x.rank, 1)


def per_axis(values: Size | Sequence[Size], axes: int) -> list[Size]:
    """Expand a setting such as a stride to one value for each axis, since PyTorch lets one stand for all."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * axes if len(listed) == 1 else listed
