"""Splits a window's tokens at their timestamps, and tells how much of the window they account for."""

from typing import NamedTuple

from tensorglass.tasks.speech.description import POSITION_SAMPLES
from tensorglass.tasks.speech.samples import SAMPLE_RATE

# What is left of a window after its last phrase holds no word if it is shorter than this.
MIN_REMAINDER = SAMPLE_RATE // 5


class Phrase(NamedTuple):
    """A segment's tokens, with its bounds in samples from the start of the window."""

    tokens: list[int]
    start: int
    end: int


def split_at_timestamps(tokens: list[int], first_timestamp: int, length: int) -> tuple[list[Phrase], int]:
    """Give the phrases of a window of `length` samples, and the number of samples that need no second look.

    If the last phrase is opened and never closed, the model could not finish it. It is left to the next window, which
    starts where the one before it ended. A window's only phrase is always kept. One that is timed after the end of
    the sound joins the one before, so that each lasts for some time.
    """

    def time_of(token: int) -> int:
        return min((token - first_timestamp) * POSITION_SAMPLES, length)

    def add(own_tokens: list[int], end: int) -> None:
        start = time_of(own_tokens[0])
        if start == length:
            before = phrases.pop() if phrases else Phrase([], 0, length)
            own_tokens = before.tokens + own_tokens
            start = before.start
        phrases.append(Phrase(own_tokens, start, end))

    phrases: list[Phrase] = []
    opened_at = 0
    for index, token in enumerate(tokens):
        if token >= first_timestamp and index > opened_at:
            add(tokens[opened_at : index + 1], time_of(token))
            opened_at = index + 1
    if opened_at == len(tokens):
        return phrases, length
    if not phrases:
        add(tokens, length)
    covered = phrases[-1].end
    return phrases, covered if length - covered >= MIN_REMAINDER else length
