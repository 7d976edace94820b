"""Communication between the ranks of a model that is split over processes, through `torch.distributed`."""

import os
import zlib
from datetime import timedelta

import torch
import torch.distributed as dist

from tensorglass.errors import OptionError, RankFailure
from tensorglass.passes.sharding import GROUP
from tensorglass.runtime.pytorch.collectives import blaming_ranks
from tensorglass.tasks.generation.ranks import Array, Ranks

# One rank may have a model and its kernels in its caches, while another downloads and compiles.
START_TIMEOUT = timedelta(minutes=30)


class DistributedRanks(Ranks):
    """One of several ranks, which communicate over Gloo. Consecutive ranks hold the shards of one pipeline stage."""

    def __init__(self, shards: int, stages: int, timeout: float) -> None:
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
        if world != shards * stages:
            raise OptionError(
                f"tensor_parallel={shards} and pipeline_parallel={stages} need {shards * stages} ranks, and there "
                f"{'is 1' if world == 1 else f'are {world}'}. Start them with torchrun."
            )
        with blaming_ranks("the start"):
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=START_TIMEOUT)
            self.rank = dist.get_rank()
            self.shards = shards
            self.stages = stages
            self.stage, self.shard = divmod(self.rank, shards)
            limit = timedelta(seconds=timeout)
            self._startup_group = dist.new_group(backend="gloo", timeout=START_TIMEOUT)
            self._world_group = dist.new_group(backend="gloo", timeout=limit)
            stage_group, _ = dist.new_subgroups(shards, backend="gloo", timeout=limit)
            self.groups = {GROUP: stage_group.group_name}

    def minimum(self, number: int) -> int:
        with blaming_ranks("the start"):
            value = torch.tensor(number)
            dist.all_reduce(value, dist.ReduceOp.MIN, self._startup_group)
        return int(value)

    def check_agreement(self, *arrays: Array) -> None:
        """Compare a checksum of `arrays` across the ranks, and raise `RankFailure` if it differs.

        Otherwise messages of unequal sizes would abort the process, and equal ones would mix up the requests.
        """
        checksum = zlib.crc32(b"".join(x.tobytes() for x in arrays))
        with blaming_ranks("the start of an iteration"):
            extremes = torch.tensor([checksum, -checksum])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._world_group)
        if extremes.sum():  # The highest checksum minus the lowest.
            raise RankFailure("The ranks have different requests. Each must make the same calls, in the same order.")

    def receive(self, hidden: Array) -> None:
        with blaming_ranks("the stage before this one"):
            dist.recv(torch.from_numpy(hidden), self.rank - self.shards, self._world_group)

    def send(self, hidden: Array) -> None:
        with blaming_ranks("the hand-over to the next stage"):
            dist.send(torch.from_numpy(hidden), self.rank + self.shards, self._world_group)

    def broadcast(self, array: Array) -> None:
        with blaming_ranks("the end of an iteration"):
            dist.broadcast(torch.from_numpy(array), self.shards * self.stages - 1, self._world_group)
