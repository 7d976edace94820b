"""Notices changes to objects by comparing words of their memory, in one native call.

After a model has run, the caches hold none of its Python objects. Asking each object in turn then waits for one
cache miss after another, whereas the loads from a list of addresses overlap.
"""

import ctypes
from collections.abc import Callable, Iterable

import numpy as np

WORD = 8

# The launcher's `words_match`. It must hold the GIL, so that no object is freed while it reads.
WordsMatch = Callable[[int, int], int]

_word_at = ctypes.c_int64.from_address


def read_word(address: int) -> int:
    return _word_at(address).value


class WordList:
    """The words to watch, each with the value that it had when it was added.

    They are compared in order. So a word inside an object must come after those that prove the object to be alive.
    """

    def __init__(self) -> None:
        self.values: dict[int, int] = {}
        # These keep readable the words that no earlier one vouches for.
        self.owners: list[object] = []

    def add(self, address: int) -> int:
        """Watch the word at `address`, and give its value."""
        return self.values.setdefault(address, read_word(address))

    def extend(self, addresses: Iterable[int]) -> None:
        for address in addresses:
            self.add(address)


class WatchedWords:
    """A `WordList` in the form that native code reads."""

    def __init__(self, words: WordList, words_match: WordsMatch) -> None:
        self._pairs = np.array(list(words.values.items()), np.int64)
        self._arguments = (self._pairs.ctypes.data, len(self._pairs))
        self._owners = words.owners
        self._words_match = words_match

    def are_unchanged(self) -> bool:
        return bool(self._words_match(*self._arguments))
