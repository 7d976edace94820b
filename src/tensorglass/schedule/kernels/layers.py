"""Kernels that each run one whole layer."""

from dataclasses import dataclass
from typing import ClassVar

from tensorglass.ir.bags import EmbeddingBag
from tensorglass.ir.recurrence import AnyCell
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels.access import Access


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
