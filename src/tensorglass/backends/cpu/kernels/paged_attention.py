"""Causal attention over a paged KV cache, as in vLLM's PagedAttention, with its keys split as in Flash-Decoding.

A task takes adjacent tokens of one sequence, and the query heads that share one KV head. Each pair of those is a row:

    for each partition of the keys:
        for each of its blocks that the rows can see, and each tile of rows: call the microkernel
        merge the partition's softmax into each row's total
    divide each total by its row sum, and store it

For a batch's first tokens, an earlier step has computed each partition in a task of its own, and only the merging
is left. Partitions and blocks start at fixed positions and are merged in one order. So a row's result is the same,
bit for bit, whichever rows it is computed with and whichever step computes it.
"""

import math
from typing import NamedTuple

import numpy as np

from tensorglass.backends.cpu.builder import Integer, Pointer, Value
from tensorglass.backends.cpu.kernels.frame import CpuWorkload, KernelFrame
from tensorglass.backends.cpu.kernels.paged_microkernel import (
    BLOCK_KEYS,
    LISTED_PAGES,
    PagedMicrokernel,
    RowLayout,
    tallest_tile,
)
from tensorglass.backends.cpu.kernels.vector_math import softmax_exp
from tensorglass.ir.paging import PAGE, PARTITIONS, SPLIT_TOKENS, STRIPE
from tensorglass.ir.sizes import Axis, Size, minimum, stride_along, typical
from tensorglass.ir.types import DType
from tensorglass.schedule.kernels import Access, PagedAttentionKernel

# The keys that a token is assumed to have, in deciding whether the step is worth running on the thread pool.
ASSUMED_KEYS = 512
# This many rows share each block that a task fetches, which hides the fetch. More would leave a prompt few tasks.
TASK_ROWS = 48
# A row max starts here. From -inf, a row that has seen no key yet would compute `-inf - -inf`, which is NaN.
LOWEST = float(np.finfo(np.float32).min)


def emit_paged_attention(frame: KernelFrame, kernel: PagedAttentionKernel) -> CpuWorkload:
    emitter = _CpuPagedAttentionEmitter(frame, kernel)
    return emitter.emit_partial() if kernel.partials is None else emitter.emit_merged(kernel.partials)


class _Run(NamedTuple):
    """A task's work: the `rows` of one KV head, for adjacent tokens of one sequence from `first_token` on."""

    kv_head: Value
    first_token: Value
    rows: Value


class _Softmax(NamedTuple):
    """One row's attention over some of its keys, before the division by the row sum."""

    output: Pointer
    row_max: Value
    row_sum: Value


class _CpuPagedAttentionEmitter:
    """The emitter of paged attention's two steps. Making one chooses a task's rows and books the scratch space."""

    def __init__(self, frame: KernelFrame, kernel: PagedAttentionKernel) -> None:
        self.frame = frame
        self.b = frame.b
        self.kernel = kernel
        self.features = typical(kernel.feature.extent)
        self.value_features = typical(kernel.value_feature.extent)
        self.layout = RowLayout(self.features, self.value_features)
        self.group = typical(kernel.head.extent // kernel.kv_head.extent)
        self.run_tokens = max(TASK_ROWS // self.group, 1)
        self.split_tokens = minimum(kernel.token.extent, SPLIT_TOKENS)

        self.tall_rows, _ = tallest_tile(self.b.target.isa)
        # With this second height, tiles cover the rows of one token exactly, as decoding wants.
        self.short_rows = self.group % self.tall_rows
        # A small batch needs less scratch space, which lets it run under a tight `memory_limit`.
        self.run_rows = minimum(kernel.token.extent, self.run_tokens) * self.group
        max_rows = self.run_rows + self.tall_rows  # The last tile may be padded.
        self.states = frame.book("states", max_rows * self.layout.size)
        self.bounds = frame.book("bounds", 2 * max_rows, DType.I64)
        self.key_pages = frame.book("key_pages", LISTED_PAGES, DType.I64)
        self.value_pages = frame.book("value_pages", LISTED_PAGES, DType.I64)

    def emit_partial(self) -> CpuWorkload:
        """Emit a task of `PartialAttention`, which computes one partition for one run."""
        b = self.b
        grid = (self.kernel.kv_head.extent, self.split_tokens, PARTITIONS)
        kv_head, token, partition = self.frame.unravel_task(*grid)
        run = self._find_run(kv_head, token)
        self._load_queries(run)
        self._attend(run, partition)
        with b.loop(run.rows) as row:
            softmax = self._softmax_in_scratch(row)
            record = self._partial_record(self.frame.buffers[0], run, row, partition)
            for at, mask in b.vectors(self.value_features):
                record.store(at, softmax.output.load(at), mask)
            record[self.value_features] = softmax.row_max
            record[self.value_features + 1] = softmax.row_sum
        return CpuWorkload(tasks=math.prod(grid), work=self._work(self.split_tokens))

    def emit_merged(self, partials: Access) -> CpuWorkload:
        """Emit a task of `MergedAttention`, which gives one run's result."""
        b = self.b
        kernel = self.kernel
        # The heads vary slowest, so that each thread's range of tasks has both early tokens and late ones.
        grid = (kernel.kv_head.extent, kernel.token.extent)
        run = self._find_run(*self.frame.unravel_task(*grid))
        totals = self.frame.book("totals", self.run_rows * self.layout.size)
        with b.loop(run.rows) as row:
            self._start_total(totals + row * self.layout.size, run, row)

        is_split = run.first_token < SPLIT_TOKENS
        with b.when(~is_split):
            self._load_queries(run)
        last_token, _ = self._token_and_head(run, run.rows - 1)
        stripes = self._load(kernel.positions, last_token) // STRIPE + 1
        with b.loop(b.minimum(stripes, PARTITIONS)) as partition, b.if_else(is_split) as (computed, to_compute):
            with computed, b.loop(run.rows) as row:
                record = self._partial_record(self.frame.at(partials, {}), run, row, partition)
                softmax = _Softmax(record, record[self.value_features], record[self.value_features + 1])
                self._merge(totals + row * self.layout.size, softmax)
            with to_compute:
                self._attend(run, partition)
                with b.loop(run.rows) as row:
                    self._merge(totals + row * self.layout.size, self._softmax_in_scratch(row))

        with b.loop(run.rows) as row:
            self._normalize_and_store(totals + row * self.layout.size, run, row)
        merging = self.split_tokens * kernel.head.extent * PARTITIONS * self.value_features
        return CpuWorkload(tasks=math.prod(grid), work=self._work(kernel.token.extent - self.split_tokens) + merging)

    def _work(self, tokens: Size) -> Size:
        return tokens * self.kernel.head.extent * (self.features + self.value_features) * ASSUMED_KEYS

    def _load(self, access: Access, token: Value) -> Value:
        """Load a token's element of an operand that has one for each token."""
        return self.frame.at(access, {self.kernel.token: token})[0]

    def _find_run(self, kv_head: Value, token: Value) -> _Run:
        """Find the run that starts at `token`, and end the task if none does.

        Every token has a task, since only the data say where sequences start. A run has at most `run_tokens` tokens,
        which are all among the first `SPLIT_TOKENS` or all after them.
        """
        b = self.b
        starts = self.kernel.starts
        is_split = token < SPLIT_TOKENS
        section_start = b.where(is_split, 0, SPLIT_TOKENS)
        section_end = b.where(is_split, self.frame.size(self.split_tokens), self.frame.size(self.kernel.token.extent))
        offset = (token - section_start) % self.run_tokens
        sequence = self._load(starts, token)
        with b.when(offset > 0), b.when(b.equal(self._load(starts, token - 1), sequence)):
            b.return_early()

        limit = b.minimum(token - offset + self.run_tokens, section_end)
        end = b.variable(token)
        with b.forever() as break_if:
            end.value += 1
            break_if(end.value >= limit)
            break_if(~b.equal(self._load(starts, end.value), sequence))
        return _Run(kv_head, token, rows=(end.value - token) * self.group)

    def _token_and_head(self, run: _Run, row: Value) -> tuple[Value, Value]:
        return run.first_token + row // self.group, run.kv_head * self.group + row % self.group

    def _result_row(self, run: _Run, row: Value) -> Value:
        """Compute a row's index among all the tokens and heads of the step's result."""
        token, head = self._token_and_head(run, row)
        return token * self.frame.size(self.kernel.head.extent) + head

    def _partial_record(self, partials: Pointer, run: _Run, row: Value, partition: Value) -> Pointer:
        return partials + (self._result_row(run, row) * PARTITIONS + partition) * (self.value_features + 2)

    def _tall_tile_rows(self, run: _Run) -> Value:
        """Count the rows that tall tiles cover, padding included. One short tile takes any that are left."""
        return (run.rows + (self.tall_rows - 1 - self.short_rows)) // self.tall_rows * self.tall_rows

    def _padded_rows(self, run: _Run) -> Value:
        tall = self._tall_tile_rows(run)
        return self.b.where(tall < run.rows, tall + self.short_rows, tall)

    def _load_queries(self, run: _Run) -> None:
        """Store each row's scaled query, its modifiers and the keys that it sees. Padding repeats the last row."""
        b = self.b
        kernel = self.kernel
        with b.loop(self._padded_rows(run)) as row:
            token, head = self._token_and_head(run, b.minimum(row, run.rows - 1))
            query = self.frame.at(kernel.q, {kernel.token: token, kernel.head: head, kernel.feature: 0})
            state = self.states + row * self.layout.size
            for at, mask in b.vectors(self.features):
                state.store(at + self.layout.query, query.load(at, mask) * kernel.scale)
            if kernel.slopes is not None:
                state[self.layout.slope] = self.frame.at(kernel.slopes, {kernel.head: head})[0]
            if kernel.biases is not None and kernel.bias_entry is not None:
                biases = self.frame.at(kernel.biases, {kernel.head: head, kernel.bias_entry: 0})
                b.pointer((state + self.layout.biases).address)[0] = biases.address
            end_key = self._load(kernel.positions, token) + 1
            self.bounds[2 * row] = b.maximum(end_key - kernel.window, 0) if kernel.window else 0
            self.bounds[2 * row + 1] = end_key

    def _clear(self, state: Pointer) -> None:
        """Set a row's state to the softmax over no keys."""
        for at in range(0, self.value_features, self.b.lanes):
            state.store(self.layout.output + at, 0)
        state.store(self.layout.row_max, LOWEST)
        state.store(self.layout.row_sum, 0)

    def _attend(self, run: _Run, partition: Value) -> None:
        """Leave in each row's state its softmax over one partition of the keys."""
        b = self.b
        with b.loop(self._padded_rows(run)) as row:
            self._clear(self.states + row * self.layout.size)
        first_key = self.bounds[0]
        end_key = self.bounds[2 * run.rows - 1]
        tall_rows = self._tall_tile_rows(run)
        with b.loop(end_key, start=partition * STRIPE, step=PARTITIONS * STRIPE) as stripe:
            first_origin = b.maximum(stripe, first_key & -BLOCK_KEYS)
            with b.loop(b.minimum(stripe + STRIPE, end_key), start=first_origin, step=BLOCK_KEYS) as origin:
                self._list_pages(run, origin, first_key, end_key)
                with b.loop(tall_rows, step=self.tall_rows) as row:
                    self._call_microkernel(self.tall_rows, row, origin)
                if self.short_rows:
                    with b.when(tall_rows < run.rows):
                        self._call_microkernel(self.short_rows, tall_rows, origin)

    def _list_pages(self, run: _Run, origin: Value, first_key: Value, end_key: Value) -> None:
        """Look up the pages from `origin` on, with bounds checks. The nearest stands in for any that no row sees."""
        b = self.b
        frame = self.frame
        kernel = self.kernel
        start = self._load(kernel.starts, run.first_token)
        layer = frame.at(kernel.layer, {})[0]
        with b.loop(LISTED_PAGES) as n:
            key = b.minimum(b.maximum(origin + n * PAGE, first_key), end_key - 1)
            entry = start + key // PAGE
            entries = frame.size(kernel.entry.extent)
            frame.fail_if((entry < 0) | (entry >= entries), 0, entry, entries)
            page = frame.at(kernel.table, {kernel.entry: entry})[0] + layer
            pages = frame.size(kernel.page.extent)
            frame.fail_if((page < 0) | (page >= pages), 0, page, pages)
            position: dict[Axis, Integer] = dict.fromkeys((kernel.slot, kernel.feature, kernel.value_feature), 0)
            position |= {kernel.page: page, kernel.kv_head: run.kv_head}
            self.key_pages[n] = frame.at(kernel.keys, position).address
            self.value_pages[n] = frame.at(kernel.values, position).address

    def _call_microkernel(self, rows: int, first_row: Value, origin: Value) -> None:
        kernel = self.kernel
        microkernel = PagedMicrokernel(
            rows=rows,
            features=self.features,
            value_features=self.value_features,
            dtype=self.frame.buffers[kernel.keys.buffer].dtype,
            feature_stride=_stride_in_page(kernel.keys, kernel.feature),
            slot_stride=_stride_in_page(kernel.values, kernel.slot),
            softcap=kernel.softcap,
            has_slopes=kernel.slopes is not None,
            bias_entries=0 if kernel.bias_entry is None else typical(kernel.bias_entry.extent),
        )
        states = self.states + first_row * self.layout.size
        self.b.call(microkernel, states, self.bounds + 2 * first_row, origin, self.key_pages, self.value_pages)

    def _softmax_in_scratch(self, row: Value) -> _Softmax:
        """Read what `_attend` has left for one row."""
        state = self.states + row * self.layout.size
        row_sum = self.b.reduce_lanes(state.load(self.layout.row_sum), lambda x, y: x + y)
        return _Softmax(state + self.layout.output, state[self.layout.row_max], row_sum)

    def _start_total(self, total: Pointer, run: _Run, row: Value) -> None:
        """Set a row's total to the softmax over only its sink, if it has one. A total's lanes all hold the row sum."""
        self._clear(total)
        if self.kernel.sinks is not None:
            _, head = self._token_and_head(run, row)
            total.store(self.layout.row_max, self.frame.at(self.kernel.sinks, {self.kernel.head: head})[0])
            total.store(self.layout.row_sum, 1)

    def _merge(self, total: Pointer, part: _Softmax) -> None:
        """Add one partition's softmax to a row's total. A partition without keys changes no bit."""
        b = self.b
        layout = self.layout
        old_max = total.load(layout.row_max)
        new_max = b.maximum(old_max, part.row_max)
        total.store(layout.row_max, new_max)
        total_weight = softmax_exp(b, old_max - new_max)
        part_weight = softmax_exp(b, part.row_max - new_max)
        total.store(layout.row_sum, b.fma(part.row_sum, part_weight, total.load(layout.row_sum) * total_weight))
        output = total + layout.output
        for at, mask in b.vectors(self.value_features):
            output.store(at, b.fma(part.output.load(at, mask), part_weight, output.load(at) * total_weight))

    def _normalize_and_store(self, total: Pointer, run: _Run, row: Value) -> None:
        """Divide a row's total by its row sum, and store it at its token and head in the step's result."""
        result = self.frame.buffers[0] + self._result_row(run, row) * self.value_features
        row_sum = total.load(self.layout.row_sum)
        for at, mask in self.b.vectors(self.value_features):
            result.store(at, total.load(at + self.layout.output) / row_sum, mask)


def _stride_in_page(access: Access, axis: Axis) -> int:
    stride = stride_along(access.offset, axis)
    assert isinstance(stride, int), "a page has a fixed shape"
    return stride
