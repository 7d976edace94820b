"""Tracks the request ids, the batch and the process rank with which dumps and profiles label a call."""

import contextlib
import contextvars
import numbers
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from tensorglass.errors import OptionError
from tensorglass.system.imports import is_imported

RequestIds = tuple[int | str, ...]
_current: contextvars.ContextVar[RequestIds] = contextvars.ContextVar("request_ids", default=())
current_requests = _current.get


@contextlib.contextmanager
def request_ids(ids: Iterable[int | str]) -> Iterator[None]:
    """Label the calls that this thread or task makes inside the block with `ids`, in dumps and in profiles."""
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    listed = [x.item() if hasattr(x, "item") else x for x in listed]
    if not all(isinstance(x, str | numbers.Integral) for x in listed):
        raise OptionError(f"Request ids should be whole numbers or strings, not {ids!r}.")
    token = _current.set(tuple(listed))
    try:
        yield
    finally:
        _current.reset(token)


class Batch(NamedTuple):
    """One iteration of a language model. `rows` gives, for some inputs, how many rows each request has in it."""

    iteration: int
    rows: Mapping[str, tuple[int, ...]]


_batch: contextvars.ContextVar[Batch | None] = contextvars.ContextVar("batch", default=None)
current_batch = _batch.get


@contextlib.contextmanager
def serving(ids: RequestIds, batch: Batch) -> Iterator[None]:
    """Label the calls inside the block with the requests and the batch of one iteration of generation."""
    outer_ids = _current.set(ids)
    outer_batch = _batch.set(batch)
    try:
        yield
    finally:
        _current.reset(outer_ids)
        _batch.reset(outer_batch)


def call_details() -> dict[str, Any]:
    """Return the current request ids and iteration, where they are set, as details for a call's profile event."""
    return details_of(current_requests(), current_batch())


def details_of(ids: RequestIds, batch: Batch | None) -> dict[str, Any]:
    """Give the details of a call that was made for these requests, in this batch."""
    details: dict[str, Any] = {}
    if ids:
        details["request_ids"] = list(ids)
    if batch:
        details["iteration"] = batch.iteration
    return details


def rank() -> int:
    """Return this process's rank, from `torch.distributed` or else from the launcher's environment."""
    if is_imported("torch.distributed"):
        from torch import distributed

        if distributed.is_available() and distributed.is_initialized():
            return distributed.get_rank()
    stated = (os.environ.get(name, "") for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    return next((int(text) for text in stated if text.isdecimal()), 0)
