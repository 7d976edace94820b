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
    """One request's tokens, its pages of the KV cache, and the conditions on which it stops."""

    id: int | str
    tokens: list[int]  # The prompt's, and then the generated ones.
    prompt_length: int
    max_length: int
    stop_tokens: Collection[int]
    sampler: Sampler
    text_stream: TextStream | None = None
    # If this is a list, it gets the logits at each of the prompt's positions, and nothing is generated.
    logits: list[NDArray[np.float32]] | None = None
    # The ranks compare this hash of its settings.
    fingerprint: int = 0
    # It was in an iteration that failed, and so is batched with no other until its next token.
    must_run_alone: bool = False
    pieces: list[str] = field(default_factory=list)  # The text so far.
    finish_reason: str | None = None
    error: Exception | None = None
    computed_tokens: int = 0  # How many of `tokens` have their keys and values in the KV cache.
    pages: list[int] = field(default_factory=list)  # Its page table.
    page_hashes: list[bytes] = field(default_factory=list)  # The prefix cache's keys for its first full pages.

    @property
    def next_logits_position(self) -> int:
        """The first position whose logits are still needed. When generating, that is the last token's."""
        return len(self.tokens) - 1 if self.logits is None else len(self.logits)

    def forget_pages(self) -> None:
        """Empty the page table, so that every token counts as not yet computed. This does not release the pages."""
        self.pages = []
        self.computed_tokens = 0

    def fail(self, error: Exception) -> None:
        """Finish the request with `error`, which its `result` will raise."""
        self.error = error
        self.finish_reason = "error"

    def append(self, token: int) -> None:
        """Add a sampled token and its text, and finish the request at a stop token, a stop string or `max_length`."""
        if self.finish_reason:  # It was cancelled during the iteration.
            return
        if token == NO_TOKEN:
            self.fail(NotFinite(f"The logits of request {self.id!r} are not finite. check_finite=True finds why."))
            return
        self.tokens.append(token)
        self.must_run_alone = False
        is_stop_token = token in self.stop_tokens
        is_full = len(self.tokens) >= self.max_length
        found_stop_string = False
        if self.text_stream:
            piece = self.text_stream.add(None if is_stop_token else token, is_last=is_stop_token or is_full)
            if piece:
                self.pieces.append(piece)
            found_stop_string = self.text_stream.has_stopped
        if is_stop_token or found_stop_string:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"
