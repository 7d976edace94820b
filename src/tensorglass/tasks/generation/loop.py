"""The loop that schedules and runs iterations for all of a language model's requests.

It has no thread of its own. Of the threads that wait for a request, one at a time runs an iteration for all.
"""

import itertools
import threading
import weakref
from collections.abc import Callable

from tensorglass.errors import DivisionByZero, IndexOutOfRange, NotFinite, OptionError
from tensorglass.tasks.generation.model_runner import ModelRunner
from tensorglass.tasks.generation.scheduler import Chunk, Scheduler
from tensorglass.tasks.generation.sequence import Sequence


class GenerationLoop:
    """Queues requests from any thread, and has the threads that wait for them take turns at running iterations.

    When one request's tokens cause an error, only that request fails, provided that this `is_only_rank`. With
    several ranks the error is raised, since the others may not have met it.
    """

    def __init__(self, runner: ModelRunner, max_batch_tokens: int, is_only_rank: bool) -> None:
        self.runner = runner
        self.scheduler = Scheduler(runner.pages, max_batch_tokens)
        self._is_only_rank = is_only_rank
        self._ids = itertools.count()
        self._live: weakref.WeakValueDictionary[int | str, Sequence] = weakref.WeakValueDictionary()
        self._condition = threading.Condition()
        self._is_running = False  # Whether any thread is in an iteration.

    def new_id(self) -> int:
        """Return a request id that no live request has."""
        return next(number for number in self._ids if number not in self._live)

    def queue(self, *sequences: Sequence) -> None:
        """Add sequences to the scheduler's waiting queue, unless an unfinished request has the id of one."""
        for sequence in sequences:
            other = self._live.get(sequence.id)
            if other is not None and not other.finish_reason:
                raise OptionError(f"The request {sequence.id!r} has not finished, so no other can have its id.")
            self._live[sequence.id] = sequence
        self.scheduler.waiting.extend(sequences)

    def run_until(self, is_done: Callable[[], object]) -> None:
        """Run iterations, or wait while other threads run them, until `is_done()` is true."""
        while not is_done():
            self.step(is_done)

    def step(self, is_done: Callable[[], object] = lambda: False) -> bool:
        """Run one iteration, after waiting for any other thread's to end. Tell whether this thread ran one.

        It runs none if no request needs one, or if `is_done()` becomes true during the wait.
        """
        with self._condition:
            self._condition.wait_for(lambda: not self._is_running or is_done())
            if is_done():
                return False
            self._is_running = True
        chunks: list[Chunk] = []
        try:
            chunks = self.scheduler.plan()
            if chunks:
                self.runner.run(chunks, self.scheduler.pool.touched)
                self.scheduler.release_finished()
            return bool(chunks)
        except BaseException as error:
            self.scheduler.reset()
            if not (self._is_only_rank and isinstance(error, NotFinite | IndexOutOfRange | DivisionByZero)):
                raise
            _isolate_failure(chunks, error)
            return True
        finally:
            with self._condition:
                self._is_running = False
                self._condition.notify_all()

    def release_cancelled(self) -> None:
        """Free the pages of cancelled requests and wake their threads. If an iteration is running, it frees them."""
        with self._condition:
            if not self._is_running:
                self.scheduler.release_finished()
            self._condition.notify_all()


def _isolate_failure(chunks: list[Chunk], error: Exception) -> None:
    """Find the request whose tokens caused `error`: fail it if it was alone in the batch, or else retry each alone."""
    for chunk in chunks:
        chunk.sequence.must_run_alone = True
    if len(chunks) == 1:
        chunks[0].sequence.fail(error)
