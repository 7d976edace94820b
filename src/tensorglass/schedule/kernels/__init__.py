"""Target-independent descriptions of fused kernels, which are the schedule's contract with the backends.

A kernel refers to buffers by number, so equal layers give equal kernels. Buffer 0 is the one that it writes.
Its `Axis` fields are its loop variables, each with an extent, and its offsets are expressions in those variables.
Its `kind` starts its symbol, which reports and profiles show.
"""

from tensorglass.schedule.kernels.access import Access, Store
from tensorglass.schedule.kernels.attention import AttentionKernel, PagedAttentionKernel, SpanAttentionKernel
from tensorglass.schedule.kernels.convolutions import (
    ConvolutionKernel,
    DepthwiseKernel,
    FusedDepthwiseKernel,
    IntegerConvolutionKernel,
    IntegerDepthwiseKernel,
    PanelSumsKernel,
    PlanarConvolutionKernel,
    WinogradConvolutionKernel,
    WinogradInputKernel,
    WinogradLineKernel,
    WinogradMatMulKernel,
    WinogradOutputKernel,
)
from tensorglass.schedule.kernels.layers import BagKernel, RecurrenceKernel, SamplingKernel
from tensorglass.schedule.kernels.library import LibraryKernel, StridedTensor
from tensorglass.schedule.kernels.loops import LoopKernel, ScanKernel, TransposedLoads
from tensorglass.schedule.kernels.matmuls import (
    BlockMatMulKernel,
    MatMulKernel,
    PackRowsKernel,
    PairedMatMulKernel,
    PairTermsKernel,
    QuantizeActivationsKernel,
    QuantizeKernel,
    RowBlocks,
    ScaledBlockMatMulKernel,
)
from tensorglass.schedule.kernels.selection import (
    CompactionKernel,
    MergeKernel,
    SearchKernel,
    SortKernel,
    SuppressionKernel,
)

__all__ = [
    "Access",
    "AttentionKernel",
    "BagKernel",
    "BlockMatMulKernel",
    "CompactionKernel",
    "ConvolutionKernel",
    "DepthwiseKernel",
    "FusedDepthwiseKernel",
    "IntegerConvolutionKernel",
    "IntegerDepthwiseKernel",
    "Kernel",
    "LibraryKernel",
    "LoopKernel",
    "MatMulKernel",
    "MergeKernel",
    "PackRowsKernel",
    "PagedAttentionKernel",
    "PairTermsKernel",
    "PairedMatMulKernel",
    "PanelSumsKernel",
    "PlanarConvolutionKernel",
    "QuantizeActivationsKernel",
    "QuantizeKernel",
    "RecurrenceKernel",
    "RowBlocks",
    "SamplingKernel",
    "ScaledBlockMatMulKernel",
    "ScanKernel",
    "SearchKernel",
    "SortKernel",
    "SpanAttentionKernel",
    "Store",
    "StridedTensor",
    "SuppressionKernel",
    "TransposedLoads",
    "WinogradConvolutionKernel",
    "WinogradInputKernel",
    "WinogradLineKernel",
    "WinogradMatMulKernel",
    "WinogradOutputKernel",
]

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
    | FusedDepthwiseKernel
    | WinogradInputKernel
    | WinogradMatMulKernel
    | PagedAttentionKernel
    | QuantizeKernel
    | QuantizeActivationsKernel
    | PanelSumsKernel
    | PackRowsKernel
    | PairTermsKernel
    | LibraryKernel
)
