"""One request's state, as the scheduler and the sampler see it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import NotFinite
from tensorglass.tasks.generation.sampling import NO_TOKEN, Sampler
from tensorglass.tasks.generation.text import TextStream


@dataclass(eq=False)
class Sequence:
    """`tokens` are the prompt's and then the new ones, and the first `cached` of them have their keys in `pages`."""

    id: int | str
    tokens: list[int]
    prompt_length: int
    max_length: int
    stop_tokens: Collection[int]
    sampler: Sampler
    stream: TextStream | None = None
    # If this is a list, it gets the logits at each of the prompt's positions, and nothing is generated.
    logits: list[NDArray[np.float32]] | None = None
    # The ranks compare this digest of its settings.
    fingerprint: int = 0
    # It was in an iteration that failed, and so runs alone until its next token.
    is_suspect: bool = False
    pieces: list[str] = field(default_factory=list)
    finish_reason: str | None = None
    error: Exception | None = None
    cached: int = 0
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)

    def append(self, token: int) -> None:
        if self.finish_reason:  # It was cancelled during the iteration.
            return
        if token == NO_TOKEN:
            self.error = NotFinite(f"The logits of request {self.id!r} are not finite. check_finite=True finds why.")
            self.finish_reason = "error"
            return
        self.tokens.append(token)
        self.is_suspect = False
        reason = "stop" if token in self.stop_tokens else "length" if len(self.tokens) >= self.max_length else None
        if self.stream:
            piece = self.stream.add(None if reason == "stop" else token, is_last=reason is not None)
            self.pieces += [piece] * bool(piece)
            reason = "stop" if self.stream.has_stopped else reason
        if reason:
            self.finish_reason = reason
