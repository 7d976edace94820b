"""Continuous batching with chunked prefill: decides which tokens of which requests the next iteration computes.

The oldest request goes first, so a decode is never held up by more than one chunk of a newer request's prefill.
A request that needs a page when none is available preempts the newest one. That goes back to the waiting queue, and
later recomputes whatever it can't find in the prefix cache.

A recurrent state is never updated in place. An iteration reads one slot and writes another, so one that fails leaves
the state as it was. Only a sequence's latest state is kept, so such a model shares no prefix and makes no guesses.

A request's beams share the pages of what they have in common, and one copies its last page before it writes there. A
search that is preempted starts again. An encoder's input has pages too, and its sequences bypass the prefix cache.
"""

import itertools
from collections import deque
from typing import NamedTuple

from tensorglass.ir.paging import PAGE
from tensorglass.tasks.generation.kv_cache import NO_PAGE, CacheLayout, CacheMemory, page_hash, pages_for
from tensorglass.tasks.generation.prompt_lookup import MAX_GUESSES, guess
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.source import SourcePages

# A larger batch is bound by arithmetic, and there a guess costs as much as the token that it might save.
MAX_SPECULATING_BATCH = 16


class Chunk(NamedTuple):
    """The positions `start..end` of a sequence that one iteration computes: part of a prefill, or a decode token.

    It may run on into the sequence's guesses.
    """

    sequence: Sequence
    start: int
    end: int


class LongRope(NamedTuple):
    """Says when a model switches to its RoPE frequencies for long sequences: at lengths above `threshold`.

    A longer prompt has them throughout. If the model `recomputes`, so does an answer once it gets that long.
    """

    threshold: int
    recomputes: bool


class Scheduler:
    """Chooses each iteration's batch within a token budget, and gives its sequences their pages of the KV cache.

    Only the thread whose turn it is may use it.
    """

    def __init__(self, layout: CacheLayout, max_batch_tokens: int, long_rope: LongRope | None = None) -> None:
        self.memory = CacheMemory(layout)
        self._sources = SourcePages(self.memory)
        self._has_state = layout.state_bytes > 0
        self._long_rope = long_rope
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
            if taken := self._take_chunks(suspect, self.max_batch_tokens):
                return self._with_guesses(taken)
        chunks: list[Chunk] = []
        budget = self.max_batch_tokens
        # Encoding counts against the budget only where it would hold up answers that are under way.
        is_under_way = bool(self.running)
        for number in itertools.count():
            if budget <= 0 or (number >= len(self.running) and not self._admit_next()):
                break
            sequence = self.running[number]
            taken = self._take_chunks(sequence, budget)
            if not taken:
                break
            chunks += taken
            for chunk in taken:
                budget -= chunk.end - chunk.start
            if is_under_way and sequence.source and not sequence.source.is_encoded:
                budget -= sequence.source.length
        return self._with_guesses(chunks)

    def retract(self, chunks: list[Chunk]) -> None:
        """Take back the plan of an iteration that failed. What earlier iterations computed is kept."""
        for sequence, start, _ in chunks:
            sequence.computed_tokens = start
            if sequence.next_state is not None:
                self.memory.states.release([sequence.next_state])
                sequence.next_state = None
        misled = []
        branches = [x for sequence in self.running for x in sequence.branches]
        for n, pool in enumerate(self.memory.pools):
            unwritten = {page for x, start, end in chunks for page in x.pages[n][start // PAGE : end // PAGE]}
            for page in unwritten:
                pool.remove_from_prefix_cache(page)
            # A sequence that joined in this iteration may share pages that another was about to fill.
            misled += [x for x in branches if not unwritten.isdisjoint(x.pages[n][: x.computed_tokens // PAGE])]
        for sequence in misled:
            self._start_over(sequence)

    def release_finished(self) -> None:
        """Remove the running sequences that have finished or were cancelled, and release what no sequence needs."""
        for sequence in [x for x in self.running if x.finish_reason]:
            self.running.remove(sequence)
            self._release_pages(sequence)
        for sequence in self.running:
            for branch in sequence.branches:
                self._release_outdated(branch)
            if sequence.has_stepped:
                self._replace_beams(sequence)
        self._sources.release_unused(x.source for x in self.running)

    def drop_finished_from_queue(self) -> None:
        """Remove the sequences that were cancelled while they waited, so that a busy model does not pile them up."""
        self.waiting = deque(x for x in self.waiting if not x.finish_reason)

    def reset(self) -> None:
        """Forget every sequence and empty the KV cache. After an interrupt, neither can be trusted."""
        self._sources.forget()
        self.memory = CacheMemory(self.memory.layout)
        self._sources = SourcePages(self.memory)
        self.waiting = deque()
        self.running = []

    def _take_chunks(self, request: Sequence, budget: int) -> list[Chunk]:
        """Plan a chunk for each of a request's branches that still lacks its logits, while tokens and pages last."""
        chunks = []
        for branch in request.branches:
            if branch.search_logits is None and budget:
                chunk = self._take_chunk(branch, budget)
                if chunk is None:
                    break
                chunks.append(chunk)
                budget -= chunk.end - chunk.start
        return chunks

    def _take_chunk(self, sequence: Sequence, budget: int) -> Chunk | None:
        """Plan up to `budget` more tokens of a running sequence. Return None if there are no pages for them."""
        sequence.guesses = []
        if self._starts_long(sequence) != sequence.starts_long:
            self._start_over(sequence)
        start = sequence.computed_tokens
        end = min(len(sequence.tokens), start + budget)
        while self._missing_bytes(sequence, end) > self.memory.available:
            if self._sources.evict_idle(x.source for x in self.running):
                continue
            if self.running[-1] is not sequence.request:
                self._preempt_newest()
            elif len(self.running) == 1 and end - start > 1:  # A window's pages may fit only a shorter chunk.
                end -= (end - start) // 2
            else:
                return None
        self._allocate_pages(sequence, end)
        if self._has_state:
            sequence.next_state = self.memory.allocate(self.memory.states)
        elif sequence.source is None:
            self._add_to_prefix_cache(sequence, start, end)
        sequence.computed_tokens = end
        return Chunk(sequence, start, end)

    def _add_to_prefix_cache(self, sequence: Sequence, start: int, end: int) -> None:
        """Offer the pages that a chunk fills to other sequences.

        Each layer writes all its keys before it reads any, so even this iteration's sequences can share them.
        """
        # The last iteration's guesses may have filled one more.
        first = max(start - MAX_GUESSES, 0) if sequence.speculates else start
        for number in range(first // PAGE, end // PAGE):
            for pool, table in zip(self.memory.pools, sequence.pages, strict=True):
                pool.add_to_prefix_cache(table[number], _prefix_hash(sequence, number))

    def _with_guesses(self, chunks: list[Chunk]) -> list[Chunk]:
        """Extend the chunks that end in a sampled token by guesses, in the rows and pages that are to spare."""
        if self._has_state:
            return chunks
        spare_rows = min(self.max_batch_tokens, MAX_SPECULATING_BATCH) - sum(x.end - x.start for x in chunks)
        extended = []
        for sequence, start, end in chunks:
            if sequence.speculates and sequence.logits is None and end == len(sequence.tokens):
                room = min(spare_rows, self._room_for_guesses(sequence))
                sequence.guesses = guess(sequence.tokens)[:room] if room > 0 else []
                spare_rows -= len(sequence.guesses)
                self._allocate_pages(sequence, end + len(sequence.guesses))
            extended.append(Chunk(sequence, start, end + len(sequence.guesses)))
        return extended

    def _room_for_guesses(self, sequence: Sequence) -> int:
        """Count the positions after a sequence's last token that can be computed along with it."""
        pages = len(sequence.pages[0]) + self.memory.available // self.memory.layout.page_bytes
        end = min(pages * PAGE, sequence.max_length - 1)
        if self._long_rope and self._long_rope.recomputes and not sequence.starts_long:
            end = min(end, self._long_rope.threshold)
        return end - len(sequence.tokens)

    def _admit_next(self) -> bool:
        """Start running the first waiting sequence, and tell whether there was one that fits.

        There must be pages for its whole prompt, or it would soon be preempted.
        """
        while self.waiting and self.waiting[0].finish_reason:
            self.waiting.popleft()
        if not self.waiting:
            return False
        sequence = self.waiting[0]
        self._start_over(sequence)
        layout = self.memory.layout
        tables = zip(layout.kinds, sequence.pages, strict=True)
        cached_bytes = sum((len(table) - table.count(NO_PAGE)) * kind.bytes for kind, table in tables)
        needed = self._bytes_to_start(sequence) - cached_bytes + self._sources.missing_bytes(sequence.source)
        while needed > self.memory.available:
            if not self._sources.evict_idle(x.source for x in (*self.running, sequence)):
                self._release_pages(sequence)
                return False
        self._sources.allocate(sequence.source)
        self.prefix_hit_tokens += sequence.computed_tokens
        self.running.append(self.waiting.popleft())
        return True

    def _bytes_to_start(self, sequence: Sequence) -> int:
        """Return the memory that a sequence's prompt needs. A search waits for more, as preemption undoes it."""
        layout = self.memory.layout
        if sequence.search is None or not self.running:
            return layout.bytes_for(len(sequence.tokens))
        return layout.bytes_for(sequence.max_length, sequence.search.width, sequence.prompt_length)

    def _replace_beams(self, request: Sequence) -> None:
        """Make a sequence for each of the search's new beams, which shares its parent's pages and state."""
        assert request.search is not None
        parents = request.branches
        beams = [parents[beam.parent].fork(beam.tokens) for beam in request.search.beams]
        for beam in beams:
            for pool, table in zip(self.memory.pools, beam.pages, strict=True):
                pool.share(table)
            self.memory.states.share([] if beam.state is None else [beam.state])
        self._release_pages(request)
        request.beams = beams

    def _starts_long(self, sequence: Sequence) -> bool:
        """Tell whether even a sequence's first tokens have the RoPE frequencies for long sequences."""
        if self._long_rope is None:
            return False
        length = len(sequence.tokens) if self._long_rope.recomputes else sequence.prompt_length
        return length > self._long_rope.threshold

    def _start_over(self, sequence: Sequence) -> None:
        """Replace whatever a sequence holds with the longest prefix that the prefix cache has."""
        self._release_pages(sequence)
        if self._starts_long(sequence) != sequence.starts_long:
            sequence.page_hashes = []
            sequence.starts_long = not sequence.starts_long
        count = self._cached_prefix_pages(sequence)
        tables = []
        for pool in self.memory.pools:
            first = pool.kind.first_visible(count * PAGE)
            visible = [pool.find_cached(_prefix_hash(sequence, number)) for number in range(first, count)]
            pool.share(visible)
            tables.append([NO_PAGE] * first + visible)
        sequence.pages = tables
        sequence.computed_tokens = count * PAGE

    def _cached_prefix_pages(self, sequence: Sequence) -> int:
        """Count the leading pages that a sequence can skip, since all that its next token attends to is cached."""
        if self._has_state or sequence.source or not sequence.request.reads_prefix_cache:
            return 0
        pools = self.memory.pools
        last_misses = dict.fromkeys(pools, -1)
        count = 0
        # A token whose logits are needed has to be computed, even if its keys and values are cached.
        for number in range(sequence.next_logits_position // PAGE):
            for pool in pools:
                if pool.find_cached(_prefix_hash(sequence, number)) == NO_PAGE:
                    if pool.kind.window is None:
                        return count
                    last_misses[pool] = number
            if all(last_misses[pool] < pool.kind.first_visible((number + 1) * PAGE) for pool in pools):
                count = number + 1
        return count

    def _missing_bytes(self, sequence: Sequence, length: int) -> int:
        """Return the further memory that a sequence needs for an iteration that takes it to `length` tokens."""
        layout = self.memory.layout
        missing_pages = max(pages_for(length) - len(sequence.pages[0]), 0) if layout.kinds else 0
        missing_pages += self._shares_last_page(sequence)
        return missing_pages * layout.page_bytes + layout.state_bytes

    def _shares_last_page(self, sequence: Sequence) -> bool:
        """Tell whether a beam is about to write to a page that another holds too."""
        if sequence.owner is None or not sequence.pages or not sequence.computed_tokens % PAGE:
            return False
        return self.memory.pools[0].is_shared(sequence.pages[0][sequence.computed_tokens // PAGE])

    def _allocate_pages(self, sequence: Sequence, length: int) -> None:
        """Give `sequence` pages that it can write, for `length` tokens. They must be available."""
        must_copy = self._shares_last_page(sequence)
        for pool, table in zip(self.memory.pools, sequence.pages, strict=True):
            if must_copy:
                number = sequence.computed_tokens // PAGE
                table[number] = self.memory.unshare(pool, table[number])
            while len(table) < pages_for(length):
                table.append(self.memory.allocate(pool))

    def _release_outdated(self, sequence: Sequence) -> None:
        """Release the pages that have left a sequence's windows, and the state that its last iteration replaced."""
        for pool, table in zip(self.memory.pools, sequence.pages, strict=True):
            first = end = pool.kind.first_visible(sequence.computed_tokens)
            while first and table[first - 1] != NO_PAGE:
                first -= 1
            pool.release(table[first:end])
            table[first:end] = [NO_PAGE] * (end - first)
        if sequence.next_state is not None:
            self.memory.states.release([] if sequence.state is None else [sequence.state])
            sequence.state = sequence.next_state
            sequence.next_state = None

    def _preempt_newest(self) -> None:
        newest = self.running.pop()
        self._release_pages(newest)
        self._sources.release_unused(x.source for x in self.running)
        self.waiting.appendleft(newest)
        self.preemptions += 1

    def _release_pages(self, sequence: Sequence) -> None:
        for beam in sequence.beams:
            self._release_pages(beam)
        for pool, table in zip(self.memory.pools, sequence.pages, strict=False):  # One that waits has no tables.
            pool.release(table)
        self.memory.states.release([slot for slot in (sequence.state, sequence.next_state) if slot is not None])
        sequence.forget_pages()


def _prefix_hash(sequence: Sequence, number: int) -> bytes:
    """Return the prefix cache's key for a sequence's page `number`, which covers all tokens up to the page's end."""
    hashes = sequence.page_hashes
    while len(hashes) <= number:
        start = len(hashes) * PAGE
        previous = hashes[-1] if hashes else bytes([sequence.starts_long])
        hashes.append(page_hash(previous, sequence.tokens[start : start + PAGE]))
    return hashes[number]
