"""The records in which a request gives more than its text: log-probabilities and tool calls."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Logprob:
    """A token and its log-probability under the model's own logits, before any penalty, constraint or temperature.

    Attributes:
        text: Its `bytes`, with a replacement character for any part of a character.
        top: For a generated token, the likeliest tokens at its position, the best first.
    """

    token: int
    text: str
    bytes: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class ToolCall:
    """A model's call of one of the tools that it was offered. The tool's reply names `id` as its `tool_call_id`."""

    id: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """All that a request has generated, or while it streams the part that is new.

    Attributes:
        text: The text without its tool calls. It is empty for an answer that is not decoded.
        logprobs: One for each of `tokens`, if the setting `logprobs` asks for them.
        finish_reason: That of the request, once no more will follow.
    """

    text: str
    tokens: list[int]
    logprobs: list[Logprob]
    tool_calls: list[ToolCall]
    finish_reason: str | None

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message, to append to the chat for its next turn."""
        message: dict[str, Any] = {"role": "assistant", "content": self.text}
        if self.tool_calls:
            message["tool_calls"] = [
                {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
                for call in self.tool_calls
            ]
        return message
