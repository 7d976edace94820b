"""Speculation by prompt lookup: guesses that a text goes on as it did when its last few tokens appeared before.

The guesses run in the same iteration as the last token, and each is kept only if the sampler picks it too. A few more
rows cost little, since decoding is bound by reading the weights.
"""

from collections.abc import Sequence

import numpy as np

# Shorter repeats are mostly common phrases, which go on in many ways.
MIN_MATCH = 3
# With the last token, these fill one register tile of a matmul.
MAX_GUESSES = 7


def guess(tokens: Sequence[int]) -> list[int]:
    """Find the longest earlier repeat of the end of `tokens`, the latest among equals, and give what followed it.

    A longer repeat is likelier to go on, so there are as many guesses as it has tokens.
    """
    history = np.asarray(tokens)
    ends = np.arange(1, len(history))
    matched = 0
    while matched < min(MAX_GUESSES, len(history)):
        longer = ends[ends > matched]
        longer = longer[history[longer - matched - 1] == history[-matched - 1]]
        if not longer.size:
            break
        ends = longer
        matched += 1
    return list(tokens[ends[-1] : ends[-1] + matched]) if matched >= MIN_MATCH else []
