"""Runs one iteration of generation: builds the engine's inputs from a batch of chunks, calls it, and samples."""

import bisect
import itertools
import zlib
from collections import Counter
from typing import Any

import numpy as np

from tensorglass.api.engine import Engine, core_of
from tensorglass.errors import RankFailure
from tensorglass.events.requests import Batch, serving
from tensorglass.ir.sizes import typical
from tensorglass.ir.types import DType
from tensorglass.tasks.generation.cache_arrays import CacheArrays, bucket, cache_input, is_cache_input
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.encoder_runner import EncoderRunner, source_tables
from tensorglass.tasks.generation.engine_pair import EnginePair
from tensorglass.tasks.generation.kv_cache import NO_PAGE, CacheMemory
from tensorglass.tasks.generation.ranks import Array, Ranks
from tensorglass.tasks.generation.scheduler import Chunk, LongRope
from tensorglass.tasks.generation.sequence import Sequence


def _logits_positions(chunk: Chunk) -> range:
    """Return the positions in `chunk` whose logits are needed. A prefill has none before its last chunk."""
    return range(max(chunk.sequence.next_logits_position, chunk.start), chunk.end)


def _watched_positions(chunk: Chunk) -> list[int]:
    """List the further positions in `chunk` whose logits its sequence watches. They come before the needed ones."""
    sequence, start, end = chunk
    return sorted(at for at in sequence.watched_logits if start <= at < min(end, sequence.next_logits_position))


def _keep_watched(sequence: Sequence, positions: list[int], logits: Array) -> None:
    for position, row in zip(positions, logits, strict=True):
        if position in sequence.watched_logits:
            sequence.watched_logits[position] = row.copy()


def _takes_logits(sequence: Sequence) -> bool:
    """Tell whether a sequence is given its rows of logits, and not the tokens that are sampled from them."""
    return sequence.logits is not None or sequence.request.search is not None


def _sample(sequence: Sequence, logits: Array, tokens: Array) -> None:
    """Fill `tokens` from the rows of `logits`, up to the first that was not guessed."""
    for row in range(0 if _takes_logits(sequence) else len(tokens)):
        so_far = sequence.tokens + sequence.guesses[:row] if row else sequence.tokens
        scores = logits[row].copy() if sequence.scorer else logits[row]  # A scorer reads them as they were.
        token = sequence.sampler.pick(scores, sequence.generated_count + row, so_far)
        tokens[row] = token
        if sequence.guesses[row : row + 1] != [token] or token in sequence.stop_tokens:
            break


def _state_inputs(chunks: list[Chunk]) -> dict[str, Any]:
    """Say where each chunk's tokens are, and which slots of recurrent state it reads and writes."""
    chunk_of: list[int] = []
    rows = []
    for number, (sequence, start, end) in enumerate(chunks):
        first_row = len(chunk_of)
        chunk_of += [number] * (end - start)
        old_slot = NO_PAGE if sequence.state is None else sequence.state
        rows.append([first_row, len(chunk_of) - 1, old_slot, sequence.next_state])
    return {"chunk_of": chunk_of, "chunks": rows}


class ModelRunner:
    """Owns this rank's engine and the memory of its KV cache, and runs the batches that the scheduler plans."""

    def __init__(self, engine: Engine, description: Description, ranks: Ranks, cache_bytes: int) -> None:
        self._engine = engine
        self._encoder = EncoderRunner(engine.encoder, description) if isinstance(engine, EnginePair) else None
        self._ranks = ranks
        self._groups = description.cache_groups
        self._vocabulary = description.vocabulary
        runner = core_of(engine).specializations.current.runner
        arguments = runner.signature.arguments
        # The shape of each of the engine's inputs, without its first axis.
        self._row_shapes = {x.name: [typical(size) for size in (x.shape or ())[1:]] for x in arguments}
        # The shape of one token's hidden state, where a pipeline stage takes or gives those.
        output = runner.program.buffers[runner.program.outputs[0]]
        self._hidden_row_shape = self._row_shapes.get("hidden") or [typical(size) for size in output.type.shape[1:]]
        dtypes = {x.name: x.dtype for x in arguments if x.dtype}
        self.cache_dtype = next((dtypes[name] for name in dtypes if name.startswith("keys")), DType.F32)
        self.iterations = 0
        threshold = description.long_rope_threshold
        self.long_rope = LongRope(threshold, description.long_rope_recomputes) if threshold else None

        # A pipeline stage may have no attention, and then takes the others' type.
        has_keys = any(layers for _, layers in self._groups)
        widest = -ranks.minimum(-self.cache_dtype.size if has_keys else 0)
        is_odd = has_keys and self.cache_dtype.size != widest
        fingerprint = zlib.crc32(bytes([is_odd]), description.fingerprint)
        lowest_fingerprint = ranks.minimum(fingerprint)
        highest_fingerprint = -ranks.minimum(-fingerprint)
        if lowest_fingerprint != highest_fingerprint:
            raise RankFailure("The ranks have different models or precisions.")
        self.arrays = CacheArrays(description, self._row_shapes, dtypes, ranks, cache_bytes)
        self.layout = self.arrays.layout

    def tokens_within_memory_limit(self, most: int) -> int:
        """Return how many tokens, up to `most`, an iteration can have within `memory_limit`.

        If not even one fits, this is still 1, and the engine's error then tells each request what it would need.
        """
        core = core_of(self._engine)
        most = min(most, self.layout.max_length)
        if core.options.memory_limit is None:
            return most

        def arena_bytes(tokens: int) -> int:
            # At worst, the logits of every token are wanted. The page table and the KV cache take no arena.
            shapes = [[bucket(1) if is_cache_input(name) else tokens, *row] for name, row in self._row_shapes.items()]
            return core.layout(shapes).arena_bytes

        return max(bisect.bisect_right(range(1, most + 1), core.options.memory_limit, key=arena_bytes), 1)

    def run(self, chunks: list[Chunk], memory: CacheMemory) -> Exception | None:
        """Run the model on `chunks`, and give each sequence its new token or logits.

        If the model or a sampler fails on any rank, no sequence advances, and the error is returned.
        """
        ranks = self._ranks
        needed = [_logits_positions(chunk) for chunk in chunks]
        wanted = [[*_watched_positions(chunk), *positions] for chunk, positions in zip(chunks, needed, strict=True)]
        ends = [0, *itertools.accumulate(map(len, wanted))]
        # The rows of the result that each sequence needs, if it needs any.
        rows_of = {
            x.sequence: slice(ends[n + 1] - len(needed[n]), ends[n + 1]) for n, x in enumerate(chunks) if needed[n]
        }
        inputs = self._batch_inputs(chunks, wanted) | self.arrays.inputs(memory)
        hidden_shape = (len(inputs["tokens"]), *self._hidden_row_shape)
        if ranks.stage > 0:
            inputs["hidden"] = np.empty(hidden_shape, np.float32)
            ranks.receive(inputs["hidden"])

        tokens = np.zeros(ends[-1], np.int64)
        result = None
        failure = None
        try:
            result = self._call_engine(chunks, wanted, inputs)
            if ranks.is_sampler:
                for n, chunk in enumerate(chunks):
                    if chunk.sequence.watched_logits:
                        _keep_watched(chunk.sequence, wanted[n], result[ends[n] : ends[n + 1]])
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

    def _call_engine(self, chunks: list[Chunk], wanted: list[list[int]], inputs: dict[str, Array]) -> Array:
        """Call the engine, with the labels by which dumps and profiles know each request's rows.

        Before that, each source that is new has an iteration of the encoder.
        """
        token_counts: Counter[int | str] = Counter()
        logits_counts: Counter[int | str] = Counter()
        for (sequence, start, end), positions in zip(chunks, wanted, strict=True):
            token_counts[sequence.id] += end - start
            logits_counts[sequence.id] += len(positions)
            if self._encoder and sequence.source and not sequence.source.is_encoded:
                self._encoder.encode(sequence, inputs, self._next_iteration())
        rows = {"tokens": tuple(token_counts.values()), "wanted": tuple(logits_counts.values())}
        with serving(tuple(token_counts), Batch(self._next_iteration(), rows)):
            result = self._engine(*[inputs[name] for name in self._row_shapes])
        if self._encoder and isinstance(result, tuple):
            result, queries = result
            self._encoder.collect_alignments(chunks, queries, inputs["keys"])
        return np.asarray(result)

    def _next_iteration(self) -> int:
        self.iterations += 1
        return self.iterations - 1

    def _batch_inputs(self, chunks: list[Chunk], wanted: list[list[int]]) -> dict[str, Array]:
        """Flatten `chunks` into the engine's integer inputs, which `PagedStep.forward` describes."""
        tokens: list[int] = []
        positions: list[int] = []
        logits_rows: list[int] = []
        for (sequence, start, end), logits_positions in zip(chunks, wanted, strict=True):
            first_row = len(tokens)
            logits_rows += [first_row + position - start for position in logits_positions]
            tokens += sequence.tokens_between(start, end)
            positions += range(start, end)
        # The engine gives at least one row.
        inputs: dict[str, Any] = {"tokens": tokens, "positions": positions, "wanted": logits_rows or [0]}
        if self._groups:
            inputs |= self._page_tables(chunks)
        if self.layout.state_bytes:
            inputs |= _state_inputs(chunks)
        if self.long_rope:
            threshold = self.long_rope.threshold
            inputs["is_long"] = [
                x.starts_long or at >= threshold for x, start, end in chunks for at in range(start, end)
            ]
        return {name: np.asarray(x, np.int64) for name, x in inputs.items()}

    def _page_tables(self, chunks: list[Chunk]) -> dict[str, Any]:
        """Lay the sequences' page tables end to end, for each group of layers, and say where each token's start."""
        starts: list[int] = []
        length = 0
        for sequence, start, end in chunks:
            starts += [length] * (end - start)
            length += len(sequence.pages[0])
        source_pages, inputs = source_tables(chunks, length) if self._encoder else ([], {})
        inputs["starts"] = starts
        for group, (_, layers) in enumerate(self._groups):
            pages = [*itertools.chain.from_iterable(chunk.sequence.pages[group] for chunk in chunks), *source_pages]
            table = np.zeros(bucket(len(pages)), np.int64)
            table[: len(pages)] = pages
            table *= layers  # An entry is the cache's row for the page's first layer.
            inputs[cache_input("table", group)] = table
        return inputs

    def _advance(self, rows_of: dict[Sequence, slice], tokens: list[int], result: Array) -> None:
        """Give each sequence the tokens of its rows of logits, or the rows themselves if it takes those."""
        ranks = self._ranks
        logits = result
        if any(_takes_logits(sequence) or sequence.scorer for sequence in rows_of):
            if ranks.stage < ranks.stages - 1:  # Only the last stage's result is the logits.
                logits = np.empty((len(tokens), self._vocabulary), np.float32)
            ranks.broadcast(logits)
        for sequence, rows in rows_of.items():
            if sequence.logits is not None:
                for row in logits[rows]:
                    sequence.append_logits(row)
            elif _takes_logits(sequence):
                sequence.offer_to_search(logits[rows.start])
            else:
                sequence.extend(tokens[rows], logits[rows] if sequence.scorer else None)
