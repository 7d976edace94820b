"""Checks the tools that a request offers its model, and its `tool_choice` among them."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import OptionError
from tensorglass.tasks.generation.chat.tools import tool_schemas
from tensorglass.tasks.generation.constraints.schemas import plain_json

# No format has a way to escape a name.
NAME = r"[\w.:/-]+"
_MODES = ("auto", "none", "required")


@dataclass(frozen=True)
class Offer:
    """A request's tools.

    Attributes:
        tools: All of them in OpenAI's form, which is the one that templates read.
        parameters: The schema of the arguments of each tool that may be called, by its name.
        must_call: Whether the answer has to be a call.
        is_strict: Whether even a call that the model chooses to make is held to its schema.
        is_parallel: Whether an answer may have several calls.
    """

    tools: list[dict[str, Any]]
    parameters: dict[str, dict[str, Any]]
    must_call: bool
    is_strict: bool
    is_parallel: bool

    @staticmethod
    def parse(given: Any, choice: Any, is_parallel: bool) -> "Offer":
        """Check the settings `tools` and `tool_choice`."""
        if not isinstance(given, list | tuple):
            raise OptionError(f"tools should be a list of functions or of their schemas, not {given!r:.60}.")
        tools = [_checked(tool) for tool in plain_json(tool_schemas(given), "tools")]
        functions = {tool["function"]["name"]: tool["function"] for tool in tools}
        if len(functions) < len(tools):
            raise OptionError("Two of the tools have the same name.")
        if choice == "required" and not tools:
            raise OptionError("tool_choice is 'required', but there are no tools.")
        if choice == "none":
            functions = {}
        elif choice not in _MODES:
            name = _chosen_name(choice, list(functions))
            functions = {name: functions[name]}
            is_parallel = False
        return Offer(
            tools=tools,
            parameters={name: function.get("parameters") or {} for name, function in functions.items()},
            must_call=choice not in ("auto", "none"),
            is_strict=any(function.get("strict") for function in functions.values()),
            is_parallel=is_parallel,
        )


def _checked(tool: Any) -> dict[str, Any]:
    """Give a tool in OpenAI's form. It may also be given as just the function's part of that."""
    if isinstance(tool, dict) and tool.get("type", "function") != "function":
        raise OptionError(f"Only functions can be tools, and one has the type {tool['type']!r:.60}.")
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else None
    if not (isinstance(function, dict) and isinstance(name, str) and re.fullmatch(NAME, name)):
        raise OptionError(f"Each tool needs a name of letters, digits and _.:/-, and one is {tool!r:.100}.")
    parameters = function.get("parameters") or {}
    if not isinstance(parameters, dict) or parameters.get("type", "object") != "object":
        raise OptionError(f"The parameters of the tool {name!r} should be the JSON schema of an object.")
    return {"type": "function", "function": function}


def _chosen_name(choice: Any, names: list[str]) -> str:
    """Find the tool that `choice` names: by itself, or in OpenAI's form."""
    function = choice.get("function", choice) if isinstance(choice, Mapping) else choice
    name = function.get("name") if isinstance(function, Mapping) else function
    if name not in names:
        raise OptionError(f"tool_choice should be one of {', '.join(map(repr, [*_MODES, *names]))}, not {name!r:.60}.")
    return str(name)
