"""One request's state, as the scheduler and the sampler see it."""

from collections.abc import Collection
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import NotFinite, RankFailure
from tensorglass.tasks.generation.answer import Logprob
from tensorglass.tasks.generation.beams import BeamSearch
from tensorglass.tasks.generation.detokenizer import TextStream
from tensorglass.tasks.generation.logprobs import TokenScorer
from tensorglass.tasks.generation.sampling import FAILED, NO_TOKEN, Sampler
from tensorglass.tasks.generation.source import Alignment, EncoderInput
from tensorglass.tasks.interrupts import is_interrupt
from tensorglass.tasks.loop import RequestState


@dataclass(eq=False)
class Sequence(RequestState):
    """One request's tokens, its pages of the KV cache, and the conditions on which it stops.

    It advances by one append to `tokens` or `logits`. All else follows from those, and `restart` derives it again.

    In a beam search it computes only the prompt. Each beam is then a sequence of its own, which lasts for one step,
    and the best one's tokens are appended when the search is done.
    """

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
    # The number by which all ranks know it, once they have run it together.
    serial: int | None = None
    # It was in an iteration that failed, and so its next one is shared with no other.
    must_run_alone: bool = False
    speculates: bool = False
    # The tokens that are guessed to follow `tokens`, which the planned iteration computes too.
    guesses: list[int] = field(default_factory=list)
    computed_tokens: int = 0  # How many of `tokens` have their keys and values in the KV cache.
    pages: list[list[int]] = field(default_factory=list)  # While it runs, its page table for each kind of page.
    state: int | None = None  # The slot that has its recurrent state, once it has one.
    next_state: int | None = None  # The slot to which the planned iteration writes that.
    starts_long: bool = False  # Whether all its tokens have the RoPE frequencies for long sequences.
    page_hashes: list[bytes] = field(default_factory=list)  # The prefix cache's keys for its first full pages.
    source: EncoderInput | None = None  # What an encoder-decoder's decoder attends to.
    # It gets the unprocessed logits at those of the prompt's positions that are its keys.
    watched_logits: dict[int, NDArray[np.float32] | None] = field(default_factory=dict)
    alignment: Alignment | None = None
    search: BeamSearch | None = None
    beams: list["Sequence"] = field(default_factory=list)  # Those that hold the search's pages, once it has branched.
    owner: "Sequence | None" = None  # If it is a beam, the sequence whose search that is in.
    # The next token's logits, which the search holds here from when they are computed until the beams are replaced.
    search_logits: NDArray[np.float32] | None = None
    scorer: TokenScorer | None = None
    # With a scorer, one for each generated token. Each is added before its token, so the last may be left over.
    logprobs: list[Logprob] = field(default_factory=list)
    reads_prefix_cache: bool = True

    @property
    def given_tokens(self) -> list[int]:
        """The tokens of the user's prompt. For an encoder-decoder, those are what the encoder reads."""
        return self.tokens[: self.prompt_length] if self.source is None else self.source.input.tolist()

    @property
    def request(self) -> "Sequence":
        """The sequence that was submitted: a beam's owner, or else this one."""
        return self.owner or self

    @property
    def branches(self) -> list["Sequence"]:
        """The sequences that hold this request's pages: its beams, or else itself."""
        return self.beams or [self]

    @property
    def has_stepped(self) -> bool:
        """Whether its search has had the logits of all branches, and so has beams that are one token longer."""
        return self.search is not None and all(x.search_logits is not None for x in self.branches)

    @property
    def log_probability(self) -> float:
        """The sum over its generated tokens. Without beams, its sampler must keep scores."""
        if self.search is not None:
            return self.search.best.log_probability if self.search.best else 0
        return sum(self.sampler.log_probabilities[number] for number in range(self.generated_count))

    @property
    def generated_count(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def next_logits_position(self) -> int:
        """The first position whose logits are still needed. When generating, that is the last token's."""
        return len(self.tokens) - 1 if self.logits is None else len(self.logits)

    def tokens_between(self, start: int, end: int) -> list[int]:
        """Give the tokens at these positions, which past the last known one are guesses."""
        return self.tokens[start:end] + self.guesses[: max(end - len(self.tokens), 0)]

    def forget_pages(self) -> None:
        """Drop its page tables and its state, so that no token counts as computed. This does not release them."""
        self.pages = []
        self.state = None
        self.next_state = None
        self.computed_tokens = 0
        self.beams = []
        self.search_logits = None

    def fork(self, tokens: list[int]) -> "Sequence":
        """Make a beam with more `tokens`, which has the same pages and state. This takes no references to them."""
        return Sequence(
            id=self.id,
            tokens=tokens,
            prompt_length=self.prompt_length,
            max_length=self.max_length,
            stop_tokens=self.stop_tokens,
            sampler=self.sampler,
            fingerprint=self.fingerprint,
            computed_tokens=self.computed_tokens,
            pages=[list(table) for table in self.pages],
            state=self.state,
            starts_long=self.starts_long,
            page_hashes=list(self.page_hashes),
            source=self.source,
            owner=self.request,
        )

    def restart(self) -> None:
        """Get ready for an empty scheduler, and complete an append that was interrupted."""
        self.forget_pages()
        self.must_run_alone = False
        self._follow_append()
        self._append_best_beam()

    def append(self, token: int, logits: NDArray[np.float32] | None = None) -> None:
        """Add a sampled token and its text, and finish the request at a stop token, a stop string or `max_length`.

        With a scorer, it needs the unprocessed `logits` that the token was picked from.
        """
        if self.finish_reason:  # It was cancelled during the iteration.
            return
        if token == NO_TOKEN:
            self.fail(NotFinite(f"The logits of request {self.id!r} are not finite. check_finite=True finds why."))
            return
        if token == FAILED:
            self.fail(self.sampler.error or RankFailure("The request failed on the last rank, which samples for all."))
            return
        if self.scorer is not None:
            assert logits is not None
            self.logprobs[self.generated_count :] = [self.scorer(token, logits)]
        self.tokens.append(token)
        self._follow_append()

    def extend(self, sampled: list[int], logits: NDArray[np.float32] | None = None) -> None:
        """Append the token that was sampled at the last known position, and the one after each right guess."""
        for row, (token, guessed) in enumerate(zip(sampled, [*self.guesses, None], strict=True)):
            self.append(token, None if logits is None else logits[row])
            if token != guessed:
                break
        # A wrong guess's keys and values stay in their page, where the right token's overwrite them.
        self.computed_tokens = len(self.tokens) - 1

    def offer_to_search(self, row: NDArray[np.float32]) -> None:
        """Hold this branch's next logits. With the last branch's, the request's search takes a step, and may end."""
        request = self.request
        search = request.search
        assert search is not None
        self.search_logits = row
        if request.finish_reason or not request.has_stepped:
            return
        try:
            if not request.beams:
                search.start(list(self.tokens), self.max_length, self.stop_tokens, self.text_stream)
            search.advance(np.stack([x.search_logits for x in request.branches if x.search_logits is not None]))
        except Exception as error:
            if is_interrupt(error):
                raise
            request.fail(error)
        if not search.beams and search.best is None:
            request.append(NO_TOKEN)
        request._append_best_beam()

    def _append_best_beam(self) -> None:
        if self.search is not None and self.search.best is not None:
            for token in self.search.best.tokens[len(self.tokens) :]:
                self.append(token)

    def append_logits(self, row: NDArray[np.float32]) -> None:
        """Add the logits of the prompt's next position, and finish the request after its last."""
        assert self.logits is not None
        self.logits.append(row)
        self._follow_append()

    def _follow_append(self) -> None:
        """Bring the text and the finish reason up to date. To do so twice changes nothing."""
        if self.logits is not None and len(self.logits) == self.prompt_length:
            self.finish("length")
        if self.finish_reason or not self.generated_count:
            return
        is_stop_token = self.tokens[-1] in self.stop_tokens
        is_full = len(self.tokens) >= self.max_length
        self._decode_last_token(is_last=is_stop_token or is_full)
        if is_stop_token or (self.text_stream and self.text_stream.has_stopped):
            self.finish("stop")
        elif is_full:
            self.finish("length")

    def _decode_last_token(self, is_last: bool) -> None:
        if self.text_stream is None or self.text_stream.token_count == self.generated_count:
            return
        try:
            self.text_stream = self.text_stream.add(self.tokens[-1], is_last)
        except Exception as error:
            if is_interrupt(error):
                raise
            self.fail(error)
