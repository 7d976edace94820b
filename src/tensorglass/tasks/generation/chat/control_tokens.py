"""Implements `sanitize_control_tokens`: only the template's own text may become the tokens that structure a chat.

Each control token in the user's data is put between two marks before the template runs. What lies between marks is
then tokenized as plain text.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.tokenizer import Tokenizer

# These private-use characters are Transformers' choice. A template can see them, so ours must be the same.
_OPENING = "\U000f0000"
_CLOSING = "\U000f0001"
_MARK = re.compile(f"[{_OPENING}{_CLOSING}]")

Encode = Callable[[str], list[int]]


def _any_of(tokens: Iterable[str]) -> str:
    """Make a pattern that matches the longest of `tokens` that it can, and nothing if there are none."""
    return "|".join(re.escape(token) for token in sorted(tokens, key=len, reverse=True)) or "(?!)"


def mark_control_tokens(data: Any, control_tokens: Iterable[str]) -> Any:
    """Copy plain data, with marks around each control token in its strings. The keys of dicts are left as they are."""
    pattern = re.compile(_any_of(control_tokens))

    def marked(value: Any) -> Any:
        if isinstance(value, str):
            # Marks in the user's own text could undo ours.
            return pattern.sub(lambda found: _OPENING + found[0] + _CLOSING, _MARK.sub("", value))
        if isinstance(value, dict):
            return {key: marked(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [marked(item) for item in value]
        return value

    return marked(data)


def encode_marked(tokenizer: Tokenizer, text: str) -> list[int]:
    """Tokenize a chat that was rendered from marked data.

    A mark that the template has parted from its partner still cuts the text, so no control token can form across it.
    """
    encode = functools.partial(tokenizer.encode, add_special_tokens=False)
    newline = encode("\n")

    def continuing(encode_piece: Encode, piece: str) -> list[int]:
        """Tokenize a piece after a newline, since SentencePiece would put a space before the start of a text."""
        tokens = encode_piece("\n" + piece)
        return tokens[len(newline) :] if tokens[: len(newline)] == newline else encode_piece(piece)

    first, *rest = re.split(f"{_OPENING}({_any_of(tokenizer.added_tokens)}){_CLOSING}|{_MARK.pattern}", text)
    tokens = encode(first)
    for control_token, following in zip(rest[::2], rest[1::2], strict=True):
        if control_token:
            spelled_out = continuing(tokenizer.encode_plain, control_token)
            if tokenizer.id_of(control_token) in spelled_out:
                raise InputError(f"The chat holds {control_token!r}, which this tokenizer can't encode as plain text.")
            tokens += spelled_out
        if following:
            tokens += continuing(encode, following)
    return tokens
