"""The user's handle on some queued texts, which `Embedder.submit` and `Reranker.submit` return."""

from collections.abc import Callable, Generator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.tasks.driver import Driver
from tensorglass.tasks.embedding.batcher import TextsRequest
from tensorglass.tasks.loop import RequestLoop

# Makes the user's result from the engine's rows.
Finish = Callable[[NDArray[np.float32]], NDArray[np.float32]]


class EncoderRequest:
    """Submitted texts, whose result can be waited for, awaited or cancelled."""

    def __init__(self, loop: RequestLoop[TextsRequest], driver: Driver, state: TextsRequest, finish: Finish) -> None:
        """Wrap a queued request for the user, who gets these from `submit` and never makes one."""
        self._loop = loop
        self._driver = driver
        self._state = state
        self._finish = finish

    @property
    def id(self) -> int | str:
        """The id by which dumps and profiles refer to this request."""
        return self._state.id

    @property
    def token_count(self) -> int:
        """How many tokens the model reads for all of the texts."""
        return sum(len(text.ids) for text in self._state.texts)

    def result(self) -> NDArray[np.float32]:
        """Wait for the request to end, and give a row for each input. A cancelled one has only the first rows."""
        state = self._state
        self._loop.wait(state)
        if state.error:
            raise state.error
        return self._finish(state.results[: state.done])

    def cancel(self) -> None:
        """Drop the texts that have not run yet. Any thread may call this."""
        self._loop.cancel(self._state)

    def __await__(self) -> Generator[Any, None, NDArray[np.float32]]:
        """Wait as `result` does, while another thread runs the batches. To cancel the task cancels the request."""
        yield from self._driver.wait(self._state).__await__()
        return self.result()
