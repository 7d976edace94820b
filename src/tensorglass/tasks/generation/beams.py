"""Beam search, which finds the answer that Transformers' does. The scheduler gives the beams their pages.

Each step ranks every continuation of every beam by the sum of its log-probabilities. Those that end the answer become
hypotheses, if they rank among the first `num_beams`. The best `num_beams` of the others are the next beams.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from tensorglass.tasks.generation.detokenizer import TextStream
from tensorglass.tasks.generation.processors import Processor, Scores, highest_in_order, normalize
from tensorglass.tasks.generation.settings import Settings


@dataclass(frozen=True)
class Beam:
    """One continuation of the prompt.

    Attributes:
        tokens: The prompt's, and then its own.
        parent: The number of the last step's beam that it extends.
        text: Its text so far, if there are stop strings to look for.
    """

    tokens: list[int]
    log_probability: float = 0
    parent: int = 0
    text: TextStream | None = None


class BeamSearch:
    """One request's beams, and the hypotheses that have ended. It is done when no beam is left.

    With `renormalizes`, a beam's scores are made log-probabilities again after the processors.
    """

    def __init__(self, settings: Settings, processors: Sequence[Processor] = (), renormalizes: bool = False) -> None:
        self.width = settings.num_beams
        self.beams: list[Beam] = []
        self.best: Beam | None = None  # The answer, once the search is done.
        self._settings = settings
        self._processors = processors
        self._renormalizes = renormalizes
        self._hypotheses: list[Beam] = []  # The best first.

    def start(self, prompt: list[int], max_length: int, stop_tokens: Collection[int], text: TextStream | None) -> None:
        """Begin, or begin again, with one beam. The search is deterministic, so it loses only time by that."""
        self._prompt_length = len(prompt)
        self._max_length = max_length
        self._stop_tokens = stop_tokens
        self._hypotheses = []
        self.beams = [Beam(prompt, text=text if text and text.stops else None)]

    def advance(self, logits: Scores) -> None:
        """Take one step, given a row of logits for each beam, which this overwrites.

        If they are not finite, or every token is banned from the start, the search ends without an answer.
        """
        normalize(logits)
        if np.isnan(logits[:, 0]).any():
            self.beams = []
            return
        beams = []
        for rank, (candidate, has_ended) in enumerate(self._candidates(logits)):
            if not has_ended:
                beams.append(candidate)
            elif rank < self.width:
                self._hypotheses.append(candidate)
        self._hypotheses = sorted(self._hypotheses, key=self._final_score, reverse=True)[: self.width]
        if beams and self._may_improve(beams[0]):
            self.beams = beams[: self.width]
        else:
            self.best = next(iter(self._hypotheses), None)
            self.beams = []

    def _candidates(self, scores: Scores) -> list[tuple[Beam, bool]]:
        """List the best continuations in order, each with whether it ends the answer."""
        for beam, row in zip(self.beams, scores, strict=True):
            for processor in self._processors:
                processor(beam.tokens, row)
            if self._renormalizes and row.max() > -np.inf:
                normalize(row)
            row += np.float32(beam.log_probability)
        # Even if every beam's best tokens are the stop tokens, enough others remain.
        count = max(2, 1 + len(self._stop_tokens)) * self.width
        candidates = []
        for index in highest_in_order(scores.ravel(), count).tolist():
            parent, token = divmod(index, scores.shape[1])
            beam = self.beams[parent]
            has_ended = token in self._stop_tokens or len(beam.tokens) + 1 >= self._max_length
            text = beam.text and beam.text.add(token, is_last=has_ended)
            candidate = Beam([*beam.tokens, token], float(scores[parent, token]), parent, text)
            candidates.append((candidate, has_ended or bool(text and text.has_stopped)))
        return candidates

    def _final_score(self, beam: Beam, length: int | None = None) -> float:
        """Divide a beam's log-probability by the length penalty, for its own `length` in tokens or for another."""
        generated = (length or len(beam.tokens)) - self._prompt_length
        return beam.log_probability / math.pow(generated, self._settings.length_penalty)

    def _may_improve(self, leader: Beam) -> bool:
        """Tell whether to go on, since hypotheses are missing or the leading beam might still beat one."""
        settings = self._settings
        if len(self._hypotheses) < self.width:
            return True
        if settings.early_stopping is True:
            return False
        # A positive penalty favours long answers. Only "never" allows for that, and otherwise this is a heuristic.
        is_exact = settings.early_stopping == "never" and settings.length_penalty > 0
        hoped_for = self._final_score(leader, self._max_length if is_exact else None)
        return hoped_for > self._final_score(self._hypotheses[-1])
