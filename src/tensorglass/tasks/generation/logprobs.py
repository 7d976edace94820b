"""Computes the log-probability of a generated token, and of its likeliest alternatives."""

from dataclasses import dataclass

import numpy as np

from tensorglass.tasks.generation.answer import Logprob
from tensorglass.tasks.generation.processors import Scores, highest_in_order
from tensorglass.tasks.generation.token_bytes import TokenBytes


@dataclass(frozen=True)
class TokenScorer:
    """Scores one request's tokens, each with that many `alternatives`. Without `token_bytes`, they have no text."""

    alternatives: int
    token_bytes: TokenBytes | None

    def __call__(self, token: int, logits: Scores) -> Logprob:
        highest = logits.max()
        with np.errstate(all="ignore"):
            log_total = float(highest) + float(np.log(np.exp(logits - highest).sum()))
        likeliest = highest_in_order(logits, self.alternatives).tolist() if self.alternatives else []
        top = tuple(self._record(other, float(logits[other]) - log_total) for other in likeliest)
        return self._record(token, float(logits[token]) - log_total, top)

    def _record(self, token: int, logprob: float, top: tuple[Logprob, ...] = ()) -> Logprob:
        data = self.token_bytes.within_text(token) if self.token_bytes else b""
        return Logprob(token=token, text=data.decode(errors="replace"), bytes=data, logprob=logprob, top=top)
