"""Lets threads take turns at some work, in a way that neither an interrupt nor a fork can leave taken for ever.

`threading.Condition` can't do that, since it is written in Python, and Ctrl-C may land between its steps. Here a turn
ends by leaving a `with` block on a built-in lock, which Python does before it handles a signal.
"""

import threading
from collections.abc import Callable

from tensorglass.system.locks import Lock


class Turn:
    """One thread's turn. `result` is what its work returned, once it is over."""

    def __init__(self) -> None:
        self.thread = threading.get_ident()
        self.is_over = False
        self.result = False
        # Each turn has its own lock, so a thread that takes one turn after another can't starve those that wait.
        self.running = threading.Lock()

    def wait(self) -> bool:
        """Wait until the turn is over, and return its result."""
        if not self.is_over and self.thread == threading.get_ident():
            raise RuntimeError("A thread can't wait for a model from inside one of that model's iterations.")
        with self.running:
            return self.result


class Turns:
    """Gives one thread at a time the turn."""

    def __init__(self) -> None:
        self._lock = Lock()
        self._latest: Turn | None = None

    def take(self, work: Callable[[], bool]) -> tuple[Turn, bool]:
        """Do `work`, unless a turn is under way. Return the turn that ran or is running, and whether it was ours."""
        ours = Turn()
        with ours.running:
            try:
                with self._lock.held:
                    if self._latest is None or self._latest.is_over:
                        self._latest = ours
                    current = self._latest
                if current is ours:
                    ours.result = work()
            finally:
                ours.is_over = True
        return current, current is ours

    def forget_other_threads(self) -> None:
        """End a turn whose thread does not exist in this forked child."""
        if self._latest is not None and self._latest.thread != threading.get_ident():
            self._latest = None
