"""An encoder's input, and the pages that hold cross-attention's keys and values for it."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.tasks.generation.kv_cache import CacheMemory, pages_for


@dataclass(eq=False)
class EncoderInput:
    """What an encoder reads. It is encoded when a sequence first needs it, and again only if it loses its pages.

    Only the sequences that name this object share its pages, and none is entered in the prefix cache.

    Attributes:
        length: The number of positions in the encoder's output.
        is_kept: While this is true, its pages outlive its sequences, unless the pool runs out.
    """

    input: NDArray[Any]
    length: int
    is_kept: bool = False
    pages: list[int] = field(default_factory=list)
    is_encoded: bool = False

    def forget_pages(self) -> None:
        """Empty the page table. This does not release the pages."""
        self.is_encoded = False
        self.pages = []


class SourcePages:
    """Gives sources their pages, from the same pool as the decoder's own keys and values.

    Its methods take None for the source of a sequence that has none.
    """

    def __init__(self, memory: CacheMemory) -> None:
        self._memory = memory
        self._holders: list[EncoderInput] = []  # The oldest first.

    def missing_bytes(self, source: EncoderInput | None) -> int:
        if source is None or source.pages:
            return 0
        return pages_for(source.length) * self._memory.layout.page_bytes

    def allocate(self, source: EncoderInput | None) -> None:
        """Give a source its pages, unless it has them. They must be available."""
        if source is not None and not source.pages:
            self._holders.append(source)
            source.pages = [self._memory.allocate(self._memory.pools[0]) for _ in range(pages_for(source.length))]

    def release_unused(self, used: Iterable[EncoderInput | None]) -> None:
        """Release the pages of each source that is neither `used` nor kept."""
        for source in self._idle(used):
            if not source.is_kept:
                self._release(source)

    def evict_idle(self, used: Iterable[EncoderInput | None]) -> bool:
        """Release the pages of the oldest source that is not `used`, and tell whether there was one."""
        idle = self._idle(used)
        if idle:
            self._release(idle[0])
        return bool(idle)

    def forget(self) -> None:
        """Take all sources' pages from them, since the KV cache is being emptied."""
        for source in self._holders:
            source.forget_pages()

    def _idle(self, used: Iterable[EncoderInput | None]) -> list[EncoderInput]:
        busy = set(used) if self._holders else set()
        return [source for source in self._holders if source not in busy]

    def _release(self, source: EncoderInput) -> None:
        self._memory.pools[0].release(source.pages)
        source.forget_pages()
        self._holders.remove(source)


@dataclass(eq=False)
class Alignment:
    """What the model's aligned heads of cross-attention compare, which a sequence collects as it runs.

    A head's attention weights are `softmax(queries[:, head] @ keys[head].T)`.

    Attributes:
        rows: For each of the decoder's positions, its scaled queries `[head, feature]`.
        keys: `[head, position in the source, feature]`.
    """

    rows: dict[int, NDArray[np.float32]] = field(default_factory=dict)
    keys: NDArray[np.float32] | None = None

    @property
    def queries(self) -> NDArray[np.float32]:
        """The scaled queries, as `[position, head, feature]`."""
        return np.stack([self.rows[position] for position in sorted(self.rows)])
