"""What is done to embeddings on request: normalizing, quantizing and comparing them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError

Vectors = NDArray[np.float32]
PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")


def normalized(vectors: Vectors) -> Vectors:
    """Scale each row to unit length. A row of zeros stays as it is."""
    unit: Vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), np.float32(1e-12))
    return unit


def quantized(vectors: Vectors, precision: str) -> NDArray[Any]:
    """Store each element as its sign bit, or as a byte that spans its dimension's range among these vectors."""
    if precision == "float32" or not len(vectors):
        return vectors
    if precision in ("binary", "ubinary"):
        codes = np.packbits(vectors > 0, axis=-1)
    elif len(vectors) == 1:
        raise InputError(
            f"The precision {precision!r} takes each dimension's range from the call's own vectors, and one vector has "
            "no range. Encode several texts at once, or use 'binary' or 'float32'."
        )
    else:
        low = vectors.min(axis=0)
        step = (vectors.max(axis=0) - low) / 255
        codes = np.floor((vectors - low) / np.where(step == 0, 1, step)).clip(0, 255).astype(np.uint8)
    return codes if precision.startswith("u") else (codes ^ 0x80).view(np.int8)


def similarities(first: Any, second: Any, measure: str) -> Vectors:
    """Compare each of the `first` vectors with each of the `second`. A distance is negated, so that more is nearer."""
    left, right = (np.atleast_2d(np.asarray(x, np.float32)) for x in (first, second))
    if left.ndim != 2 or left.shape[1:] != right.shape[1:]:
        raise InputError(f"Vectors of the shapes {list(left.shape)} and {list(right.shape)} can't be compared.")
    if measure == "cosine":
        return normalized(left) @ normalized(right).T
    if measure in ("dot", "dot_product"):
        return left @ right.T
    order = 1 if measure == "manhattan" else 2
    return -np.array([np.linalg.norm(right - row, order, axis=1) for row in left], np.float32)
