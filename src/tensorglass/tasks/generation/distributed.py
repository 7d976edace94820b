"""Communication between the ranks of a model that is split over processes, through `torch.distributed`."""

import contextlib
import os
import signal
import threading
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from tensorglass.errors import OptionError, OutOfMemory, RankFailure, RankInterrupted
from tensorglass.passes.sharding import GROUP
from tensorglass.runtime.pytorch.collectives import blaming_ranks
from tensorglass.tasks.generation.ranks import Array, Ranks, Value
from tensorglass.tasks.interrupts import is_interrupt

# One rank may have a model and its kernels in its caches, while another downloads and compiles.
START_TIMEOUT = timedelta(minutes=30)


class FailureSummary(NamedTuple):
    """What a rank tells the others of the exception that ended its part of an iteration."""

    rank: int
    text: str
    is_interrupt: bool
    is_out_of_memory: bool
    is_secondary: bool  # It only followed from another rank's leaving a collective.

    def is_like(self, other: "FailureSummary") -> bool:
        """Tell whether the two failures call for the same response."""
        return self._replace(rank=other.rank, text=other.text) == other


class DistributedRanks(Ranks):
    """One of several ranks, which communicate over Gloo. Consecutive ranks hold the shards of one pipeline stage."""

    def __init__(self, shards: int, stages: int, timeout: float) -> None:
        world = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
        if world != shards * stages:
            raise OptionError(
                f"tensor_parallel={shards} and pipeline_parallel={stages} need {shards * stages} ranks, and there "
                f"{'is 1' if world == 1 else f'are {world}'}. Start them with torchrun."
            )
        self._process = os.getpid()
        self._timeout = timedelta(seconds=timeout)
        self._has_deferred_interrupt = False
        self._iteration_start = 0.0
        self._stage_group: Any = None
        # The engine keeps this very dict, and so finds a group that has been replaced.
        self.groups: dict[str, str] = {}
        with blaming_ranks("the start"):
            if not dist.is_initialized():
                dist.init_process_group("gloo", timeout=START_TIMEOUT)
            self.rank = dist.get_rank()
            self.shards = shards
            self.stages = stages
            self.stage, self.shard = divmod(self.rank, shards)
            self._startup_group = dist.new_group(backend="gloo", timeout=START_TIMEOUT)
            self._world_group = dist.new_group(backend="gloo", timeout=self._timeout)
            self._join_stage_group()

    def minimum(self, number: int) -> int:
        with blaming_ranks("the start"):
            value = torch.tensor(number)
            dist.all_reduce(value, dist.ReduceOp.MIN, self._startup_group)
        return int(value)

    @contextlib.contextmanager
    def in_lockstep(self) -> Iterator[None]:
        """Put Ctrl-C off until `conclude` can tell the other ranks of it, or else until the block's end."""
        if os.getpid() != self._process:
            raise RankFailure("A forked process is not one of the ranks, and can't use a model that is split.")
        is_main_thread = threading.current_thread() is threading.main_thread()
        if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._defer_interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            if self._take_deferred_interrupt():
                raise KeyboardInterrupt

    def all_have(self, checksum: int) -> bool:
        with blaming_ranks("the start of an iteration"):
            extremes = torch.tensor([checksum, -checksum])
            dist.all_reduce(extremes, dist.ReduceOp.MAX, self._world_group)
        self._iteration_start = time.monotonic()
        return not extremes.sum()  # The highest checksum minus the lowest.

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.count
        with blaming_ranks("the recovery from a failed iteration"):
            dist.all_gather_object(values, value, self._world_group)
        return values

    def leave_collectives(self) -> None:
        """Close this rank's connections to its stage, so that a collective that waits for it fails at once."""
        if self.shards > 1 and self._stage_group is not None:
            dist.destroy_process_group(self._stage_group)
            self._stage_group = None

    def conclude(self, tokens: Array, failure: BaseException | None) -> Exception | None:
        if self._take_deferred_interrupt():
            failure = KeyboardInterrupt()
        has_timed_out = time.monotonic() - self._iteration_start >= self._timeout.total_seconds()
        if isinstance(failure, RankFailure) and has_timed_out:  # To ask the silent rank would take as long again.
            raise failure
        # One sum carries both the sampler's tokens and the number of ranks that failed.
        message = torch.from_numpy(np.append(tokens * self.is_sampler, failure is not None))
        with blaming_ranks("the end of an iteration"):
            dist.all_reduce(message, dist.ReduceOp.SUM, self._world_group)
        tokens[:] = message[:-1].numpy()
        return self._share_failure(failure) if message[-1] else None

    def receive(self, hidden: Array) -> None:
        with blaming_ranks("the stage before this one"):
            dist.recv(torch.from_numpy(hidden), self.rank - self.shards, self._world_group)

    def send(self, hidden: Array) -> None:
        with blaming_ranks("the hand-over to the next stage"):
            dist.send(torch.from_numpy(hidden), self.rank + self.shards, self._world_group)

    def broadcast(self, array: Array) -> None:
        with blaming_ranks("the end of an iteration"):
            dist.broadcast(torch.from_numpy(array), self.count - 1, self._world_group)

    def _join_stage_group(self) -> None:
        self._stage_group, _ = dist.new_subgroups(self.shards, backend="gloo", timeout=self._timeout)
        self.groups[GROUP] = self._stage_group.group_name

    def _defer_interrupt(self, *_: object) -> None:
        self._has_deferred_interrupt = True

    def _take_deferred_interrupt(self) -> bool:
        if not self._has_deferred_interrupt:
            return False
        self._has_deferred_interrupt = False
        return True

    def _share_failure(self, failure: BaseException | None) -> Exception:
        """Agree on the cause of a failed iteration, and reconnect the stages. Return or raise this rank's error."""
        own = None if failure is None else self._summarize(failure)
        summaries = [summary for summary in self.gather(own) if summary is not None]
        if self.shards > 1:
            self.leave_collectives()
            with blaming_ranks("the recovery from a failed iteration"):
                self._join_stage_group()
        cause = min(summaries, key=lambda summary: (not summary.is_interrupt, summary.is_secondary))
        if failure is not None and own is not None and own.is_like(cause):
            if own.is_interrupt or not isinstance(failure, Exception):
                raise failure
            return failure
        if cause.is_interrupt:
            raise RankInterrupted(f"Rank {cause.rank} was interrupted.")
        kind = OutOfMemory if cause.is_out_of_memory else RankFailure
        return kind(f"Rank {cause.rank} failed with {cause.text}")

    def _summarize(self, failure: BaseException) -> FailureSummary:
        return FailureSummary(
            rank=self.rank,
            text=f"{type(failure).__name__}: {failure}",
            is_interrupt=is_interrupt(failure),
            is_out_of_memory=isinstance(failure, MemoryError),
            is_secondary=isinstance(failure, RankFailure),
        )
