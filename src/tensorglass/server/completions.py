"""OpenAI's plain completions, which continue a text."""

from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Request, Response
from pydantic import Field

from tensorglass.server.exchange import Exchange
from tensorglass.server.generation import LEAST_LOGPROB, Generation
from tensorglass.server.refusals import HttpRefusal
from tensorglass.server.sampling import SamplingBody

router = APIRouter()

# OpenAI's default for this route.
DEFAULT_MAX_TOKENS = 16


class _CompletionBody(SamplingBody):
    prompt: str | Annotated[list[Any], Field(min_length=1)]
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    best_of: int = 1

    def prompts(self) -> list[str | list[int]]:
        """List the prompts, each of which is a text or a list of token ids."""
        is_single = isinstance(self.prompt, str) or not isinstance(self.prompt[0], str | list)
        prompts: list[Any] = [self.prompt] if is_single else list(self.prompt)
        for prompt in prompts:
            if not (isinstance(prompt, str) or (isinstance(prompt, list) and set(map(type, prompt)) <= {int})):
                raise HttpRefusal(400, "A prompt is a string or a list of token ids.", param="prompt")
            if self.echo and (self.logprobs is not None or not isinstance(prompt, str)):
                raise HttpRefusal(400, "echo takes prompts that are text, and no logprobs.", param="echo")
        return prompts


class _TextGeneration(Generation):
    whole_object = chunk_object = "text_completion"

    def __init__(self, exchange: Exchange, body: _CompletionBody, prompts: list[Any]) -> None:
        super().__init__(exchange, body)
        self._has_logprobs = body.logprobs is not None
        self._echoes = prompts if body.echo else None
        self._offsets: Counter[int] = Counter()  # For each choice, the length of its tokens' texts so far.

    def choice(self, index: int, answer: Any) -> dict[str, Any]:
        return self.chunk_choice(index, answer) | {"text": self._echo(index) + answer.text}

    def opening_choice(self, index: int) -> dict[str, Any] | None:
        echo = self._echo(index)
        return {"index": index, "text": echo, "logprobs": None, "finish_reason": None} if echo else None

    def chunk_choice(self, index: int, part: Any) -> dict[str, Any]:
        logprobs = self._logprobs(index, part.logprobs) if self._has_logprobs else None
        return {"index": index, "text": part.text, "logprobs": logprobs, "finish_reason": part.finish_reason}

    def _echo(self, index: int) -> str:
        return str(self._echoes[index // self._body.n]) if self._echoes else ""

    def _logprobs(self, index: int, tokens: list[Any]) -> dict[str, Any]:
        offsets = []
        for token in tokens:
            offsets.append(self._offsets[index])
            self._offsets[index] += len(token.text)
        return {
            "tokens": [token.text for token in tokens],
            "token_logprobs": [max(token.logprob, LEAST_LOGPROB) for token in tokens],
            "top_logprobs": [*map(_alternatives, tokens)],
            "text_offset": offsets,
        }


def _alternatives(token: Any) -> dict[str, float]:
    """Give the likeliest tokens and the chosen one by their texts. Of two with one text, the likelier stands."""
    alternatives: dict[str, float] = {}
    for x in (*token.top, token):
        alternatives.setdefault(x.text, max(x.logprob, LEAST_LOGPROB))
    return alternatives


@router.post("/v1/completions")
async def completions(request: Request) -> Response:
    exchange = Exchange.of(request)
    limits = exchange.service.limits
    body = await _CompletionBody.read(exchange.body, limits)
    if body.best_of not in (1, body.n):
        raise HttpRefusal(400, "best_of is not supported. Ask for n answers with their logprobs.", param="best_of")
    prompts = body.prompts()
    max_tokens = DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
    settings = body.settings(limits) | {"logprobs": body.logprobs, "detokenize": True, "continue_text": True}
    return await _TextGeneration(exchange, body, prompts).respond(prompts, max_tokens, settings)
