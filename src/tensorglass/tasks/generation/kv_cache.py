"""Allocates the pages of the KV cache, and keeps the prefix cache through which requests share them.

A page (a block, in vLLM) holds the keys and values of `PAGE` tokens. This module deals only in page numbers.
"""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def page_hash(previous_hash: bytes, tokens: Sequence[int]) -> bytes:
    """Hash a full page's tokens with the previous page's hash, so that the result identifies the whole prefix."""
    return hashlib.blake2b(previous_hash + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A reference-counting allocator of KV cache pages, with a prefix cache that finds full pages by their hash.

    A cached page that no request holds keeps its contents. It is evicted, least recently used first, only when
    there is no other page to allocate.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self.touched = 0  # The pages from this number on have never been allocated.
        self._ref_counts: Counter[int] = Counter()
        self._free: list[int] = []  # Released, and not in the prefix cache.
        self._evictable: OrderedDict[int, None] = OrderedDict()  # Released, but still in the prefix cache.
        self._page_by_hash: dict[bytes, int] = {}
        self._hash_by_page: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        """The number of pages that no request holds."""
        return self.count - len(self._ref_counts)

    def allocate(self) -> int:
        """Take a page for a request to fill, evicting one from the prefix cache if need be. One must be available."""
        if self._free:
            page = self._free.pop()
        elif self.touched < self.count:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._evictable.popitem(last=False)
            evicted_hash = self._hash_by_page.pop(page)
            del self._page_by_hash[evicted_hash]
        self._ref_counts[page] = 1
        return page

    def acquire_cached(self, prefix_hash: bytes) -> int | None:
        """Look a page up in the prefix cache and take a reference to it. Returns None on a miss."""
        page = self._page_by_hash.get(prefix_hash)
        if page is not None:
            self._ref_counts[page] += 1
            self._evictable.pop(page, None)
        return page

    def add_to_prefix_cache(self, page: int, prefix_hash: bytes) -> None:
        """Let other requests find a full page by its hash, unless another page is already cached under that hash."""
        if prefix_hash not in self._page_by_hash:
            self._page_by_hash[prefix_hash] = page
            self._hash_by_page[page] = prefix_hash

    def remove_from_prefix_cache(self, page: int) -> None:
        """Keep other requests from finding a page that a request holds, because its contents were never computed."""
        if page in self._hash_by_page:
            del self._page_by_hash[self._hash_by_page.pop(page)]

    def release(self, pages: Sequence[int]) -> None:
        """Drop one reference to each of a request's pages.

        The last page goes first, so that the end of a prefix is evicted before its start.
        """
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page]:
                continue
            del self._ref_counts[page]
            if page in self._hash_by_page:
                self._evictable[page] = None
            else:
                self._free.append(page)
