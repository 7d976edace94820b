"""An encoder-decoder's part in an iteration: it encodes new sources, and tells the decoder where their pages are."""

from typing import Any

import numpy as np

from tensorglass.api.engine import Engine
from tensorglass.events.requests import Batch, serving
from tensorglass.ir.paging import SCALE_FEATURES, SCALE_STEPS
from tensorglass.tasks.generation.cache_arrays import bucket
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.generation.ranks import Array
from tensorglass.tasks.generation.scheduler import Chunk
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.source import EncoderInput


def source_tables(chunks: list[Chunk], first_entry: int) -> tuple[list[int], dict[str, Any]]:
    """Lay the sources' page tables end to end. Also give the decoder's inputs that find them from `first_entry` on."""
    table: list[int] = []
    entries: dict[EncoderInput, int] = {}
    starts: list[int] = []
    ends: list[int] = []
    for sequence, start, end in chunks:
        source = sequence.source
        assert source is not None
        if source not in entries:
            entries[source] = first_entry + len(table)
            table += source.pages
        starts += [entries[source]] * (end - start)
        ends += [source.length - 1] * (end - start)
    return table, {"source_starts": starts, "source_ends": ends}


class EncoderRunner:
    """Calls the encoder's engine, and reads back what the aligned heads compare."""

    def __init__(self, engine: Engine, description: Description) -> None:
        self._engine = engine
        self._layers = description.layers
        config = description.encoder_config
        self._aligned_heads = config.aligned_heads if config else []

    def encode(self, sequence: Sequence, inputs: dict[str, Array], iteration: int) -> None:
        """Fill the pages of a sequence's source, in the KV cache that is among the decoder's `inputs`."""
        source = sequence.source
        assert source is not None
        table = np.zeros(bucket(len(source.pages)), np.int64)
        table[: len(source.pages)] = source.pages
        with serving((sequence.id,), Batch(iteration, {"source": (len(source.input),)})):
            self._engine(source.input, table * self._layers, inputs["keys"], inputs["values"])
        source.is_encoded = True

    def collect_alignments(self, chunks: list[Chunk], queries: Array, keys: Array) -> None:
        """Give each sequence that wants them its rows of the decoder's `queries`, and its source's keys."""
        first_row = 0
        for sequence, start, end in chunks:
            alignment = sequence.alignment
            if alignment is not None and sequence.source is not None:
                alignment.rows.update(zip(range(start, end), queries[first_row:], strict=False))
                if alignment.keys is None:
                    alignment.keys = self._aligned_keys(sequence.source, keys)
            first_row += end - start

    def _aligned_keys(self, source: EncoderInput, keys: Array) -> Array:
        """Copy the aligned heads' keys out of a source's pages, as float32 `[head, position, feature]`."""
        rows = np.array(source.pages) * self._layers
        stored = np.stack([keys[rows + layer, head] for layer, head in self._aligned_heads]).swapaxes(2, 3)
        found = stored.reshape(len(stored), -1, stored.shape[-1])[:, : source.length].astype(np.float32)
        if keys.dtype != np.int8:
            return found
        scaled: Array = found[..., :-SCALE_FEATURES] * np.exp2(found[..., -SCALE_FEATURES, None] / SCALE_STEPS)
        return scaled
