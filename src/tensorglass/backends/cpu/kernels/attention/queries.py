"""A task's queries: their tiles in scratch space, from the transpose of Q to that of the finished output."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import KernelFrame
from tensorglass.backends.cpu.kernels.grain import Split
from tensorglass.backends.cpu.kernels.microkernels import Transpose
from tensorglass.ir.sizes import Axis, Size
from tensorglass.schedule.kernels import AttentionKernel


@dataclass(frozen=True)
class AttentionTask:
    """The part of an attention that one task computes: a range of one head's queries, over its first `keys` keys."""

    origin: dict[Axis, Integer]  # The position along each axis that is constant in the task.
    first_query: Value
    end_query: Value
    keys: Integer
    tiles: Size  # The most tiles of queries in any task.
    # How each head's queries are cut into tasks, unless that differs from one sequence to the next.
    query_blocks: Split | None = None


@dataclass(frozen=True)
class QueryTile:
    """One register tile's width of queries, and its scratch space, in which each lane belongs to one query."""

    index: Value  # Among the task's tiles.
    first_query: Value
    queries: Value
    origin: dict[Axis, Integer]  # The position of its first query's first feature.
    q: Pointer
    output: Pointer  # Not yet divided by the row sum.
    row_max: Pointer
    row_sum: Pointer


class QueryTiles:
    """A task's tiles of `width` queries. Making one books their scratch space, with `spare_rows` after each O."""

    def __init__(
        self, frame: KernelFrame, kernel: AttentionKernel, task: AttentionTask, width: int, spare_rows: int = 0
    ) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.task = task
        self.width = width
        self.vector_offsets = range(0, width, self.b.lanes)
        self.origin = task.origin | {kernel.feature: 0, kernel.value_feature: 0}
        self.features = frame.size(kernel.feature.extent)
        self.value_features = frame.size(kernel.value_feature.extent)

        queries = task.tiles * width
        self.output_rows = kernel.value_feature.extent + spare_rows
        self.q = frame.book("queries", queries * kernel.feature.extent)
        self.output = frame.book("sums", queries * self.output_rows)
        self.row_max = frame.book("peaks", queries)
        self.row_sum = frame.book("totals", queries)

    def each(self) -> Iterator[QueryTile]:
        """Emit the caller's `for` body as a loop over the task's tiles of queries, and yield the current tile."""
        b = self.b
        frame = self.frame
        width = self.width
        stop = 1 if self.task.tiles == 1 else self.task.end_query - self.task.first_query
        with b.loop(stop, step=width) as at:

            def slice_of(scratch: Pointer, rows: Size) -> Pointer:
                return scratch + at * frame.size(rows)

            index = at // width
            first_query = self.task.first_query + at
            yield QueryTile(
                index=index,
                first_query=first_query,
                queries=b.minimum(width, self.task.end_query - first_query),
                origin=self.origin | {self.kernel.query: first_query},
                q=slice_of(self.q, self.kernel.feature.extent),
                output=slice_of(self.output, self.output_rows),
                row_max=slice_of(self.row_max, 1),
                row_sum=slice_of(self.row_sum, 1),
            )

    def initialize(self, tile: QueryTile) -> None:
        """Transpose a tile of Q into scratch space, and reset its row max and row sum."""
        width = self.width
        q = self.frame.at(self.kernel.q, tile.origin)
        q_stride = self.frame.stride(self.kernel.q, self.kernel.query)
        self.b.call(Transpose(), tile.q, width, q, q_stride, tile.queries, self.features, width)
        for at in self.vector_offsets:
            tile.row_max.store(at, -math.inf)
            tile.row_sum.store(at, 0)

    def normalize_and_store(self, tile: QueryTile) -> None:
        """Divide a tile of O by its row sum, and transpose it into the kernel's output."""
        b = self.b
        kernel = self.kernel
        width = self.width
        row_sums = [tile.row_sum.load(at) for at in self.vector_offsets]
        zeroed = [self._gives_zeros(row_sum) for row_sum in row_sums]
        reciprocals = [1 / row_sum for row_sum in row_sums]
        with b.loop(self.value_features) as feature:
            for at, is_zeroed, reciprocal in zip(self.vector_offsets, zeroed, reciprocals, strict=True):
                offset = feature * width + at
                normalized = tile.output.load(feature * width + at) * reciprocal
                tile.output.store(offset, b.where(is_zeroed, 0, normalized))
        out = self.frame.at(kernel.out, tile.origin)
        out_stride = self.frame.stride(kernel.out, kernel.query)
        b.call(Transpose(), out, out_stride, tile.output, width, self.value_features, tile.queries, self.value_features)

    def _gives_zeros(self, row_sum: Value) -> Value:
        """Make the mask of the queries whose softmax is undefined and whose output, by `kernel.undefined`, is zeros.

        `row_sum` is zero for a query that sees no key, and NaN for one that has a NaN among its scores.
        """
        if self.kernel.undefined == "zero":
            return ~(row_sum > 0)
        has_no_keys = self.b.equal(self.frame.size(self.kernel.key.extent), 0)
        return self.b.equal(row_sum, 0) & (has_no_keys | (self.kernel.undefined == "unseen"))
