"""What `LanguageModel.submit` returns."""

from collections.abc import Iterator
from typing import Any

from tensorglass.tasks.generation.loop import Loop
from tensorglass.tasks.generation.sequence import Sequence


class Request:
    """Iterating gives pieces of text as they are made, or token ids if the prompt was ids."""

    def __init__(self, loop: Loop, sequence: Sequence, is_text: bool) -> None:
        """Requests are made by `LanguageModel.submit`."""
        self._loop, self._sequence, self._is_text = loop, sequence, is_text

    @property
    def id(self) -> int | str:
        """As dumps and profiles name it."""
        return self._sequence.id

    @property
    def prompt_tokens(self) -> list[int]:
        return self._sequence.tokens[: self._sequence.prompt_length]

    @property
    def tokens(self) -> list[int]:
        """The new ones so far."""
        return self._sequence.tokens[self._sequence.prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        """One of "stop", "length", "cancelled" or "error", or None until then."""
        return self._sequence.finish_reason

    def result(self) -> Any:
        """Waits for the end. Gives the new text, or the new token ids if the prompt was ids."""
        self._loop.run_until(lambda: self._sequence.finish_reason)
        if self._sequence.error:
            raise self._sequence.error
        if self.finish_reason == "cancelled" and self._is_text and (stream := self._sequence.stream):
            return "".join(self._sequence.pieces) + stream.held
        return "".join(self._sequence.pieces) if self._is_text else self.tokens

    def cancel(self) -> None:
        """From any thread. It keeps what it has made."""
        if not self._sequence.finish_reason:
            self._sequence.finish_reason = "cancelled"
            self._loop.tidy()

    def __iter__(self) -> Iterator[Any]:
        sequence = self._sequence
        made, seen = (sequence.pieces, 0) if self._is_text else (sequence.tokens, sequence.prompt_length)
        while True:
            self._loop.run_until(lambda: len(made) > seen or sequence.finish_reason)  # noqa: B023
            if len(made) == seen:
                break
            yield made[seen]
            seen += 1
        self.result()

    def __repr__(self) -> str:
        return f"<Request {self.id!r}: {len(self.tokens)} new tokens, {self.finish_reason or 'not finished'}>"
