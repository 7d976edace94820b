"""Finds when each token is spoken, by dynamic time warping (DTW) of the decoder's cross-attention."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

Floats = NDArray[np.float32]


def attention_map(queries: Floats, keys: Floats, filter_width: int) -> Floats:
    """Compute how much each token attends to each of the encoder's positions, as the mean over the alignment heads.

    Args:
        queries: `[token, head, feature]`, already scaled.
        keys: `[head, position, feature]`.
    """
    total = np.zeros((len(queries), keys.shape[1]), np.float32)
    for head, head_keys in enumerate(keys):
        # This is no `@`, which would start BLAS's threads beside the engine's.
        scores = np.einsum("tf,pf->tp", queries[:, head], head_keys)
        weights = np.exp(scores - scores.max(axis=1, keepdims=True))
        weights /= weights.sum(axis=1, keepdims=True)
        # Standardized over the tokens, a position that draws all of them counts for none.
        spread = np.maximum(weights.std(axis=0), np.finfo(np.float32).tiny ** 0.5)
        total += _median_filter((weights - weights.mean(axis=0)) / spread, filter_width)
    total /= len(keys)
    return total


def _median_filter(rows: Floats, width: int) -> Floats:
    margin = width // 2
    if rows.shape[1] <= margin:
        return rows
    padded = np.pad(rows, [(0, 0), (margin, margin)], mode="reflect")
    return np.sort(sliding_window_view(padded, 2 * margin + 1, axis=1))[..., margin]


def warp(attention: Floats) -> NDArray[np.intp]:
    """Give the position at which each token starts, on the monotonic path with the most attention along it.

    The path runs from the first corner of `[token, position]` to the last, by steps right, down or both.
    """
    tokens, positions = attention.shape
    running = attention.cumsum(axis=1, dtype=np.float64)
    # The best total of a path that ends at each cell. It has a row and a column to spare, for the start.
    best = np.full((tokens + 1, positions + 1), -np.inf)
    best[0, 0] = 0
    # The best total of a path that enters a token's row at a position, less the row's attention before that.
    entering = np.empty((tokens, positions))
    for token in range(tokens):
        from_above = np.maximum(best[token, :-1], best[token, 1:])
        entering[token] = from_above - (running[token] - attention[token])
        best[token + 1, 1:] = running[token] + np.maximum.accumulate(entering[token])

    starts = np.empty(tokens, np.intp)
    last = positions - 1
    for token in reversed(range(tokens)):
        start = starts[token] = entering[token, : last + 1].argmax()
        came_diagonally = best[token, start] > best[token, start + 1]
        last = start - 1 if came_diagonally else start
    return starts
