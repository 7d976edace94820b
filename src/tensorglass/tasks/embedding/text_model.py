"""What `tg.Embedder` and `tg.Reranker` share: compiling, loading, and streaming texts through the request loop."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine, core_of
from tensorglass.api.loading import load_engine
from tensorglass.engine.files import open_file
from tensorglass.errors import OptionError, UnsupportedSystem
from tensorglass.options import Options
from tensorglass.system.files import Path
from tensorglass.tasks.arguments import check_count
from tensorglass.tasks.driver import Driver
from tensorglass.tasks.embedding.batcher import BATCH_TOKENS, TextBatcher, TextsRequest
from tensorglass.tasks.embedding.description import RERANKER, TOKENIZER, TextModelDescription
from tensorglass.tasks.embedding.progress import progress_bar
from tensorglass.tasks.embedding.request import EncoderRequest, Finish
from tensorglass.tasks.loop import RequestLoop
from tensorglass.tasks.task import Task
from tensorglass.tasks.tokenizer import BatchTokenizer, TextOrPair, Tokens, check_unicode

# Texts are tokenized a chunk at a time. The first chunk is small, since the engine waits for it. Each later one is
# tokenized while the one before runs, and is larger, since its last batch is not full.
FIRST_CHUNK_CHARACTERS = 1 << 13
CHUNK_GROWTH = 8
MAX_CHUNK_CHARACTERS = 1 << 18
# This bounds the memory of a chunk of short texts.
MAX_CHUNK_TEXTS = 1024


class TextModel(Task):
    """A model that gives one row of numbers for each text or pair of texts. Any thread may use it."""

    _section: ClassVar[str]

    def _compile(
        self, model: Any, max_length: int | None, revision: str | None, max_batch_tokens: int, options: dict[str, Any]
    ) -> None:
        check_count("max_batch_tokens", max_batch_tokens)
        parsed = Options.parse(options)
        try:
            from tensorglass.tasks.embedding.compiling import compile_text_model
        except ModuleNotFoundError as error:
            raise UnsupportedSystem(
                f"Compiling this model needs the package {error.name}. Install Tensorglass's extra 'transformers'."
            ) from None
        is_reranker = self._section == RERANKER
        self._start(*compile_text_model(model, is_reranker, max_length, revision, parsed), max_batch_tokens)

    @classmethod
    def load(cls, path: Path, trust_code: bool = True, *, max_batch_tokens: int = BATCH_TOKENS, **options: Any) -> Self:
        """Load what `save` wrote. This needs no PyTorch."""
        check_count("max_batch_tokens", max_batch_tokens)
        file = open_file(path)
        description = TextModelDescription.read(file, cls._section)
        with file.reading(TOKENIZER):
            definition = file.container.section(TOKENIZER)
        loaded = cls.__new__(cls)
        loaded._start(load_engine(file, trust_code, options), description, definition, max_batch_tokens)
        return loaded

    def _start(
        self, engine: Engine, description: TextModelDescription, tokenizer: bytes | memoryview, batch_tokens: int
    ) -> None:
        self._engine = engine
        self._description = description
        self._definition = tokenizer
        self._tokenizer = BatchTokenizer(bytes(tokenizer), description.split_special_tokens)
        self._batcher = TextBatcher(engine, description, int(batch_tokens))
        self._loop = RequestLoop(self._batcher)
        self._driver = Driver(self._loop)
        self._is_running_query = False

    @property
    def max_seq_length(self) -> int:
        """The number of tokens past which a text or a pair is cut."""
        return self._description.max_length

    @property
    def prompts(self) -> dict[str, str]:
        """The model's prompts, by the names that `prompt_name` takes."""
        return dict(self._description.prompts)

    def __repr__(self) -> str:
        model = core_of(self._engine).specializations.model
        batching = "" if self._description.is_packed else ", one text at a time"
        return f"<{type(self).__name__} {model}: up to {self.max_seq_length:,} tokens{batching}>"

    def _sections(self) -> Mapping[str, bytes]:
        return {self._section: self._description.encode(), TOKENIZER: bytes(self._definition)}

    def _choose_prompt(self, prompt_name: str | None, prompt: str | None) -> str:
        """Give the text that goes before each input: `prompt`, or the one of that name, or the model's default."""
        prompts = self._description.prompts
        if not isinstance(prompt, str | None):
            raise OptionError(f"prompt should be a string, not {prompt!r}.")
        if prompt is not None:
            check_unicode(prompt)
            return prompt
        if prompt_name is None:
            return prompts.get(self._description.default_prompt_name, "")
        if not isinstance(prompt_name, str) or prompt_name not in prompts:
            raise OptionError(f"The model has no prompt named {prompt_name!r}. It has {list(prompts)}.")
        return prompts[prompt_name]

    def _compute(self, inputs: Sequence[TextOrPair], prompt: str, shows_progress: bool | None) -> NDArray[np.float32]:
        """Give the engine's row for each input."""
        if len(inputs) == 1 and not shows_progress and not self._is_running_query:
            return self._run_query(inputs[0], prompt)
        results = np.empty((len(inputs), self._description.width), np.float32)
        start = 0
        with progress_bar(len(inputs), shows_progress) as advance:
            for rows in self._stream(inputs, prompt, advance):
                results[start : start + len(rows)] = rows
                start += len(rows)
        return results

    def _run_query(self, item: TextOrPair, prompt: str) -> NDArray[np.float32]:
        """Run one input without the request loop, which would add a tenth to its time.

        Those that other threads bring meanwhile go through the loop, and so share their batches.
        """
        request = self._new_request(self._tokenizer.encode([_prompted(item, prompt)]), prompt)
        try:
            self._is_running_query = True
            self._batcher.run_alone(request)
        finally:
            self._is_running_query = False
        if request.error:
            raise request.error
        return request.results

    def _submit(
        self, inputs: Sequence[TextOrPair], prompt: str, request_id: int | str | None, finish: Finish
    ) -> EncoderRequest:
        """Tokenize all of `inputs`, and queue them as one request."""
        if not isinstance(request_id, int | str | None):
            raise OptionError(f"request_id should be a whole number or a string, not {request_id!r}.")
        texts = [text for chunk in _chunks(inputs, prompt) for text in self._tokenizer.encode(chunk)]
        state = self._new_request(texts, prompt, request_id)
        self._loop.submit(state)
        return EncoderRequest(self._loop, self._driver, state, finish)

    def _stream(
        self, inputs: Iterable[TextOrPair], prompt: str, advance: Callable[[int], None]
    ) -> Iterator[NDArray[np.float32]]:
        """Yield the rows of `inputs` a chunk at a time, in bounded memory. `advance` hears how many each batch had."""
        for texts in self._tokenize_ahead(_chunks(inputs, prompt)):
            yield self._run_to_completion(self._new_request(texts, prompt), advance)

    def _new_request(self, texts: list[Tokens], prompt: str, request_id: int | str | None = None) -> TextsRequest:
        results = np.empty((len(texts), self._description.width), np.float32)
        request_id = self._loop.new_id() if request_id is None else request_id
        return TextsRequest(request_id, texts, self._prompt_length(prompt), results)

    def _run_to_completion(self, request: TextsRequest, advance: Callable[[int], None]) -> NDArray[np.float32]:
        """Queue a request and give its rows. If the wait is interrupted, the request is cancelled."""
        reported = 0
        try:
            self._loop.submit(request)
            while not request.finish_reason or reported < request.done:
                self._loop.wait(request, lambda: request.done > reported)  # noqa: B023
                done = request.done
                advance(done - reported)
                reported = done
        except BaseException:
            self._loop.cancel(request)
            raise
        if request.error:
            raise request.error
        return request.results

    def _tokenize_ahead(self, chunks: Iterator[list[TextOrPair]]) -> Iterator[list[Tokens]]:
        """Yield each chunk's tokens, while a thread tokenizes the next. A single chunk starts no thread."""
        tokens = self._tokenizer.encode(next(chunks, []))
        if second := next(chunks, None):
            from concurrent.futures import ThreadPoolExecutor

            with ThreadPoolExecutor(1, "tensorglass-tokenizer") as executor:
                for chunk in itertools.chain([second], chunks):
                    pending = executor.submit(self._tokenizer.encode, chunk)
                    yield tokens
                    tokens = pending.result()
        if tokens:
            yield tokens

    def _prompt_length(self, prompt: str) -> int:
        """Count a prompt's tokens as sentence-transformers does: with the special ones, but for one that ends it."""
        ids = self._tokenizer.encode([prompt])[0].ids if prompt else []
        return len(ids) - 1 if ids and ids[-1] in self._description.special_tokens else len(ids)


def _prompted(item: TextOrPair, prompt: str) -> TextOrPair:
    return prompt + item if isinstance(item, str) else (prompt + item[0], item[1])


def _chunks(inputs: Iterable[TextOrPair], prompt: str) -> Iterator[list[TextOrPair]]:
    """Put the prompt before each input, and group the inputs into chunks of growing size."""
    chunk: list[TextOrPair] = []
    characters = 0
    budget = FIRST_CHUNK_CHARACTERS
    for item in inputs:
        chunk.append(_prompted(item, prompt))
        characters += len(item) if isinstance(item, str) else sum(map(len, item))
        if characters >= budget or len(chunk) == MAX_CHUNK_TEXTS:
            yield chunk
            chunk = []
            characters = 0
            budget = min(budget * CHUNK_GROWTH, MAX_CHUNK_CHARACTERS)
    if chunk:
        yield chunk
