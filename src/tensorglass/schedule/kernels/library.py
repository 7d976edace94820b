"""Steps that a vendor's library runs."""

from dataclasses import dataclass
from typing import ClassVar

from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size


@dataclass(frozen=True)
class StridedTensor:
    """A strided tensor within buffer number `buffer`. The offset and the strides count elements."""

    buffer: int
    shape: Shape
    strides: Shape
    offset: Size


@dataclass(frozen=True)
class LibraryKernel:
    """A matmul or a convolution that a vendor's library runs."""

    kind: ClassVar[str] = "library"
    # The result and then the operands. A matmul's have a batch axis, and a bias may follow them.
    # A convolution's have their channels last.
    tensors: tuple[StridedTensor, ...]
    # For each spatial axis of a convolution: its padding, stride and dilation. A matmul has none.
    settings: tuple[Shape, ...] = ()

    @property
    def is_convolution(self) -> bool:
        return bool(self.settings)
