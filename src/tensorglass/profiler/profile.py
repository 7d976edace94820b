"""`tg.profile` and `tg.load_profile`."""

import dataclasses
import gzip
import io
import json
import os
import socket
import time
import zlib
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any, Self

from tensorglass.errors import FileError, OptionError
from tensorglass.events import tracing
from tensorglass.events.collector import Collector, Limits
from tensorglass.events.counters import CounterSampler
from tensorglass.events.events import Event, Kind, Trace
from tensorglass.profiler import chrome, kineto, roofline
from tensorglass.profiler.merging import merge_traces
from tensorglass.profiler.rows import Row, rows_of
from tensorglass.profiler.tables import diff_table, profile_table
from tensorglass.system import clock, files
from tensorglass.system.cores import available_cores

# Of a trace's text, once it is unpacked. Reading takes about ten times as much memory.
MAX_TRACE_BYTES = 1 << 30


def _limits(settings: dict[str, Any]) -> Limits:
    known = [field.name for field in dataclasses.fields(Limits)]
    for name in settings.keys() - known:
        raise OptionError(f"There is no limit {name!r}. The limits are {', '.join(known)}.")
    return Limits(**settings)


class Profile:
    """Records every engine's calls on every thread, in a `with` block or between `start` and `stop`."""

    def __init__(self, limits: Limits, trace: Trace | None = None) -> None:
        """Profiles are made by `tg.profile` and `tg.load_profile`."""
        self._limits, self._trace, self._is_of_this_machine = limits, trace, trace is None
        self._running: tuple[Collector, CounterSampler] | None = None

    def start(self) -> Self:
        if self._running or self._trace:
            raise OptionError("A profile is started only once. Make another with tg.profile().")
        sampler, collector = CounterSampler(), Collector(self._limits, time.time_ns(), clock.now())
        try:
            tracing.start(collector, sampler)
        except OptionError:
            sampler.close()
            raise
        self._running = collector, sampler
        self._process = os.getpid()
        return self

    def stop(self) -> None:
        if self._running and self._running[0].end is None:
            try:
                if os.getpid() == self._process:
                    self._running[0].finish_tracers()
            finally:
                tracing.stop(self._running[0])
            if os.getpid() == self._process:
                self._running[1].finish(self._running[0])
            else:
                self._running[0].trace.notes.append("This is a forked child, which recorded nothing after the fork.")

    __enter__ = start

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def events(self) -> list[Event]:
        """In the order of their starts."""
        return self._finished().events

    @property
    def dropped(self) -> dict[str, int]:
        """How many events were not kept, by reason."""
        return self._finished().dropped

    def rows(self, by: str = "kernel", depth: int | None = None) -> list[Row]:
        """By "kernel", "operator", "module" or "scope". `depth` cuts the last two to so many levels."""
        return rows_of(trace_of(self), by, depth)

    def table(self, by: str = "kernel", depth: int | None = None, limit: int | None = 20) -> str:
        return profile_table(trace_of(self), self.rows(by, depth), by, limit).shown()

    def diff(self, later: "Profile", by: str = "module", depth: int | None = None, limit: int | None = 20) -> str:
        """A table of what changed from this profile to `later`."""
        if not isinstance(later, Profile):
            raise OptionError(f"diff takes a profile, not a {type(later).__name__}. Open a file with tg.load_profile.")
        before, after = ((trace_of(x), x.rows(by, depth)) for x in (self, later))
        return diff_table(before, after, by, limit).shown()

    def save(self, path: files.Path) -> Path:
        """To `.json` or `.json.gz` for Perfetto, or `.xplane.pb` for XProf. A path with no suffix is its log folder."""
        trace, path = trace_of(self), Path(path)
        if path.is_dir() or not path.suffix:
            run = time.strftime("%Y_%m_%d_%H_%M_%S", time.localtime(trace.wall_start // 10**9))
            path = path / "plugins/profile" / run / f"{socket.gethostname()}.xplane.pb"
            files.make_folder(path.parent)
        if path.name.endswith(".xplane.pb"):
            from tensorglass.profiler.xplane import write_xspace

            try:
                data = write_xspace(trace)
            except ValueError as error:
                raise FileError(f"An XSpace can't hold this profile's times or ids: {error}.") from None
            files.write_bytes(path, data)
        elif path.name.endswith((".json", ".json.gz")):
            text = chrome.write_chrome(trace)
            files.write_bytes(path, gzip.compress(text, 3) if path.suffix == ".gz" else text)
        else:
            raise FileError(f"'{path}' should end in .json, .json.gz or .xplane.pb, or be a folder.")
        return path

    def _finished(self) -> Trace:
        if self._trace is None:
            if self._running is None or (end := self._running[0].end) is None:
                raise OptionError("The profile has not ended. Read it after its `with` block.")
            self._trace = self._running[0].finish(end)
            _plot_arena(self._trace)
        return self._trace

    def __repr__(self) -> str:
        return self.table() if self._trace or (self._running and self._running[0].end) else "<Profile: not ended>"

    def _repr_html_(self) -> str:
        return profile_table(trace_of(self), self.rows(), "kernel", 20).html()


def trace_of(profile: Profile) -> Trace:
    """The machine's limits are measured when they are first needed, so that doing so is never in a profile."""
    trace = profile._finished()
    kernels = (
        [x for x in trace.events if "precision" in x.details]
        if profile._is_of_this_machine and not trace.roofline
        else []
    )
    for _ in range(2 if kernels else 0):
        threads = min(max(x.details["team"] for x in kernels), available_cores())
        trace.roofline = roofline.measure(threads, {x.details["precision"] for x in kernels})
        if not any(row.limit == "arithmetic" and (row.roofline or 0) > 1 for row in rows_of(trace)):
            break
        roofline.forget_peaks()  # A kernel beat the peak, so something else was running while that was measured.
    return trace


def _plot_arena(trace: Trace) -> None:
    changes, calls = [], {x.correlation: x for x in trace.events if x.kind is Kind.CALL}
    seen: dict[int, int] = {}
    for event in (x for x in trace.events if "live_bytes" in x.details and x.correlation in calls):
        changes.append((event.start, event.details["live_bytes"] - seen.get(event.correlation, 0)))
        seen[event.correlation] = event.details["live_bytes"]
    changes += [(calls[number].end, -live) for number, live in seen.items()]
    total, points = 0.0, []
    for moment, change in sorted(change for change in changes if change[1]):
        points.append((moment, total := total + change))
    if points:
        trace.counters[None, "live arena bytes"] = points


def profile(**limits: int) -> Profile:
    """A profile that starts with its `with` block.

    Args:
        limits: `max_callback_api_events`, `max_activity_api_events`, `max_annotation_strings` and `num_gpus`.
    """
    return Profile(_limits(limits))


def load_profile(path: files.Path, **limits: int) -> Profile:
    """Open a profile of ours in either format, or a trace of PyTorch's, to which `limits` apply."""
    name, bounds = os.fspath(path), _limits(limits)
    name = str(max(Path(name).glob("plugins/profile/*/*.xplane.pb"), default=name))  # A log folder's latest run.
    try:
        trace = _parse(_read(name), name, bounds)
        profile_table(trace, rows_of(trace), "kernel", 1)  # So that nonsense is found now, and blamed on the file.
    except FileError:
        raise
    except (TypeError, AttributeError):
        raise FileError(f"'{name}' can't be read as a profile: one of its fields has the wrong type.") from None
    except Exception as error:
        problem = (
            f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".") or type(error).__name__
        )
        raise FileError(f"'{name}' can't be read as a profile: {problem}.") from None
    return Profile(bounds, trace)


def merge_profiles(profiles: Sequence[Profile | files.Path]) -> Profile:
    """One timeline from each rank's profile or its file, given in the order of the ranks."""
    if (
        not isinstance(profiles, list | tuple)
        or not profiles
        or not all(isinstance(x, Profile | str | os.PathLike) for x in profiles)
    ):
        raise OptionError("merge_profiles takes a list of profiles, or of their paths.")
    return Profile(
        Limits(), merge_traces([trace_of(x if isinstance(x, Profile) else load_profile(x)) for x in profiles])
    )


def _read(name: str) -> bytes:
    try:
        with open(name, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > MAX_TRACE_BYTES
            unpacked: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
            data = b"" if too_large else unpacked.read(MAX_TRACE_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise FileError(f"'{name}' is truncated or damaged: {error}.") from None
    except OSError as error:
        raise FileError(f"Can't read '{name}': {error.strerror}.") from None
    if too_large or len(data) > MAX_TRACE_BYTES:
        raise FileError(f"'{name}' is past the limit of {MAX_TRACE_BYTES:,} bytes.")
    return data


def _parse(data: bytes, name: str, limits: Limits) -> Trace:
    if name.endswith(".pb") and data:
        from tensorglass.profiler.xplane import read_xspace

        return read_xspace(data)
    if kind := files.recognise(data[:32]):
        raise ValueError(f"it is {kind}")
    text = data.decode(json.detect_encoding(data), errors="replace")
    try:
        # PyTorch writes control characters in names as they are.
        document = json.loads(text, strict=False, parse_float=Decimal)
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) - 8 or error.msg.startswith("Unterminated")
        raise ValueError(
            "it is truncated" if is_cut else f"its JSON is damaged at line {error.lineno}: {error.msg}"
        ) from None
    document = {"traceEvents": document} if isinstance(document, list) else document
    if not isinstance(document, dict) or not isinstance(document.get("traceEvents"), list):
        raise ValueError("it has no list of 'traceEvents'")
    if "tensorglass" in document:
        return chrome.read_own(json.loads(text))
    return kineto.read_kineto(document["traceEvents"], int(document.get("baseTimeNanoseconds", 0)), limits)
