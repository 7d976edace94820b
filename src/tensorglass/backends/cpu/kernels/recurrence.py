"""Recurrent layers. A task takes a few sequences through all their steps, so threads never wait for each other."""

from dataclasses import replace

from tensorglass.backends.cpu.builder import Pointer, Value
from tensorglass.backends.cpu.kernels.elements import CpuMath
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.microkernels import TileProduct, row_addresses
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import RecurrenceKernel


def emit_recurrence(frame: KernelFrame, kernel: RecurrenceKernel) -> CpuWorkload:
    b, cell, batch = frame.b, kernel.cell, kernel.row.extent
    tile = b.target.isa.tile_of_width(kernel.panel_width)
    tile = replace(tile, rows=max(1, min(tile.rows, typical(batch))))
    padded = ceil_divide(cell.gates * kernel.features, tile.width) * tile.width
    sums, products = frame.book("sums", tile.rows * tile.width), frame.book("gates", tile.rows * padded)
    features, first = frame.size(kernel.features), frame.task * tile.rows
    end = b.minimum(first + tile.rows, frame.size(batch))

    def states_after(time: Value, row: Value) -> Pointer:
        stored = frame.buffers[0] + (time * frame.size(batch) + row) * (cell.states * features)
        initial = frame.at(kernel.initial, {kernel.row: row})
        return b.pointer(b.where(time < 0, initial.address, stored.address), DType.F32)

    with b.loop(frame.size(kernel.time.extent)) as time:
        rows = row_addresses(b, tile.rows, first, end, lambda row: states_after(time - 1, row))
        with b.loop(frame.size(padded), step=tile.width) as column:
            panel = frame.at(kernel.weights, {}) + column * features
            b.call(TileProduct(tile, strided=False), rows, 1, panel, features, sums, 0, 0, 0)
            with b.loop(end - first) as r:
                for lane in range(0, tile.width, b.lanes):
                    products.store(r * frame.size(padded) + column + lane, sums.load(r * tile.width + lane))
        with b.loop(end, first) as row:
            inputs, bias = (frame.at(x, {kernel.time: time, kernel.row: row}) for x in (kernel.inputs, kernel.bias))
            hidden, before = products + (row - first) * frame.size(padded), states_after(time - 1, row)
            for at, mask in b.vectors(features):
                places = [at + n * features for n in range(cell.gates)]
                x = [inputs.load(place, mask) for place in places]
                h = [hidden.load(place, mask) + bias.load(place, mask) for place in places]
                states = cell.step(CpuMath(frame), x, h, [before.load(place, mask) for place in places[: cell.states]])
                for place, state in zip(places, states, strict=False):
                    states_after(time, row).store(place, state, mask)
    work = kernel.time.extent * batch * kernel.features * padded
    return CpuWorkload(ceil_divide(batch, tile.rows), work)
