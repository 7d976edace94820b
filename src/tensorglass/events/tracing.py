"""Times spans of host work, and reports them to the process's one running profile.

With no profile running, a span costs a clock read.
"""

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
# The time after which the next call or span to end should call `take_sample`.
sample_due = 0
correlation_ids = itertools.count(1)

_scope: contextvars.ContextVar[Scope] = contextvars.ContextVar("scope", default=())
current_scope = _scope.get
_open: dict["Span", None] = {}


class Span:
    """An interval of work on the current thread, which starts when the span is created.

    It is reported to the running profile when it closes, or when the profile ends if that comes first.
    """

    def __init__(self, kind: Kind, name: str, correlation: int = 0, **details: Any) -> None:
        start = clock.now()
        thread = threading.get_native_id()
        # The fields go by position, which is faster, since this runs even when no profile does.
        self.event = Event(kind, name, start, 0, thread, None, correlation, _scope.get(), details)
        _open[self] = None

    def close(self) -> None:
        """End the span, and report it if a profile is running."""
        running = collector
        if running is None:
            _open.pop(self, None)
            return
        with running.lock.held:
            _open.pop(self, None)
            if running.end is None:
                running.take_ended_calls()  # They ended first, and so come first under the limits.
                kept_before = running.kept
                self.report(running, clock.now())
                if running.kept > kept_before:
                    running.trace.line_names[None, self.event.line] = threading.current_thread().name
                if clock.now() >= sample_due:
                    take_sample()

    def report(self, to: "Collector", end: int) -> None:
        """Add the span to the collector `to`, as an event that ends at the time `end`."""
        to.add_event(self.event._replace(end=end))


def take_sample() -> None:
    """Do the running profile's periodic work: sample the counters, and charge the ended calls to its limits."""
    global sample_due
    running = collector
    if running is None:
        return
    with running.lock.held:
        if running.end is None and sampler is not None:
            running.take_ended_calls()
            sample_due = sampler.sample()


@contextlib.contextmanager
def span(kind: Kind, name: str, **details: Any) -> Iterator[None]:
    """Time a `with` block or a decorated function as one event of the running profile."""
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
    """A named profile scope, which works as a context manager and as a decorator. `tg.annotate` makes one."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._entered: list[Span] = []

    def __enter__(self) -> None:
        if not _is_being_traced():
            self._entered.append(Span(Kind.SCOPE, self.name))
            _scope.set((*_scope.get(), self.name))

    def __exit__(self, *_: object) -> None:
        if not _is_being_traced():
            opened = self._entered.pop()
            # Not `reset`, since a generator may be resumed in another context.
            _scope.set(opened.event.scope)
            opened.close()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap a function or a coroutine function, so that each call of it runs in a scope of this name."""
        name = self.name
        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise OptionError("A generator's work happens after it returns. Put `with tg.annotate(...)` inside it.")

        def call(*args: Any, **kwargs: Any) -> Any:
            with Annotation(name):
                return function(*args, **kwargs)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            with Annotation(name):
                return await function(*args, **kwargs)

        return functools.wraps(function)(call_async if inspect.iscoroutinefunction(function) else call)


def annotate(name: str) -> Annotation:
    """Name a stretch of this thread's work in profiles, as a `with` block or a decorator. Scopes nest."""
    if not isinstance(name, str):
        raise OptionError(f"A scope's name should be a string, as in @tg.annotate('name'), not {name!r}.")
    return Annotation(name)


def start(new: "Collector", counters: "CounterSampler") -> None:
    """Make `new` the running profile's collector, or raise `OptionError` if a profile is already running."""
    global collector, sampler, sample_due
    if _running.setdefault(None, new) is not new:
        raise OptionError("A profile is already running in this process. End it before starting another.")
    sampler = counters
    sample_due = counters.first_due
    collector = new


def stop(running: "Collector") -> int:
    """End the profile that `running` collects, report the spans that are still open, and return the end time."""
    with running.lock.held:
        end = clock.now()
        running.take_ended_calls(cut=end)
        for unfinished in [span for span in list(_open) if span.event.start <= end]:
            unfinished.report(running, end)
        running.end = end
        if collector is running:
            _forget()
    return end


def _forget() -> None:
    """Mark that no profile is running."""
    global collector, sampler
    collector = sampler = None
    _running.clear()


# Holds the running collector under the key None, so that `setdefault` can claim the one place atomically.
_running: dict[None, "Collector"] = {}
os.register_at_fork(after_in_child=_forget)
os.register_at_fork(after_in_child=_open.clear)
