"""Logits processors, which ban, force or penalize a request's next token as those of Transformers do.

A processor keeps no state. So one serves all of a request's beams and guesses, and an iteration can be run again.
"""

import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import OptionError
from tensorglass.tasks.interrupts import is_interrupt

Scores = NDArray[np.float32]
# Takes the tokens so far, the prompt's included, and edits the next token's scores in place. Those are logits, or in
# beam search log-probabilities.
Processor = Callable[[list[int], Scores], None]


def normalize(scores: Scores) -> None:
    """Turn each row of `scores` into log-probabilities, in place. A row without a finite maximum becomes NaN."""
    with np.errstate(invalid="ignore"):
        scores -= scores.max(-1, keepdims=True)
        scores -= np.log(np.exp(scores).sum(-1, keepdims=True))


def among_highest(scores: Scores, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` highest scores and of any that tie with them, without those that are banned."""
    # At least `count` scores reach the lowest of that many parts' maxima, and few others do. This spares a long sort.
    parts = scores[: len(scores) // count * count].reshape(count, -1)
    lowest = np.finfo(np.float32).min
    indices: NDArray[np.intp] = np.flatnonzero(scores >= parts.max(1, initial=lowest).min())
    if len(indices) <= count:
        return indices
    found = scores[indices]
    is_kept: NDArray[np.bool_] = found >= np.partition(found, -count)[-count]
    return indices[is_kept]


def highest_in_order(scores: Scores, count: int) -> NDArray[np.intp]:
    """Return the indices of the `count` highest scores in order, without any that is banned. Ties go to the first."""
    indices = among_highest(scores, count)
    return indices[np.argsort(-scores[indices], kind="stable")[:count]]


class Bias:
    """Adds a number of its own to the score of each of some tokens."""

    def __init__(self, biases: Mapping[int, float]) -> None:
        self._tokens = np.array(list(biases), np.intp)
        self._biases = np.array(list(biases.values()), np.float32)

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        scores[self._tokens] += self._biases


@dataclass(frozen=True)
class RepetitionPenalty:
    """Makes each token that has appeared less likely, by a factor on its score."""

    penalty: float

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        indices = np.fromiter(tokens, np.intp, len(tokens))
        seen = scores[indices]
        with np.errstate(over="ignore"):
            scores[indices] = np.where(seen < 0, seen * self.penalty, seen / self.penalty)


@dataclass(frozen=True)
class CountPenalty:
    """OpenAI's penalties: a token in the answer loses `presence` once, and `frequency` for each occurrence."""

    presence: float
    frequency: float
    prompt_length: int

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        answer = np.array(tokens[self.prompt_length :], np.intp)
        scores[answer] -= self.presence
        np.subtract.at(scores, answer, np.float32(self.frequency))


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
class SuppressTokens:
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


@dataclass(frozen=True)
class Callback:
    """Calls a user's function, which edits the scores in place or returns new ones."""

    function: Callable[[list[int], Scores], Any]

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        # It gets copies, since it may keep them, and the scores are a view of the whole batch's.
        edited = scores.copy()
        try:
            returned = self.function(list(tokens), edited)
        except BaseException as error:
            # Signals land only in the main thread, so elsewhere even `SystemExit` is the function's own doing.
            if is_interrupt(error) and threading.current_thread() is not threading.main_thread():
                raise RuntimeError(f"logits_callback raised {error!r}.") from error
            raise
        new = edited if returned is None else np.asarray(returned)
        if new.shape != scores.shape:
            raise OptionError(
                f"logits_callback should return None or {len(scores)} logits, not a shape of {new.shape}."
            )
        scores[:] = new
