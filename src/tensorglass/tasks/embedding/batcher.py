"""The request loop's side of embedding and reranking: packs the waiting texts of all requests into ragged batches."""

import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine, core_of
from tensorglass.events.requests import Batch, serving
from tensorglass.tasks.embedding.description import Description
from tensorglass.tasks.interrupts import is_interrupt
from tensorglass.tasks.loop import RequestState
from tensorglass.tasks.tokenizer import Tokens

# The most tokens in a batch, unless one text has more. It is four of a matmul's blocks of rows, over which loading the
# weights is spread, while a small encoder's activations still fit a 4 MiB share of the cache.
BATCH_TOKENS = 576
# A bias that depends on the tokens, as DeBERTa's does, is stored for each text at the longest one's length. So a batch
# ends before its texts, were they padded, would have this many times its budget of tokens.
MAX_PADDED_RATIO = 4


@dataclass(eq=False)
class TextsRequest(RequestState):
    """Some tokenized texts, whose first `done` rows of `results` are ready.

    `prompt_length` is how many of each text's first tokens are a prompt, which some models leave out of their pooling.
    """

    texts: list[Tokens]
    prompt_length: int
    results: NDArray[np.float32]
    done: int = 0


class _Part(NamedTuple):
    """The next `count` texts of a request. `rows` are the numbers of those that have any token."""

    request: TextsRequest
    count: int
    rows: list[int]


class TextBatcher:
    """Serves requests in the order of their arrival. A batch may hold the texts of several, and a part of one."""

    def __init__(self, engine: Engine, description: Description, batch_tokens: int) -> None:
        self._engine = engine
        self._description = description
        self._input_names = core_of(engine).parameters.positional
        self._batch_tokens = batch_tokens if description.is_packed else 0
        self._waiting: deque[TextsRequest] = deque()
        self._iterations = 0

    def add(self, request: TextsRequest) -> None:
        self._waiting.append(request)

    def release_finished(self) -> None:
        self._waiting = deque(request for request in self._waiting if not request.finish_reason)

    def reset(self) -> None:
        self._waiting = deque()

    def run_iteration(self) -> Collection[TextsRequest]:
        parts = self._plan()
        self._serve(parts)
        while self._waiting and self._waiting[0].finish_reason:
            self._waiting.popleft()
        return [part.request for part in parts]

    def _plan(self) -> list[_Part]:
        """Take texts from the front of the queue until the batch is full."""
        parts = []
        tokens = 0
        texts = 0
        longest = 0
        for request in self._waiting:
            if request.finish_reason:
                continue
            rows: list[int] = []
            for row in range(request.done, len(request.texts)):
                length = len(request.texts[row].ids)
                if not length:
                    continue
                tokens += length
                texts += 1
                longest = max(longest, length)
                if texts > 1 and not self._fits(tokens, texts, longest):
                    return [*parts, _Part(request, row - request.done, rows)] if rows else parts
                rows.append(row)
            parts.append(_Part(request, len(request.texts) - request.done, rows))
        return parts

    def _fits(self, tokens: int, texts: int, longest: int) -> bool:
        """Tell whether a batch is within the budget of tokens, and its arena within `memory_limit`."""
        if tokens > self._batch_tokens or texts * longest > MAX_PADDED_RATIO * self._batch_tokens:
            return False
        core = core_of(self._engine)
        if core.options.memory_limit is None:
            return True
        extents = {"firsts": texts, "lasts": texts, "longest": longest}
        shapes = [[extents.get(name, tokens)] for name in self._input_names]
        return core.layout(shapes).arena_bytes <= core.options.memory_limit

    def _serve(self, parts: list[_Part]) -> None:
        """Run a batch and advance its requests. If it fails, each request's part runs alone, to find the culprit."""
        filled = [part for part in parts if part.rows]
        try:
            results = self._call_engine(filled) if filled else np.empty((0, self._description.width), np.float32)
        except Exception as error:
            if is_interrupt(error):
                raise
            if len(parts) == 1:
                parts[0].request.fail(error)
            else:
                for part in parts:
                    self._serve([part])
            return
        start = 0
        for request, count, rows in parts:
            if len(rows) < count:
                request.results[request.done : request.done + count] = self._description.empty_result
            request.results[rows] = results[start : start + len(rows)]
            start += len(rows)
            request.done += count
            if request.done == len(request.texts):
                request.finish("stop")

    def _call_engine(self, parts: list[_Part]) -> NDArray[np.float32]:
        """Call the engine, with the labels by which dumps and profiles know each request's rows."""
        inputs = self._inputs(parts)
        arguments = [inputs[name] for name in self._input_names]
        counts = {}
        if self._description.is_packed:
            counts["input_ids"] = tuple(sum(len(x.request.texts[row].ids) for row in x.rows) for x in parts)
            counts["firsts"] = tuple(len(part.rows) for part in parts)
        else:
            arguments = [x[np.newaxis] for x in arguments]
        batch = Batch(self._iterations, counts)
        self._iterations += 1
        with serving(tuple(part.request.id for part in parts), batch):
            results: NDArray[np.float32] = self._engine(*arguments)
        return results

    def _inputs(self, parts: list[_Part]) -> dict[str, NDArray[Any]]:
        """Pack a batch's texts into the inputs that `OneText.forward` and `batch_ragged` describe."""
        texts = [part.request.texts[row] for part in parts for row in part.rows]
        lengths = [len(text.ids) for text in texts]
        ends = np.fromiter(itertools.accumulate(lengths), np.int64)
        firsts = ends - lengths
        owners = np.arange(len(texts)).repeat(lengths)
        positions = np.arange(len(owners)) - firsts[owners]
        inputs = {
            "input_ids": np.fromiter(itertools.chain(*[text.ids for text in texts]), np.int64),
            "token_type_ids": np.fromiter(itertools.chain(*[text.type_ids for text in texts]), np.int64),
            "positions": positions,
            "owners": owners,
            "firsts": firsts,
            "lasts": ends - 1,
            "longest": np.zeros(max(lengths), np.int64),
        }
        if "pooling_mask" in self._input_names:
            prompt_lengths = np.array([part.request.prompt_length for part in parts for _ in part.rows])
            inputs["pooling_mask"] = (positions >= prompt_lengths[owners]).astype(np.int64)
        return inputs
