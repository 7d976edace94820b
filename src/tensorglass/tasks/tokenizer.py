"""Encodes and decodes text as the model's Transformers tokenizer does, without PyTorch or Transformers."""

import contextlib
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from tensorglass.errors import FileError, InputError, UnsupportedSystem

# How a SentencePiece vocabulary spells the tokens that stand for one byte.
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")
# The library lets other threads run only while it encodes a batch, for which it starts threads of its own. A text of
# this length would hold up a whole server for about 10 ms, and so is encoded as a batch.
LONG_TEXT_CHARACTERS = 1 << 14

TextOrPair = str | tuple[str, str]


def missing_package(error: ModuleNotFoundError) -> UnsupportedSystem:
    """Make the error that says how to get a library that text needs."""
    return UnsupportedSystem(
        f"Text needs the package {error.name}. Install Tensorglass's extra 'text', or pass token ids."
    )


class TokenizerDescription(Protocol):
    """The fields of a task's description from which its tokenizer is made. `tokenizer_fields` reads them."""

    @property
    def tokenizer(self) -> str:
        """The definition, in the format of the `tokenizers` library. It is empty if there is no tokenizer."""

    @property
    def split_special_tokens(self) -> bool: ...

    @property
    def clean_up_spaces(self) -> bool: ...


class Tokenizer:
    """The tokenizer that a model was saved with. Any thread may use it.

    Attributes:
        added_tokens: For each token that is matched in a text as a whole, whether it is special.
        cleans_up_spaces: Whether decoded text should lose the spaces before punctuation.
    """

    def __init__(self, description: TokenizerDescription) -> None:
        if not description.tokenizer:
            raise InputError("This model has no tokenizer. Pass token ids, or make it with tokenizer=.")
        self._description = description
        self._backend, self.added_tokens = _load(description.tokenizer, split_special_tokens=False)
        # A backend of its own, since switching the setting on one would affect other threads.
        self._splitting_backend: Any = None
        self.cleans_up_spaces = description.clean_up_spaces

    def encode(self, text: str, add_special_tokens: bool = True, split_special_tokens: bool | None = None) -> list[int]:
        """Tokenize `text`. With `split_special_tokens`, by default the model's setting, those count as plain text."""
        check_unicode(text)
        if split_special_tokens is None:
            split_special_tokens = self._description.split_special_tokens
        if split_special_tokens and self._splitting_backend is None:
            self._splitting_backend, _ = _load(self._description.tokenizer, split_special_tokens=True)
        backend = self._splitting_backend if split_special_tokens else self._backend
        if len(text) < LONG_TEXT_CHARACTERS:
            encoding = backend.encode(text, add_special_tokens=add_special_tokens)
        else:
            (encoding,) = backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        tokens: list[int] = encoding.ids
        return tokens

    def encode_plain(self, text: str) -> list[int]:
        """Tokenize `text` as if the tokenizer had no added tokens at all, whether special or not."""
        backend = self._backend
        if backend.normalizer is not None:
            text = backend.normalizer.normalize_str(text)
        words = [text]
        if backend.pre_tokenizer is not None:
            words = [word for word, _ in backend.pre_tokenizer.pre_tokenize_str(text)]
        return [token.id for word in words for token in backend.model.tokenize(word)]

    def decode(self, tokens: Sequence[int]) -> str:
        """Return the text of `tokens`, the special ones included. Its spaces are not cleaned up."""
        return str(self._backend.decode(list(tokens), skip_special_tokens=False))

    def id_of(self, spelling: str) -> int | None:
        token: int | None = self._backend.token_to_id(spelling)
        return token

    def spelling_of(self, token: int) -> str | None:
        """Return a token as the vocabulary spells it, or None if the tokenizer has no such token."""
        spelling: str | None = self._backend.id_to_token(token)
        return spelling

    def has_text(self, token: int, skip_special_tokens: bool) -> bool:
        """Tell whether decoding takes notice of a token. A model may have more ids than its tokenizer knows."""
        spelling = self._backend.id_to_token(token)
        return spelling is not None and not (skip_special_tokens and self.added_tokens.get(spelling))

    def is_byte(self, token: int) -> bool:
        """Tell whether `token` is one of those with which SentencePiece spells a character that it lacks."""
        return bool(_BYTE_TOKEN.fullmatch(self._backend.id_to_token(token)))


class Tokens(NamedTuple):
    """A text's or a pair's token ids, and for each the segment that it belongs to."""

    ids: list[int]
    type_ids: list[int]


class BatchTokenizer:
    """Encodes many texts at once for an encoder, with the truncation in its definition. Any thread may use it."""

    def __init__(self, definition: bytes, split_special_tokens: bool) -> None:
        with _reading_definition():
            self._backend = _backend(definition.decode(), split_special_tokens)

    def encode(self, texts: list[TextOrPair]) -> list[Tokens]:
        """Tokenize `texts`, with their special tokens. Other threads run meanwhile."""
        return [Tokens(encoding.ids, encoding.type_ids) for encoding in self._backend.encode_batch_fast(texts)]


def check_unicode(text: str) -> None:
    """Raise `InputError` if a prompt has a lone surrogate, which no tokenizer takes."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The prompt is not valid Unicode, at character {error.start}.") from None


def _load(definition: str, split_special_tokens: bool) -> tuple[Any, dict[str, bool]]:
    """Make the `tokenizers.Tokenizer` that does the work, without truncation or padding, and list its added tokens."""
    with _reading_definition():
        # The library's own way to turn these off differs between its versions.
        stored = json.loads(definition) | {"truncation": None, "padding": None}
        added_tokens = {token["content"]: token["special"] for token in stored.get("added_tokens", ())}
        return _backend(json.dumps(stored), split_special_tokens), added_tokens


def _backend(definition: str, split_special_tokens: bool) -> Any:
    import tokenizers

    backend: Any = tokenizers.Tokenizer.from_str(definition)
    if split_special_tokens:
        backend.encode_special_tokens = True
    return backend.compile() if hasattr(backend, "compile") else backend  # Version 1 has a second step.


@contextlib.contextmanager
def _reading_definition() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        raise missing_package(error) from None
    except Exception as error:  # The library raises nothing more exact.
        raise FileError(f"The model's tokenizer can't be read: {error}.") from None
