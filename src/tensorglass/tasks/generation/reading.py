"""Reads a sequence's output as it grows. Any number of readers may follow one sequence, each on any thread."""

from dataclasses import dataclass
from typing import Any

from tensorglass.tasks.generation.answer import Answer, ToolCall
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.tool_calls.offer import Offer
from tensorglass.tasks.generation.tool_calls.parsing import CallParser


@dataclass(frozen=True)
class AnswerForm:
    """The form in which a request wants its answer: as text or as ids, and with calls of which tools."""

    is_text: bool = False
    offer: Offer | None = None


class Reader:
    """Hands out each part of a sequence's output once.

    Attributes:
        has_ended: Whether the last read reached the end.
    """

    def __init__(self, sequence: Sequence, form: AnswerForm) -> None:
        self._sequence = sequence
        self._is_text = form.is_text
        self._parser = None
        if form.offer and form.offer.parameters:
            self._parser = CallParser(form.offer, sequence.given_tokens)
        self._output_count = 0
        self._token_count = 0
        self._has_calls = False
        self.has_ended = False

    def has_news(self) -> bool:
        return bool(self._unread())

    def outputs(self) -> list[Any]:
        """Read the new pieces of text, or the new token ids."""
        # This is read first, so that no output that comes with the end is missed.
        self.has_ended = self._sequence.finish_reason is not None
        outputs = self._unread()
        self._output_count += len(outputs)
        return outputs

    def answer(self) -> Answer:
        """Read all that is new."""
        sequence = self._sequence
        outputs = self.outputs()
        text = "".join(outputs) if self._is_text else ""
        calls: list[ToolCall] = []
        if self._parser:
            text, calls = self._parser.feed(text, is_last=self.has_ended)
            self._has_calls |= bool(calls)
        start = self._token_count
        tokens = sequence.tokens[sequence.prompt_length + start :] if self._is_text else outputs
        self._token_count += len(tokens)
        reason = sequence.finish_reason if self.has_ended else None
        return Answer(
            text=text,
            tokens=tokens,
            logprobs=sequence.logprobs[start : self._token_count],
            tool_calls=calls,
            finish_reason="tool_calls" if reason == "stop" and self._has_calls else reason,
        )

    def _unread(self) -> list[Any]:
        sequence = self._sequence
        if not self._is_text:
            return sequence.tokens[sequence.prompt_length + self._output_count :]
        is_cancelled = sequence.finish_reason == "cancelled"
        stream = sequence.text_stream
        assert stream is not None
        pieces = (*stream.pieces, stream.held_back) if is_cancelled and stream.held_back else stream.pieces
        return list(pieces[self._output_count :])
