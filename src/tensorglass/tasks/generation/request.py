"""The user's handle on one generation request, which `LanguageModel.submit` returns."""

import math
import numbers
import time
from collections.abc import AsyncIterator, Callable, Generator, Iterator
from dataclasses import dataclass, replace
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.tasks.driver import Driver
from tensorglass.tasks.generation.answer import Answer
from tensorglass.tasks.generation.reading import AnswerForm, Reader
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.loop import RequestLoop


class Request:
    """A submitted prompt, whose answer can be waited for, awaited, streamed or cancelled.

    Iterating over it, with `for` or `async for`, yields pieces of text as they are generated, or token ids if the
    prompt was ids. With the setting `logprobs` or `tools`, its result and its pieces are each an `Answer`.
    """

    def __init__(
        self, loop: RequestLoop[Sequence], driver: Driver | None, sequence: Sequence, form: AnswerForm
    ) -> None:
        """Wrap a sequence for the user, who gets requests from `LanguageModel.submit` and never makes one."""
        self._loop = loop
        self._driver = driver
        self._sequence = sequence
        self._form = form
        self._gives_answers = form.offer is not None or sequence.scorer is not None

    @property
    def id(self) -> int | str:
        """The id by which dumps and profiles refer to this request."""
        return self._sequence.id

    @property
    def prompt_tokens(self) -> list[int]:
        """The prompt's token ids. For an encoder-decoder, those are what the encoder reads."""
        return self._sequence.given_tokens

    @property
    def tokens(self) -> list[int]:
        """The token ids that have been generated so far, without the prompt's."""
        return self._sequence.tokens[self._sequence.prompt_length :]

    @property
    def finish_reason(self) -> str | None:
        """Why the request ended: "stop", "length", "tool_calls", "cancelled" or "error". It is None until then."""
        reason = self._sequence.finish_reason
        return self.answer.finish_reason if reason == "stop" and self._form.offer else reason

    @property
    def answer(self) -> Answer:
        """All that has been generated so far. This does not wait."""
        return self._new_reader().answer()

    def result(self) -> Any:
        """Wait for the request to finish, and return the generated text, or token ids if the prompt was ids."""
        self._loop.wait(self._sequence)
        self._raise_any_error()
        answer = self.answer
        if self._gives_answers:
            return answer
        return answer.text if self._form.is_text else answer.tokens

    def updates(self, interval: float = 0) -> "Updates":
        """Stream the answer, with `for` or `async for`, as `Answer`s that each hold only what is new.

        Args:
            interval: Tokens that come faster than one in this many seconds are handed out together. The first and
                the last are never held back.
        """
        if not (isinstance(interval, numbers.Real) and 0 <= float(interval) < math.inf):
            raise OptionError(f"interval should be 0 or a positive number of seconds, not {interval!r}.")
        return Updates(self, _new_answer, interval)

    def cancel(self) -> None:
        """Stop generating for this request, which keeps its output so far. Any thread may call this."""
        self._loop.cancel(self._sequence)

    def __iter__(self) -> Iterator[Any]:
        """Yield each new piece of text or token id, running iterations as needed. Then raise any error."""
        return iter(self._pieces())

    def __aiter__(self) -> AsyncIterator[Any]:
        """Yield what `for` does, while another thread runs the iterations. Leaving early cancels the request."""
        return aiter(self._pieces())

    def __await__(self) -> Generator[Any, None, Any]:
        """Give what `result` does, while another thread runs the iterations. Cancelling the task cancels this too."""
        yield from self._checked_driver().wait(self._sequence).__await__()
        return self.result()

    def __repr__(self) -> str:
        return f"<Request {self.id!r}: {len(self.tokens)} new tokens, {self.finish_reason or 'not finished'}>"

    def _pieces(self) -> "Updates":
        return self.updates() if self._gives_answers else Updates(self, Reader.outputs)

    def _new_reader(self) -> Reader:
        return Reader(self._sequence, self._form)

    def _raise_any_error(self) -> None:
        if self._sequence.error is not None:
            raise self._sequence.error

    def _checked_driver(self) -> Driver:
        if self._driver is None:
            raise OptionError(
                "A model with several ranks can't be awaited, since each rank must make the same calls in the same "
                "order. Use result() or a plain for."
            )
        return self._driver


def _new_answer(reader: Reader) -> list[Answer]:
    """Read what is new. A failed request's last part must not look like its end, since the error follows."""
    answer = reader.answer()
    return [replace(answer, finish_reason=None) if answer.finish_reason == "error" else answer]


@dataclass(frozen=True)
class Updates:
    """A request's output from its start, in the form that `read` gives it. Each iteration ends with any error."""

    request: Request
    read: Callable[[Reader], list[Any]]
    interval: float = 0

    def __iter__(self) -> Iterator[Any]:
        request = self.request
        reader = request._new_reader()
        is_due: Callable[[], bool] = reader.has_news
        while not reader.has_ended:
            request._loop.wait(request._sequence, is_due)
            is_due = self._paced(reader)
            yield from self.read(reader)
        request._raise_any_error()

    async def __aiter__(self) -> AsyncIterator[Any]:
        request = self.request
        driver = request._checked_driver()
        reader = request._new_reader()
        is_due: Callable[[], bool] = reader.has_news
        try:
            while not reader.has_ended:
                await driver.wait(request._sequence, is_due)
                is_due = self._paced(reader)
                for item in self.read(reader):
                    yield item
        finally:
            # A task that is cancelled in the loop's body only closes this generator.
            request.cancel()
        request._raise_any_error()

    def _paced(self, reader: Reader) -> Callable[[], bool]:
        """Make the test for the next read. All streams go by one clock's ticks, so one wake-up serves them all."""
        if not self.interval:
            return reader.has_news
        next_tick = (time.monotonic() // self.interval + 1) * self.interval
        return lambda: time.monotonic() >= next_tick and reader.has_news()
