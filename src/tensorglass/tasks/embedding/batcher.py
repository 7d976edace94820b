"""The request loop's side of embedding and reranking: packs the waiting texts of all requests into ragged batches."""

import functools
import itertools
from collections import deque
from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from tensorglass.api.engine import Engine, core_of
from tensorglass.events.requests import Batch, serving
from tensorglass.tasks.embedding.description import TextModelDescription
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
    """The next `length` texts of a request. `rows` are the numbers of those that have any token."""

    request: TextsRequest
    length: int
    rows: list[int]


class TextBatcher:
    """Serves requests in the order of their arrival. A batch may hold the texts of several, and a part of one."""

    def __init__(self, engine: Engine, description: TextModelDescription, batch_tokens: int) -> None:
        self._engine = engine
        self._description = description
        self._input_names = core_of(engine).parameters.positional
        self._batch_tokens = batch_tokens if description.is_packed else 0
        self._waiting: deque[TextsRequest] = deque()
        self._iterations = itertools.count()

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

    def run_alone(self, request: TextsRequest) -> None:
        """Serve a request of one text at once, outside the loop. Any thread may call this."""
        self._serve([_Part(request, 1, [0] if request.texts[0].ids else [])])

    def _plan(self) -> list[_Part]:
        """Take texts from the front of the queue until the batch is full."""
        parts: list[_Part] = []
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
            own = results[start : start + len(rows)]
            if len(rows) == count:
                request.results[request.done : request.done + count] = own
            else:
                request.results[request.done : request.done + count] = self._description.empty_result
                request.results[rows] = own
            start += len(rows)
            request.done += count
            if request.done == len(request.texts):
                request.finish("stop")

    def _call_engine(self, parts: list[_Part]) -> NDArray[np.float32]:
        """Pack a batch's texts end to end, and call the engine on the inputs that `OneText.forward` describes."""
        ids: list[int] = []
        type_ids: list[int] = []
        lengths = []
        token_counts = []
        for request, _, rows in parts:
            start = len(ids)
            for row in rows:
                text = request.texts[row]
                ids += text.ids
                type_ids += text.type_ids
                lengths.append(len(text.ids))
            token_counts.append(len(ids) - start)
        spans = _spans(tuple(lengths))
        arguments = [np.array(ids, np.int64)]
        if "token_type_ids" in self._input_names:
            arguments.append(np.array(type_ids, np.int64))
        if "pooling_mask" in self._input_names:
            prompt_lengths = np.repeat([part.request.prompt_length for part in parts], token_counts)
            arguments.append((spans.positions >= prompt_lengths).astype(np.int64))

        counts = {}  # By these, a recording knows each request's rows.
        if self._description.is_packed:
            arguments += spans
            counts = {"input_ids": tuple(token_counts), "firsts": tuple([len(part.rows) for part in parts])}
        else:
            arguments = [x[np.newaxis] for x in arguments]
        batch = Batch(next(self._iterations), counts)
        with serving(tuple([part.request.id for part in parts]), batch):
            results: NDArray[np.float32] = self._engine(*arguments)
        return results


class _Spans(NamedTuple):
    """The inputs that `batch_ragged` adds to a model's own, in order."""

    positions: NDArray[np.int64]
    owners: NDArray[np.int64]
    firsts: NDArray[np.int64]
    lasts: NDArray[np.int64]
    longest: NDArray[np.int64]


# Single queries come in few lengths, and making these would be a twentieth of such a call.
@functools.lru_cache(maxsize=128)
def _spans(lengths: tuple[int, ...]) -> _Spans:
    ends = np.cumsum(lengths, dtype=np.int64)
    firsts = ends - lengths
    owners = np.arange(len(lengths), dtype=np.int64).repeat(lengths)
    return _Spans(
        positions=np.arange(len(owners)) - firsts[owners],
        owners=owners,
        firsts=firsts,
        lasts=ends - 1,
        longest=np.zeros(max(lengths), np.int64),
    )
