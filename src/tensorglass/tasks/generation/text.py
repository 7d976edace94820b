"""Text to tokens and back, and the chat template. None of it needs PyTorch or Transformers."""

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


def _missing(error: ModuleNotFoundError) -> UnsupportedSystem:
    return UnsupportedSystem(
        f"Text needs the package {error.name}. Install Tensorglass's extra 'text', or pass token ids."
    )


def _refuse(message: str) -> NoReturn:
    raise InputError(f"The model's chat template refuses these messages: {message}")


class Tokenizer:
    """The libraries are imported when text is first met."""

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
        if not all(
            isinstance(x, Mapping) and "role" in x and isinstance(x.get("content"), str | list) for x in messages
        ):
            raise InputError("Each message of a chat should be a dict with a 'role' and a 'content'.")
        template, names = self._template, self._description.special_tokens
        try:
            text = template.render(
                names | {"add_generation_prompt": True, "tools": None, **variables, "messages": messages}
            )
        except InputError:
            raise
        except Exception as error:  # A template is a program.
            _refuse(str(error))
        return self.encode(text, add_special_tokens=False)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self.backend.decode(tokens, skip_special_tokens=True))

    @functools.cached_property
    def backend(self) -> Any:
        if not self._description.tokenizer:
            raise InputError("This model has no tokenizer. Pass token ids, or make it with tokenizer=.")
        try:
            import tokenizers

            # The library's own way to turn these off differs between its versions.
            stored = json.loads(self._description.tokenizer) | {"truncation": None, "padding": None}
            backend: Any = tokenizers.Tokenizer.from_str(json.dumps(stored))
            return backend.compile() if hasattr(backend, "compile") else backend  # Version 1 has a second step.
        except ModuleNotFoundError as error:
            raise _missing(error) from None
        except Exception as error:  # The library raises nothing more exact.
            raise FileError(f"The model's tokenizer can't be read: {error}.") from None

    @functools.cached_property
    def _template(self) -> Any:
        """In a sandbox, since it comes with the model, and with what Transformers offers its templates."""
        if not self._description.chat_template:
            raise InputError("This model has no chat template. Pass the prompt as a string.")
        try:
            import jinja2.sandbox
        except ModuleNotFoundError as error:
            raise _missing(error) from None
        environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
        environment.globals.update(raise_exception=_refuse, strftime_now=lambda x: datetime.datetime.now().strftime(x))
        # These tags mark the assistant's part, for training.
        source = re.sub(r"({%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%})", r"\1with", self._description.chat_template)
        try:
            return environment.from_string(source)
        except jinja2.TemplateError as error:
            raise FileError(f"The model's chat template can't be read: {error}.") from None


class TextStream:
    """Turns tokens into pieces of text. It holds back half a character, and what may be the start of a stop string."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stops: Collection[str]) -> None:
        self._decode, self._stops = tokenizer.decode, stops
        self._before, self._fresh, self.held = list(prompt[-CONTEXT_TOKENS:]), list[int](), ""
        while self._decode(self._before).startswith(_INCOMPLETE):  # Some decoders spoil a whole run of bytes.
            del self._before[0]
        self._known = len(self._decode(self._before).rstrip(_INCOMPLETE))
        self.has_stopped = False

    def add(self, token: int | None, is_last: bool) -> str:
        self._fresh += [] if token is None else [token]
        text = self._decode(self._before + self._fresh)
        if len(text) > self._known and (is_last or not text.endswith(_INCOMPLETE)):
            self.held += text[self._known :]
            self._before, self._fresh = self._fresh, []
            self._known = len(self._decode(self._before))
        held = self.held
        found = [at for stop in self._stops if (at := held.find(stop)) >= 0]
        self.has_stopped = bool(found)
        if not found and not is_last:
            found = [at for at in range(len(held)) if any(stop.startswith(held[at:]) for stop in self._stops)]
        end = min(found, default=len(held))
        self.held = held[end:]
        return held[:end]
