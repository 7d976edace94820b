"""What the runtime needs of the framework that runs fallbacks."""

from collections.abc import Sequence
from typing import Any, Protocol

from tensorglass.ir.operators import Collective
from tensorglass.ir.sizes import Symbol
from tensorglass.ir.types import DType
from tensorglass.runtime.tensors import TensorAdapter


class Host(Protocol):
    """The framework that runs what no kernel does: fallbacks and collectives. Today that is always PyTorch."""

    tensors: TensorAdapter

    @property
    def draws_random_numbers(self) -> bool:
        """Whether any of its functions may, so that two calls need not agree."""

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        """Wrap our memory as one of the host's tensors, for the length of one step."""

    def call(
        self, function: int | Collective, operands: list[Any], sizes: dict[Symbol, int], arguments: Sequence[Any]
    ) -> Any:
        """Run a fallback by its number, or a collective. A fallback may also use the call's sizes and `arguments`."""

    def detach(self, result: Any, borrowed: list[Any]) -> Any:
        """Give `result`, with a copy in place of any tensor that shares memory with one of `borrowed`."""
