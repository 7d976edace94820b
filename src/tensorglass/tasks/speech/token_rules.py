"""Whisper's logits processor, which suppresses tokens and keeps timestamps well formed."""

import numpy as np
from numpy.typing import NDArray

from tensorglass.tasks.speech.description import SpeechDescription

Scores = NDArray[np.float32]


def log_sum_exp(scores: Scores) -> float:
    peak = float(scores.max())
    return peak + float(np.log(np.exp(scores - peak).sum())) if np.isfinite(peak) else peak


class TokenRules:
    """Sets the scores of the tokens that may not come next to minus infinity.

    With timestamps, the output has the form `<|0.00|> text <|2.50|><|2.70|> text <|5.00|>`.
    """

    def __init__(self, model: SpeechDescription, prompt_length: int, timestamps: bool) -> None:
        self._model = model
        self._prompt_length = prompt_length
        self._timestamps = timestamps
        self._suppressed = np.array(model.suppressed_tokens, np.intp)

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        generated = tokens[self._prompt_length :]
        scores[self._suppressed] = -np.inf
        if not generated:
            scores[self._model.suppressed_first_tokens] = -np.inf
        if self._timestamps:
            self._keep_timestamps_well_formed(generated, scores)

    def _keep_timestamps_well_formed(self, generated: list[int], scores: Scores) -> None:
        model = self._model
        zero = model.first_timestamp
        others = scores[:zero]
        times = scores[zero:]
        others[model.no_timestamps_token] = -np.inf
        if not generated:
            others[:] = -np.inf
            times[model.latest_first_timestamp + 1 :] = -np.inf
            return

        latest = next((token - zero for token in reversed(generated) if token >= zero), -1)
        if generated[-1] < zero:  # Within a segment, which ends later than it began.
            times[: latest + 1] = -np.inf
        elif len(generated) > 1 and generated[-2] < zero:  # A segment has closed, and the next may open at once.
            others[: model.end_token] = -np.inf
            times[:latest] = -np.inf
        else:  # A segment has opened.
            times[:] = -np.inf

        # A time's probability is spread over its neighbours, so they compete with the text together.
        if log_sum_exp(times) > others.max():
            others[:] = -np.inf
