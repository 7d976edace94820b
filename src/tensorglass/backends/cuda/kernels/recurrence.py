"""Emits the Triton kernel that runs all the time steps of a recurrent layer (RNN, GRU or LSTM)."""

from tensorglass.backends.cuda.kernels.arithmetic import TritonMath, reduce
from tensorglass.backends.cuda.kernels.writer import F32, I64, Integer, TritonValue, TritonWriter, block_size
from tensorglass.ir.sizes import Size
from tensorglass.schedule.kernels import Access, RecurrenceKernel


def emit_recurrence(w: TritonWriter, kernel: RecurrenceKernel) -> Size:
    """Emit a recurrent layer with one program for each sequence in the batch, and return the number of programs.

    The output holds the states after every time step, so each step reads the previous states back from it.
    """
    features = w.size(kernel.features)
    row = w.cast(w.program_id, I64)
    with w.loop(w.size(kernel.time.extent)) as time:
        step = _TritonTimeStep(w, kernel, features, row, time)
        with w.loop(features, step.block) as first_feature:
            step.emit_features(first_feature)
        w.barrier()
    return kernel.row.extent


class _TritonTimeStep:
    """Emits one time step of a recurrent layer, for the sequence `row`."""

    def __init__(
        self, w: TritonWriter, kernel: RecurrenceKernel, features: Integer, row: TritonValue, time: Integer
    ) -> None:
        self.w = w
        self.kernel = kernel
        self.features = features
        self.block = block_size(kernel.features, 32)
        self.row = row
        self.time = w.cast(w.as_block(time), I64)
        self.positions = {kernel.row: row, kernel.time: self.time}
        # The output is `[time, row, state, feature]`.
        self.row_stride = w.size(kernel.features * kernel.cell.states)
        self.time_stride = self.row_stride * w.size(kernel.row.extent)

    def emit_features(self, first_feature: Integer) -> None:
        """Compute and store one block of the features of each new state."""
        w = self.w
        kernel = self.kernel
        features, mask = w.masked_range(first_feature, self.block, 1, kernel.features)
        gate_columns = [features + gate * self.features for gate in kernel.gate_order]
        accumulators = self._multiply_hidden(gate_columns, mask)
        input_gates = [self._load(kernel.inputs, columns, mask) for columns in gate_columns]
        biases = [self._load(kernel.bias, columns, mask) for columns in gate_columns]
        hidden_gates = [reduce(w, x, "sum", 0) + bias for x, bias in zip(accumulators, biases, strict=True)]
        states = [self._load_previous_state(features + n * self.features, mask) for n in range(kernel.cell.states)]
        new_states = kernel.cell.step(TritonMath(w), input_gates, hidden_gates, states)
        for n, state in enumerate(new_states):
            offset = self._output_offset(self.time) + n * self.features + features
            w.store(offset, state, (1, self.block), mask)

    def _multiply_hidden(self, gate_columns: list[TritonValue], mask: TritonValue | None) -> list[TritonValue]:
        """Multiply the previous hidden state by each gate's weights. The caller sums each over dimension 0."""
        w = self.w
        kernel = self.kernel
        accumulators = [w.block(0, F32, {0: self.block, 1: self.block}) for _ in gate_columns]
        with w.loop(self.features, self.block) as k_start:
            k, k_mask = w.masked_range(k_start, self.block, 0, kernel.features)
            hidden = self._load_previous_state(k, k_mask)
            for accumulator, columns in zip(accumulators, gate_columns, strict=True):
                weights = w.load(kernel.weights.buffer, k * kernel.panel_width + columns, mask, k_mask)
                w.assign(accumulator, accumulator + hidden * weights)
        return accumulators

    def _load(self, access: Access, columns: TritonValue, mask: TritonValue | None) -> TritonValue:
        """Load `columns` from the dense row that `access` gives for this sequence and time step."""
        row_start = self.w.size(access.offset, self.positions)
        return self.w.load(access.buffer, row_start + columns, mask)

    def _load_previous_state(self, columns: TritonValue, mask: TritonValue | None) -> TritonValue:
        """Load `columns` of the states that the previous time step stored, or at time 0 of the initial states."""
        initial = self._load(self.kernel.initial, columns, mask)
        has_previous = self.time > 0
        offset = self._output_offset(self.time - 1) + columns
        previous = self.w.load(0, offset, mask, self.time > 0)
        return self.w.where(has_previous, previous, initial)

    def _output_offset(self, time: TritonValue) -> TritonValue:
        return time * self.time_stride + self.row * self.row_stride
