"""Whose work a call is: its requests, and this process's rank."""

import contextlib
import contextvars
import numbers
import os
import sys
from collections.abc import Iterable, Iterator

from tensorglass.errors import OptionError

RequestIds = tuple[int | str, ...]
_current: contextvars.ContextVar[RequestIds] = contextvars.ContextVar("request_ids", default=())
current_requests = _current.get


@contextlib.contextmanager
def request_ids(ids: Iterable[int | str]) -> Iterator[None]:
    """Label the calls that this thread or task makes, in dumps and in profiles."""
    listed = list(ids) if isinstance(ids, Iterable) and not isinstance(ids, str) else [ids]
    listed = [x.item() if hasattr(x, "item") else x for x in listed]
    if not all(isinstance(x, str | numbers.Integral) for x in listed):
        raise OptionError(f"Request ids should be whole numbers or strings, not {ids!r}.")
    token = _current.set(tuple(listed))
    try:
        yield
    finally:
        _current.reset(token)


def rank() -> int:
    distributed = sys.modules.get("torch.distributed")
    if distributed is not None and distributed.is_available() and distributed.is_initialized():
        return int(distributed.get_rank())
    stated = (os.environ.get(name, "") for name in ("RANK", "OMPI_COMM_WORLD_RANK", "SLURM_PROCID"))
    return next((int(text) for text in stated if text.isdecimal()), 0)
