"""The iterations have no thread of their own. One of the threads that wait for a request runs them, for all."""

import threading
from collections.abc import Callable

from tensorglass.llm.scheduler import Scheduler
from tensorglass.llm.stepper import Stepper


class Loop:
    def __init__(self, stepper: Stepper, max_batch_tokens: int) -> None:
        self.stepper, self.scheduler = stepper, Scheduler(stepper.pages, max_batch_tokens)
        self._turn, self._is_running = threading.Condition(), False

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
        try:
            if chunks := self.scheduler.plan():
                self.stepper.run(chunks, self.scheduler.pool.touched)
                self.scheduler.retire()
            return bool(chunks)
        except BaseException:
            self.scheduler.start_over()
            raise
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
