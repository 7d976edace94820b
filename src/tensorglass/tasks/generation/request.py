"""The user's handle on one generation request, which `LanguageModel.submit` returns."""

import functools
from collections.abc import Iterator
from typing import Any

from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.loop import RequestLoop


class Request:
    """A submitted prompt, whose answer can be waited for, streamed or cancelled.

    Iterating over it yields pieces of text as they are generated, or token ids if the prompt was ids.
    """

    def __init__(self, loop: RequestLoop[Sequence], sequence: Sequence, is_text: bool) -> None:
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
        """The prompt's token ids. For an encoder-decoder, those are what the encoder reads."""
        sequence = self._sequence
        return sequence.tokens[: sequence.prompt_length] if sequence.source is None else sequence.source.input.tolist()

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
        self._loop.wait(sequence)
        if sequence.error:
            raise sequence.error
        return "".join(self._outputs_from(0)) if self._is_text else self.tokens

    def cancel(self) -> None:
        """Stop generating for this request, which keeps its output so far. Any thread may call this."""
        self._loop.cancel(self._sequence)

    def __iter__(self) -> Iterator[Any]:
        """Yield each new piece of text or token id, running iterations as needed. Then raise any error."""
        count = 0
        has_ended = False
        while not has_ended:
            self._loop.wait(self._sequence, functools.partial(self._outputs_from, count))
            # This is read first, so that no output that comes with the end is missed.
            has_ended = self.finish_reason is not None
            outputs = self._outputs_from(count)
            count += len(outputs)
            yield from outputs
        self.result()

    def _outputs_from(self, start: int) -> list[Any]:
        """List the pieces of text or the token ids so far, without the first `start`."""
        sequence = self._sequence
        if not self._is_text:
            return sequence.tokens[sequence.prompt_length + start :]
        is_cancelled = sequence.finish_reason == "cancelled"
        stream = sequence.text_stream
        assert stream is not None
        pieces = (*stream.pieces, stream.held_back) if is_cancelled and stream.held_back else stream.pieces
        return list(pieces[start:])

    def __repr__(self) -> str:
        return f"<Request {self.id!r}: {len(self.tokens)} new tokens, {self.finish_reason or 'not finished'}>"
