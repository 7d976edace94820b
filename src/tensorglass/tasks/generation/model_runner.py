"""Runs one iteration of generation: builds the engine's inputs from a batch of chunks, calls it, and samples."""

import math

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

# The names of the engine's inputs that are the KV cache.
KV_CACHE_INPUTS = ("keys", "values")
# Each new shape costs the engine a new table of steps, so lengths that grow slowly are padded to at least this.
MIN_BUCKET = 128
_FLOAT32_BYTES = 4


def _bucket(length: int) -> int:
    """Round `length` up to a power of two that is at least `MIN_BUCKET`."""
    return max(MIN_BUCKET, 1 << (length - 1).bit_length())


def _logits_positions(chunk: Chunk) -> range:
    """Return the positions in `chunk` whose logits are needed. A prefill has none before its last chunk."""
    return range(max(chunk.sequence.next_logits_position, chunk.start), chunk.end)


class ModelRunner:
    """Owns this rank's engine and the memory of its KV cache, and runs the batches that the scheduler plans.

    The whole cache is reserved as address space, and the system backs it with memory as pages are first written.
    """

    def __init__(self, engine: Engine, description: Description, ranks: Ranks, cache_bytes: int) -> None:
        self._engine = engine
        self._ranks = ranks
        self._layers = description.layers
        self._vocabulary = description.vocabulary
        arguments = core_of(engine).specializations.current.runner.signature.arguments
        # The shape of each of the engine's inputs, without its first axis.
        self._row_shapes = {x.name: [typical(size) for size in (x.shape or ())[1:]] for x in arguments}
        self.iterations = 0
        self.page_bytes = sum(self._bytes_per_page(name) for name in KV_CACHE_INPUTS)
        self.pages = ranks.minimum(cache_bytes // self.page_bytes)

        lowest_fingerprint = ranks.minimum(description.fingerprint)
        highest_fingerprint = -ranks.minimum(-description.fingerprint)
        if lowest_fingerprint != highest_fingerprint:
            raise RankFailure("The ranks have different models or precisions.")
        if not self.pages:
            raise OptionError(
                f"cache_bytes is {cache_bytes:,}, and one page of {PAGE} tokens takes {self.page_bytes:,}."
            )
        self._kv_cache = [self._reserve(name) for name in KV_CACHE_INPUTS]

    def _bytes_per_page(self, name: str) -> int:
        """Return the bytes that one page's keys or values take, over all of this rank's layers."""
        return self._layers * math.prod(self._row_shapes[name]) * _FLOAT32_BYTES

    def _reserve(self, name: str) -> Array:
        """Reserve the array of all keys or all values. Its first axis runs over pages and, within each, over layers."""
        memory = Pages(self._bytes_per_page(name) * self.pages)
        return memory.bytes.view(np.float32).reshape(-1, *self._row_shapes[name])

    def run(self, chunks: list[Chunk], touched_pages: int) -> None:
        """Run the model on `chunks`, and give each sequence its new token or logits.

        The engine is passed only as much of the KV cache as covers the first `touched_pages` pages.
        """
        ranks = self._ranks
        wanted = [_logits_positions(chunk) for chunk in chunks]
        token_counts = tuple(chunk.end - chunk.start for chunk in chunks)
        logits_counts = tuple(len(positions) for positions in wanted)

        inputs = self._batch_inputs(chunks, wanted)
        ranks.check_agreement(*inputs, np.array([chunk.sequence.fingerprint for chunk in chunks]))
        cache_rows = _bucket(touched_pages) * self._layers
        inputs += [cache[:cache_rows] for cache in self._kv_cache]
        if ranks.stage > 0:
            hidden = np.empty((sum(token_counts), *self._row_shapes["hidden"]), np.float32)
            ranks.receive(hidden)
            inputs.append(hidden)

        request_ids = tuple(chunk.sequence.id for chunk in chunks)
        batch = Batch(self.iterations, {"tokens": token_counts, "wanted": logits_counts})
        self.iterations += 1
        with serving(request_ids, batch):
            result = self._engine(*inputs)

        if ranks.stage < ranks.stages - 1:
            ranks.send(result)
            # Only the last stage computes logits. This is room for them, in case they are broadcast.
            logits = np.empty((max(sum(logits_counts), 1), self._vocabulary), np.float32)
        else:
            logits = result
        self._sample(chunks, wanted, logits)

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
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            table_starts += [len(page_table)] * (end - start)
            page_table += sequence.pages
        if not logits_rows:  # The engine gives at least one row.
            logits_rows = [0]
        padded_table = np.zeros(_bucket(len(page_table)), np.int64)
        padded_table[: len(page_table)] = page_table
        padded_table *= self._layers  # An entry is the cache's row for the page's first layer.
        return [np.asarray(x, np.int64) for x in (tokens, positions, table_starts, padded_table, logits_rows)]

    def _sample(self, chunks: list[Chunk], wanted: list[range], logits: Array) -> None:
        """Sample a token from each row of `logits` and append it to its sequence, on every rank.

        A sequence that collects logits gets the row itself.
        """
        ranks = self._ranks
        row_sequences = [chunk.sequence for chunk, positions in zip(chunks, wanted, strict=True) for _ in positions]
        if any(sequence.logits is not None for sequence in row_sequences):
            ranks.broadcast(logits)
        tokens = np.zeros(len(logits), np.int64)
        if ranks.is_sampler:
            for row, sequence in enumerate(row_sequences):
                if sequence.logits is None:
                    tokens[row] = sequence.sampler.pick(logits[row])
        ranks.broadcast(tokens)
        for sequence, row_logits, token in zip(row_sequences, logits, tokens.tolist(), strict=False):
            if sequence.logits is None:
                sequence.append(token)
            else:
                sequence.logits.append(row_logits)
                if len(sequence.logits) == sequence.prompt_length:
                    sequence.finish_reason = "length"
