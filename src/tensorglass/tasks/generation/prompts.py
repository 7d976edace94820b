"""The forms that a prompt takes: text, a chat's messages, or token ids."""

import numbers
from collections.abc import Mapping
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.generation.text import Tokenizer

# No tokenizer packs more characters into a token on average, so a longer text is refused without being tokenized.
MAX_CHARACTERS_PER_TOKEN = 256


def as_plain(prompt: Any) -> Any:
    return prompt.tolist() if hasattr(prompt, "tolist") else prompt


def is_several(prompts: Any) -> bool:
    return isinstance(prompts, list | tuple) and not any(
        isinstance(as_plain(x), numbers.Number | Mapping) for x in prompts[:1]
    )


def is_text(prompt: Any) -> bool:
    return isinstance(prompt, str) or (
        isinstance(prompt, list | tuple) and any(isinstance(x, Mapping) for x in prompt[:1])
    )


def tokens_of(
    prompt: Any, tokenizer: Tokenizer, chat: Mapping[str, Any], vocabulary: int, limit: int, limit_name: str
) -> list[int]:
    if not isinstance(prompt, str | list | tuple):
        raise InputError(
            f"A prompt should be a string, a list of messages or a list of token ids, not a {type(prompt).__name__}."
        )
    tokens = prompt
    if is_text(prompt):
        if (size := len(prompt if isinstance(prompt, str) else str(prompt))) > max(
            limit, 1024
        ) * MAX_CHARACTERS_PER_TOKEN:
            raise InputError(f"The prompt has {size:,} characters, far past {limit_name} of {limit} tokens.")
        tokens = tokenizer.encode(prompt) if isinstance(prompt, str) else tokenizer.encode_chat(prompt, chat)
    if len(tokens) > limit:
        raise InputError(f"The prompt has {len(tokens)} tokens, past {limit_name} of {limit}.")
    if not tokens:
        raise InputError("The prompt has no tokens.")
    checked = [*map(as_plain, tokens)]
    for place, token in enumerate(checked):
        if type(token) is not int or not 0 <= token < vocabulary:
            raise InputError(f"Token {place} of the prompt is {token!r}, and ids run from 0 to {vocabulary - 1}.")
    return checked
