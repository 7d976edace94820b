"""The interface through which the processes (ranks) that hold one model communicate.

Every rank runs the same scheduler on the same requests.
"""

import contextlib
from collections.abc import Mapping
from typing import Any, TypeVar

from numpy.typing import NDArray

from tensorglass.tasks.interrupts import is_interrupt

Array = NDArray[Any]
Value = TypeVar("Value")


class Ranks:
    """This process's place among the ranks, and its messages to them. This base class is for a single process.

    A rank holds one `shard` (tensor parallelism) of each layer in one `stage` (pipeline parallelism).
    """

    rank = 0
    shard = 0
    stage = 0
    shards = 1
    stages = 1
    groups: Mapping[str, str] = {}  # PyTorch's name for each process group that the graph's collectives use.

    @property
    def count(self) -> int:
        return self.shards * self.stages

    @property
    def is_sampler(self) -> bool:
        """Whether this is the last rank, which samples the tokens for all so that they can't drift apart."""
        return self.rank == self.count - 1

    def minimum(self, number: int) -> int:
        """Return the lowest `number` that any rank passes. It waits for ranks that are still compiling."""
        return number

    def in_lockstep(self) -> contextlib.AbstractContextManager[None]:
        """Open the block within which the ranks exchange an iteration's messages, and none may drop out."""
        return contextlib.nullcontext()

    def all_have(self, checksum: int) -> bool:
        """Tell whether all ranks pass the same number."""
        return True

    def gather(self, value: Value) -> list[Value]:
        """Return the value that each rank passes."""
        return [value]

    def leave_collectives(self) -> None:
        """Release the stage's other shards, which may be waiting in a collective that this one will never reach."""

    def conclude(self, tokens: Array, failure: BaseException | None) -> Exception | None:
        """End an iteration in which this rank met `failure`, if anything. Return the error that spoiled it on any rank.

        If there is none, every rank's `tokens` become the sampler's. An interrupt is raised, on every rank.
        """
        if failure is not None and is_interrupt(failure):
            raise failure
        assert isinstance(failure, Exception | None)
        return failure

    def receive(self, hidden: Array) -> None:
        """Fill `hidden` with the hidden states that the previous pipeline stage sends."""

    def send(self, hidden: Array) -> None:
        """Send hidden states to the next pipeline stage."""

    def broadcast(self, array: Array) -> None:
        """Overwrite `array` on every rank with its contents on the rank that samples."""
