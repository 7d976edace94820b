"""How a kernel finds its operands and stores its results."""

from dataclasses import dataclass

from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.schedule.terms import Body


@dataclass(frozen=True)
class Access:
    """The location of an operand's element: buffer number `buffer`, at an element offset in the kernel's axes."""

    buffer: int
    offset: Size


@dataclass(frozen=True)
class Store:
    """The computation of one output element: evaluate `body`, and write its term number `value` to buffer 0."""

    body: Body
    value: int
    # In elements, as an expression in the kernel's axes and the body's lookups.
    offset: Size

    @property
    def dtype(self) -> DType:
        return self.body[self.value].dtype
