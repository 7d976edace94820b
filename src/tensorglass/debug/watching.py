"""Attaches to each call of a model the observers that recordings, dumps and `check_finite` need."""

import os
import weakref
from collections.abc import Sequence

from tensorglass.debug.config import config_from_environment
from tensorglass.debug.finite import FiniteCheck, FiniteCheckPlan
from tensorglass.debug.folders import DumpWriter
from tensorglass.debug.locator import TensorLocator, locator_of
from tensorglass.debug.recording import Recorder, Recording, wants_call
from tensorglass.engine.instance import Instance
from tensorglass.runtime.stepping import Observer


class Watcher:
    """A factory for the observers of one model's calls: a recorder for each open recording, and the check for NaN.

    If `TENSORGLASS_DUMP` is set, it starts with a recording that dumps to that folder. `restarts` is `Recorder`'s.
    """

    def __init__(self, model: str, output_names: Sequence[str], check_finite: bool, restarts: bool = False) -> None:
        self._restarts = restarts
        self.model = model
        self.output_names = output_names
        self.recordings: list[Recording] = []
        self._check_finite = check_finite
        self._finite_plans: weakref.WeakKeyDictionary[TensorLocator, FiniteCheckPlan] = weakref.WeakKeyDictionary()
        if folder := os.environ.get("TENSORGLASS_DUMP"):
            # One list of names serves every engine and graph in the process, and each has only some of them.
            self.recordings.append(Recording(config_from_environment(), DumpWriter(folder, model), missing_ok=True))

    @property
    def is_active(self) -> bool:
        """Whether a call would get any observer."""
        return bool(self._check_finite or self.recordings)

    def __call__(self, instance: Instance) -> list[Observer]:
        """Make the observers for one call of `instance`."""
        locator = locator_of(instance, self.output_names)
        observers: list[Observer] = [
            Recorder(recording, locator, self._restarts) for recording in list(self.recordings) if wants_call(recording)
        ]
        if self._check_finite:
            if locator not in self._finite_plans:
                self._finite_plans[locator] = FiniteCheckPlan(locator)
            observers.append(FiniteCheck(locator, self._finite_plans[locator]))
        return observers
