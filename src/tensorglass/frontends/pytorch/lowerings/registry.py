"""The table of lowerings, and what they share."""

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
LOWERINGS: dict[str, Callable[..., Any]] = {}


def registering(table: dict[str, Callable[..., Any]], names: str) -> Callable[[Function], Function]:
    """`names` are separated by spaces. The namespace is `aten` and the overload `default`, unless they are given."""

    def register(function: Function) -> Function:
        for name in names.split():
            namespace, _, rest = name.rpartition("::")
            table[f"{namespace or 'aten'}.{rest if '.' in rest else rest + '.default'}"] = function
        return function

    return register


def lowers(names: str) -> Callable[[Function], Function]:
    return registering(LOWERINGS, names)


class Lowering(SizedBuilder):
    """`results` are the types that PyTorch says the current operator returns.

    The importer converts what a lowering returns to the result's dtype, and checks its shape.
    """

    results: list[TensorType]
    fakes: Sequence[Any]  # Its positional arguments as PyTorch traced them, for where eager depends on their strides.

    @property
    def result(self) -> TensorType:
        return self.results[0]

    def tensor(self, x: Any, dtype: DType) -> Node:
        """A tensor, a size or a number as a node of `dtype`."""
        if isinstance(x, Node):
            return self.cast(x, dtype)
        if isinstance(x, Expr):
            return self.scalar(x, dtype)
        if isinstance(x, Computed):
            word = self.scalar(x.symbol.expr, DType.I64)
            return self.cast(self.add(Bitcast(DType.F64), word) if x.kind is float else word, dtype)
        if not isinstance(x, bool | int | float):
            raise Unsupported(f"there are no kernels for a {type(x).__name__}")
        if dtype.is_integer and isinstance(x, float):
            return self.cast(self.full((), x, DType.F64), dtype)
        if dtype.is_integer:
            low, high = map(int, dtype.limits)
            x = (int(x) - low) % (high - low + 1) + low
        return self.full((), x, dtype)

    def operand(self, x: Any, dtype: DType | None = None) -> Node:
        """Promote to `dtype`, the result's by default, and widen for arithmetic."""
        dtype = dtype or self.result.dtype
        return self.cast(self.tensor(x, dtype), dtype.arithmetic)

    def factor(self, x: Any) -> Node:
        """As `operand`, but a single number is not first rounded to a 16-bit result's type."""
        single = not isinstance(x, Node) or x.rank == 0
        return self.tensor(x, self.result.dtype.arithmetic) if single else self.operand(x)


def common_dtype(x: Any, y: Any) -> DType:
    """PyTorch's type promotion, for operators whose result does not show it."""

    def example(value: Any) -> Any:
        if isinstance(value, Node):
            return torch.empty([1] * min(value.rank, 1), dtype=TORCH_DTYPES[value.dtype], device="meta")
        return 1 if isinstance(value, Expr) else value.kind() if isinstance(value, Computed) else value

    return our_dtype(torch.result_type(example(x), example(y)))


def our_dtype(dtype: torch.dtype) -> DType:
    if dtype not in DTYPES:
        raise Unsupported(f"there are no kernels for {dtype}")
    return DTYPES[dtype]


def axis_of(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)


def per_axis(values: Size | Sequence[Size], axes: int) -> list[Size]:
    """PyTorch lets one value stand for all the axes."""
    listed = list(values) if isinstance(values, Sequence) else [values]
    return listed * axes if len(listed) == 1 else listed
