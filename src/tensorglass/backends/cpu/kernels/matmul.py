"""Matrix products. A task multiplies a block of rows by one panel of columns, and ends with the fused epilogue."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.isa import CACHE_LINE, Tile
from tensorglass.backends.cpu.kernels.epilogue import emit_tile_epilogue, prefetch_for_epilogue, product_term
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.microkernels import UNROLL, TileProduct, Transpose, row_addresses
from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, product, stride_along, typical
from tensorglass.schedule.kernels import MatMulKernel

# A task's rows of `a`, its block of `b` and the block being prefetched come to 240 KiB, which any L2 cache holds.
# The rows are a multiple of every tile's, and enough that loading `b` from memory hides behind the arithmetic.
# Each is a number of rows, and of words along the sum. The others are what tuning tries.
BLOCKINGS = ((144, 256), (48, 256), (288, 256), (96, 512), (48, 1024), (240, 128))
# Panels are not joined into fewer tasks than this, so that a large team has work for all.
MIN_TASKS = 24
# To reach that, rows are cut finer too, but not below this many, which still hide the loading of `b`.
MIN_BLOCK_ROWS = 24


def emit_matmul(frame: KernelFrame, kernel: MatMulKernel) -> CpuWorkload:
    return BlockedGemm(frame, kernel).emit()


def even_blocks(total: Size, most: int, multiple: int) -> tuple[Size, Size]:
    """Cut `total` into a number of blocks and their size, so that the last is not much smaller than the rest."""
    if not isinstance(total, int):
        return ceil_divide(total, most), most
    size = ceil_divide(ceil_divide(total, ceil_divide(total, most)), multiple) * multiple
    return ceil_divide(total, size), size


class BlockedGemm:
    """The sum of `length` terms is made in `blocks` parts. A subclass may change what they are, and how `a` is read."""

    def __init__(self, frame: KernelFrame, kernel: MatMulKernel, granule: int = 0) -> None:
        """A part is a multiple of `granule` terms. Weights that need one are small, so their parts are longer."""
        self.frame, self.b, self.kernel = frame, frame.b, kernel
        isa, width = frame.b.target.isa, kernel.panel_width
        self.tile = isa.tile_of_width(width) if width else isa.tile_for(typical(kernel.column.extent))
        self.types = frame.buffers[kernel.a.buffer].dtype, frame.buffers[kernel.b.buffer].dtype
        self.several = 4 // self.types[0].size
        most_rows, words = BLOCKINGS[kernel.blocking]
        words *= 2 if granule else 1
        self.most_depth = words * self.several
        if isinstance(rows := kernel.row.extent, int) and 0 < rows <= most_rows:
            # A last tile of a row or two waits on its own sums, so 49 rows are better as seven tiles of seven.
            self.tile = replace(self.tile, rows=typical(even_blocks(rows, self.tile.rows, 1)[1]))
        self.length, self.panels = kernel.k.extent, ceil_divide(kernel.column.extent, self.tile.width)
        most_rows = self._rows_per_task(most_rows)
        self.row_blocks, self.block_rows = even_blocks(kernel.row.extent, most_rows, self.tile.rows)
        self.blocks, self.block_depth = even_blocks(kernel.k.extent, self.most_depth, granule or frame.b.lanes)
        self.groups, self.group_panels = even_blocks(self.panels, self._panels_per_task(words), 1)
        self.batch, row_block, self.group = frame.split_task(kernel.batch.extent, self.row_blocks, self.groups)
        self.first_row = row_block * frame.size(self.block_rows)
        self.end_row = self.b.minimum(self.first_row + frame.size(self.block_rows), frame.size(kernel.row.extent))

    def _rows_per_task(self, most: int) -> int:
        """With few tasks, the others wait long for the thread that has the last."""
        rows, others = self.kernel.row.extent, self.kernel.batch.extent * self.panels
        if not isinstance(rows, int) or not isinstance(others, int) or not rows:
            return most
        blocks = math.ceil(rows / most)
        while blocks * others < MIN_TASKS and rows // (2 * blocks) >= MIN_BLOCK_ROWS:
            blocks *= 2
        return math.ceil(rows / blocks)

    def _panels_per_task(self, words: int) -> int:
        """A short sum is mostly its stores, which want whole rows. The panels together are no more than one block."""
        kernel = self.kernel
        if not kernel.panel_width or not isinstance(self.panels, int):
            return 1
        length = typical(kernel.k.extent * product(tap.extent for tap in getattr(kernel, "taps", ())))
        others = typical(kernel.batch.extent * self.row_blocks)
        return (
            max(1, min(2 * words * self.several // max(length, 1), self.panels * others // MIN_TASKS))
            if length <= words * self.several
            else 1
        )

    def emit(self) -> CpuWorkload:
        b, frame, kernel, tile = self.b, self.frame, self.kernel, self.tile
        in_one_go, dtype = self.blocks == 1, kernel.store.body[product_term(kernel)].dtype
        with frame.part("product"):
            sums = frame.book("sums", (self.heights()[-1] if in_one_go else self.block_rows) * tile.width, dtype)
        tiles = (self.end_row - self.first_row + tile.rows - 1) // tile.rows
        blocks = frame.size(maximum(self.blocks, 1))  # A product over nothing still writes its zeros.
        with b.loop(blocks) as block:
            start, depth = self.block_span(block)
            first = self.group * frame.size(self.group_panels)
            end, panels = (
                b.minimum(first + frame.size(self.group_panels), frame.size(self.panels)),
                self._panel(first, start, depth),
            )
            # Packed weights are read once, front to back, so each tile fetches its share of the block that follows.
            span = self.elements_of(depth)
            share = span * self.types[1].size // tiles
            step = share // b.maximum(self.turns(depth) * self.prefetches(), 1)
            with b.loop(tiles) as number:
                row = self.first_row + number * tile.rows
                c, a = sums if in_one_go else sums + number * (tile.rows * tile.width), self.rows_at(row, block)
                with b.loop(1 if self.group_panels == 1 else end - first) as n:
                    panel, column = panels + n * span, (first + n) * tile.width
                    ahead = (panel + span * frame.size(self.group_panels)).address + number * share
                    rows, is_last = (row, b.minimum(row + tile.rows, self.end_row)), b.equal(block, blocks - 1)
                    with b.when(is_last):
                        prefetch_for_epilogue(frame, kernel, self.batch, rows, column, tile.width)
                    self.multiply(row, block, a, panel, c, block, ahead, step)
                    with b.when(is_last):
                        emit_tile_epilogue(frame, kernel, self.batch, rows, column, c, tile.width)
        tasks = kernel.batch.extent * self.row_blocks * self.groups
        # One row costs about as much as four, since the time goes into loading `b`.
        work = kernel.batch.extent * maximum(kernel.row.extent, 4) * kernel.column.extent * self.length
        return CpuWorkload(tasks, work)

    def block_span(self, block: Value) -> tuple[Value, Value]:
        """The first of a block's terms, and how many it has."""
        size = self.frame.size(self.block_depth)
        return block * size, self.b.minimum(size, self.frame.size(self.kernel.k.extent) - block * size)

    def elements_of(self, depth: Value) -> Value:
        """What so many terms take in a panel of `b`."""
        return depth * self.tile.width

    def turns(self, depth: Value) -> Value:
        return depth // (UNROLL * self.several)

    def prefetches(self) -> int:
        """Lines to ask for in each turn of the tile's loop, so that a task's tiles cover a block between them."""
        if not self.kernel.panel_width:
            return 0
        rows = self.block_rows if isinstance(self.kernel.row.extent, int) else self.tile.rows
        return typical(
            ceil_divide(
                UNROLL * self.tile.width * self.several * self.types[1].size, CACHE_LINE * (rows // self.tile.rows)
            )
        )

    def _panel(self, panel: Value, start: Value, depth: Value) -> Pointer:
        """`b[start : start + depth]` for that panel's columns, dense."""
        b, frame, kernel, width = self.b, self.frame, self.kernel, self.tile.width
        if kernel.panel_width:
            number = self.batch * frame.size(self.panels) + panel
            return frame.at(kernel.b, {}) + self.elements_of(number * frame.size(self.length) + start)
        scratch = frame.book("panel", minimum(self.block_depth, kernel.k.extent) * width)
        source = frame.at(kernel.b, {kernel.batch: self.batch, kernel.k: start, kernel.column: panel * width})
        columns = b.minimum(width, frame.size(kernel.column.extent) - panel * width)
        if kernel.column.extent == 1 or stride_along(kernel.b.offset, kernel.column) == 1:
            masks = {at: b.first_lanes(columns - at) for at in range(0, width, b.lanes)}
            with b.loop(depth) as k:
                for at, mask in masks.items():
                    scratch.store(k * width + at, source.load(k * frame.stride(kernel.b, kernel.k) + at, mask))
        else:
            b.call(Transpose(), scratch, width, source, frame.stride(kernel.b, kernel.column), columns, depth, width)
        return scratch

    def heights(self) -> list[int]:
        """The heights of tile that the last rows may call for."""
        rows, full = self.kernel.row.extent, self.tile.rows
        return sorted({min(rows, full), rows % full or full} if isinstance(rows, int) else {1, full // 2, full})

    def tiles_for(self, row: Value) -> Iterator[Tile]:
        """Emit the caller's code for each height, so that it runs for the shortest tile that covers the rest."""
        left = self.b.minimum(self.end_row - row, self.tile.rows)
        for shorter, height in itertools.pairwise([0, *self.heights()]):
            with self.b.when((left > shorter) & (left <= height)):
                yield replace(self.tile, rows=height)

    def rows_at(self, row: Value, block: Value) -> Pointer:
        """The list of the addresses of a tile's rows of `a`."""
        kernel, (start, _) = self.kernel, self.block_span(block)

        def address(at: Value) -> Pointer:
            return self.frame.at(kernel.a, {kernel.batch: self.batch, kernel.row: at, kernel.k: start})

        return row_addresses(self.b, self.heights()[-1], row, self.end_row, address)

    def multiply(self, row: Value, block: Value, addresses: Pointer, panel: Pointer, *rest: Integer | Pointer) -> None:
        """`rest` are the arguments of `TileProduct` that follow the depth."""
        b, frame, kernel, (_, depth) = self.b, self.frame, self.kernel, self.block_span(block)
        step = frame.stride(kernel.a, kernel.k)
        strided = kernel.k.extent != 1 and stride_along(kernel.a.offset, kernel.k) != 1
        for tile in self.tiles_for(row):
            b.call(
                TileProduct(tile, strided, self.prefetches(), types=self.types), addresses, step, panel, depth, *rest
            )
