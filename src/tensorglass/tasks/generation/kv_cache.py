"""Allocates the pages of the KV cache and the slots of recurrent state, and keeps the prefix cache.

A page (a block, in vLLM) holds the keys and values of `PAGE` tokens, for all the layers that have one shape and one
window. Each such group of layers has a pool of pages, and all pools draw on one budget of bytes. This module deals
only in page numbers.
"""

import bisect
import functools
import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.ir.paging import PAGE

# A page table has this in place of a page that has left the sliding window.
NO_PAGE = -1
# The context length of a model that states none, and whose memory does not grow with the length.
MAX_LENGTH = 2**31 - 1


def pages_for(tokens: int) -> int:
    """Return how many pages hold that many tokens."""
    return -(-tokens // PAGE)


def page_hash(previous_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a full page's tokens with the previous page's hash, so that the result identifies the whole prefix."""
    return hashlib.blake2b(previous_hash + array("q", tokens).tobytes(), digest_size=16).digest()


@dataclass(frozen=True)
class PageKind:
    """The size of one group of layers' pages, and those layers' sliding window if they have one."""

    bytes: int
    window: int | None = None

    def first_visible(self, position: int) -> int:
        """Return the number of a sequence's first page that the token at `position` attends to."""
        return max(position + 1 - self.window, 0) // PAGE if self.window else 0

    def most_visible(self, length: int) -> int:
        """Return the most pages that any one of a sequence's first `length` tokens attends to."""
        pages = pages_for(length)
        return min(pages, pages_for(self.window - 1) + 1) if self.window else pages


@dataclass(frozen=True)
class CacheLayout:
    """What a model's requests keep between iterations, and the budget in bytes for all of that."""

    budget: int
    kinds: tuple[PageKind, ...]
    state_bytes: int = 0  # The size of one request's recurrent state.

    @property
    def page_bytes(self) -> int:
        """The size of `PAGE` tokens in all layers. In a model without attention, it is that of one state."""
        return sum(kind.bytes for kind in self.kinds) or self.state_bytes

    @functools.cached_property
    def max_length(self) -> int:
        """The longest sequence that fits the budget."""
        return bisect.bisect_right(range(1, MAX_LENGTH + 1), self.budget, key=self.bytes_for)

    def bytes_for(self, length: int, beams: int = 1, shared: int = 0) -> int:
        """Return the least memory in which a sequence, or each of its `beams`, can surely reach `length`.

        The beams have their first `shared` tokens in common. An iteration needs two copies of a state.
        """
        alone = sum(kind.most_visible(length) * kind.bytes for kind in self.kinds) + 2 * self.state_bytes
        in_common = shared // PAGE * sum(kind.bytes for kind in self.kinds if not kind.window)
        return alone + (beams - 1) * (alone - in_common)


class PagePool:
    """A reference-counting allocator of one kind of page, with a prefix cache that finds full pages by their hash.

    A cached page that no request holds keeps its contents. It is evicted, least recently used first, only when
    the budget has no room for another page.
    """

    def __init__(self, kind: PageKind) -> None:
        self.kind = kind
        self.touched = 0  # The pages from this number on have never been allocated.
        self.to_discard: list[int] = []  # Pages whose memory the runner has yet to give back to the system.
        self.to_copy: list[tuple[int, int]] = []  # Each is a page, and one that the runner has yet to fill from it.
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []  # Released, and not in the prefix cache.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Released, but still in the prefix cache.
        self._discarded: list[int] = []  # Free, and taking no memory.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def held_bytes(self) -> int:
        """The size of the pages that requests hold."""
        return len(self._ref_counts) * self.kind.bytes

    @property
    def resident_bytes(self) -> int:
        """The size of the pages that take memory, whether or not a request holds them."""
        return (self.touched - len(self._discarded)) * self.kind.bytes

    @property
    def has_free_page(self) -> bool:
        return bool(self._free)

    @property
    def has_idle_page(self) -> bool:
        """Whether a page takes memory although no request holds it."""
        return bool(self._free or self._evictable)

    def allocate_idle(self) -> int:
        """Take an idle page for a request to fill, evicting one from the prefix cache if need be."""
        page = self._pop_idle()
        self._ref_counts[page] = 1
        return page

    def allocate_new(self) -> int:
        """Take a page that has no memory yet."""
        if self._discarded:
            page = self._discarded.pop()
        else:
            page = self.touched
            self.touched += 1
        self._ref_counts[page] = 1
        return page

    def discard_idle(self) -> None:
        """Give up an idle page's memory, so that another pool can grow."""
        page = self._pop_idle()
        self._discarded.append(page)
        self.to_discard.append(page)

    def find_cached(self, prefix_hash: bytes) -> int:
        """Look a page up in the prefix cache. Returns `NO_PAGE` on a miss."""
        return self._page_by_hash.get(prefix_hash, NO_PAGE)

    def share(self, pages: Sequence[int]) -> None:
        """Take a reference to each of some pages that are held or cached."""
        for page in pages:
            if page != NO_PAGE:
                self._ref_counts[page] += 1
                self._evictable.pop(page, None)

    def is_shared(self, page: int) -> bool:
        return self._ref_counts[page] > 1

    def add_to_prefix_cache(self, page: int, prefix_hash: bytes) -> None:
        """Let other requests find a full page by its hash, unless another page is already cached under that hash."""
        if page != NO_PAGE and prefix_hash not in self._page_by_hash:
            self._page_by_hash[prefix_hash] = page
            self._hash_by_page[page] = prefix_hash

    def remove_from_prefix_cache(self, page: int) -> None:
        """Keep requests from finding a page by its hash."""
        if page in self._hash_by_page:
            del self._page_by_hash[self._hash_by_page.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each of a request's pages.

        The last page goes first, so that the end of a prefix is evicted before its start.
        """
        for page in reversed(pages):
            if page == NO_PAGE:
                continue
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)

    def _pop_idle(self) -> int:
        if self._free:
            return self._free.pop()
        page, _ = self._evictable.popitem(last=False)
        self.remove_from_prefix_cache(page)
        return page


class CacheMemory:
    """Shares one budget among a pool for each kind of page, and a pool whose pages are slots of recurrent state."""

    def __init__(self, layout: CacheLayout) -> None:
        self.layout = layout
        self.pools = [PagePool(kind) for kind in layout.kinds]
        self.states = PagePool(PageKind(layout.state_bytes))
        self.all_pools = [*self.pools, self.states]

    @property
    def held_bytes(self) -> int:
        return sum(pool.held_bytes for pool in self.all_pools)

    @property
    def available(self) -> int:
        """The bytes that no request holds."""
        return self.layout.budget - self.held_bytes

    def unshare(self, pool: PagePool, page: int) -> int:
        """Trade a reference to a shared page for a copy of it to write to. That many bytes must be available."""
        copy = self.allocate(pool)
        pool.to_copy.append((page, copy))
        pool.release([page])
        return copy

    def allocate(self, pool: PagePool) -> int:
        """Take a page of `pool` for a request to fill. That many bytes must be available."""
        if pool.has_free_page:
            return pool.allocate_idle()
        while sum(x.resident_bytes for x in self.all_pools) + pool.kind.bytes > self.layout.budget:
            # What the prefix cache holds goes last.
            donor = next((x for x in self.all_pools if x.has_free_page), None)
            if donor is None and pool.has_idle_page:
                return pool.allocate_idle()
            (donor or next(x for x in self.all_pools if x.has_idle_page)).discard_idle()
        return pool.allocate_new()
