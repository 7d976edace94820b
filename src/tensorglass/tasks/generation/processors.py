"""Logits processors, which ban, force or penalize a request's next token as those of Transformers do.

A processor keeps no state. So one serves all of a request's beams and guesses, and an iteration can be run again.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Scores = NDArray[np.float32]
# Takes the tokens so far, the prompt's included, and edits the next token's scores in place. Those are logits, or in
# beam search log-probabilities.
Processor = Callable[[list[int], Scores], None]


def normalize(scores: Scores) -> None:
    """Turn each row of `scores` into log-probabilities, in place. A row without a finite maximum becomes NaN."""
    with np.errstate(invalid="ignore"):
        scores -= scores.max(-1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(-1, keepdims=True))


@dataclass(frozen=True)
class RepetitionPenalty:
    """Makes each token that has appeared less likely, by a factor on its score."""

    penalty: float

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        seen = scores[tokens]
        scores[tokens] = np.where(seen < 0, seen * self.penalty, seen / self.penalty)


@dataclass(frozen=True)
class NoRepeatedNgram:
    """Bans each token that would repeat `size` tokens in a row: of `text`, or by default of the tokens so far."""

    size: int
    text: list[int] | None = None

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        text = tokens if self.text is None else self.text
        context = self.size - 1
        if len(tokens) < context:
            return
        ends: Sequence[int] = range(context, len(text))
        for back in range(1, self.size):
            wanted = tokens[-back]
            ends = [end for end in ends if text[end - back] == wanted]
        scores[[text[end] for end in ends if text[end] < len(scores)]] = -np.inf


@dataclass(frozen=True)
class BadWords:
    """Bans each token that would complete one of `words`, which are lists of tokens."""

    words: list[list[int]]

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        for *start, last in self.words:
            if not start or tokens[-len(start) :] == start:
                scores[last] = -np.inf


@dataclass(frozen=True)
class Suppress:
    """Bans some tokens, where the number of tokens so far is in `lengths`."""

    banned: Collection[int]
    lengths: range

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        if len(tokens) in self.lengths:
            scores[list(self.banned)] = -np.inf


@dataclass(frozen=True)
class Force:
    """Allows only the `forced` tokens to follow the first `length`."""

    forced: Collection[int]
    length: int

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        if len(tokens) == self.length:
            scores.fill(-np.inf)
            scores[list(self.forced)] = 0
