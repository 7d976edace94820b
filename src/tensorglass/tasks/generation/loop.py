"""The iterations have no thread of their own. One of the threads that wait for a request runs them, for all."""

import itertools
import threading
import weakref
from collections.abc import Callable

from tensorglass.errors import DivisionByZero, IndexOutOfRange, NotFinite, OptionError
from tensorglass.tasks.generation.scheduler import Chunk, Scheduler
from tensorglass.tasks.generation.sequence import Sequence
from tensorglass.tasks.generation.stepper import Stepper


class Loop:
    def __init__(self, stepper: Stepper, max_batch_tokens: int, is_alone: bool) -> None:
        """Unless this rank `is_alone`, it can't go on after an error, since the others may not have met it."""
        self._is_alone, self._ids = is_alone, itertools.count()
        self._live: weakref.WeakValueDictionary[int | str, Sequence] = weakref.WeakValueDictionary()
        self.stepper, self.scheduler = stepper, Scheduler(stepper.pages, max_batch_tokens)
        self._turn, self._is_running = threading.Condition(), False

    def new_id(self) -> int:
        return next(number for number in self._ids if number not in self._live)

    def queue(self, *sequences: Sequence) -> None:
        for sequence in sequences:
            if (other := self._live.get(sequence.id)) is not None and not other.finish_reason:
                raise OptionError(f"The request {sequence.id!r} has not finished, so no other can have its id.")
            self._live[sequence.id] = sequence
        self.scheduler.waiting.extend(sequences)

    def run_until(self, is_done: Callable[[], object]) -> None:
        while not is_done():
            self.step(is_done)

    def step(self, is_done: Callable[[], object] = lambda: False) -> bool:
        """Whether this thread ran an iteration."""
        with self._turn:
            self._turn.wait_for(lambda: not self._is_running or is_done())
            if is_done():
                return False
            self._is_running = True
        chunks: list[Chunk] = []
        try:
            if chunks := self.scheduler.plan():
                self.stepper.run(chunks, self.scheduler.pool.touched)
                self.scheduler.retire()
            return bool(chunks)
        except BaseException as error:
            self.scheduler.start_over()
            if not (self._is_alone and isinstance(error, NotFinite | IndexOutOfRange | DivisionByZero)):
                raise
            for sequence, _, _ in chunks:  # One request's tokens did this.
                sequence.is_suspect = True
                if len(chunks) == 1:
                    sequence.error, sequence.finish_reason = error, "error"
            return True
        finally:
            with self._turn:
                self._is_running = False
                self._turn.notify_all()

    def tidy(self) -> None:
        """Free the pages of what was cancelled, unless an iteration is about to."""
        with self._turn:
            if not self._is_running:
                self.scheduler.retire()
            self._turn.notify_all()
