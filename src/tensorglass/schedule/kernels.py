"""Fused kernels, described for any target. They name buffers by number, so equal layers give equal kernels.

Buffer 0 is the one that a kernel writes. A kernel's `kind` starts its symbol, which reports and profiles show.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import Combine, Undefined
from tensorglass.ir.recurrence import Cell
from tensorglass.ir.sizes import Axis, Size
from tensorglass.ir.types import DType
from tensorglass.schedule.terms import Body, Guards


@dataclass(frozen=True)
class Access:
    """Buffer number `buffer`, at an element offset that is written in the kernel's axes."""

    buffer: int
    offset: Size


@dataclass(frozen=True)
class Store:
    """Term number `value` of `body` goes to `offset` in buffer 0."""

    body: Body
    value: int
    offset: Size

    @property
    def dtype(self) -> DType:
        return self.body[self.value].dtype


@dataclass(frozen=True)
class LoopKernel:
    """Makes the store at each row and column. If `ordered`, offsets may repeat, and the last wins or all combine."""

    kind: ClassVar[str] = "loop"
    row: Axis
    column: Axis
    store: Store
    ordered: bool = False
    combine: Combine | None = None


@dataclass(frozen=True)
class MatMulKernel:
    """Sums `a * b` along `k`, then makes the store, whose body is the epilogue.

    With a `panel_width`, `b` is packed and its offset is the start of the first panel.
    """

    kind: ClassVar[str] = "matmul"
    batch: Axis
    row: Axis
    column: Axis
    k: Axis
    a: Access
    b: Access
    panel_width: int | None
    store: Store
    # Which of the target's ways to cut the product into blocks. Only tuning chooses another than the first.
    blocking: int = field(default=0, kw_only=True)


@dataclass(frozen=True)
class BlockMatMulKernel(MatMulKernel):
    """`a` is int16, and `b` is as `ir/blocks.py` lays it out."""

    kind: ClassVar[str] = "blockmatmul"
    bits: int


@dataclass(frozen=True)
class QuantizeKernel:
    """Makes such a `b` from the dense panels in buffer 1."""

    kind: ClassVar[str] = "rounding"
    shape: Shape
    bits: int


@dataclass(frozen=True)
class ConvolutionKernel(MatMulKernel):
    """A matmul whose batches are groups, whose rows are `pixels` flattened, and which sums along `taps` as well.

    `a` is written in the pixels and the taps, and counts as zero where `guards` fail. `b` is packed.
    """

    kind: ClassVar[str] = "convolution"
    pixels: tuple[Axis, ...]
    taps: tuple[Axis, ...]
    guards: Guards


@dataclass(frozen=True)
class DepthwiseKernel(ConvolutionKernel):
    """Sums along the taps alone: each column reads `a` at the depth that has its own number."""

    kind: ClassVar[str] = "depthwise"


@dataclass(frozen=True)
class WinogradOutputKernel(MatMulKernel):
    """Has a matmul's epilogue, on sums that it makes from the products in `a`. The rows are `results` flattened."""

    kind: ClassVar[str] = "winogradoutput"
    results: Shape


@dataclass(frozen=True)
class WinogradInputKernel:
    kind: ClassVar[str] = "winogradinput"
    pixel: tuple[Axis, ...]
    channel: Axis
    x: Access
    results: Shape
    before: tuple[Size, Size]


@dataclass(frozen=True)
class AttentionKernel:
    kind: ClassVar[str] = "attention"
    batch: Axis
    head: Axis
    query: Axis
    key: Axis
    feature: Axis
    value_feature: Axis
    q: Access
    k: Access
    v: Access
    mask: Access | None
    out: Access
    scale: float
    causal: bool
    undefined: Undefined


@dataclass(frozen=True)
class PagedAttentionKernel:
    """`entry` runs along the page table, and `slot` along a page."""

    kind: ClassVar[str] = "pagedattention"
    token: Axis
    head: Axis
    feature: Axis
    value_feature: Axis
    page: Axis
    cache_head: Axis
    slot: Axis
    entry: Axis
    q: Access
    keys: Access
    values: Access
    positions: Access
    starts: Access
    table: Access
    layer: Access
    scale: float = field(kw_only=True)
    window: int | None = field(kw_only=True)


@dataclass(frozen=True)
class Strided:
    """A tensor within buffer number `buffer`. The offset and the strides count elements."""

    buffer: int
    shape: Shape
    strides: Shape
    offset: Size


@dataclass(frozen=True)
class LibraryKernel:
    """A matmul or a convolution that a vendor's library runs. `tensors` are the result and then the operands.

    A matmul's each have a batch, and a bias may follow. A convolution's have their channels last.
    """

    kind: ClassVar[str] = "library"
    tensors: tuple[Strided, ...]
    settings: tuple[Shape, ...] = ()  # For each spatial axis of a convolution: its padding, stride and dilation.

    @property
    def is_convolution(self) -> bool:
        return bool(self.settings)


@dataclass(frozen=True)
class ScanKernel:
    kind: ClassVar[str] = "scan"
    row: Axis
    column: Axis
    x: Access
    dtype: DType
    combine: Combine


@dataclass(frozen=True)
class SortKernel:
    kind: ClassVar[str] = "sort"
    row: Axis
    column: Axis
    keys: Access
    count: Size


@dataclass(frozen=True)
class RecurrenceKernel:
    """Each access gives the start of a dense row. `weights` are packed."""

    kind: ClassVar[str] = "recurrence"
    time: Axis
    row: Axis
    cell: Cell
    features: Size
    inputs: Access
    weights: Access
    bias: Access
    initial: Access
    panel_width: int


Kernel = (
    LoopKernel
    | MatMulKernel
    | AttentionKernel
    | ScanKernel
    | SortKernel
    | RecurrenceKernel
    | WinogradInputKernel
    | PagedAttentionKernel
    | QuantizeKernel
    | LibraryKernel
)
