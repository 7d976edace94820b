"""Tells apart the forms that a prompt takes (text, a chat's messages or token ids), and turns each into token ids."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.arguments import to_python
from tensorglass.tasks.generation.chat.messages import fields_of
from tensorglass.tasks.generation.chat.rendering import render_chat
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.tokenizer import Tokenizer

# No tokenizer packs more characters into a token on average, so a longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256


def is_batch(prompts: Any) -> bool:
    """Tell whether `prompts` is a list of prompts, as opposed to one prompt, which may be a list of ids or messages."""
    if not isinstance(prompts, list | tuple):
        return False
    return not prompts or not (is_text(prompts) or isinstance(to_python(prompts[0]), numbers.Number))


def is_text(prompt: Any) -> bool:
    """Tell whether `prompt` is a string or a chat, and so is answered with text."""
    if isinstance(prompt, list | tuple) and prompt:
        return fields_of(prompt[0]) is not None
    return isinstance(prompt, str)


class PromptEncoder:
    """Turns one model's prompts into token ids, of which there may be at most `limit`."""

    def __init__(self, model: Description, limit: int) -> None:
        self._model = model
        self._limit = limit
        limit_name = "the context length" if limit == model.context_length else "what cache_bytes holds, a context"
        self._limit_text = f"{limit_name} of {limit} tokens"
        self._tokenizer: Tokenizer | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        """The model's tokenizer. It is loaded on first use, since token ids need neither it nor its library."""
        # `functools.cached_property` takes a lock in Python 3.11, which a fork could leave locked.
        if self._tokenizer is None:
            self._tokenizer = Tokenizer(self._model)
        return self._tokenizer

    def encode(self, prompt: Any, chat_variables: Mapping[str, Any]) -> list[int]:
        """Turn a prompt of any form into one or more valid token ids, or raise `InputError`."""
        if isinstance(prompt, str):
            self._check_size(prompt)
            return self._checked(self.tokenizer.encode(prompt))
        if is_text(prompt):
            chat = render_chat(prompt, chat_variables, self._model, self.tokenizer)
            self._check_size(chat.text)
            return self._checked(chat.encode(self.tokenizer))
        if isinstance(prompt, list | tuple):
            return self._checked(prompt)
        raise InputError(
            f"A prompt should be a string, a list of messages or a list of token ids, not a {type(prompt).__name__}."
        )

    def _check_size(self, text: str) -> None:
        if len(text) > max(self._limit, 1024) * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"The prompt has {len(text):,} characters, far past {self._limit_text}.")

    def _checked(self, given: Any) -> list[int]:
        if len(given) > self._limit:
            raise InputError(f"The prompt has {len(given)} tokens, past {self._limit_text}.")
        if not given:
            raise InputError("The prompt has no tokens.")
        return check_tokens(given, self._model.vocabulary, "the prompt")


def check_tokens(given: Any, vocabulary: int, name: str = "the text") -> list[int]:
    """Copy a list of token ids, or raise an `InputError` that calls it `name`."""
    if not isinstance(given, list | tuple):
        raise InputError(f"The tokens of {name} should be a list of ids, not a {type(given).__name__}.")
    tokens = [to_python(token) for token in given]
    for position, token in enumerate(tokens):
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InputError(f"Token {position} of {name} is {token!r}, and ids run from 0 to {vocabulary - 1}.")
    return tokens
