"""Tokenizes text and chats, and detokenizes a stream of tokens. None of this needs PyTorch or Transformers."""

import datetime
import functools
import json
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NoReturn

from tensorglass.errors import FileError, InputError, UnsupportedSystem
from tensorglass.tasks.generation.description import Description

# A token's text can depend on those just before it, as a word's leading space does.
CONTEXT_TOKENS = 8
_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"


def _missing_package(error: ModuleNotFoundError) -> UnsupportedSystem:
    return UnsupportedSystem(
        f"Text needs the package {error.name}. Install Tensorglass's extra 'text', or pass token ids."
    )


def _reject_chat(message: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {message}")


def _is_message(x: Any) -> bool:
    return isinstance(x, Mapping) and "role" in x and isinstance(x.get("content"), str | list)


class Tokenizer:
    """The tokenizer and the chat template that a model was saved with. Their libraries are imported on first use."""

    def __init__(self, description: Description) -> None:
        self._description = description

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InputError(f"The prompt is not valid Unicode, at character {error.start}.") from None
        tokens: list[int] = self.backend.encode(text, add_special_tokens=add_special_tokens).ids
        return tokens

    def encode_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any]) -> list[int]:
        """Render a chat with the model's template, up to where the assistant answers, and tokenize that."""
        if not all(_is_message(x) for x in messages):
            raise InputError("Each message of a chat should be a dict with a 'role' and a 'content'.")
        template = self._template
        defaults = {"add_generation_prompt": True, "tools": None}
        try:
            text = template.render({**self._description.special_tokens, **defaults, **variables, "messages": messages})
        except InputError:
            raise
        except Exception as error:  # A template is a program, and may raise anything.
            _reject_chat(str(error))
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=True))

    @functools.cached_property
    def backend(self) -> Any:
        """The `tokenizers.Tokenizer` that does the work, with truncation and padding turned off."""
        if not self._description.tokenizer:
            raise InputError("This model has no tokenizer. Pass token ids, or make it with tokenizer=.")
        try:
            import tokenizers

            # The library's own way to turn these off differs between its versions.
            stored = json.loads(self._description.tokenizer) | {"truncation": None, "padding": None}
            backend: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
            return backend.compile() if hasattr(backend, "compile") else backend  # Version 1 has a second step.
        except ModuleNotFoundError as error:
            raise _missing_package(error) from None
        except Exception as error:  # The library raises nothing more exact.
            raise FileError(f"The model's tokenizer can't be read: {error}.") from None

    @functools.cached_property
    def _template(self) -> Any:
        """The compiled Jinja chat template, with the filters and functions that Transformers offers its templates.

        It runs in a sandbox, since it comes with the model.
        """
        if not self._description.chat_template:
            raise InputError("This model has no chat template. Pass the prompt as a string.")
        try:
            import jinja2.sandbox
        except ModuleNotFoundError as error:
            raise _missing_package(error) from None
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(
            raise_exception=_reject_chat, strftime_now=lambda x: datetime.datetime.now().strftime(x)
        )
        # `generation` tags only mark the assistant's part for training, so they become `with` tags, which do nothing.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self._description.chat_template)
        try:
            return environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FileError(f"The model's chat template can't be read: {error}.") from None


class TextStream:
    """An incremental detokenizer, which turns generated tokens into pieces of text and watches for stop strings.

    It holds back an incomplete character, and text that may turn out to be the start of a stop string.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Collection[str]) -> None:
        self._decode = tokenizer.decode
        self._stops = stops
        # Tokens whose text is already accounted for. They are decoded again only as context for the pending ones.
        self._context = list(prompt[-CONTEXT_TOKENS:])
        while self._decode(self._context).startswith(_INCOMPLETE):  # Some decoders spoil a whole run of bytes.
            del self._context[0]
        self._context_length = len(self._decode(self._context).rstrip(_INCOMPLETE))  # In characters.
        self._pending: list[int] = []
        self.held_back = ""
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        """Take the next token, or None for one that has no text, and return the text that can now be shown.

        At a stop string this returns only the text before it, and sets `has_stopped`.
        """
        if token is not None:
            self._pending.append(token)
        text = self.held_back + self._decode_pending(is_last)
        stop_positions = [text.find(stop) for stop in self._stops if stop in text]
        self.has_stopped = bool(stop_positions)
        if stop_positions:
            end = min(stop_positions)
        elif is_last:
            end = len(text)
        else:
            end = self._start_of_partial_stop(text)
        self.held_back = text[end:]
        return text[:end]

    def _decode_pending(self, is_last: bool) -> str:
        """Consume the pending tokens and return their text, unless it is empty or more tokens may complete it."""
        text = self._decode(self._context + self._pending)
        new_text = text[self._context_length :]
        if not new_text or (new_text.endswith(_INCOMPLETE) and not is_last):
            return ""
        self._context = self._pending
        self._pending = []
        self._context_length = len(self._decode(self._context))
        return new_text

    def _start_of_partial_stop(self, text: str) -> int:
        """Find where the longest suffix of `text` that could grow into a stop string begins, or return `len(text)`."""
        for start in range(len(text)):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
