"""What the runtime needs of the framework that runs fallbacks."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensorglass.ir.operators import Collective
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.runtime.tensors import TensorAdapter


class Host(Protocol):
    """The framework that runs what no kernel does. The frontend provides it."""

    tensors: TensorAdapter

    @property
    def draws_random_numbers(self) -> bool:
        """Whether any of its functions may, so that two calls need not agree."""

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """A tensor over our memory, for the length of one step."""

    def call(
        self, function: int | Collective, operands: list[Any], sizes: dict[Symbol, int], arguments: Sequence[Any]
    ) -> Any: ...

    def detach(self, result: Any, borrowed: list[Any]) -> Any:
        """`result`, with a copy in place of any tensor that shares memory with one of `borrowed`."""
