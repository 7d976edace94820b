"""Runs the choices of one chat or completion on a language model, and answers with them whole or as a stream."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Iterable
from typing import Any, ClassVar

from fastapi import Response

import tensorglass as tg
from tensorglass.server import glass_box
from tensorglass.server.exchange import Exchange
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import Emit, EventStream, event, json_response, to_json
from tensorglass.server.sampling import SamplingBody

# OpenAI's stand-in for the log-probability of a token that can't occur, since JSON has no infinity.
LEAST_LOGPROB = -9999.0
# The seconds between a stream's events. An event takes about 0.1 ms from the cores that run the model, and no reader
# can follow more than 40 in a second.
STREAM_INTERVAL = 0.025


class Generation:
    """One HTTP request's sequences. A subclass writes each choice in its route's form."""

    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, exchange: Exchange, body: SamplingBody) -> None:
        self._exchange = exchange
        self._body = body
        self._llm = exchange.use_model(body.model, tg.LanguageModel)
        self._created = int(time.time())
        self._requests: list[Any] = []  # One for each choice.
        self._recording: Any = None
        self._has_first_token = False

    def choice(self, index: int, answer: Any) -> dict[str, Any]:
        """Write a whole answer."""
        raise NotImplementedError

    def opening_choice(self, index: int) -> dict[str, Any] | None:
        """Write what a stream says of a choice before its first token, if anything."""
        raise NotImplementedError

    def chunk_choice(self, index: int, part: Any) -> dict[str, Any]:
        """Write what is new in an answer."""
        raise NotImplementedError

    async def respond(self, prompts: list[Any], max_tokens: int | None, settings: dict[str, Any]) -> Response:
        """Queue the prompts, and answer. A bad one is refused before a stream begins."""
        count = len(prompts) * self._body.n
        limit = self._exchange.service.limits.max_choices
        if count > limit:
            raise over_limit(400, f"The request is for {count:,} answers", "max_choices", limit, "n")
        if self._body.tensors and count > 1:
            raise HttpRefusal(400, "A request for tensors has one prompt, and n is 1.", param="tensors")
        settings["max_new_tokens"] = self._llm.context_length if max_tokens is None else max_tokens
        await self._exchange.run_blocking(lambda: self._submit(prompts, settings))
        self._exchange.on_end(self._count_tokens)
        if self._body.stream:
            return EventStream(self._stream)
        await _run_all(map(self._finish, self._requests))
        choices = [self.choice(index, request.answer) for index, request in enumerate(self._requests)]
        whole = {"choices": choices, "usage": self._usage()} | await self._tensors()
        return json_response(self._header(self.whole_object) | whole)

    def _submit(self, prompts: list[Any], settings: dict[str, Any]) -> None:
        exchange = self._exchange
        if names := self._body.tensors:
            self._recording = glass_box.start_recording(exchange, self._llm, [*names, glass_box.POSITIONS])
            settings["prefix_cache"] = False  # A token that is found there is not computed, and so has no row.
        for number, prompt in enumerate(prompts):
            request_id = exchange.id if len(prompts) == 1 else f"{exchange.id}-{number}"
            # A model that searches with beams takes no n at all.
            if self._body.n == 1:
                requests = [self._llm.submit(prompt, request_id=request_id, **settings)]
            else:
                requests = self._llm.submit(prompt, request_id=request_id, n=self._body.n, **settings)
            for request in requests:
                exchange.on_end(request.cancel)
                self._requests.append(request)

    async def _finish(self, request: Any) -> None:
        """Wait for an answer. Only its first token and its end wake the event loop."""
        async with contextlib.aclosing(aiter(request.updates())) as updates:
            self._note_tokens(await anext(updates))
            await request

    async def _stream(self, emit: Emit) -> None:
        includes_usage = self._body.stream_options.include_usage
        header = self._header(self.chunk_object)
        # All of an event but its choice is encoded once.
        opening = to_json(header | {"usage": None} if includes_usage else header).removesuffix(b"}")
        start = b'data: %b,"choices":[' % opening

        def emit_choice(choice: dict[str, Any]) -> Awaitable[None]:
            return emit(b"%b%b]}\n\n" % (start, to_json(choice)))

        async def stream_choice(index: int, request: Any) -> None:
            async for part in request.updates(STREAM_INTERVAL):
                self._note_tokens(part)
                if part.text or part.logprobs or part.tool_calls or part.finish_reason:
                    await emit_choice(self.chunk_choice(index, part))

        # OpenAI's client expects to meet the choices in the order of their numbers.
        for choice in filter(None, map(self.opening_choice, range(len(self._requests)))):
            await emit_choice(choice)
        await _run_all(stream_choice(index, request) for index, request in enumerate(self._requests))
        totals = await self._tensors()
        if includes_usage:
            totals["usage"] = self._usage()
        last = event(header | {"choices": []} | totals) if totals else b""
        await emit(last + b"data: [DONE]\n\n")

    def _header(self, kind: str) -> dict[str, Any]:
        return {"id": self._exchange.id, "object": kind, "created": self._created, "model": self._exchange.model}

    def _usage(self) -> dict[str, int]:
        """Count the tokens. A prompt counts once, however many answers it has."""
        read = sum(len(request.prompt_tokens) for request in self._requests[:: self._body.n])
        made = sum(len(request.tokens) for request in self._requests)
        return {"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made}

    async def _tensors(self) -> dict[str, Any]:
        """Give the field `tensors`, if the request asked for any."""
        if self._recording is None:
            return {}

        def encode() -> dict[str, Any]:
            tensors = glass_box.collect(self._exchange, self._recording, is_generation=True)
            return {"tensors": glass_box.encode(tensors, self._body.tensors)}

        return await self._exchange.run_blocking(encode)

    def _note_tokens(self, part: Any) -> None:
        if not self._has_first_token and part.tokens:
            self._has_first_token = True
            exchange = self._exchange
            histogram = exchange.service.metrics.time_to_first_token.labels(exchange.model)
            histogram.observe(time.monotonic() - exchange.start)

    def _count_tokens(self) -> None:
        usage = self._usage()
        metrics = self._exchange.service.metrics
        metrics.prompt_tokens.labels(self._exchange.model).inc(usage["prompt_tokens"])
        metrics.generated_tokens.labels(self._exchange.model).inc(usage["completion_tokens"])


async def _run_all(work: Iterable[Awaitable[None]]) -> None:
    """Run coroutines side by side. The first error is raised as it is, and cancels the others."""
    tasks = [asyncio.ensure_future(x) for x in work]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
