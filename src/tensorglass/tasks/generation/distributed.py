"""Ranks that talk through `torch.distributed`. Neighbouring ranks share a stage."""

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
            self.rank, self.shards, self.stages, limit = dist.get_rank(), shards, stages, timedelta(seconds=timeout)
            self.stage, self.shard = divmod(self.rank, shards)
            self._starting = dist.new_group(backend="gloo", timeout=START_TIMEOUT)
            self._all = dist.new_group(backend="gloo", timeout=limit)
            self.groups = {GROUP: dist.new_subgroups(shards, backend="gloo", timeout=limit)[0].group_name}

    def least(self, number: int) -> int:
        with blaming_ranks("the start"):
            dist.all_reduce(value := torch.tensor(number), dist.ReduceOp.MIN, self._starting)
        return int(value)

    def check_agreement(self, *arrays: Array) -> None:
        """Messages of unequal sizes would abort the process, and equal ones would mix up the requests."""
        digest = zlib.crc32(b"".join(x.tobytes() for x in arrays))
        with blaming_ranks("the start of an iteration"):
            dist.all_reduce(ends := torch.tensor([digest, -digest]), dist.ReduceOp.MAX, self._all)
        if ends.sum():
            raise RankFailure("The ranks have different requests. Each must make the same calls, in the same order.")

    def receive(self, hidden: Array) -> None:
        with blaming_ranks("the stage before this one"):
            dist.recv(torch.from_numpy(hidden), self.rank - self.shards, self._all)

    def send(self, hidden: Array) -> None:
        with blaming_ranks("the hand-over to the next stage"):
            dist.send(torch.from_numpy(hidden), self.rank + self.shards, self._all)

    def broadcast(self, array: Array) -> None:
        with blaming_ranks("the end of an iteration"):
            dist.broadcast(torch.from_numpy(array), self.shards * self.stages - 1, self._all)
