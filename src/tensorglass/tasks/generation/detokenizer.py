"""Decodes an answer token by token, into pieces that add up to Transformers' decoding of all its tokens.

The classes are immutable, so an interrupt can't leave one half updated, and any thread may read one. They are named
tuples, since each token makes three, and a frozen dataclass takes several times as long to make.
"""

from collections.abc import Collection, Sequence
from typing import NamedTuple

from tensorglass.tasks.generation.settings import Settings
from tensorglass.tasks.tokenizer import Tokenizer

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
# Transformers' `clean_up_tokenization_spaces` takes the spaces out of each of these, in this order.
_SPACED = (" .", " ?", " !", " ,", " ' ", " n't", " 'm", " 's", " 've", " 're")
_LONGEST_SPACED = max(map(len, _SPACED))


class Detokenizer(NamedTuple):
    """The text of a growing list of tokens, of which only the last few are decoded at each step.

    Attributes:
        kept_tokens: The special tokens that are decoded even so.
        context: The latest settled tokens. A token's text can depend on them, as a word's leading space does.
        pending: The tokens after those, whose text may still change.
        settled: The text that no later token can change.
        tentative: The text of `pending`, if no token follows.
    """

    tokenizer: Tokenizer
    skip_special_tokens: bool
    kept_tokens: Collection[int] = ()
    context: tuple[int, ...] = ()
    pending: tuple[int, ...] = ()
    settled: str = ""
    tentative: str = ""

    @property
    def text(self) -> str:
        return self.settled + self.tentative

    @property
    def complete_text(self) -> str:
        """The text without a last character that still lacks some of its bytes."""
        return self.settled + self.tentative.rstrip(_INCOMPLETE)

    def add(self, token: int) -> "Detokenizer":
        tokenizer = self.tokenizer
        if not tokenizer.has_text(token, self.skip_special_tokens and token not in self.kept_tokens):
            return self
        pending = (*self.pending, token)
        new_text = tokenizer.decode(self.context + pending)[len(tokenizer.decode(self.context)) :]
        # SentencePiece decodes a run of byte tokens as a whole, and one bad byte spoils all its characters.
        if new_text.endswith(_INCOMPLETE) or tokenizer.is_byte(token):
            return self._replace(pending=pending, tentative=new_text)
        return self._replace(context=pending, pending=(), settled=self.settled + new_text, tentative="")


class TextStream(NamedTuple):
    """An answer's text so far, in the pieces in which it could be shown. It ends before the first stop string.

    Attributes:
        answer: Decodes the tokens as the user asked.
        verbatim: Decodes them with nothing left out, since a stop string may hold what the answer does not show.
        hidden_tokens: The tokens whose text is left out of the answer, although they need not be special.
        lengths: The length of the verbatim text and of the answer, at the start and after each token.
        shown: The number of characters in `pieces`.
    """

    answer: Detokenizer
    verbatim: Detokenizer
    stops: Collection[str]
    hidden_tokens: Collection[int]
    cleans_up_spaces: bool
    lengths: tuple[tuple[int, int], ...] = ((0, 0),)
    pieces: tuple[str, ...] = ()
    shown: int = 0
    has_stopped: bool = False
    has_ended: bool = False

    @staticmethod
    def start(
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        settings: Settings,
        kept_tokens: Collection[int] = (),
        is_exact: bool = False,
    ) -> "TextStream":
        """Begin the answer to `prompt`, by default as a text of its own. An exact one keeps all its spaces."""
        # After any whole token, SentencePiece keeps the space that it drops from the start of a text.
        context = Detokenizer(tokenizer, skip_special_tokens=False).add(prompt[-1]).context
        answer = Detokenizer(tokenizer, settings.skip_special_tokens, kept_tokens)
        if settings.continue_text:
            # A word stands in for the prompt, whose last token may be a byte, as a newline is.
            context = tuple(tokenizer.encode_plain("a"))
            answer = answer._replace(context=context)
        verbatim = Detokenizer(tokenizer, skip_special_tokens=False, context=context)
        # The text ends before a stop token that the caller names, as it does before a stop string.
        hidden_tokens = frozenset(settings.stop_tokens or ()) if settings.skip_special_tokens else frozenset()
        return TextStream(answer, verbatim, settings.stop, hidden_tokens, tokenizer.cleans_up_spaces and not is_exact)

    @property
    def token_count(self) -> int:
        return len(self.lengths) - 1

    @property
    def held_back(self) -> str:
        """The complete characters that are in no piece yet, for an answer that is cut short here."""
        return "" if self.has_ended else self._cleaned_up(self.answer.complete_text)[self.shown :]

    def add(self, token: int, is_last: bool) -> "TextStream":
        """Take the next token, and add a piece if more of the text is now certain."""
        answer = self.answer if token in self.hidden_tokens else self.answer.add(token)
        verbatim = self.verbatim.add(token) if self.stops else self.verbatim
        lengths = (*self.lengths, (len(verbatim.text), len(answer.text)))
        return self._replace(answer=answer, verbatim=verbatim, lengths=lengths)._with_new_piece(is_last)

    def _with_new_piece(self, is_last: bool) -> "TextStream":
        stop = self._find_stop(is_last) if self.stops else None
        has_stopped = stop is not None
        has_ended = has_stopped or is_last
        text = self._cleaned_up(self.answer.text[:stop] if has_ended else self._certain_text())
        piece = text[self.shown :]
        return self._replace(
            pieces=(*self.pieces, piece) if piece else self.pieces,
            shown=self.shown + len(piece),
            has_stopped=has_stopped,
            has_ended=has_ended,
        )

    def _find_stop(self, is_last: bool) -> int | None:
        """Return where in the answer the first stop string begins, if there is one."""
        answer, verbatim = (x.text if is_last else x.complete_text for x in (self.answer, self.verbatim))
        starts = [answer.index(stop) for stop in self.stops if stop in answer]
        starts += [self._answer_position(verbatim.index(stop)) for stop in self.stops if stop in verbatim]
        return min(starts, default=None)

    def _certain_text(self) -> str:
        """Return the start of the answer that no later token, stop string or clean-up can change."""
        text = self.answer.settled
        end = len(text)
        if self.stops:
            in_verbatim = start_of_partial_match(self.verbatim.settled, self.stops)
            end = min(start_of_partial_match(text, self.stops), self._answer_position(in_verbatim))
        if self.cleans_up_spaces:
            # All that is cleaned up begins with a space, so a cut that is far enough from one splits nothing.
            while (space := text.rfind(" ", max(end - _LONGEST_SPACED + 1, 0), end)) >= 0:
                end = space
        return text[:end]

    def _answer_position(self, position: int) -> int:
        """Convert a position in the verbatim text to one in the answer."""
        count = next(n for n in reversed(range(len(self.lengths))) if self.lengths[n][0] <= position)
        _, answer_start = self.lengths[count]
        if count == self.token_count:
            return answer_start
        # The answer lacks all of a token's text or its leading space, so the two agree when counted from the end.
        verbatim_end, answer_end = self.lengths[count + 1]
        return max(answer_start, answer_end - (verbatim_end - position))

    def _cleaned_up(self, text: str) -> str:
        return _clean_up(text) if self.cleans_up_spaces else text


def whole_text(tokenizer: Tokenizer, tokens: Sequence[int], skip_special_tokens: bool) -> str:
    """Decode all of `tokens` at once."""
    text = tokenizer.decode([token for token in tokens if tokenizer.has_text(token, skip_special_tokens)])
    return _clean_up(text) if tokenizer.cleans_up_spaces else text


def _clean_up(text: str) -> str:
    for spaced in _SPACED:
        text = text.replace(spaced, spaced.strip())
    return text


def start_of_partial_match(text: str, wanted: Collection[str]) -> int:
    """Find where the longest suffix of `text` that could grow into one of `wanted` begins, or return `len(text)`."""
    for start in range(max(len(text) - max(map(len, wanted)), 0), len(text)):
        if any(whole.startswith(text[start:]) for whole in wanted):
            return start
    return len(text)
