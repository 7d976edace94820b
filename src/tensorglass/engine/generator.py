"""Numbers the calls of a model that draws random numbers, so that each gets its own and a seed repeats them all."""

import os
from collections.abc import Callable
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import InputError
from tensorglass.program.randomness import GeneratorField
from tensorglass.system.locks import Lock

Result = TypeVar("Result")


class RandomGenerator:
    """The host's side of the counter-based generator. Its `state` lies in an instance's block, and is saved with it.

    Kernels only read a copy that belongs to their call, so calls from several threads need not take turns.
    """

    def __init__(self, state: NDArray[np.int64]) -> None:
        self.state = state
        self._lock = Lock()

    def restart(self, seed: int | None) -> None:
        """Start the sequence of `seed` from its first call. With None, go on as before."""
        if seed is not None:
            self.state[GeneratorField.SEED] = np.uint64(seed).view(np.int64)
            self.state[GeneratorField.CALLS] = 0
            self.state[GeneratorField.IS_SEEDED] = 1

    def call(self, run: Callable[[int], Result]) -> Result:
        """Make the next call, by passing the address of its own state to `run`. A refused call is not counted."""
        with self._lock.held:
            own = self.state.copy()
            self.state[GeneratorField.CALLS] += 1
        if not own[GeneratorField.IS_SEEDED]:  # Asking each time keeps forked processes apart too.
            own[GeneratorField.SEED] = int.from_bytes(os.urandom(8), "little", signed=True)
        try:
            return run(own.ctypes.data)
        except InputError:
            with self._lock.held:
                if self.state[GeneratorField.CALLS] == own[GeneratorField.CALLS] + 1:
                    self.state[GeneratorField.CALLS] -= 1
            raise
