"""What a call on a GPU tells the running profile."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

from tensorglass.events.events import Event

# Is given a step's number, and entered around that step's launches.
StepWatch = Callable[[int], AbstractContextManager[Any]]
# A step's name and details.
StepLabel = tuple[str, Mapping[str, Any]]


class GpuTracer(Protocol):
    number: int  # Its own among all of the process's.

    def call(
        self, driver: Any, call: Event, steps: Sequence[StepLabel]
    ) -> AbstractContextManager[tuple[StepWatch, bool]]:
        """Gives what watches the steps, and whether it would see them in a graph's replay."""
