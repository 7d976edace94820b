"""Renders a chat with the right template, given the keywords that `apply_chat_template` takes."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from tensorglass.errors import FileError, InputError
from tensorglass.tasks.generation.chat.control_tokens import encode_marked, mark_control_tokens
from tensorglass.tasks.generation.chat.messages import REASONING_FIELDS, Message, plain_data, plain_messages
from tensorglass.tasks.generation.chat.tools import tool_schemas
from tensorglass.tasks.generation.description import Description
from tensorglass.tasks.tokenizer import Tokenizer, missing_package

if TYPE_CHECKING:
    from tensorglass.tasks.generation.chat.template import ChatTemplate

# Appended to a message that is to be continued, to find its end in the rendered text. Transformers uses the same word.
_CURSOR = "CONTINUE_FINAL_MESSAGE_TAG"
# These keywords only choose the form of `apply_chat_template`'s result.
_RESULT_KEYWORDS = ("tokenize", "return_dict", "return_tensors", "return_assistant_tokens_mask", "max_length")


@dataclass(frozen=True)
class RenderedChat:
    """A chat's text, and how it is to be tokenized."""

    text: str
    is_marked: bool
    split_special_tokens: bool | None

    def encode(self, tokenizer: Tokenizer) -> list[int]:
        if self.is_marked:
            return encode_marked(tokenizer, self.text)
        return tokenizer.encode(self.text, add_special_tokens=False, split_special_tokens=self.split_special_tokens)


def render_chat(
    chat: Sequence[Any], keywords: Mapping[str, Any], model: Description, tokenizer: Tokenizer
) -> RenderedChat:
    """Render `chat` up to where the assistant goes on: in a new turn, or with `continue_final_message` in the last."""
    keywords = {name: value for name, value in keywords.items() if name not in _RESULT_KEYWORDS}
    source = choose_template(model, keywords.pop("chat_template", None), has_tools=keywords.get("tools") is not None)
    template = _compile(source, model)
    split_special_tokens = _take_tokenizer_keywords(keywords)
    sanitizes = keywords.pop("sanitize_control_tokens", None)
    if sanitizes is None:
        sanitizes = model.sanitize_control_tokens
    continues = keywords.pop("continue_final_message", False)
    opens_a_turn = keywords.setdefault("add_generation_prompt", not continues)
    if continues and opens_a_turn:
        raise InputError("A chat can't have both continue_final_message and add_generation_prompt.")

    try:
        variables = _template_variables(chat, keywords)
        if sanitizes:
            variables = mark_control_tokens(variables, _control_tokens(model, tokenizer, template))
    except RecursionError:
        raise InputError("The chat is nested too deeply, or contains itself.") from None
    variables = model.special_tokens | variables
    if continues:
        field = continues if isinstance(continues, str) else "content"
        begun = _place_cursor(variables["messages"][-1], field, source)
        text = _cut_at_cursor(template.render(variables), begun)
    else:
        text = template.render(variables)
    return RenderedChat(text, bool(sanitizes), split_special_tokens)


def choose_template(model: Description, requested: Any, has_tools: bool) -> str:
    """Return a template's source. `requested` is the name of one of the model's, a source, or None."""
    templates = dict(model.named_chat_templates)
    if model.chat_template:
        templates["default"] = model.chat_template
    if isinstance(requested, str):
        return templates.get(requested, requested)
    if requested is not None:
        raise InputError(f"chat_template should be a template or the name of one, not a {type(requested).__name__}.")
    if has_tools and "tool_use" in templates:
        return templates["tool_use"]
    if "default" in templates:
        return templates["default"]
    if templates:
        raise InputError(f"This model has no default chat template. Set chat_template to one of {sorted(templates)}.")
    raise InputError("This model has no chat template. Pass the prompt as a string.")


def _compile(source: str, model: Description) -> "ChatTemplate":
    try:
        from tensorglass.tasks.generation.chat.template import compile_template
    except ModuleNotFoundError as error:
        raise missing_package(error) from None
    is_the_models = source == model.chat_template or source in model.named_chat_templates.values()
    return compile_template(source, FileError if is_the_models else InputError)


def _take_tokenizer_keywords(keywords: dict[str, Any]) -> bool | None:
    """Remove the keywords that are meant for the tokenizer, and return their `split_special_tokens`."""
    for name in "padding", "truncation":
        if keywords.pop(name, False):
            raise InputError(f"A prompt is never padded or truncated, so chat_variables can't have {name}.")
    given = keywords.pop("tokenizer_kwargs", None) or {}
    if not isinstance(given, Mapping) or given.keys() - {"split_special_tokens"}:
        raise InputError(f"tokenizer_kwargs can only have split_special_tokens, and is {given!r}.")
    return given.get("split_special_tokens")


def _template_variables(chat: Sequence[Any], keywords: Mapping[str, Any]) -> dict[str, Any]:
    """Copy the messages and the other variables as plain data. `tools` and `documents` are always defined."""
    tools = keywords.get("tools")
    schemas = None if tools is None else tool_schemas(tools)
    variables: dict[str, Any] = plain_data({"documents": None, **keywords, "tools": schemas})
    return variables | {"messages": plain_messages(chat)}


def _control_tokens(model: Description, tokenizer: Tokenizer, template: "ChatTemplate") -> list[str]:
    """List the special tokens, and the added ones that the model names or else that its template writes."""

    def structures_chats(token: str) -> bool:
        if model.lists_control_tokens:
            return token in model.control_tokens
        return not token.isspace() and token in template.own_text

    return [token for token, is_special in tokenizer.added_tokens.items() if is_special or structures_chats(token)]


def _place_cursor(message: Message, field: str, source: str) -> str:
    """Append the cursor to the text that is to be continued, and return that text as it was."""
    if field not in message:
        raise InputError(f"continue_final_message is set, but the last message has no '{field}'.")
    begun = message[field]
    copies = [field]
    if field in REASONING_FIELDS:
        copies = [name for name in REASONING_FIELDS if message.get(name) == begun]
    if not any(name in source for name in copies):
        raise InputError(f"continue_final_message is set, but the chat template never reads '{field}'.")
    holder = message
    if isinstance(begun, list | tuple):
        holder = next((part for part in reversed(begun) if isinstance(part, dict) and "text" in part), {})
        begun = holder.get("text")
        copies = ["text"]
    if not isinstance(begun, str):
        raise InputError(f"continue_final_message is set, but the last message has no text in its '{field}'.")
    for name in copies:
        holder[name] = f"{begun}{_CURSOR} "
    return begun


def _cut_at_cursor(text: str, begun: str) -> str:
    """Drop the cursor and all that follows it, such as the end of the turn."""
    before, cursor, after = text.rpartition(_CURSOR)
    if not cursor or begun.strip() not in text:
        raise InputError("continue_final_message is set, but the chat template leaves the last message's text out.")
    # If the space after the cursor is gone, the template trims messages, and would have trimmed this one's end.
    return before if after.startswith(" ") else before.rstrip()
