"""Continuous batching with chunked prefill: decides which tokens of which requests the next iteration computes.

The oldest request goes first, so a decode is never held up by more than one chunk of a newer request's prefill.
A request that needs a page when none is available preempts the newest one. That goes back to the waiting queue, and
later recomputes whatever it can't find in the prefix cache.
"""

from collections import deque
from typing import NamedTuple

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.kv_cache import PagePool, page_hash
from tensorglass.tasks.generation.prompt_lookup import MAX_GUESSES, guess
from tensorglass.tasks.generation.sequence import Sequence

# A larger batch is bound by arithmetic, and there a guess costs as much as the token that it might save.
MAX_SPECULATING_BATCH = 16


class Chunk(NamedTuple):
    """The positions `start..end` of a sequence that one iteration computes: part of a prefill, or a decode token.

    It may run on into the sequence's guesses.
    """

    sequence: Sequence
    start: int
    end: int


def pages_for(tokens: int) -> int:
    """Return how many pages hold that many tokens."""
    return -(-tokens // PAGE)


class Scheduler:
    """Chooses each iteration's batch within a token budget, and gives its sequences their pages of the KV cache.

    Only the thread whose turn it is may use it.
    """

    def __init__(self, pages: int, max_batch_tokens: int) -> None:
        self.pool = PagePool(pages)
        self.max_batch_tokens = max_batch_tokens
        self.waiting: deque[Sequence] = deque()
        self.running: list[Sequence] = []  # The oldest first.
        self.prefix_hit_tokens = 0
        self.preemptions = 0

    def plan(self) -> list[Chunk]:
        """Choose the next iteration's chunks, from running and then waiting sequences, while the token budget lasts.

        The chunks count as computed from now on. If the iteration then fails, call `retract` or `reset`.
        """
        self.release_finished()
        suspect = next((x for x in self.running if x.must_run_alone), None)
        if suspect is not None:
            suspect.must_run_alone = False
            if chunk := self._take_chunk(suspect, self.max_batch_tokens):
                return self._with_guesses([chunk])
        chunks: list[Chunk] = []
        budget = self.max_batch_tokens
        while budget:
            if len(chunks) >= len(self.running) and not self._admit_next():
                break
            chunk = self._take_chunk(self.running[len(chunks)], budget)
            if chunk is None:
                break
            chunks.append(chunk)
            budget -= chunk.end - chunk.start
        return self._with_guesses(chunks)

    def retract(self, chunks: list[Chunk]) -> None:
        """Take back the plan of an iteration that failed. What earlier iterations computed is kept."""
        unwritten: set[int] = set()
        for sequence, start, end in chunks:
            unwritten.update(sequence.pages[start // PAGE : end // PAGE])
            sequence.computed_tokens = start
        for page in unwritten:
            self.pool.remove_from_prefix_cache(page)
        # A sequence that joined in this iteration may share pages that another was about to fill.
        for sequence in self.running:
            full_pages = sequence.pages[: sequence.computed_tokens // PAGE]
            first_unwritten = next((number for number, page in enumerate(full_pages) if page in unwritten), None)
            if first_unwritten is not None:
                self.pool.release(sequence.pages[first_unwritten:])
                del sequence.pages[first_unwritten:]
                sequence.computed_tokens = first_unwritten * PAGE

    def release_finished(self) -> None:
        """Remove the running sequences that have finished or were cancelled, and release their pages."""
        for sequence in [x for x in self.running if x.finish_reason]:
            self.running.remove(sequence)
            self._release_pages(sequence)

    def drop_finished_from_queue(self) -> None:
        """Remove the sequences that were cancelled while they waited, so that a busy model does not pile them up."""
        self.waiting = deque(x for x in self.waiting if not x.finish_reason)

    def reset(self) -> None:
        """Forget every sequence and empty the KV cache. After an interrupt, neither can be trusted."""
        self.pool = PagePool(self.pool.count)
        self.waiting = deque()
        self.running = []

    def _take_chunk(self, sequence: Sequence, budget: int) -> Chunk | None:
        """Plan up to `budget` more tokens of a running sequence. Return None if there are no pages for them."""
        sequence.guesses = []
        start = sequence.computed_tokens
        end = min(len(sequence.tokens), start + budget)
        if not self._allocate_pages(sequence, end):
            return None
        # Each layer writes all its keys before it reads any, so even this iteration's requests can share these.
        # The last iteration's guesses may have filled one more.
        first = max(start - MAX_GUESSES, 0) if sequence.speculates else start
        for number in range(first // PAGE, end // PAGE):
            self.pool.add_to_prefix_cache(sequence.pages[number], _prefix_hash(sequence, number))
        sequence.computed_tokens = end
        return Chunk(sequence, start, end)

    def _with_guesses(self, chunks: list[Chunk]) -> list[Chunk]:
        """Extend the chunks that end in a sampled token by guesses, in the rows and pages that are to spare."""
        spare_rows = min(self.max_batch_tokens, MAX_SPECULATING_BATCH) - sum(x.end - x.start for x in chunks)
        extended = []
        for sequence, start, end in chunks:
            spare_slots = (len(sequence.pages) + self.pool.available) * PAGE - end
            room = min(spare_rows, spare_slots, sequence.max_length - end - 1)
            if sequence.speculates and sequence.logits is None and end == len(sequence.tokens) and room > 0:
                sequence.guesses = guess(sequence.tokens)[:room]
                spare_rows -= len(sequence.guesses)
                self._allocate_pages(sequence, end + len(sequence.guesses))
            extended.append(Chunk(sequence, start, end + len(sequence.guesses)))
        return extended

    def _admit_next(self) -> bool:
        """Start running the first waiting sequence, and tell whether there was one that fits.

        There must be pages for its whole prompt, or it would soon be preempted.
        """
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        self._acquire_cached_prefix(sequence)
        missing_pages = pages_for(len(sequence.tokens)) - len(sequence.pages)
        if missing_pages > self.pool.available:
            self._release_pages(sequence)
            return False
        sequence.computed_tokens = len(sequence.pages) * PAGE
        self.prefix_hit_tokens += sequence.computed_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _acquire_cached_prefix(self, sequence: Sequence) -> None:
        """Start a sequence's page table with as many of its leading pages as the prefix cache has."""
        # A token whose logits are needed has to be computed, even if its keys and values are cached.
        for number in range(sequence.next_logits_position // PAGE):
            page = self.pool.acquire_cached(_prefix_hash(sequence, number))
            if page is None:
                break
            sequence.pages.append(page)

    def _allocate_pages(self, sequence: Sequence, length: int) -> bool:
        """Give `sequence` pages for `length` tokens, preempting newer ones if need be. Tell whether it got them."""
        while len(sequence.pages) < pages_for(length):
            if self.pool.available:
                sequence.pages.append(self.pool.allocate())
            elif self.running[-1] is sequence:
                return False
            else:
                self._preempt_newest()
        return True

    def _preempt_newest(self) -> None:
        newest = self.running.pop()
        self._release_pages(newest)
        self.waiting.appendleft(newest)
        self.preemptions += 1

    def _release_pages(self, sequence: Sequence) -> None:
        self.pool.release(sequence.pages)
        sequence.forget_pages()


def _prefix_hash(sequence: Sequence, number: int) -> bytes:
    """Return the prefix cache's key for a sequence's page `number`, which covers all tokens up to the page's end."""
    hashes = sequence.page_hashes
    while len(hashes) <= number:
        start = len(hashes) * PAGE
        previous = hashes[-1] if hashes else b""
        hashes.append(page_hash(previous, sequence.tokens[start : start + PAGE]))
    return hashes[number]
