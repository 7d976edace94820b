"""Matmul kernels, and the kernels that pack or quantize their operands."""

from dataclasses import dataclass, field
from typing import ClassVar

from tensorglass.ir.indexing import Shape
from tensorglass.ir.quantization import PackedBlockMatMul
from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels.access import Access, Store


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
    """A kernel that computes the `PackRows` of `a`, for a weight that has these `panels` and `terms`.

    It reads each group of rows before it writes that, so buffer 0 may start where a dense `a` does.
    """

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
class ScaledBlockMatMulKernel(MatMulKernel):
    """A matmul by weights that came with their own scales for each block, as `op` defines it."""

    kind: ClassVar[str] = "blockmatmul"
    op: PackedBlockMatMul
    # The starts of the panels of scales, and of zero points unless all are the operator's.
    scales: Access
    zeros: Access | None = None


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
