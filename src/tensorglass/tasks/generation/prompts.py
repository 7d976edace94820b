"""Tells apart the forms that a prompt takes (text, a chat's messages or token ids), and turns each into token ids."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.generation.text import Tokenizer

# No tokenizer packs more characters into a token on average, so a longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256


def to_python(value: Any) -> Any:
    """Convert an array or a tensor to Python's lists and numbers, and return anything else unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def is_batch(prompts: Any) -> bool:
    """Tell whether `prompts` is a list of prompts, as opposed to one prompt, which may be a list of ids or messages."""
    if not isinstance(prompts, list | tuple):
        return False
    return not prompts or not isinstance(to_python(prompts[0]), numbers.Number | Mapping)


def is_text(prompt: Any) -> bool:
    """Tell whether `prompt` is a string or a chat, and so is answered with text."""
    if isinstance(prompt, list | tuple) and prompt:
        return isinstance(prompt[0], Mapping)
    return isinstance(prompt, str)


def tokenize_prompt(
    prompt: Any, tokenizer: Tokenizer, chat_variables: Mapping[str, Any], vocabulary: int, limit: int, limit_name: str
) -> list[int]:
    """Turn a prompt of any form into 1 to `limit` valid token ids, or raise `InputError`.

    `limit_name` is what the errors call the limit.
    """
    if not isinstance(prompt, str | list | tuple):
        raise InputError(
            f"A prompt should be a string, a list of messages or a list of token ids, not a {type(prompt).__name__}."
        )
    tokens = prompt
    if is_text(prompt):
        size = len(prompt if isinstance(prompt, str) else str(prompt))
        if size > max(limit, 1024) * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"The prompt has {size:,} characters, far past {limit_name} of {limit} tokens.")
        tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt, chat_variables)
    if len(tokens) > limit:
        raise InputError(f"The prompt has {len(tokens)} tokens, past {limit_name} of {limit}.")
    if not tokens:
        raise InputError("The prompt has no tokens.")
    checked = [to_python(token) for token in tokens]
    for position, token in enumerate(checked):
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InputError(f"Token {position} of the prompt is {token!r}, and ids run from 0 to {vocabulary - 1}.")
    return checked
