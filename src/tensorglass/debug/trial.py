"""Runs an engine under observers, without changing its state or the caller's arguments."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tensorglass.debug.capture import Capture, Selection
from tensorglass.debug.locator import locator_of
from tensorglass.debug.rematerialization import Array
from tensorglass.engine.core import EngineCore
from tensorglass.engine.instance import Instance
from tensorglass.memory.views import is_torch_tensor, view
from tensorglass.runtime.checks import LateGuardFailed
from tensorglass.runtime.stepping import Observer
from tensorglass.runtime.tensors import NUMPY


class Trial:
    """One call that can be repeated. Each run gets fresh copies of the arguments and of the engine's state."""

    def __init__(self, engine: EngineCore, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = engine.parameters.take(args, kwargs)
        self._arguments = [
            np.array(view(x.detach().cpu()).numpy()) if is_torch_tensor(x) else copy.copy(x) for x in given
        ]
        self._threads = engine.threads
        self._use(engine.specializations.for_arguments(NUMPY, self._arguments))
        if engine.restarts_calls and self.instance.program.late_sizes:
            try:
                self.run()
            except LateGuardFailed:  # Only a real call finds the specialization that suits the data.
                engine.specializations.run(NUMPY, self._arguments, self._threads, watch=self._use)
        self.locator = locator_of(self.instance, engine.output_names())

    def _use(self, instance: Instance) -> Sequence[Observer]:
        """Make later runs use `instance` in its present state. As a `Watch`, it asks for no observer."""
        self.instance = instance
        with instance.turn.held:
            self._state = instance.state_block.copy()
        return ()

    def run(self, *observers: Observer) -> None:
        instance = self.instance
        state = self._state.copy()
        arguments = [copy.copy(x) for x in self._arguments]
        instance.runner(NUMPY, arguments, instance.weight_address, state.ctypes.data, self._threads, None, observers)

    def inputs(self) -> list[Array]:
        """Give the arguments that kernels read, in the types that the graph has for them."""
        pairs = zip(self.instance.runner.signature.arguments, self._arguments, strict=True)
        return [NUMPY.conform(x, argument.dtype) for argument, x in pairs if argument.dtype]

    def record(self, names: Sequence[str]) -> dict[str, Array]:
        """Run the call, and give the named tensors."""
        arrays: dict[str, Array] = {}
        self.run(Capture(Selection(self.locator, names), arrays.__setitem__))
        return {name: arrays[name] for name in names}
