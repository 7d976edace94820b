"""Matrix products. A task multiplies a block of rows by one panel of columns, and ends with the fused epilogue."""

from dataclasses import replace

from tensorglass.ir.sizes import Size, ceil_divide, maximum, minimum, stride_along, typical
from tensorglass.schedule.kernels import MatMulKernel
from tensorglass.schedule.terms import Product
from tensorglass.targets.cpu.builder import Integer, Pointer, Value
from tensorglass.targets.cpu.elements import Elements, Scope
from tensorglass.targets.cpu.frame import Frame, Needs
from tensorglass.targets.cpu.tiles import UNROLL, TileProduct, Transpose, row_addresses

# A task's rows of `a`, its block of `b` and the block being prefetched come to 240 KiB, which any L2 cache holds.
# The rows are a multiple of every tile's, and enough that loading `b` from memory hides behind the arithmetic.
BLOCK_ROWS = 144
BLOCK_DEPTH = 256
CACHE_LINE = 64


def emit_matmul(frame: Frame, kernel: MatMulKernel) -> Needs:
    return _MatMul(frame, kernel).emit()


def _even_blocks(total: Size, most: int, multiple: int) -> tuple[Size, Size]:
    """Cut `total` into a number of blocks and their size, so that the last is not much smaller than the rest."""
    if not isinstance(total, int):
        return ceil_divide(total, most), most
    size = ceil_divide(ceil_divide(total, ceil_divide(total, most)), multiple) * multiple
    return ceil_divide(total, size), size


class _MatMul:
    def __init__(self, frame: Frame, kernel: MatMulKernel) -> None:
        self.frame, self.b, self.kernel = frame, frame.b, kernel
        isa, width = frame.b.target.isa, kernel.panel_width
        self.tile = isa.tile_of_width(width) if width else isa.tile_for(typical(kernel.column.extent))
        self.row_blocks, self.block_rows = _even_blocks(kernel.row.extent, BLOCK_ROWS, self.tile.rows)
        self.depth_blocks, self.block_depth = _even_blocks(kernel.depth.extent, BLOCK_DEPTH, frame.b.lanes)
        self.panels = ceil_divide(kernel.column.extent, self.tile.width)
        self.batch, self.row_block, self.panel = frame.split_task(kernel.batch.extent, self.row_blocks, self.panels)
        self.first_column = self.panel * self.tile.width
        self.end_column = self.b.minimum(self.first_column + self.tile.width, frame.size(kernel.column.extent))

    def emit(self) -> Needs:
        b, frame, kernel, tile = self.b, self.frame, self.kernel, self.tile
        in_one_go = self.depth_blocks == 1
        sums, packed = frame.book(
            (tile.rows if in_one_go else self.block_rows) * tile.width,
            0 if kernel.panel_width else minimum(self.block_depth, kernel.depth.extent) * tile.width,
        )
        first_row = self.row_block * frame.size(self.block_rows)
        end_row = b.minimum(first_row + frame.size(self.block_rows), frame.size(kernel.row.extent))
        tiles = (end_row - first_row + tile.rows - 1) // tile.rows
        blocks = frame.size(maximum(self.depth_blocks, 1))  # A product over nothing still writes its zeros.
        with b.loop(blocks) as block:
            start = block * frame.size(self.block_depth)
            depth = b.minimum(frame.size(self.block_depth), frame.size(kernel.depth.extent) - start)
            panel = self._panel(start, depth, packed)
            # Packed weights are read once, front to back, so each tile fetches its share of the block that follows.
            share = depth * (tile.width * 4) // tiles
            step = share // b.maximum(depth // UNROLL * self._prefetches(), 1)
            with b.loop(tiles) as number:
                row = first_row + number * tile.rows
                c = sums if in_one_go else sums + number * (tile.rows * tile.width)
                ahead = (panel + depth * tile.width).address + number * share
                self._multiply(row, end_row, start, panel, depth, c, block, ahead, step)
                with b.when(b.equal(block, blocks - 1)):
                    self._epilogue(row, b.minimum(row + tile.rows, end_row), c)
        tasks = kernel.batch.extent * self.row_blocks * self.panels
        # One row costs about as much as four, since the time goes into loading `b`.
        rows = kernel.batch.extent * maximum(kernel.row.extent, 4)
        return Needs(tasks, rows * kernel.column.extent * kernel.depth.extent)

    def _prefetches(self) -> int:
        """Lines to ask for in each turn of the tile's loop, so that a task's tiles cover a block between them."""
        if not self.kernel.panel_width:
            return 0
        rows = self.block_rows if isinstance(self.kernel.row.extent, int) else 2 * self.tile.rows
        return typical(ceil_divide(UNROLL * self.tile.width * 4, CACHE_LINE * (rows // self.tile.rows)))

    def _panel(self, start: Value, depth: Value, scratch: Pointer) -> Pointer:
        """`b[start : start + depth]` for this task's columns, dense."""
        b, frame, kernel, width = self.b, self.frame, self.kernel, self.tile.width
        if kernel.panel_width:
            return frame.at(kernel.b, {}) + (self.panel * frame.size(kernel.depth.extent) + start) * width
        source = frame.at(kernel.b, {kernel.batch: self.batch, kernel.depth: start, kernel.column: self.first_column})
        columns = self.end_column - self.first_column
        if kernel.column.extent == 1 or stride_along(kernel.b.offset, kernel.column) == 1:
            masks = {at: b.first_lanes(columns - at) for at in range(0, width, b.lanes)}
            with b.loop(depth) as k:
                for at, mask in masks.items():
                    scratch.store(k * width + at, source.load(k * frame.stride(kernel.b, kernel.depth) + at, mask))
        else:
            b.call(Transpose(), scratch, width, source, frame.stride(kernel.b, kernel.column), columns, depth, width)
        return scratch

    def _multiply(self, row: Value, end_row: Value, start: Value, *arguments: Integer | Pointer) -> None:
        """Call the shortest tile that covers the rows left."""
        b, frame, kernel, full = self.b, self.frame, self.kernel, self.tile.rows

        def address(at: Value) -> Pointer:
            return frame.at(kernel.a, {kernel.batch: self.batch, kernel.row: at, kernel.depth: start})

        rows = kernel.row.extent
        heights = {min(rows, full), rows % full or full} if isinstance(rows, int) else {1, full // 2, full}
        addresses = row_addresses(b, max(heights), row, end_row, address)
        step = frame.stride(kernel.a, kernel.depth)
        strided = stride_along(kernel.a.offset, kernel.depth) != 1
        left, shorter = b.minimum(end_row - row, full), 0
        for height in sorted(heights):
            with b.when((left > shorter) & (left <= height)):
                product = TileProduct(replace(self.tile, rows=height), strided, self._prefetches())
                b.call(product, addresses, step, *arguments)
            shorter = height

    def _epilogue(self, first_row: Value, end_row: Value, sums: Pointer) -> None:
        """Runs as a loop over the tile, still in L1: written out for each register, it would take long to compile."""
        b, kernel = self.b, self.kernel
        elements = Elements(self.frame, kernel.store)
        product = next(n for n, term in enumerate(kernel.store.body) if isinstance(term, Product))
        with b.loop(end_row, first_row) as row:
            scope = Scope({kernel.batch: self.batch, kernel.row: row})
            elements.hoist(elements.roots, scope, kernel.column)
            ragged = kernel.column.extent % b.lanes != 0
            for column, mask in b.vectors(self.end_column, self.first_column, ragged):
                inner = elements.enter(scope, kernel.column, column, vector=True, mask=mask)
                inner.values[product] = sums.load((row - first_row) * self.tile.width + column - self.first_column)
                elements.write(inner)
