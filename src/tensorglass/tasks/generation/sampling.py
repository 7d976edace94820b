"""Picks a token from logits: temperature, then top-k, then top-p, as in Transformers."""

import numpy as np
from numpy.typing import NDArray

from tensorglass.tasks.generation.settings import Settings

# In place of a token, for logits that hold a NaN or have no finite maximum.
NO_TOKEN = -1


class Sampler:
    """Each request has its own, so what it draws does not depend on the others in its batch."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._random = np.random.default_rng(settings.seed) if settings.temperature else None

    def pick(self, logits: NDArray[np.float32]) -> int:
        settings, best = self._settings, int(logits.argmax())
        if not np.isfinite(logits[best]):
            return NO_TOKEN
        if self._random is None:
            return best
        tokens = np.arange(len(logits))
        if settings.top_k and settings.top_k < len(logits):
            tokens = np.flatnonzero(logits >= np.partition(logits, -int(settings.top_k))[-int(settings.top_k)])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / settings.temperature)
        if settings.top_p is not None and settings.top_p < 1:
            # What is this unlikely lies outside the nucleus even all together, and need not be sorted.
            likely = np.flatnonzero(weights >= (1 - settings.top_p) * (total := weights.sum()) / len(weights) / 2)
            order = likely[np.argsort(-weights[likely], kind="stable")]
            kept = order[: np.searchsorted(np.cumsum(weights[order]), settings.top_p * total) + 1]
            tokens, weights = tokens[kept], weights[kept]
        ends = np.cumsum(weights)
        return int(tokens[np.searchsorted(ends, self._random.random() * ends[-1], side="right")])
