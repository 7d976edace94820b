"""The process's one running profile, and the spans that report to it. With none running, a span costs a clock read."""

import contextlib
import contextvars
import functools
import inspect
import itertools
import os
import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from tensorglass.errors import OptionError
from tensorglass.events.events import Event, Kind, Scope
from tensorglass.system import clock
from tensorglass.system.imports import is_imported

if TYPE_CHECKING:
    from tensorglass.events.collector import Collector
    from tensorglass.events.counters import CounterSampler

collector: "Collector | None" = None
sampler: "CounterSampler | None" = None
correlation_ids = itertools.count(1)

_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope", default=())
_open: dict["Span", None] = {}


class Span:
    """It is reported when it closes, or when the profile ends if that comes first."""

    def __init__(self, kind: Kind, name: str, correlation: int = 0, **details: Any) -> None:
        self.event = Event(
            kind, name, clock.now(), 0, threading.get_native_id(), None, correlation, _scope.get(), details
        )
        _open[self] = None

    def close(self) -> None:
        if (running := collector) is None:
            _open.pop(self, None)
            return
        with running.lock.held:
            _open.pop(self, None)
            if running.end is None:
                kept = running.kept
                self.report(running, clock.now())
                if running.kept > kept:
                    running.trace.line_names[None, self.event.line] = threading.current_thread().name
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


def _is_being_traced() -> bool:
    """Whether `torch.compile` is tracing the caller. Reading a clock would break its graph."""
    if not is_imported("torch"):
        return False
    import torch

    return torch.compiler.is_dynamo_compiling()


class Annotation:
    def __init__(self, name: str) -> None:
        self.name = name
        self._entered: list[Span] = []

    def __enter__(self) -> None:
        if not _is_being_traced():
            self._entered.append(Span(Kind.SCOPE, self.name))
            _scope.set((*_scope.get(), self.name))

    def __exit__(self, *_: object) -> None:
        if not _is_being_traced():
            # Not `reset`, since a generator may be resumed in another context.
            _scope.set((opened := self._entered.pop()).event.scope)
            opened.close()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        name = self.name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise OptionError("A generator's work happens after it returns. Put `with tg.annotate(...)` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with Annotation(name):
                return function(*args, **kwargs)

        async def wait(*args: Any, **kwargs: Any) -> Any:
            with Annotation(name):
                return await function(*args, **kwargs)

        return functools.wraps(function)(wait if inspect.iscoroutinefunction(function) else call)


def annotate(name: str) -> Annotation:
    """Name a stretch of this thread's work in profiles, as a `with` block or a decorator. Scopes nest."""
    if not isinstance(name, str):
        raise OptionError(f"A scope's name should be a string, as in @tg.annotate('name'), not {name!r}.")
    return Annotation(name)


def start(new: "Collector", counters: "CounterSampler | None") -> None:
    global collector, sampler
    if _running.setdefault(None, new) is not new:
        raise OptionError("A profile is already running in this process. End it before starting another.")
    collector = new
    sampler = counters


def stop(running: "Collector") -> int:
    """Returns the time at which it ended."""
    with running.lock.held:
        end = clock.now()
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
