"""The logits processor that bans every token with which an answer could no longer match its grammar."""

import functools
import re
import threading
from collections.abc import Callable, Collection
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from tensorglass.errors import OptionError
from tensorglass.system.locks import Lock
from tensorglass.tasks.generation.constraints.grammar import Grammar
from tensorglass.tasks.generation.processors import Scores
from tensorglass.tasks.generation.token_bytes import TokenBytes
from tensorglass.tasks.tokenizer import Tokenizer

# Clients send the same few schemas again and again.
MAX_COMPILED_GRAMMARS = 16
MAX_REASON_CHARACTERS = 400
# llguidance recurses once for each rule or $ref in a chain, and a few thousand overflow a thread's usual stack. This
# holds the longest chain that fits in `schemas.MAX_CHARACTERS`. Only the part that is used takes memory.
COMPILING_STACK_BYTES = 256 << 20
_STACK_SIZE = Lock()  # The size is a setting of the whole process.
_DEAD_END = "NoExtensionBias"  # llguidance's code for an empty mask, which it gives only in the error's text.
# A mask has a bit for each token, the lowest first.
Mask = NDArray[np.uint8]
# For each byte of a mask, the highest scores that its eight tokens may have.
_BITS = np.unpackbits(np.arange(256, dtype=np.uint8)[:, None], axis=1, bitorder="little")
_CEILINGS = np.where(_BITS, np.float32(np.inf), np.float32(-np.inf))


class _Start(NamedTuple):
    """A matcher that has consumed nothing and is only ever copied, and the first tokens that lead into it."""

    matcher: LLMatcher
    mask: Mask


class CompiledGrammar(NamedTuple):
    """A grammar that any number of requests may follow. Errors call it `name`."""

    starts: list[_Start]
    name: str

    def constraint(self, first: int, stop_tokens: Collection[int]) -> "Constraint":
        return Constraint(self.starts, first, stop_tokens, self.name)


class _Vocabulary:
    """A model's tokens, in the form that `TokenizerWrapper` reads.

    One token is added, whose bit in a mask says that the answer may end. So each request can have its own stop tokens.
    """

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, tokens: list[bytes]) -> None:
        self.eos_token_id = len(tokens)
        self.tokens = [*(token or b"<unused>" for token in tokens), b"<may end>"]
        hidden = [token for token, text in enumerate(tokens) if not text or not tokenizer.has_text(token, True)]
        self.special_token_ids = [*hidden, self.eos_token_id]

    def __call__(self, text: bytes) -> list[int]:
        return []  # llguidance tokenizes only to force a tokenization, which every grammar switches off.


class GrammarCompiler:
    """Compiles grammars for one model's `vocabulary` of tokens. Any thread may use it."""

    def __init__(self, tokenizer: Tokenizer, vocabulary: int) -> None:
        self.tokenizer = tokenizer
        token_bytes = TokenBytes(tokenizer)
        within = [token_bytes.within_text(token) for token in range(vocabulary)]
        first = [token_bytes.at_start(token, text) for token, text in enumerate(within)]
        self._tokens = LLTokenizer(TokenizerWrapper(_Vocabulary(tokenizer, within)))
        # As an answer's first token, these keep their bytes, and these lose a leading space.
        self._unchanged = _packed([a == b for a, b in zip(first, within, strict=True)], may_end=True)
        self._stripped = _packed([b" " + a == b for a, b in zip(first, within, strict=True)], may_end=False)
        self._compiled = functools.lru_cache(MAX_COMPILED_GRAMMARS)(self._compile)

    def compile(self, grammar: Grammar, start: str, name: str) -> CompiledGrammar:
        """Compile the expression `start` of `grammar`, or raise an `OptionError` that calls it `name`."""
        starts = [self._compiled(grammar.definition(start), False, name)]
        if self._stripped.any():
            starts.append(self._compiled(grammar.definition(f'" " ({start})'), True, name))
        if not any(x.mask.any() for x in starts):
            raise OptionError(f"{name} can't be enforced: none of the model's tokens can begin such an answer.")
        return CompiledGrammar(starts, name)

    def _compile(self, definition: str, is_stripped: bool, name: str) -> _Start:
        limits = LLParserLimits(verbose_errors=False)
        try:
            matcher = _on_a_deep_stack(lambda: LLMatcher(self._tokens, definition, log_level=0, limits=limits))
        except ValueError as error:
            raise OptionError(f"{name} can't be read: {_shortened(str(error))}") from None
        # A warning names something that llguidance would skip.
        for reason in filter(None, [matcher.get_error(), *matcher.get_grammar_warnings()]):
            raise OptionError(f"{name} can't be enforced: {_shortened(reason)}")
        allowed = self._stripped if is_stripped else self._unchanged
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)[: len(allowed)] & allowed
        return _Start(matcher, np.zeros_like(mask) if matcher.is_error() else mask)


class Constraint:
    """Holds one request's answer, which begins at its token `first`, to a compiled grammar.

    Like any processor, its effect depends only on the tokens that it is given. Its matcher remembers the last call's,
    so that usually it has to consume just one more.
    """

    def __init__(self, starts: list[_Start], first: int, stop_tokens: Collection[int], name: str) -> None:
        self._starts = starts
        self._first = first
        self._stop_tokens = np.array(sorted(stop_tokens), np.intp)
        self._name = name
        self._position: tuple[LLMatcher, list[int]] | None = None

    def __call__(self, tokens: list[int], scores: Scores) -> None:
        if len(tokens) < self._first:
            return
        mask = self._mask_after(tokens[self._first :])
        stop_scores = scores[self._stop_tokens]
        np.minimum(scores, _CEILINGS.take(mask, axis=0).ravel()[: len(scores)], out=scores)
        may_end = _has(mask, len(scores))
        scores[self._stop_tokens] = stop_scores if may_end else -np.inf
        if may_end and scores.max() == -np.inf:  # A minimum length gives way to an answer that can't go on.
            scores[self._stop_tokens] = 0

    def _mask_after(self, answer: list[int]) -> Mask:
        if not answer:
            return functools.reduce(np.bitwise_or, [start.mask for start in self._starts])
        # If an interrupt lands while the matcher moves, the next call makes a new one.
        position, self._position = self._position, None
        matcher, consumed = position or (None, [])
        common = _common_length(consumed, answer)
        if matcher is None or not common or (common < len(consumed) and not matcher.rollback(len(consumed) - common)):
            matcher = next(start.matcher for start in self._starts if _has(start.mask, answer[0])).deep_copy()
            common = 0
        matcher.consume_tokens(answer[common:])
        mask = np.frombuffer(matcher.compute_bitmask(), np.uint8)
        if matcher.is_error():
            is_dead_end = matcher.get_error().startswith(_DEAD_END)
            reason = "none of the model's tokens can follow." if is_dead_end else _shortened(matcher.get_error())
            raise OptionError(f"{self._name} can't be enforced after the answer's first {len(answer)} tokens: {reason}")
        self._position = matcher, answer
        return mask


def _on_a_deep_stack(make: Callable[[], LLMatcher]) -> LLMatcher:
    with ThreadPoolExecutor(1, "tensorglass-grammar") as pool:
        with _STACK_SIZE.held:
            usual = threading.stack_size(COMPILING_STACK_BYTES)
            try:
                made = pool.submit(make)
            finally:
                threading.stack_size(usual)
        return made.result()


def _packed(is_allowed: list[bool], may_end: bool) -> Mask:
    return np.packbits([*is_allowed, may_end], bitorder="little")


def _has(mask: Mask, token: int) -> bool:
    return bool(mask[token // 8] >> token % 8 & 1)


def _common_length(first: list[int], second: list[int]) -> int:
    if first == second[: len(first)]:
        return len(first)
    return next((n for n, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))


def _shortened(reason: str) -> str:
    """Keep the start of one of llguidance's messages, without the lines that it quotes from the grammar."""
    reason = re.split(r"\n +\d+ \| |<non-verbose/>", reason)[0].strip()
    reason = re.sub(r"^at \d+\(\d+\): failed to compile JSON schema: ", "", reason)
    return reason if len(reason) <= MAX_REASON_CHARACTERS else f"{reason[:MAX_REASON_CHARACTERS]}..."
