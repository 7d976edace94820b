"""The time loop of a recurrent layer, such as an LSTM or a GRU. An earlier matmul has projected all the inputs.

A task takes one register tile of sequences through all their time steps, so threads never wait for each other:

    for each time step:
        multiply the previous hidden states by the packed recurrent weights, with the GEMM microkernel
        for each sequence, apply the cell's pointwise formula to the gates and store the new states
"""

import operator
from dataclasses import replace

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.microkernels import GemmMicrokernel, row_table
from tensorglass.backends.cpu.kernels.pointwise import CpuMath
from tensorglass.ir.recurrence import ResetFirstGru
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import RecurrenceKernel


def emit_recurrence(frame: KernelFrame, kernel: RecurrenceKernel) -> CpuWorkload:
    return _CpuRecurrenceEmitter(frame, kernel).emit()


class _CpuRecurrenceEmitter:
    """The emitter of a recurrent layer's kernel. A row is one sequence of the batch."""

    def __init__(self, frame: KernelFrame, kernel: RecurrenceKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        tile = self.b.target.isa.tile_of_width(kernel.panel_width)
        self.tile = replace(tile, rows=max(1, min(tile.rows, typical(kernel.row.extent))))
        # The columns of all the gates, padded to whole panels.
        self.gate_columns = ceil_divide(kernel.cell.gates * kernel.features, tile.width) * tile.width
        self.accumulators = frame.book("sums", self.tile.rows * tile.width)
        self.hidden_gates = frame.book("gates", self.tile.rows * self.gate_columns)
        self.features = frame.size(kernel.features)
        self.first_row, self.end_row = frame.block_range(frame.task, self.tile.rows, kernel.row.extent)

    def emit(self) -> CpuWorkload:
        kernel = self.kernel
        with self.b.loop(self.frame.size(kernel.time.extent)) as time:
            self._project_hidden_states(time)
            with self.b.loop(self.end_row, start=self.first_row) as row:
                self._apply_cell(time, row)
        work = kernel.time.extent * kernel.row.extent * kernel.features * self.gate_columns
        return CpuWorkload(ceil_divide(kernel.row.extent, self.tile.rows), work)

    def _states_after(self, time: Value, row: Value) -> Pointer:
        """Return the address of a sequence's states after step `time`: in the output, or the initial ones for -1."""
        frame = self.frame
        kernel = self.kernel
        stored = frame.buffers[0] + (time * frame.size(kernel.row.extent) + row) * (kernel.cell.states * self.features)
        initial = frame.at(kernel.initial, {kernel.row: row})
        return self.b.pointer(self.b.where(time < 0, initial.address, stored.address), DType.F32)

    def _needed_columns(self, time: Value) -> tuple[Integer, Integer]:
        """Give the range of the gates' columns, from the start of a panel, whose values step `time` uses."""
        size = self.frame.size
        if not isinstance(self.kernel.cell, ResetFirstGru):
            return 0, size(self.gate_columns)
        candidate = 2 * self.kernel.features
        is_second = time & 1
        first_column = is_second * size(candidate - candidate % self.tile.width)
        return first_column, size(candidate) + is_second * size(self.kernel.features)

    def _project_hidden_states(self, time: Value) -> None:
        """Multiply the hidden states from before step `time` by the recurrent weights, into `hidden_gates`."""
        b = self.b
        frame = self.frame
        tile = self.tile
        a_rows = row_table(b, tile.rows, self.first_row, self.end_row, lambda row: self._states_after(time - 1, row))
        if self.kernel.decoding:
            state_sums = b.stack_array(DType.F32, tile.rows)
            self._sum_hidden_states(time, state_sums)
        first_column, end_column = self._needed_columns(time)
        with b.loop(end_column, start=first_column, step=tile.width) as column:
            panel = frame.at(self.kernel.weights, {}) + column * self.features
            microkernel = GemmMicrokernel(tile, strided=False, types=(DType.F32, panel.dtype))
            b.call(microkernel, a_rows, 1, panel, self.features, self.accumulators, 0, 0, 0)
            with b.loop(self.end_row - self.first_row) as r:
                for at in range(0, tile.width, b.lanes):
                    offset = r * frame.size(self.gate_columns) + column + at
                    sums = self.accumulators.load(r * tile.width + at)
                    if self.kernel.decoding:
                        scale, zero = (frame.at(x, {}).load(column + at) for x in self.kernel.decoding)
                        sums = (sums - zero * state_sums[r]) * scale
                    self.hidden_gates.store(offset, sums)

    def _sum_hidden_states(self, time: Value, sums: Pointer) -> None:
        """Sum each sequence's hidden state from before step `time`. A weight's zero point adds a multiple of that."""
        b = self.b
        with b.loop(self.end_row, start=self.first_row) as row:
            total = b.variable(b.constant(0, DType.F32, b.lanes))
            for at, mask in b.vectors(self.features):
                total.value += self._states_after(time - 1, row).load(at, mask)
            sums[row - self.first_row] = b.reduce_lanes(total.value, operator.add)

    def _apply_cell(self, time: Value, row: Value) -> None:
        """Compute and store one sequence's states after step `time`, from its gates and its previous states."""
        frame = self.frame
        kernel = self.kernel
        cell = kernel.cell
        positions = {kernel.time: time, kernel.row: row}
        input_gates = frame.at(kernel.inputs, positions)
        bias = frame.at(kernel.bias, positions)
        hidden_gates = self.hidden_gates + (row - self.first_row) * frame.size(self.gate_columns)
        previous_states = self._states_after(time - 1, row)
        for at, mask in self.b.vectors(self.features):
            # Gates and states alike lie one after another, `features` apart.
            gates = [at + n * self.features for n in kernel.gate_order]
            offsets = [at + n * self.features for n in range(cell.states)]
            x = [input_gates.load(offset, mask) for offset in gates]
            h = [hidden_gates.load(offset, mask) + bias.load(offset, mask) for offset in gates]
            previous = [previous_states.load(offset, mask) for offset in offsets]
            states = cell.step(CpuMath(frame), x, h, previous)
            for offset, state in zip(offsets, states, strict=False):
                self._states_after(time, row).store(offset, state, mask)
