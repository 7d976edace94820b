"""The process's one running profile, and the spans that report to it. With none running, a span costs a clock read."""

import contextlib
import contextvars
import functools
import itertools
import os
import threading
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from tensorglass.errors import OptionError
from tensorglass.events.events import Event, Kind, Scope

if TYPE_CHECKING:
    from tensorglass.events.collector import Collector
    from tensorglass.events.counters import CounterSampler

collector: "Collector | None" = None
sampler: "CounterSampler | None" = None
# The clock that generated code reads too.
now = functools.partial(time.clock_gettime_ns, time.CLOCK_MONOTONIC)
correlation_ids = itertools.count(1)

_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope", default=())
_open: dict["Span", None] = {}


class Span:
    """It is reported when it closes, or when the profile ends if that comes first."""

    def __init__(self, kind: Kind, name: str, correlation: int = 0, **details: Any) -> None:
        self.event = Event(kind, name, now(), 0, threading.get_native_id(), None, correlation, _scope.get(), details)
        _open[self] = None

    def close(self) -> None:
        if (running := collector) is None:
            _open.pop(self, None)
            return
        with running.lock.held:
            _open.pop(self, None)
            if running.end is None:
                running.trace.line_names.setdefault((None, self.event.line), threading.current_thread().name)
                self.report(running, now())
                if sampler is not None:
                    sampler.sample_if_due()

    def report(self, to: "Collector", end: int) -> None:
        to.add_event(self.event._replace(end=end))


@contextlib.contextmanager
def span(kind: Kind, name: str, **details: Any) -> Iterator[None]:
    opened = Span(kind, name, **details)
    try:
        yield
    finally:
        opened.close()


@contextlib.contextmanager
def annotate(name: str) -> Iterator[None]:
    """Name a stretch of this thread's work in profiles, as a `with` block or a decorator. Scopes nest."""
    if not isinstance(name, str):
        raise OptionError(f"A scope's name should be a string, not {name!r}.")
    opened, token = Span(Kind.SCOPE, name), _scope.set((*_scope.get(), name))
    try:
        yield
    finally:
        _scope.reset(token)
        opened.close()


def start(new: "Collector", counters: "CounterSampler | None") -> None:
    global collector, sampler
    if _running.setdefault(None, new) is not new:
        raise OptionError("A profile is already running in this process. End it before starting another.")
    collector, sampler = new, counters


def stop(running: "Collector") -> int:
    """Returns the time at which it ended."""
    with running.lock.held:
        end = now()
        for unfinished in [span for span in list(_open) if span.event.start <= end]:
            unfinished.report(running, end)
        running.end = end
        if collector is running:
            _forget()
    return end


def _forget() -> None:
    global collector, sampler
    collector = sampler = None
    _running.clear()


_running: dict[None, "Collector"] = {}
os.register_at_fork(after_in_child=_forget)
os.register_at_fork(after_in_child=_open.clear)
