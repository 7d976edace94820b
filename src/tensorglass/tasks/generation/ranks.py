"""This process's place among those that hold a model. Each runs the same scheduler on the same requests."""

from collections.abc import Mapping
from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]


class Ranks:
    """A process on its own. With others, it holds one `shard` of each layer in one `stage` of the pipeline."""

    rank = shard = stage = 0
    shards = stages = 1
    groups: Mapping[str, str] = {}

    @property
    def is_sampler(self) -> bool:
        """The last rank picks the tokens for all, so that they can't drift apart."""
        return self.rank == self.shards * self.stages - 1

    def least(self, number: int) -> int:
        """Of the numbers that the ranks give. It waits for those that are still compiling."""
        return number

    def check_agreement(self, *arrays: Array) -> None:
        pass

    def receive(self, hidden: Array) -> None:
        """Fill it from the stage before."""

    def send(self, hidden: Array) -> None:
        """To the next stage."""

    def broadcast(self, array: Array) -> None:
        """Fill it from the sampler's."""
