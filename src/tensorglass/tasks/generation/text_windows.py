"""Cuts a user's texts into windows of tokens, for calibrating a model and for measuring it."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.arguments import to_python

WINDOW_TOKENS = 512


def windows_of(texts: Any, encode: Callable[[str], list[int]], length: int, most_tokens: int) -> list[list[int]]:
    """Cut a string, or a list of strings or of lists of ids, into windows of up to `length` tokens.

    A string's windows each start as a prompt does, with the tokenizer's start token if it adds one. Without that, such
    a model's activations are unlike those that it has in use.

    If there are more than `most_tokens`, the windows that are kept are spread evenly over all of them.
    """
    listed = [texts] if isinstance(texts, str) else to_python(texts)
    if not isinstance(listed, list | tuple):
        raise InputError(f"The texts should be a string or a list, not a {type(texts).__name__}.")
    windows = []
    for text in map(to_python, listed):
        tokens = encode(text) if isinstance(text, str) else text
        if not isinstance(tokens, list | tuple) or not all(type(token) is int for token in tokens):
            raise InputError("Each text should be a string or a list of token ids.")
        opening = _common_start(encode(""), tokens)[: length - 1] if isinstance(text, str) else []
        step = length - len(opening)
        cut = ([*opening, *tokens[start : start + step]] for start in range(len(opening), len(tokens), step))
        # A window needs a token to read and one to predict.
        windows += [window for window in cut if len(window) > 1]
    if not windows:
        raise InputError("The texts are empty, or have only one token each.")
    count = min(len(windows), max(len(windows) * most_tokens // sum(map(len, windows)), 1))
    return [windows[n * len(windows) // count] for n in range(count)]


def _common_start(first: Sequence[int], second: Sequence[int]) -> list[int]:
    pairs = zip(first, second, strict=False)
    return [token for token, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)]
