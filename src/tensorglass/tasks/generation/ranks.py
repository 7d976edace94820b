"""The interface through which the processes (ranks) that hold one model communicate.

Every rank runs the same scheduler on the same requests.
"""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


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
    def is_sampler(self) -> bool:
        """Whether this is the last rank, which samples the tokens for all so that they can't drift apart."""
        return self.rank == self.shards * self.stages - 1

    def minimum(self, number: int) -> int:
        """Return the lowest `number` that any rank passes. It waits for ranks that are still compiling."""
        return number

    def check_agreement(self, *arrays: Array) -> None:
        """Raise `RankFailure` unless all ranks pass equal arrays."""

    def receive(self, hidden: Array) -> None:
        """Fill `hidden` with the hidden states that the previous pipeline stage sends."""

    def send(self, hidden: Array) -> None:
        """Send hidden states to the next pipeline stage."""

    def broadcast(self, array: Array) -> None:
        """Overwrite `array` on every rank with its contents on the rank that samples."""
