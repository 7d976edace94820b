"""Picks a token from logits: the processors, then temperature, top-k and top-p, as in Transformers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from tensorglass.tasks.generation.processors import Processor, normalize
from tensorglass.tasks.generation.settings import Settings

# The sampler returns this in place of a token for logits that hold a NaN or have no finite maximum.
NO_TOKEN = -1


class Sampler:
    """Draws one request's tokens. It has its own random numbers, so the rest of the batch can't affect them.

    Attributes:
        log_probabilities: With `keeps_scores`, that of each token by its number in the answer: after the processors,
            and at a temperature of 1.
    """

    def __init__(self, settings: Settings, processors: Sequence[Processor] = (), keeps_scores: bool = False) -> None:
        self._settings = settings
        self._processors = processors
        self._keeps_scores = keeps_scores
        self.log_probabilities: dict[int, float] = {}
        self._seed = np.random.SeedSequence(settings.seed) if settings.temperature else None

    def pick(self, logits: NDArray[np.float32], number: int, tokens: list[int] | None = None) -> int:
        """Choose the answer's token `number`, which follows `tokens`. This may overwrite `logits`."""
        for processor in self._processors:
            processor(tokens or [], logits)
        token = self._choose(logits, number)
        if self._keeps_scores and token != NO_TOKEN:
            normalize(logits)
            self.log_probabilities[number] = float(logits[token])
        return token

    def _choose(self, logits: NDArray[np.float32], number: int) -> int:
        """Choose the likeliest token at temperature 0, or else a random one.

        The draw depends only on the seed and `number`, so an iteration that is run again picks the same token.
        """
        settings = self._settings
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            return NO_TOKEN
        if self._seed is None:
            return best
        tokens = _top_k(logits, settings.top_k)
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / settings.temperature)
        if settings.top_p is not None and settings.top_p < 1:
            nucleus = _nucleus(weights, settings.top_p)
            tokens = tokens[nucleus]
            weights = weights[nucleus]
        cumulative = np.cumsum(weights)
        bits = np.random.PCG64(self._seed)
        bits.advance(number)
        draw = np.random.Generator(bits).random() * cumulative[-1]
        return int(tokens[np.searchsorted(cumulative, draw, side="right")])


def _top_k(logits: NDArray[np.float32], k: int | None) -> NDArray[np.intp]:
    """Return the tokens with the `k` highest logits, and any that tie with them. If `k` is None or 0, return all."""
    if not k or k >= len(logits):
        return np.arange(len(logits))
    kth_highest = np.partition(logits, -int(k))[-int(k)]
    return np.flatnonzero(logits >= kth_highest)


def _nucleus(weights: NDArray[np.float64], top_p: float) -> NDArray[np.intp]:
    """Return the indices of the fewest weights that make up the fraction `top_p` of their total, the largest first."""
    total = weights.sum()
    # The weights below this lie outside the nucleus even all together, and need not be sorted.
    cutoff = (1 - top_p) * total / len(weights) / 2
    candidates = np.flatnonzero(weights >= cutoff)
    order = candidates[np.argsort(-weights[candidates], kind="stable")]
    last = np.searchsorted(np.cumsum(weights[order]), top_p * total)
    return order[: last + 1]
