"""Separates an answer's tool calls from its text, as it streams. The result does not depend on how it is cut up."""

import hashlib
import re
from collections.abc import Iterable

from tensorglass.tasks.generation.answer import ToolCall
from tensorglass.tasks.generation.detokenizer import start_of_partial_match
from tensorglass.tasks.generation.tool_calls.bodies import Call, Incomplete, read_calls
from tensorglass.tasks.generation.tool_calls.formats import CLOSINGS, OPENINGS
from tensorglass.tasks.generation.tool_calls.offer import Offer

# Mistral's templates refuse an id of any other length.
ID_CHARACTERS = 9
_OPENING = re.compile("|".join(map(re.escape, OPENINGS)))
_AFTER_CALL = re.compile(rf"(?:[\s;]|{'|'.join(map(re.escape, CLOSINGS))})*")


class CallParser:
    """Takes an answer's text piece by piece, and holds back only what may yet turn out to belong to a call.

    A call without a marker counts only at the answer's start or after another call. Whatever is not a whole call of
    an offered tool stays in the text.
    """

    def __init__(self, offer: Offer, prompt: list[int]) -> None:
        self._offer = offer
        self._prompt = prompt
        self._unread = ""
        self._space = ""  # Whitespace that was read, and is dropped if only calls follow.
        self._may_be_unmarked = True
        self._is_after_call = False
        self._count = 0
        names = offer.parameters
        self._unmarked_starts = ['{"name"', '{"type"', '[{"name"', "<function=", *(f"[{name}(" for name in names)]

    def feed(self, piece: str, is_last: bool) -> tuple[str, list[ToolCall]]:
        """Read the next piece. Return the text and the calls that are now certain."""
        self._unread += piece
        text = ""
        calls: list[Call] = []
        while self._unread:
            try:
                length, found = self._read(is_last)
            except Incomplete:
                break
            read, self._unread = self._unread[:length], self._unread[length:]
            if found is None:
                text += self._without_last_space(read)
            else:
                calls += found
        if is_last and not (calls or self._count):
            text += self._space
            self._space = ""
        return text, self._numbered(calls)

    def _read(self, is_last: bool) -> tuple[int, list[Call] | None]:
        """Say how many of the unread characters are certain, and the calls in them, or None if they are text."""
        unread = self._unread
        if self._is_after_call:
            trailer = _AFTER_CALL.match(unread)
            if trailer and trailer[0]:
                return trailer.end(), []
            if not is_last and any(closing.startswith(unread) for closing in CLOSINGS):
                raise Incomplete
            self._is_after_call = False
        if unread[0].isspace():
            return len(unread) - len(unread.lstrip()), None
        opening = _OPENING.match(unread)
        if opening or (self._may_be_unmarked and self._may_start_call(unread)):
            body = unread[opening.end() if opening else 0 :].lstrip()
            try:
                calls, end = read_calls(body, self._offer.parameters)
                self._is_after_call = True
                self._may_be_unmarked = True
                return len(unread) - len(body) + end, calls
            except Incomplete:
                if not is_last:
                    raise
            except ValueError:
                pass
        length = self._text_length(is_last)
        self._may_be_unmarked = False
        return length, None

    def _may_start_call(self, text: str) -> bool:
        compact = "".join(text.split())
        return any(start.startswith(compact) or compact.startswith(start) for start in self._unmarked_starts)

    def _text_length(self, is_last: bool) -> int:
        """Count the characters before the next place where a marker is, or may be."""
        if following := _OPENING.search(self._unread, 1):
            return following.start()
        length = len(self._unread) if is_last else start_of_partial_match(self._unread, OPENINGS)
        if not length:
            raise Incomplete
        return length

    def _without_last_space(self, read: str) -> str:
        text = self._space + read
        certain = text.rstrip()
        self._space = text[len(certain) :]
        return certain

    def _numbered(self, calls: Iterable[Call]) -> list[ToolCall]:
        """Give each call an id. That follows from the chat so far, so it is the same on every rank and every run."""
        numbered = []
        for call in calls:
            if self._offer.is_parallel or not self._count:
                digest = hashlib.sha256(ascii([self._prompt, self._count, call]).encode()).hexdigest()
                numbered.append(ToolCall(digest[:ID_CHARACTERS], call.name, call.arguments))
            self._count += 1
        return numbered
