"""Target-independent descriptions of fused kernels, which are the schedule's contract with the backends.

A kernel refers to buffers by number, so equal layers give equal kernels. Buffer 0 is the one that it writes.
Its `Axis` fields are its loop variables, each with an extent, and its offsets are expressions in those variables.
Its `kind` starts its symbol, which reports and profiles show.
"""

from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.bags import EmbeddingBag
from tensorglass.ir.convolution import Window
from tensorglass.ir.indexing import Shape
from tensorglass.ir.operators import NanPolicy, ReductionKind, ScanKind
from tensorglass.ir.quantization import PackedBlockMatMul
from tensorglass.ir.recurrence import AnyCell
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.sizes import Axis, Size
from tensorglass.ir.spans import SpanQueries
from tensorglass.ir.types import DType
from tensorglass.schedule.terms import Body, Guards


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


@dataclass(frozen=True)
class TransposedLoads:
    """The loads of a loop kernel that are contiguous down its rows, and not along its columns.

    That holds within each matrix of `height` rows. `loads` are their numbers in the kernel's body.
    """

    loads: tuple[int, ...]
    height: Size


@dataclass(frozen=True)
class LoopKernel:
    """Fused pointwise operators, reductions, gathers or a scatter, which perform `store` at each row and column."""

    kind: ClassVar[str] = "loop"
    row: Axis
    column: Axis
    store: Store
    # Whether several iterations may store to one offset, as in a scatter. Then the last wins, or all are combined.
    ordered: bool = False
    # How a stored value is combined with the one that is already there. None overwrites it.
    combine: ReductionKind | None = None
    # The loads that are best read in tiles. A backend is free to ignore this.
    transposed: TransposedLoads | None = None
    # If it is `ordered`, its rows come in runs of this many. Different runs never store to one offset.
    ordered_rows: Size = 1


@dataclass(frozen=True)
class RowBlocks:
    """A grouped matmul's dense table of `count` row blocks, as `ir/grouped.py` describes it."""

    table: Access
    count: Size


@dataclass(frozen=True)
class MatMulKernel:
    """A batched matmul with a fused epilogue. It sums `a * b` along `k`, and then performs `store`."""

    kind: ClassVar[str] = "matmul"
    batch: Axis
    row: Axis  # M
    column: Axis  # N
    k: Axis
    a: Access
    b: Access
    # The columns in each panel of a packed `b`, whose offset is then the start of the first panel. None if unpacked.
    panel_width: int | None
    # The epilogue, which gets the matmul's result from its `Accumulator` term.
    store: Store
    # Which of the target's cache blockings to use. Only tuning chooses another than the first.
    blocking: int = field(default=0, kw_only=True)
    # For a grouped matmul, which has one batch: the rows that each of `b`'s packed matrices multiplies.
    groups: RowBlocks | None = field(default=None, kw_only=True)


@dataclass(frozen=True)
class PairedMatMulKernel(MatMulKernel):
    """A matmul by Winograd's inner product. `a`, `b` and `terms` are the starts of a `PairedMatMul`'s operands."""

    terms: Access


@dataclass(frozen=True)
class PackRowsKernel:
    """A kernel that computes the `PackRows` of `a`, for a weight that has these `panels` and `terms`."""

    kind: ClassVar[str] = "packrows"
    row: Axis
    k: Axis
    a: Access
    terms: Access
    panels: int


@dataclass(frozen=True)
class PairTermsKernel:
    """A kernel that computes the `PairTerms` of the dense panels in buffer 1."""

    kind: ClassVar[str] = "pairterms"
    panels: int
    k: int


@dataclass(frozen=True)
class BlockMatMulKernel(MatMulKernel):
    """A matmul of integer activations `a` by block-quantized weights `b`, in the layout of `ir/blocks.py`."""

    kind: ClassVar[str] = "blockmatmul"
    bits: int  # Per weight.
    # Whether `a` is block-quantized too. If not, it is int16, and the epilogue applies its scales.
    has_block_activations: bool = field(default=False, kw_only=True)


@dataclass(frozen=True)
class QuantizeActivationsKernel:
    """A kernel that quantizes the contiguous float32 rows of `x` into the activations of a `BlockMatMulKernel`."""

    kind: ClassVar[str] = "quantize"
    row: Axis
    column: Axis
    x: Access
    weight_bits: int


@dataclass(frozen=True)
class QuantizeKernel:
    """A kernel that quantizes the packed float32 panels in buffer 1 into the weights of a `BlockMatMulKernel`."""

    kind: ClassVar[str] = "rounding"
    shape: Shape  # [panel, K, panel width]
    bits: int  # Per weight.


@dataclass(frozen=True)
class ConvolutionKernel(MatMulKernel):
    """A convolution as an implicit GEMM, which sums along the filter's `taps` as well as along `k`.

    The batches are the groups, and `column` and `k` are one group's output and input channels. The offset of `a` is
    written in the pixels and the taps, not in the row. `b` is packed.
    """

    kind: ClassVar[str] = "convolution"
    # The output's image axis and then its spatial axes. The rows are these, flattened.
    pixels: tuple[Axis, ...]
    # The position within the filter, along each spatial axis.
    taps: tuple[Axis, ...]
    # These fail where a tap lands on padding, and there `a` counts as zero.
    guards: Guards


@dataclass(frozen=True)
class DepthwiseKernel(ConvolutionKernel):
    """A depthwise convolution. It sums along the taps alone, and each column reads `a` where `k` equals the column."""

    kind: ClassVar[str] = "depthwise"
    # The stride and the dilation along the last spatial axis, which tell where neighbouring windows overlap.
    steps: tuple[Size, Size] = field(default=(1, 1), kw_only=True)


@dataclass(frozen=True)
class PlanarConvolutionKernel(MatMulKernel):
    """A channels-first convolution. Its rows and columns are the result's last two spatial axes.

    `batch` runs over the result's other axes, and `k` over a group's input channels and their taps. The offset of `a`
    is written in `x_axes`. That of `b`, which is not packed, is written in `w_axes`.
    """

    kind: ClassVar[str] = "planarconvolution"
    x_axes: tuple[Axis, ...]  # The input's image, channel and spatial axes.
    w_axes: tuple[Axis, ...]  # The group, the taps, and a group's input and output channels.
    windows: tuple[Window, ...]


@dataclass(frozen=True)
class ScaledBlockMatMulKernel(MatMulKernel):
    """A matmul by weights that came with their own scales for each block, as `op` defines it."""

    kind: ClassVar[str] = "blockmatmul"
    op: PackedBlockMatMul
    # The starts of the panels of scales, and of zero points unless all are the operator's.
    scales: Access
    zeros: Access | None = None


@dataclass(frozen=True)
class IntegerConvolutionKernel(ConvolutionKernel):
    """A convolution or a matmul of 8-bit integers, as `PackedIntegerConvolution` defines it."""

    kind: ClassVar[str] = "integermatmul"
    # The zero point of `a`, which is also what its padding counts as.
    zero: Access
    # The start of the panels' sums.
    per_column: Access


@dataclass(frozen=True)
class IntegerDepthwiseKernel(IntegerConvolutionKernel, DepthwiseKernel):
    """A depthwise convolution of 8-bit integers. `per_column` is the start of the weights' zero points."""

    kind: ClassVar[str] = "integerdepthwise"


@dataclass(frozen=True)
class PanelSumsKernel:
    """A kernel that computes the `PanelSums` of the dense panels in buffer 1."""

    kind: ClassVar[str] = "panelsums"
    shape: Shape  # [panel, K / 4, panel width]


@dataclass(frozen=True)
class WinogradOutputKernel(MatMulKernel):
    """The output transform of a Winograd convolution, followed by a matmul's epilogue.

    It makes its accumulators from `a`, the result of the matmuls in the Winograd domain. `b` is the same buffer.
    """

    kind: ClassVar[str] = "winogradoutput"
    # The convolution's output batch, height and width. The rows are these, flattened.
    results: Shape


@dataclass(frozen=True)
class WinogradLineKernel(MatMulKernel):
    """A 1-D convolution by Winograd's method: both transforms, the matmuls between them and the epilogue.

    `k` runs over the input channels. The offset of `a` is written in `pixel`, not in the row. `b` is packed.
    """

    kind: ClassVar[str] = "winogradline"
    # The input's sequence and its position in that.
    pixel: tuple[Axis, ...]
    window: Window


@dataclass(frozen=True)
class WinogradInputKernel:
    """The input transform of a Winograd convolution, from channels-last images `x` to `[point, patch, channel]`."""

    kind: ClassVar[str] = "winogradinput"
    # The input's image, y and x axes.
    pixel: tuple[Axis, ...]
    channel: Axis
    x: Access
    # The convolution's output batch, height and width.
    results: Shape
    # The zero padding above the input and to its left.
    before: tuple[Size, Size]


@dataclass(frozen=True)
class AttentionKernel:
    """Fused scaled dot-product attention: `out = softmax(scale * q @ k.T + mask) @ v` for each batch and head."""

    kind: ClassVar[str] = "attention"
    batch: Axis
    head: Axis
    query: Axis
    key: Axis
    feature: Axis  # The head dimension of `q` and `k`.
    value_feature: Axis  # The head dimension of `v` and `out`.
    q: Access
    k: Access
    v: Access
    mask: Access | None
    out: Access
    scale: float
    # Whether query `i` sees only the keys up to `i`.
    causal: bool
    # What a query gets when its softmax is not a number, as when all of its keys are masked.
    undefined: NanPolicy


@dataclass(frozen=True)
class SpanAttentionKernel(AttentionKernel):
    """Attention within each sequence of a ragged batch, as `ir/spans.py` describes it.

    `batch` runs over the sequences. `query` and `key` count from a sequence's first token, up to the longest length.
    """

    kind: ClassVar[str] = "spanattention"
    first_token: Axis  # Of the current sequence, among all the batch's tokens.
    firsts: Access
    lasts: Access
    queries: SpanQueries


@dataclass(frozen=True)
class PagedAttentionKernel:
    """Causal attention of a flat batch of tokens over a paged KV cache, in the layout of `ir/paging.py`."""

    kind: ClassVar[str] = "pagedattention"
    token: Axis
    head: Axis
    feature: Axis  # The head dimension of `q` and `keys`.
    value_feature: Axis  # The head dimension of `values` and the result.
    page: Axis  # Over the KV cache's pages.
    kv_head: Axis  # Over the KV heads, each of which serves neighbouring query heads.
    slot: Axis  # Over the tokens within a page.
    entry: Axis  # Over the page table.
    q: Access
    keys: Access
    values: Access
    # Each token's position in its sequence.
    positions: Access
    # For each token, the entry of `table` at which its sequence's pages start.
    starts: Access
    table: Access
    # A scalar that is added to a table entry to give this layer's page number.
    layer: Access
    scale: float = field(kw_only=True)
    # The size of the sliding window, or None if a token attends to all of its sequence so far.
    window: int | None = field(kw_only=True)
    softcap: float | None = field(kw_only=True)
    sinks: Access | None = field(kw_only=True)
    slopes: Access | None = field(kw_only=True)
    # The table of biases by distance, and the axis over a head's entries in it.
    biases: Access | None = field(kw_only=True)
    bias_entry: Axis | None = field(kw_only=True)
    # The result of `PartialAttention`, which the kernel merges, or None if the kernel computes that result.
    partials: Access | None = field(kw_only=True)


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


@dataclass(frozen=True)
class ScanKernel:
    """An inclusive prefix scan, such as a cumulative sum, of the values of `store` along `column`, for each row."""

    kind: ClassVar[str] = "scan"
    row: Axis
    column: Axis
    store: Store
    combine: ScanKind
    # For a `ColumnScan`, the contiguous axis that lies within the scanned one.
    across: Axis | None = None


@dataclass(frozen=True)
class SortKernel:
    """A stable argsort of each contiguous row of integer `keys`, which writes the columns of `count` keys.

    These are the row's least keys, or else those from its `first_rank` on, which is clamped as `Sort` says.
    """

    kind: ClassVar[str] = "sort"
    row: Axis
    column: Axis
    keys: Access
    count: Size
    first_rank: Access | None = None


@dataclass(frozen=True, kw_only=True)
class MergeKernel(SortKernel):
    """One round of a merge sort, which merges each `ways` sorted runs of the columns in `order`."""

    kind: ClassVar[str] = "merge"
    order: Access
    run: int
    ways: int


@dataclass(frozen=True)
class SearchKernel:
    """A binary search for each element of the contiguous `x`, in the contiguous sorted row that goes with it."""

    kind: ClassVar[str] = "search"
    element: Axis
    entry: Axis  # Over a sorted row.
    rows: Access
    x: Access
    after_equals: bool


@dataclass(frozen=True)
class CompactionKernel:
    """A kernel that lists the positions of the first `count` true elements of the contiguous `mask`."""

    kind: ClassVar[str] = "compaction"
    element: Axis
    mask: Access
    count: Size


@dataclass(frozen=True)
class BagKernel:
    """The lookups and reductions of an `EmbeddingBag`. The table's rows are contiguous."""

    kind: ClassVar[str] = "embeddingbag"
    op: EmbeddingBag
    bag: Axis
    row: Axis  # Over the table.
    column: Axis
    entry: Axis  # Over the indices and the weights.
    bound: Axis
    table: Access
    indices: Access
    bounds: Access
    weights: Access | None = None


@dataclass(frozen=True)
class SamplingKernel:
    """Grid sampling, as `op` defines it. No stride of `x` is negative."""

    kind: ClassVar[str] = "sampling"
    image: Axis
    channel: Axis
    sample: Axis
    coordinate: Axis  # Over a sample's coordinates in `grid`.
    space: tuple[Axis, ...]  # The spatial axes of `x`.
    x: Access
    grid: Access
    op: GridSample


@dataclass(frozen=True)
class SuppressionKernel:
    """Non-maximum suppression with the operands of `Suppress`. The scores are contiguous along the boxes."""

    kind: ClassVar[str] = "suppression"
    axes: tuple[Axis, ...]  # The image, the class, the box and the edge.
    edges: Access
    scores: Access
    limits: tuple[Access, ...]


@dataclass(frozen=True)
class RecurrenceKernel:
    """All time steps of an RNN, GRU or LSTM layer, which writes the cell's states after each step.

    Each access gives the start of a contiguous row.
    """

    kind: ClassVar[str] = "recurrence"
    time: Axis
    row: Axis  # Over the batch's sequences.
    cell: AnyCell
    gate_order: tuple[int, ...]  # Where each of the cell's gates is in the operands.
    features: Size  # The hidden size.
    # The input's contribution to each gate, which an earlier matmul has computed.
    inputs: Access
    # The hidden-to-hidden weights, packed in panels of `panel_width` columns.
    weights: Access
    bias: Access
    # The states before the first step.
    initial: Access
    panel_width: int
    # For weights that are bytes, each column's scale and zero point.
    decoding: tuple[Access, ...] = ()


Kernel = (
    LoopKernel
    | MatMulKernel
    | AttentionKernel
    | ScanKernel
    | SortKernel
    | SearchKernel
    | CompactionKernel
    | BagKernel
    | SuppressionKernel
    | SamplingKernel
    | RecurrenceKernel
    | WinogradInputKernel
    | PagedAttentionKernel
    | QuantizeKernel
    | QuantizeActivationsKernel
    | PanelSumsKernel
    | PackRowsKernel
    | PairTermsKernel
    | LibraryKernel
)
