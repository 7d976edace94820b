"""Runs one iteration: the engine on a batch of chunks, in the cache's memory, and then the samplers."""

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

CACHES = ("keys", "values")
# Each new shape costs the engine a new table of steps, so lengths that would creep go up by doubling, from this.
MIN_LENGTH = 128


def _rounded_up(length: int) -> int:
    return max(MIN_LENGTH, 1 << (length - 1).bit_length())


class Stepper:
    """The cache is reserved whole, and the system gives it memory as its pages are first written."""

    def __init__(self, engine: Engine, description: Description, ranks: Ranks, cache_bytes: int) -> None:
        self._engine, self._layers, self._ranks = engine, description.layers, ranks
        self._vocabulary, arguments = (
            description.vocabulary,
            core_of(engine).specializations.current.runner.signature.arguments,
        )
        self._shapes = {x.name: [*map(typical, (x.shape or ())[1:])] for x in arguments}
        sizes = [self._layers * math.prod(self._shapes[name]) * 4 for name in CACHES]
        self.page_bytes, self.iterations = sum(sizes), 0
        self.pages = ranks.least(cache_bytes // self.page_bytes)
        if ranks.least(description.fingerprint) != -ranks.least(-description.fingerprint):
            raise RankFailure("The ranks have different models or precisions.")
        if not self.pages:
            raise OptionError(
                f"cache_bytes is {cache_bytes:,}, and one page of {PAGE} tokens takes {self.page_bytes:,}."
            )
        blocks = (Pages(size * self.pages).bytes.view(np.float32) for size in sizes)
        self._caches = [x.reshape(-1, *self._shapes[name]) for name, x in zip(CACHES, blocks, strict=True)]

    def run(self, chunks: list[Chunk], touched_pages: int) -> None:
        wanted = [self._wanted(chunk) for chunk in chunks]
        inputs, ranks = self._inputs(chunks, wanted), self._ranks
        ranks.check_agreement(*inputs, np.array([x.sequence.fingerprint for x in chunks]))
        inputs += [cache[: _rounded_up(touched_pages) * self._layers] for cache in self._caches]
        rows = {"tokens": tuple(x.end - x.start for x in chunks), "wanted": tuple(map(len, wanted))}
        if ranks.stage:
            inputs.append(np.empty((sum(rows["tokens"]), *self._shapes["hidden"]), np.float32))
            ranks.receive(inputs[-1])
        self.iterations += 1
        with serving(tuple(x.sequence.id for x in chunks), Batch(self.iterations - 1, rows)):
            result = self._engine(*inputs)
        if ranks.stage < ranks.stages - 1:
            ranks.send(result)
            result = np.empty((max(sum(rows["wanted"]), 1), self._vocabulary), np.float32)
        self._hand_out(chunks, wanted, result)

    @staticmethod
    def _wanted(chunk: Chunk) -> range:
        """The positions whose logits are needed."""
        sequence = chunk.sequence
        first = len(sequence.tokens) - 1 if sequence.logits is None else len(sequence.logits)
        return range(max(first, chunk.start), chunk.end)

    def _inputs(self, chunks: list[Chunk], wanted: list[range]) -> list[Array]:
        tokens, positions, starts, table, rows = (list[int]() for _ in range(5))
        for (sequence, start, end), own in zip(chunks, wanted, strict=True):
            rows += (len(tokens) + position - start for position in own)
            tokens += sequence.tokens[start:end]
            positions += range(start, end)
            starts += [len(table)] * (end - start)
            table += sequence.pages
        entries = np.zeros(_rounded_up(len(table)), np.int64)
        entries[: len(table)] = table
        columns = (tokens, positions, starts, entries * self._layers, rows or [0])  # The engine gives at least one row.
        return [np.asarray(column, np.int64) for column in columns]

    def _hand_out(self, chunks: list[Chunk], wanted: list[range], logits: Array) -> None:
        ranks, owners = self._ranks, [chunk.sequence for chunk, own in zip(chunks, wanted, strict=True) for _ in own]
        picks = np.zeros(len(logits), np.int64)
        if any(sequence.logits is not None for sequence in owners):
            ranks.broadcast(logits)
        for row, sequence in enumerate(owners if ranks.is_sampler else ()):
            if sequence.logits is None:
                picks[row] = sequence.sampler.pick(logits[row])
        ranks.broadcast(picks)
        for sequence, row, token in zip(owners, logits, picks.tolist(), strict=False):
            if sequence.logits is None:
                sequence.append(token)
            else:
                sequence.logits.append(row)
                if len(sequence.logits) == sequence.prompt_length:
                    sequence.finish_reason = "length"
