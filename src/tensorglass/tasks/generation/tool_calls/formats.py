"""The forms in which models write their tool calls, and how a chat template gives its model's away."""

import enum
from typing import NamedTuple


class CallSyntax(enum.Enum):
    """How one call is written."""

    JSON = enum.auto()  # {"name": "tide", "arguments": {"port": "Brest"}}
    NAMED_JSON = enum.auto()  # tide[ARGS]{"port": "Brest"}
    XML = enum.auto()  # <function=tide><parameter=port>Brest</parameter></function>
    PYTHON = enum.auto()  # tide(port="Brest")


class Format(NamedTuple):
    """A family's way to write calls.

    Attributes:
        opening: The marker before a call or a list of them, if there is one. It may be a special token.
        is_list: Whether the calls are in one pair of brackets. Otherwise each has its own markers.
        padding: What stands inside the markers, and between calls that have their own.
        arguments_key: What a JSON call names its arguments.
        is_single: Whether a forced answer has just one call.
    """

    syntax: CallSyntax
    opening: str = ""
    closing: str = ""
    is_list: bool = False
    padding: str = ""
    arguments_key: str = "arguments"
    is_single: bool = False


HERMES = Format(CallSyntax.JSON, "<tool_call>", "</tool_call>", padding="\n")
ARGS = "[ARGS]"
CALL_ID = "[CALL_ID]"
# Each with the text by which a template shows it. The first match wins.
_BY_TEMPLATE = {
    "<function=": HERMES._replace(syntax=CallSyntax.XML),
    "<tool_call>": HERMES,
    ARGS: Format(CallSyntax.NAMED_JSON, "[TOOL_CALLS]"),
    "[TOOL_CALLS]": Format(CallSyntax.JSON, "[TOOL_CALLS]", is_list=True),
    "<|tool_call_start|>": Format(CallSyntax.PYTHON, "<|tool_call_start|>", "<|tool_call_end|>", is_list=True),
    "<|python_start|>": Format(CallSyntax.PYTHON, "<|python_start|>", "<|python_end|>", is_list=True),
    "func_name1(": Format(CallSyntax.PYTHON, is_list=True),
    # Llama 3's template takes back only one call in a message.
    '"parameters": ': Format(CallSyntax.JSON, arguments_key="parameters", is_single=True),
}
# A model that was not taught to call tools has not learned to stop either, and would repeat its call.
_UNTAUGHT = HERMES._replace(is_single=True)
# Llama 3 may put the last of these before its JSON.
OPENINGS = (*dict.fromkeys(x.opening for x in _BY_TEMPLATE.values() if x.opening), "<|python_tag|>")
CLOSINGS = tuple(dict.fromkeys(x.closing for x in _BY_TEMPLATE.values() if x.closing))
# A parser has to see these even where they are special tokens.
MARKERS = (*OPENINGS, *CLOSINGS, ARGS, CALL_ID)


def format_of(template: str) -> Format:
    """Tell from a chat template's source how its model writes calls. Without a sign of that, it is Hermes's way."""
    return next((found for sign, found in _BY_TEMPLATE.items() if sign in template), _UNTAUGHT)
