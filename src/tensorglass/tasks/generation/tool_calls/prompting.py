"""Puts tools into a chat. What its template would ignore is written into the messages, in Hermes's format."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any

from tensorglass.errors import InputError
from tensorglass.tasks.generation.chat.messages import Message, plain_messages
from tensorglass.tasks.generation.tool_calls.formats import HERMES

_INSTRUCTIONS = """You can call these tools:
<tools>
{tools}
</tools>

To call one, write its name and arguments as JSON between tags:
<tool_call>
{{"name": "the tool's name", "arguments": {{"a parameter's name": "its value"}}}}
</tool_call>"""


def with_tools(chat: Sequence[Any], tools: list[dict[str, Any]], template: str) -> tuple[list[Message], dict[str, Any]]:
    """Return the messages and the further variables with which the source `template` shows `tools` and their calls."""
    try:
        messages = plain_messages(chat)
    except RecursionError:
        raise InputError("The chat is nested too deeply, or contains itself.") from None
    for message in messages:
        for function in _calls_of(message):
            _parse_arguments(function)
    if "tool_calls" not in template:
        messages = _with_calls_as_text(messages)
    if not tools:
        return messages, {}
    if re.search(r"\btools\b", template):
        return messages, {"tools": tools}
    return _with_tools_described(messages, tools), {}


def _parse_arguments(function: dict[str, Any]) -> None:
    """Turn a call's arguments into the dict that templates expect. OpenAI's clients send them as JSON."""
    if isinstance(function.get("arguments"), str):
        with contextlib.suppress(ValueError, RecursionError):
            function["arguments"] = json.loads(function["arguments"] or "{}")


def _with_tools_described(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """Describe `tools` after the chat's system message, or without one before its first message.

    No system message is added, since some templates refuse those, and others would drop their own for it.
    """
    instructions = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
    first, *rest = messages
    parts = [_text_of(first), instructions] if first["role"] == "system" else [instructions, _text_of(first)]
    return [first | {"content": "\n\n".join(parts)}, *rest]


def _with_calls_as_text(messages: list[Message]) -> list[Message]:
    """Put each call in its message's content, and each run of tools' replies in one message from the user."""
    written: list[Message] = []
    for message, previous in zip(messages, [{}, *messages], strict=False):
        if message["role"] == "tool":
            parts = [written.pop()["content"]] if previous.get("role") == "tool" else []
            parts.append(f"The tool returned: {_text_of(message)}")
            message = {"role": "user", "content": "\n".join(parts)}
        elif message.get("tool_calls"):
            parts = [_text_of(message), *map(_call_text, _calls_of(message))]
            message = {"role": message["role"], "content": "\n".join(filter(None, parts))}
        written.append(message)
    return written


def _calls_of(message: Message) -> list[dict[str, Any]]:
    """List the name and the arguments of each of a message's calls."""
    calls = message.get("tool_calls", [])
    if isinstance(calls, list | tuple) and all(isinstance(call, dict) for call in calls):
        functions = [call.get("function", call) for call in calls]
        if all(isinstance(function, dict) and "name" in function for function in functions):
            return functions
    raise InputError("A message's tool_calls should be a list of dicts, each with a function's name and arguments.")


def _call_text(function: dict[str, Any]) -> str:
    call = {"name": function["name"], "arguments": function.get("arguments") or {}}
    return f"{HERMES.opening}\n{_json(call)}\n{HERMES.closing}"


def _text_of(message: Message) -> str:
    content = message.get("content", "")
    if isinstance(content, list) and all(isinstance(x, dict) and x.get("type") == "text" for x in content):
        return "".join(str(part.get("text", "")) for part in content)
    return content if isinstance(content, str) else _json(content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, skipkeys=True)
