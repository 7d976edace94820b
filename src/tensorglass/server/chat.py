"""OpenAI's chat completions."""

import json
from collections import Counter
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tensorglass.server.bodies import FailFast, RequestFields, parse_json
from tensorglass.server.exchange import Exchange
from tensorglass.server.generation import LEAST_LOGPROB, Generation
from tensorglass.server.limits import ServerLimits
from tensorglass.server.refusals import HttpRefusal
from tensorglass.server.sampling import NonNegative, SamplingBody, check_schema_size

router = APIRouter()

# A chat is rendered before its tokens can be counted, and a body has room for enough messages to take seconds.
MAX_MESSAGES = 8192
# These keywords of a chat are no plain variables. With the first, a client could run a template of its own.
_RESERVED_VARIABLES = ("chat_template", "messages", "tools", "tokenizer_kwargs", "sanitize_control_tokens")


class _CalledFunction(RequestFields):
    ignored = ("parsed_arguments",)  # The official client adds it to the messages that it hands back.
    name: str
    arguments: str


class _PastToolCall(RequestFields):
    ignored = ("index",)
    id: str
    type: Literal["function"] = "function"
    function: _CalledFunction

    def for_template(self, limits: ServerLimits) -> dict[str, Any]:
        """Give the call with its arguments as data, which is how templates take them."""
        arguments = parse_json(self.function.arguments or "{}", limits, f"The arguments of tool call {self.id!r}")
        return {"id": self.id, "type": self.type, "function": {"name": self.function.name, "arguments": arguments}}


class _ChatMessage(RequestFields):
    ignored = ("annotations", "refusal", "parsed")
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | FailFast[list[dict[str, Any]]] = ""
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: FailFast[list[_PastToolCall]] = Field(default_factory=list)
    tool_call_id: str | None = None

    def for_template(self, limits: ServerLimits) -> dict[str, Any]:
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": self.content if isinstance(self.content, str) else "\n".join(map(_text_of, self.content)),
            "name": self.name,
            "reasoning_content": self.reasoning_content,
            "tool_calls": [call.for_template(limits) for call in self.tool_calls] or None,
            "tool_call_id": self.tool_call_id,
        }


def _text_of(part: dict[str, Any]) -> str:
    text = part.get("text")
    if part.get("type") != "text" or not isinstance(text, str):
        raise HttpRefusal(400, "A message can hold only text. The server opens no file or URL.", param="messages")
    return text


class _OfferedFunction(RequestFields):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _OfferedTool(RequestFields):
    type: Literal["function"]
    function: _OfferedFunction


class _AllowedTools(RequestFields):
    mode: Literal["auto", "required"]
    tools: FailFast[list[_OfferedTool]]


class _AllowedToolsChoice(RequestFields):
    type: Literal["allowed_tools"]
    allowed_tools: _AllowedTools


class _ChatBody(SamplingBody):
    ignored = (
        *("user", "safety_identifier", "metadata", "store", "service_tier", "prediction", "verbosity"),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
    )
    messages: Annotated[FailFast[list[_ChatMessage]], Field(min_length=1, max_length=MAX_MESSAGES)]
    max_completion_tokens: NonNegative | None = None
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    tools: FailFast[list[_OfferedTool]] = Field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | _OfferedTool | _AllowedToolsChoice = "auto"
    parallel_tool_calls: bool = True
    modalities: FailFast[list[Literal["text"]]] | None = None
    reasoning_effort: str | None = None
    chat_template_kwargs: FailFast[dict[str, str | bool | int | float]] = Field(default_factory=dict)

    def settings(self, limits: ServerLimits) -> dict[str, Any]:
        settings = super().settings(limits) | self._tool_settings(limits) | {"chat_variables": self._variables()}
        settings["continue_text"] = bool(self.chat_template_kwargs.get("continue_final_message"))
        if self.logprobs:
            settings["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise HttpRefusal(400, "top_logprobs needs logprobs to be true.", param="top_logprobs")
        return settings

    def _variables(self) -> dict[str, Any]:
        if reserved := [name for name in _RESERVED_VARIABLES if name in self.chat_template_kwargs]:
            raise HttpRefusal(400, f"A request can't set {reserved[0]}.", param="chat_template_kwargs")
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        # A message that spells a control token stays text, so it can't end its own turn and begin another.
        return effort | self.chat_template_kwargs | {"sanitize_control_tokens": True}

    def _tool_settings(self, limits: ServerLimits) -> dict[str, Any]:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools]
        check_schema_size("tools", tools, limits)
        choice: Any = self.tool_choice
        if isinstance(choice, _AllowedToolsChoice):
            allowed = {tool.function.name for tool in choice.allowed_tools.tools}
            tools = [tool for tool in tools if tool["function"]["name"] in allowed]
            choice = choice.allowed_tools.mode
        elif isinstance(choice, _OfferedTool):
            choice = {"type": "function", "function": {"name": choice.function.name}}
        if tools:
            return {"tools": tools, "tool_choice": choice, "parallel_tool_calls": self.parallel_tool_calls}
        if choice not in ("auto", "none"):
            raise HttpRefusal(400, "tool_choice demands a call, and there is no tool to call.", param="tool_choice")
        # Earlier calls must still be shown to a model whose template knows nothing of tools.
        return {"tools": []} if any(message.tool_calls for message in self.messages) else {}


class _ChatGeneration(Generation):
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, exchange: Exchange, body: _ChatBody) -> None:
        super().__init__(exchange, body)
        self._has_logprobs = body.logprobs
        self._calls_sent: Counter[int] = Counter()  # By choice.

    def choice(self, index: int, answer: Any) -> dict[str, Any]:
        message = {"role": "assistant", "content": answer.text, "refusal": None}
        if answer.tool_calls:
            message |= {"content": answer.text or None, "tool_calls": [*map(_tool_call, answer.tool_calls)]}
        logprobs = self._logprobs(answer)
        return {"index": index, "message": message, "logprobs": logprobs, "finish_reason": answer.finish_reason}

    def opening_choice(self, index: int) -> dict[str, Any]:
        return {"index": index, "delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}

    def chunk_choice(self, index: int, part: Any) -> dict[str, Any]:
        delta: dict[str, Any] = {"content": part.text} if part.text else {}
        if part.tool_calls:
            numbered = enumerate(part.tool_calls, self._calls_sent[index])
            delta["tool_calls"] = [{"index": number} | _tool_call(call) for number, call in numbered]
            self._calls_sent[index] += len(part.tool_calls)
        return {"index": index, "delta": delta, "logprobs": self._logprobs(part), "finish_reason": part.finish_reason}

    def _logprobs(self, answer: Any) -> dict[str, Any] | None:
        if not self._has_logprobs:
            return None
        content = [_token_logprob(x) | {"top_logprobs": [*map(_token_logprob, x.top)]} for x in answer.logprobs]
        return {"content": content, "refusal": None}


def _token_logprob(token: Any) -> dict[str, Any]:
    return {"token": token.text, "bytes": list(token.bytes), "logprob": max(token.logprob, LEAST_LOGPROB)}


def _tool_call(call: Any) -> dict[str, Any]:
    function = {"name": call.name, "arguments": json.dumps(call.arguments)}
    return {"id": call.id, "type": "function", "function": function}


@router.post("/v1/chat/completions")
async def chat_completions(request: Request) -> Response:
    exchange = Exchange.of(request)
    limits = exchange.service.limits
    body = await _ChatBody.read(exchange.body, limits)
    generation = _ChatGeneration(exchange, body)
    messages = [message.for_template(limits) for message in body.messages]
    max_tokens = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    return await generation.respond([messages], max_tokens, body.settings(limits))
