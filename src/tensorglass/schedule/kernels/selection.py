"""Kernels that order, search or select elements."""

from dataclasses import dataclass
from typing import ClassVar

from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels.access import Access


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
class SuppressionKernel:
    """Non-maximum suppression with the operands of `Suppress`. The scores are contiguous along the boxes."""

    kind: ClassVar[str] = "suppression"
    axes: tuple[Axis, ...]  # The image, the class, the box and the edge.
    edges: Access
    scores: Access
    limits: tuple[Access, ...]
