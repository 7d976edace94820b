"""Gives each call of a model the observers that are asked for at that moment."""

import os
import weakref
from collections.abc import Sequence

from tensorglass.debug.config import config_from_environment
from tensorglass.debug.finite import FiniteCheck, FiniteMap
from tensorglass.debug.folders import DumpWriter
from tensorglass.debug.locator import TensorLocator, locator_of
from tensorglass.debug.recording import Recorder, Recording
from tensorglass.engine.instance import Instance
from tensorglass.runtime.stepping import Observer


class Watcher:
    def __init__(self, model: str, output_names: Sequence[str], check_finite: bool) -> None:
        self.model, self.output_names, self._check_finite = model, output_names, check_finite
        self.recordings: list[Recording] = []
        self._finite_maps: weakref.WeakKeyDictionary[TensorLocator, FiniteMap] = weakref.WeakKeyDictionary()
        if folder := os.environ.get("TENSORGLASS_DUMP"):
            # One list of names serves every engine and graph in the process, and each has only some of them.
            self.recordings.append(Recording(config_from_environment(), DumpWriter(folder, model), missing_ok=True))

    @property
    def is_active(self) -> bool:
        return bool(self._check_finite or self.recordings)

    def __call__(self, instance: Instance) -> list[Observer]:
        locator = locator_of(instance, self.output_names)
        observers: list[Observer] = [Recorder(recording, locator) for recording in list(self.recordings)]
        if self._check_finite:
            if locator not in self._finite_maps:
                self._finite_maps[locator] = FiniteMap(locator)
            observers.append(FiniteCheck(locator, self._finite_maps[locator]))
        return observers
