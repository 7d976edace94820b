"""The form in which Whisper takes sound: mono float32 samples at 16 kHz."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError

Samples = NDArray[np.float32]

SAMPLE_RATE = 16000
# An array is converted this many samples at a time, so that one that is mapped from a file is never copied whole.
_BLOCK = 10 * SAMPLE_RATE


def array_blocks(audio: Any) -> Iterator[Samples]:
    """Check a user's array of samples, and yield it a block at a time."""
    try:
        samples = np.asarray(audio)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The samples can't be read as an array: {error}") from None
    if samples.dtype.kind in "iu":
        raise InputError(f"Samples are floats from -1 to 1, not {samples.dtype}. Divide them by their full scale.")
    if samples.dtype.kind != "f":
        raise InputError(
            f"A recording is a path, a binary file or an array of samples, not this {type(audio).__name__}."
        )
    if samples.ndim > 1 and samples.size == max(samples.shape):  # One channel, on either axis.
        samples = samples.reshape(-1)
    if samples.ndim != 1:
        raise InputError(f"Samples have one axis, not the shape {list(samples.shape)}. Average the channels first.")
    for start in range(0, len(samples), _BLOCK):
        block = samples[start : start + _BLOCK].astype(np.float32)
        if not np.isfinite(block).all():
            raise InputError(f"Sample {start + int(np.isfinite(block).argmin()):,} is NaN or infinite.")
        yield block
