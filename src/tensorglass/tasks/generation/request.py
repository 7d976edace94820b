"""The user's handle on one generation request, which `LanguageModel.submit` returns."""

from collections.abc import Iterator
from typing import Any

from tensorglass.tasks.generation.loop import GenerationLoop
from tensorglass.tasks.generation.sequence import Sequence


class Request:
    """A submitted prompt, whose answer can be waited for, streamed or cancelled.

    Iterating over it yields pieces of text as they are generated, or token ids if the prompt was ids.
    """

    def __init__(self, loop: GenerationLoop, sequence: Sequence, is_text: bool) -> None:
        """Wrap a sequence for the user, who gets requests from `LanguageModel.submit` and never makes one."""
        self._loop = loop
        self._sequence = sequence
        self._is_text = is_text

    @property
    def id(self) -> int | str:
        """The id by which dumps and profiles refer to this request."""
        return self._sequence.id

    @property
    def prompt_tokens(self) -> list[int]:
        return self._sequence.tokens[: self._sequence.prompt_length]

    @property
    def tokens(self) -> list[int]:
        """The token ids that have been generated so far, without the prompt's."""
        return self._sequence.tokens[self._sequence.prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        """Why the request ended: "stop", "length", "cancelled" or "error". It is None until then."""
        return self._sequence.finish_reason

    def result(self) -> Any:
        """Wait for the request to finish, and return the generated text, or token ids if the prompt was ids."""
        sequence = self._sequence
        self._loop.run_until(lambda: sequence.finish_reason)
        if sequence.error:
            raise sequence.error
        if not self._is_text:
            return self.tokens
        text = "".join(sequence.pieces)
        if self.finish_reason == "cancelled" and sequence.text_stream:
            text += sequence.text_stream.held_back
        return text

    def cancel(self) -> None:
        """Stop generating for this request, which keeps its output so far. Any thread may call this."""
        if not self._sequence.finish_reason:
            self._sequence.finish_reason = "cancelled"
            self._loop.release_cancelled()

    def __iter__(self) -> Iterator[Any]:
        """Yield each new piece of text or token id, running iterations as needed. Then raise any error."""
        sequence = self._sequence
        output = sequence.pieces if self._is_text else sequence.tokens
        position = 0 if self._is_text else sequence.prompt_length
        while True:
            self._loop.run_until(lambda: len(output) > position or sequence.finish_reason)  # noqa: B023
            if len(output) == position:
                break
            yield output[position]
            position += 1
        self.result()

    def __repr__(self) -> str:
        return f"<Request {self.id!r}: {len(self.tokens)} new tokens, {self.finish_reason or 'not finished'}>"
