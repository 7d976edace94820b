"""OpenAI's transcriptions and translations of recordings."""

import asyncio
import threading
from collections.abc import AsyncIterator, Generator
from typing import Annotated, Any, Literal

import pydantic
from fastapi import APIRouter, Request, Response
from pydantic import Field

import tensorglass as tg
from tensorglass.server.bodies import RequestFields
from tensorglass.server.exchange import Exchange
from tensorglass.server.refusals import HttpRefusal, over_limit
from tensorglass.server.responses import Emit, EventStream, event, json_response

router = APIRouter(prefix="/v1/audio")

SAMPLE_RATE = 16000  # That of `Transcriber.read_audio`.
# OpenAI's `seek` counts frames of the spectrogram.
FRAMES_PER_SECOND = 100
MAX_FORM_FIELDS = 32
MAX_FIELD_BYTES = 1 << 16


class _SpeechForm(RequestFields):
    model_config = pydantic.ConfigDict(strict=False)  # A form's numbers and booleans are text.

    model: str | None = None
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "srt", "verbose_json", "vtt"] = "json"
    temperature: Annotated[float, Field(ge=0, le=1)] = 0
    timestamp_granularities: list[Literal["word", "segment"]] = Field(default_factory=list)
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False

    def settings(self) -> dict[str, Any]:
        """Give the keywords for `Transcriber.stream`. As for OpenAI, a temperature of 0 rises where decoding fails."""
        has_words = "word" in self.timestamp_granularities
        if has_words and self.response_format != "verbose_json":
            raise HttpRefusal(400, "Words' times need the response_format verbose_json.", param="response_format")
        if self.stream and self.response_format not in ("json", "text"):
            raise HttpRefusal(400, "A stream needs the response_format json or text.", param="response_format")
        settings = {"language": self.language or None, "initial_prompt": self.prompt, "word_timestamps": has_words}
        return settings | {"temperature": self.temperature} if self.temperature else settings


@router.post("/transcriptions")
async def transcriptions(request: Request) -> Response:
    return await _respond(request, "transcribe")


@router.post("/translations")
async def translations(request: Request) -> Response:
    return await _respond(request, "translate")


async def _respond(request: Request, task: str) -> Response:
    exchange = Exchange.of(request)
    form, audio = await _read_form(request)
    transcriber = exchange.use_model(form.model, tg.Transcriber)
    settings: dict[str, Any] = form.settings() | {"task": task, "request_id": exchange.id}
    duration = await asyncio.to_thread(_measure, audio, exchange.service.limits.max_audio_seconds)
    segments = _awaiting_each(exchange, await exchange.run_blocking(lambda: transcriber.stream(audio, **settings)))
    if form.stream:
        return EventStream(lambda emit: _stream(segments, emit))

    made = [segment async for segment in segments]
    text = "".join(segment.text for segment in made).strip()
    transcript = tg.Transcript(text, made[0].language if made else form.language, duration, made)
    usage = {"type": "duration", "seconds": duration}
    if form.response_format == "json":
        return json_response({"text": text, "usage": usage})
    if form.response_format == "verbose_json":
        return json_response(_verbose(transcript, form) | {"task": task, "usage": usage})
    if form.response_format == "vtt":
        return Response(transcript.as_vtt(), media_type="text/vtt")
    return Response(transcript.as_srt() if form.response_format == "srt" else f"{text}\n", media_type="text/plain")


async def _read_form(request: Request) -> tuple[_SpeechForm, bytes]:
    """Give a form's fields and its file's contents. The file's name is never used."""
    async with request.form(max_files=1, max_fields=MAX_FORM_FIELDS, max_part_size=MAX_FIELD_BYTES) as form:
        file = form.get("file")
        if file is None or isinstance(file, str):
            raise HttpRefusal(400, "file should be a recording, uploaded as multipart/form-data.", param="file")
        # Clients write a list as several fields, whose name ends in brackets.
        fields = {x.removesuffix("[]"): form.getlist(x) if x.endswith("[]") else form[x] for x in form if x != "file"}
        return _SpeechForm.check(fields), await file.read()


def _measure(audio: bytes, limit: int) -> float:
    """Give a recording's length in seconds, or refuse it. Its samples are not kept, since it may have long to wait."""
    try:
        seconds = len(tg.Transcriber.read_audio(audio, max_seconds=limit)) / SAMPLE_RATE
    except tg.FileError as error:
        raise HttpRefusal(400, str(error), param="file") from None
    if seconds > limit:
        raise over_limit(413, "The recording is too long", "max_audio_seconds", limit, "file")
    return seconds


async def _awaiting_each(exchange: Exchange, segments: Generator[Any, None, None]) -> AsyncIterator[Any]:
    """Advance a blocking generator on the model's threads, and close it there when the exchange ends."""
    lock = threading.Lock()  # A generator can't be closed while it runs.

    def advance() -> Any:
        with lock:
            return next(segments, None)

    def close() -> None:
        with lock:
            segments.close()

    exchange.on_end(lambda: exchange.service.workers[exchange.model].submit(close))
    while (segment := await exchange.run_blocking(advance)) is not None:
        yield segment


async def _stream(segments: AsyncIterator[Any], emit: Emit) -> None:
    text = ""
    async for segment in segments:
        delta = segment.text if text else segment.text.lstrip()
        text += delta
        await emit(event({"type": "transcript.text.delta", "delta": delta}))
    await emit(event({"type": "transcript.text.done", "text": text.strip()}))


def _verbose(transcript: Any, form: _SpeechForm) -> dict[str, Any]:
    copied = ("start", "end", "text", "tokens", "temperature", "avg_logprob", "compression_ratio", "no_speech_prob")
    segments = [
        {"id": number, "seek": round(x.start * FRAMES_PER_SECOND)} | {name: getattr(x, name) for name in copied}
        for number, x in enumerate(transcript.segments)
    ]
    fields = {"language": transcript.language or "", "duration": transcript.duration, "text": transcript.text}
    if "word" in form.timestamp_granularities:
        words = [word for segment in transcript.segments for word in segment.words]
        fields["words"] = [{"word": x.text.strip(), "start": x.start, "end": x.end} for x in words]
    return fields | {"segments": segments}
