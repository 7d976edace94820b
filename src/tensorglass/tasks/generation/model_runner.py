"""Runs one iteration of generation: builds the engine's inputs from a batch of chunks, calls it, and samples."""

import bisect
import itertools
import math
import zlib

import numpy as np

from tensorglass.api.engine import Engine, core_of
from tensorglass.errors import OptionError, RankFailure
from tensorglass.events.requests import Batch, serving
from tensorglass.ir.paging import PAGE
from tensorglass.ir.sizes import typical
from tensorglass.system.pages import Pages
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.ranks import Array, Ranks
from tensorglass.tasks.generation.scheduler import Chunk
from tensorglass.tasks.generation.sequence import Sequence

# The names of the engine's inputs that are the KV cache.
KV_CACHE_INPUTS = ("keys", "values")
# Each new shape costs the engine a new table of steps, so lengths that grow slowly are padded to at least this.
MIN_BUCKET = 128


def _bucket(length: int) -> int:
    """Round `length` up to a power of two that is at least `MIN_BUCKET`."""
    return max(MIN_BUCKET, 1 << (length - 1).bit_length())


def _logits_positions(chunk: Chunk) -> range:
    """Return the positions in `chunk` whose logits are needed. A prefill has none before its last chunk."""
    return range(max(chunk.sequence.next_logits_position, chunk.start), chunk.end)


def _sample(sequence: Sequence, logits: Array, tokens: Array) -> None:
    """Fill `tokens` from the rows of `logits`, up to the first that was not guessed. Collecting logits needs none."""
    for row in range(len(tokens) if sequence.logits is None else 0):
        tokens[row] = sequence.sampler.pick(logits[row], sequence.generated_count + row)
        if sequence.guesses[row : row + 1] != [tokens[row]]:
            break


class ModelRunner:
    """Owns this rank's engine and the memory of its KV cache, and runs the batches that the scheduler plans.

    The whole cache is reserved as address space, and the system backs it with memory as pages are first written.
    """

    def __init__(self, engine: Engine, description: Description, ranks: Ranks, cache_bytes: int) -> None:
        self._engine = engine
        self._ranks = ranks
        self._layers = description.layers
        self._vocabulary = description.vocabulary
        runner = core_of(engine).specializations.current.runner
        arguments = runner.signature.arguments
        # The shape of each of the engine's inputs, without its first axis.
        self._row_shapes = {x.name: [typical(size) for size in (x.shape or ())[1:]] for x in arguments}
        # The shape of one token's hidden state, where a pipeline stage takes or gives those.
        output = runner.program.buffers[runner.program.outputs[0]]
        self._hidden_row_shape = self._row_shapes.get("hidden") or [typical(size) for size in output.type.shape[1:]]
        self.cache_dtype = next(x.dtype for x in arguments if x.name in KV_CACHE_INPUTS and x.dtype)
        self.iterations = 0
        self.page_bytes = sum(self._bytes_per_page(name) for name in KV_CACHE_INPUTS)
        self.pages = ranks.minimum(cache_bytes // self.page_bytes)

        fingerprint = zlib.crc32(self.cache_dtype.label.encode(), description.fingerprint)
        lowest_fingerprint = ranks.minimum(fingerprint)
        highest_fingerprint = -ranks.minimum(-fingerprint)
        if lowest_fingerprint != highest_fingerprint:
            raise RankFailure("The ranks have different models or precisions.")
        if not self.pages:
            raise OptionError(
                f"cache_bytes is {cache_bytes:,}, and one page of {PAGE} tokens takes {self.page_bytes:,}."
            )
        self._kv_cache = [self._reserve(name) for name in KV_CACHE_INPUTS]

    def _bytes_per_page(self, name: str) -> int:
        """Return the bytes that one page's keys or values take, over all of this rank's layers."""
        return self._layers * math.prod(self._row_shapes[name]) * self.cache_dtype.size

    def _reserve(self, name: str) -> Array:
        """Reserve the array of all keys or all values. Its first axis runs over pages and, within each, over layers."""
        memory = Pages(self._bytes_per_page(name) * self.pages)
        return memory.bytes.view(self.cache_dtype.numpy).reshape(-1, *self._row_shapes[name])

    def tokens_within_memory_limit(self, most: int) -> int:
        """Return how many tokens, up to `most`, an iteration can have within `memory_limit`.

        If not even one fits, this is still 1, and the engine's error then tells each request what it would need.
        """
        core = core_of(self._engine)
        most = min(most, self.pages * PAGE)
        if core.options.memory_limit is None:
            return most

        def arena_bytes(tokens: int) -> int:
            # At worst, the logits of every token are wanted. The page table and the KV cache take no arena.
            rows = dict.fromkeys(("table", *KV_CACHE_INPUTS), MIN_BUCKET)
            return core.layout([[rows.get(name, tokens), *row] for name, row in self._row_shapes.items()]).arena_bytes

        return max(bisect.bisect_right(range(1, most + 1), core.options.memory_limit, key=arena_bytes), 1)

    def run(self, chunks: list[Chunk], touched_pages: int) -> Exception | None:
        """Run the model on `chunks`, and give each sequence its new token or logits.

        If the model or a sampler fails on any rank, no sequence advances, and the error is returned. The engine is
        passed only as much of the KV cache as covers the first `touched_pages` pages.
        """
        ranks = self._ranks
        wanted = [_logits_positions(chunk) for chunk in chunks]
        ends = [0, *itertools.accumulate(map(len, wanted))]
        # The rows of the result that belong to each sequence that has any.
        rows_of = {x.sequence: slice(ends[n], ends[n + 1]) for n, x in enumerate(chunks) if wanted[n]}
        inputs = self._batch_inputs(chunks, wanted)
        hidden_shape = (len(inputs[0]), *self._hidden_row_shape)
        cache_rows = _bucket(touched_pages) * self._layers
        inputs += [cache[:cache_rows] for cache in self._kv_cache]
        if ranks.stage > 0:
            inputs.append(np.empty(hidden_shape, np.float32))
            ranks.receive(inputs[-1])

        tokens = np.zeros(ends[-1], np.int64)
        result = None
        failure = None
        try:
            result = self._call_engine(chunks, wanted, inputs)
            if ranks.is_sampler:
                for sequence, rows in rows_of.items():
                    _sample(sequence, result[rows], tokens[rows])
        except BaseException as exception:  # Even an interrupt has to wait until the other ranks have heard of it.
            failure = exception
            ranks.leave_collectives()

        if ranks.stage < ranks.stages - 1:
            ranks.send(np.zeros(hidden_shape, np.float32) if result is None else result)
        error = ranks.conclude(tokens, failure)
        if error is None:
            assert result is not None
            self._advance(rows_of, tokens.tolist(), result)
        return error

    def _call_engine(self, chunks: list[Chunk], wanted: list[range], inputs: list[Array]) -> Array:
        """Call the engine, with the labels by which dumps and profiles know each request's rows."""
        request_ids = tuple(chunk.sequence.id for chunk in chunks)
        token_counts = tuple(chunk.end - chunk.start for chunk in chunks)
        logits_counts = tuple(len(positions) for positions in wanted)
        batch = Batch(self.iterations, {"tokens": token_counts, "wanted": logits_counts})
        self.iterations += 1
        with serving(request_ids, batch):
            result: Array = self._engine(*inputs)
        return result

    def _batch_inputs(self, chunks: list[Chunk], wanted: list[range]) -> list[Array]:
        """Flatten `chunks` into the engine's integer inputs, which `PagedStep.forward` describes."""
        tokens: list[int] = []
        positions: list[int] = []
        table_starts: list[int] = []
        page_table: list[int] = []
        logits_rows: list[int] = []
        for (sequence, start, end), logits_positions in zip(chunks, wanted, strict=True):
            first_row = len(tokens)
            logits_rows += [first_row + position - start for position in logits_positions]
            tokens += sequence.tokens_between(start, end)
            positions += range(start, end)
            table_starts += [len(page_table)] * (end - start)
            page_table += sequence.pages
        if not logits_rows:  # The engine gives at least one row.
            logits_rows = [0]
        padded_table = np.zeros(_bucket(len(page_table)), np.int64)
        padded_table[: len(page_table)] = page_table
        padded_table *= self._layers  # An entry is the cache's row for the page's first layer.
        return [np.asarray(x, np.int64) for x in (tokens, positions, table_starts, padded_table, logits_rows)]

    def _advance(self, rows_of: dict[Sequence, slice], tokens: list[int], result: Array) -> None:
        """Give each sequence the tokens of its rows of logits, or the rows themselves if it collects logits."""
        ranks = self._ranks
        logits = result
        if any(sequence.logits is not None for sequence in rows_of):
            if ranks.stage < ranks.stages - 1:  # Only the last stage's result is the logits.
                logits = np.empty((len(tokens), self._vocabulary), np.float32)
            ranks.broadcast(logits)
        for sequence, rows in rows_of.items():
            if sequence.logits is None:
                sequence.extend(tokens[rows])
            else:
                for row in logits[rows]:
                    sequence.append_logits(row)
