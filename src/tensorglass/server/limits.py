"""The limits past which the server refuses a request."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from tensorglass.errors import OptionError


def _limit(default: int, meaning: str) -> Any:
    return field(default=default, metadata={"meaning": meaning})


@dataclass(frozen=True, kw_only=True)
class ServerLimits:
    """What one request may ask for, and how many the server holds. Each is also a flag of `tensorglass serve`."""

    max_queue: int = _limit(64, "the most requests that are running or waiting")
    max_body_bytes: int = _limit(4 << 20, "the largest JSON body")
    max_upload_bytes: int = _limit(32 << 20, "the largest body with a recording or with tensors")
    max_json_depth: int = _limit(64, "the deepest nesting of JSON")
    max_batch: int = _limit(2048, "the most texts to embed or rerank in one request")
    max_choices: int = _limit(16, "the most answers in one request, which is its prompts times n")
    max_schema_bytes: int = _limit(64 << 10, "the largest schema, grammar or list of tools")
    max_audio_seconds: int = _limit(1800, "the longest recording")
    max_tensor_bytes: int = _limit(64 << 20, "the most that one request may record through the glass box")
    client_timeout: int = _limit(60, "the seconds that a client has to send its body, or to take more of an answer")

    def __post_init__(self) -> None:
        for name, value in dataclasses.asdict(self).items():
            if type(value) is not int or value < 1:
                raise OptionError(f"{name} should be a positive whole number, not {value!r}.")
