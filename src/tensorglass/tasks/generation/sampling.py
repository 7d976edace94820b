"""Picks a token from logits: the processors, then temperature, top-k, top-p and min-p, as in Transformers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import OptionError
from tensorglass.tasks.generation.processors import Processor, Scores, among_highest, normalize
from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.interrupts import is_interrupt

# The sampler returns this in place of a token for logits that hold a NaN or have no finite maximum.
NO_TOKEN = -1
# It returns this if the request's own processors failed. Like a token, that reaches every rank.
FAILED = -2
# A running sum takes ten times as long as a plain one, so it is taken only over blocks and within one of them.
BLOCK = 256
# Most nuclei hold only tokens whose weight is above the first of these, and then few need to be sorted.
NUCLEUS_FLOORS = (1e-3, 1e-5)
_FLOAT32 = np.finfo(np.float32)


class Sampler:
    """Draws one request's tokens. It has its own random numbers, so the rest of the batch can't affect them.

    Attributes:
        log_probabilities: With `keeps_scores`, that of each token by its number in the answer: after the processors,
            and at a temperature of 1.
        error: Why `pick` last returned `FAILED`.
    """

    def __init__(self, settings: Settings, processors: Sequence[Processor] = (), keeps_scores: bool = False) -> None:
        self._settings = settings
        self._processors = processors
        self._keeps_scores = keeps_scores
        self.log_probabilities: dict[int, float] = {}
        self.error: Exception | None = None
        self._seed = np.random.SeedSequence(settings.seed) if settings.temperature else None
        self._temperature = np.float32(min(max(settings.temperature, float(_FLOAT32.tiny)), float(_FLOAT32.max)))

    def pick(self, logits: Scores, number: int, tokens: list[int] | None = None) -> int:
        """Choose the answer's token `number`, which follows `tokens`. This may overwrite `logits`."""
        try:
            for processor in self._processors:
                processor(tokens or [], logits)
        except Exception as error:
            if is_interrupt(error):
                raise
            self.error = error
            return FAILED
        token = int(logits.argmax())
        if self._processors and logits[token] == -np.inf:
            self.error = OptionError(f"The request's settings ban every token after the answer's first {number}.")
            return FAILED
        if not np.isfinite(logits[token]):
            return NO_TOKEN
        if self._seed is not None:
            token = self._draw(logits, logits[token], _uniform(self._seed, number))
        if self._keeps_scores:
            normalize(logits)
            self.log_probabilities[number] = float(logits[token])
        return token

    def _draw(self, logits: Scores, highest: np.float32, fraction: float) -> int:
        """Return the token that lies at `fraction` of the probability of those that may be sampled."""
        settings = self._settings
        has_top_k = settings.top_k and settings.top_k < len(logits)
        tokens = among_highest(logits, settings.top_k or 0) if has_top_k else None
        with np.errstate(over="ignore", under="ignore"):
            weights = (logits if tokens is None else logits[tokens]) - highest
            weights /= self._temperature
            np.exp(weights, out=weights)
        # The likeliest token's weight is 1, so min-p is a bound on the weights themselves.
        least = settings.min_p or 0
        if settings.top_p is not None and settings.top_p < 1:
            index = _draw_from_nucleus(weights, settings.top_p, least, fraction)
        elif least:
            kept = np.flatnonzero(weights >= least)
            index = int(kept[_draw_index(weights[kept], fraction)])
        else:
            index = _draw_index(weights, fraction)
        return index if tokens is None else int(tokens[index])


def _uniform(seed: np.random.SeedSequence, number: int) -> float:
    """Return the random number for token `number`. It depends on nothing else, so an iteration can be run again."""
    bits = np.random.PCG64(seed)
    bits.advance(number)
    return np.random.Generator(bits).random()


def _draw_index(weights: Scores, fraction: float) -> int:
    """Return the index at which the running sum of `weights` passes `fraction` of their total."""
    start = 0
    if len(weights) > BLOCK:
        block, fraction = _locate(np.add.reduceat(weights, np.arange(0, len(weights), BLOCK)), fraction)
        start = block * BLOCK
    return start + _locate(weights[start : start + BLOCK], fraction)[0]


def _locate(weights: Scores, fraction: float) -> tuple[int, float]:
    """Find the weight in which `fraction` of the total falls, and how far into it. That is never a weight of 0."""
    ends = weights.cumsum(dtype=np.float64)
    target = min(fraction * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(target, side="right"))
    start = ends[index - 1] if index else 0
    return index, float((target - start) / (ends[index] - start))


def _draw_from_nucleus(weights: Scores, top_p: float, least: float, fraction: float) -> int:
    """Draw among the fewest weights that make up `top_p` of the total, without those below `least`.

    They are taken from the largest down, and equal ones by their index.
    """
    total = float(weights.sum())
    wanted = top_p * total
    # The weights below the last floor lie outside the nucleus even all together.
    for floor in (*NUCLEUS_FLOORS, (total - wanted) / len(weights) / 2):
        indices: NDArray[np.intp] = np.flatnonzero(weights >= max(floor, least))
        candidates = weights[indices]
        if floor <= least or candidates.sum(dtype=np.float64) >= wanted:
            break
    # To sort the values alone is several times as fast as to sort their indices.
    descending = np.sort(candidates)[::-1]
    count = int(descending.cumsum(dtype=np.float64).searchsorted(wanted)) + 1
    rank = _draw_index(descending[:count], fraction)
    larger = np.count_nonzero(candidates > descending[rank])
    return int(indices[candidates == descending[rank]][rank - larger])
