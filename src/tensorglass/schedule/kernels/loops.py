"""Kernels that evaluate fused terms over rows and columns."""

from dataclasses import dataclass
from typing import ClassVar

from tensorglass.ir.operators import ReductionKind, ScanKind
from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels.access import Store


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
class ScanKernel:
    """An inclusive prefix scan, such as a cumulative sum, of the values of `store` along `column`, for each row."""

    kind: ClassVar[str] = "scan"
    row: Axis
    column: Axis
    store: Store
    combine: ScanKind
    # For a `ColumnScan`, the contiguous axis that lies within the scanned one.
    across: Axis | None = None
