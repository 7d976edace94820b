"""In-flight batching: which tokens of which requests the next iteration computes.

The oldest request goes first, so decoding is never held up by more than one chunk of a newer prompt. One that needs a
page when there is none takes the newest's, which then waits, and computes again whatever it can't find in the cache.
"""

from collections import deque
from typing import NamedTuple

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.pages import PagePool, page_digest
from tensorglass.tasks.generation.sequence import Sequence


class Chunk(NamedTuple):
    sequence: Sequence
    start: int
    end: int


def pages_for(tokens: int) -> int:
    return -(-tokens // PAGE)


class Scheduler:
    """Any thread may append to `waiting`. All else is for the one that runs the iteration."""

    def __init__(self, pages: int, max_batch_tokens: int) -> None:
        self.pool, self.max_batch_tokens = PagePool(pages), max_batch_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []
        self.shared_tokens = self.preemptions = 0

    def plan(self) -> list[Chunk]:
        self.retire()
        chunks, budget = list[Chunk](), self.max_batch_tokens
        while budget and (len(chunks) < len(self.running) or self._admit()):
            sequence = self.running[len(chunks)]
            end = min(len(sequence.tokens), sequence.cached + budget)
            if (sequence.is_suspect and chunks) or not self._grow(sequence, end):
                break
            chunks.append(Chunk(sequence, sequence.cached, end))
            # Each layer writes all its keys before it reads any, so even this iteration's requests can share these.
            for number in range(sequence.cached // PAGE, end // PAGE):
                self.pool.publish(sequence.pages[number], self._digest(sequence, number))
            budget, sequence.cached = budget - (end - sequence.cached), end
            budget *= not sequence.is_suspect
        return chunks

    def retire(self) -> None:
        for sequence in [x for x in self.running if x.finish_reason]:
            self.running.remove(sequence)
            self._release(sequence)

    def start_over(self) -> None:
        """After an iteration that failed part way, no page can be trusted."""
        self.pool = PagePool(self.pool.count)
        for sequence in self.running:
            sequence.pages, sequence.cached = [], 0
        self.waiting.extendleft(reversed(self.running))
        self.running = []

    def _admit(self) -> bool:
        """Only if its whole prompt fits, or it would soon be pushed out again."""
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        # Its last token is always computed, for the logits.
        unneeded = len(sequence.tokens) - 1 if sequence.logits is None else len(sequence.logits)
        for number in range(unneeded // PAGE):
            if (page := self.pool.share(self._digest(sequence, number))) is None:
                break
            sequence.pages.append(page)
        if pages_for(len(sequence.tokens)) - len(sequence.pages) > self.pool.available:
            self._release(sequence)
            return False
        sequence.cached = len(sequence.pages) * PAGE
        self.shared_tokens += sequence.cached
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence: Sequence, length: int) -> bool:
        while len(sequence.pages) < pages_for(length):
            if self.pool.available:
                sequence.pages.append(self.pool.take())
            elif self.running[-1] is sequence:
                return False
            else:
                self._release(newest := self.running.pop())
                self.waiting.appendleft(newest)
                self.preemptions += 1
        return True

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.pages, sequence.cached = [], 0

    def _digest(self, sequence: Sequence, number: int) -> bytes:
        digests = sequence.digests
        while len(digests) <= number:
            start = len(digests) * PAGE
            digests.append(page_digest(digests[-1] if digests else b"", sequence.tokens[start : start + PAGE]))
        return digests[number]
