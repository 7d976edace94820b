"""Who holds which page of the cache. A full page is known by a digest of all the tokens up to its end."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Sequence


def page_digest(before: bytes, tokens: Sequence[int]) -> bytes:
    return hashlib.blake2b(before + array("q", tokens).tobytes(), digest_size=16).digest()


class PagePool:
    """A full page that nobody holds keeps its contents for a later request, until it is the only kind left."""

    def __init__(self, count: int) -> None:
        self.count, self.touched = count, 0
        self._holders: Counter[int] = Counter()
        self._blank: list[int] = []
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.count - len(self._holders)

    def take(self) -> int:
        if self._blank:
            page = self._blank.pop()
        elif self.touched < self.count:
            page, self.touched = self.touched, self.touched + 1
        else:
            page, _ = self._idle.popitem(last=False)
            del self._by_digest[self._digests.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, digest: bytes) -> int | None:
        if (page := self._by_digest.get(digest)) is not None:
            self._holders[page] += 1
            self._idle.pop(page, None)
        return page

    def publish(self, page: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest], self._digests[page] = page, digest

    def release(self, pages: Sequence[int]) -> None:
        """The last first, so that a prefix's start outlives its end."""
        for page in reversed(pages):
            self._holders[page] -= 1
            if not self._holders[page]:
                del self._holders[page]
                if page in self._digests:
                    self._idle[page] = None
                else:
                    self._blank.append(page)
