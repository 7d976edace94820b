"""Formats a profile's rows as a table with advice, and the difference between two profiles as another."""

from collections import Counter
from typing import NamedTuple

from tensorglass.errors import OptionError
from tensorglass.events.events import Kind, Trace
from tensorglass.profiler.rows import FALLBACK, Row, self_times
from tensorglass.tables import Table, counted

MAX_NAME_LENGTH = 72
MAX_ADVICE_ROWS = 3
# Threads that wait for more than this fraction of a step are worth a mention.
NOTABLE_IMBALANCE = 0.15


def format_seconds(seconds: float) -> str:
    """Format a time in s, ms or us, whichever is the largest unit that it reaches."""
    if abs(seconds) >= 1:
        value = seconds
        unit = "s"
    elif abs(seconds) * 1e3 >= 1:
        value = seconds * 1e3
        unit = "ms"
    else:
        value = seconds * 1e6
        unit = "us"
    decimals = 2 if abs(value) < 100 else 0
    return f"{value:.{decimals}f} {unit}"


def _truncate(name: str, keep_end: bool = False) -> str:
    """Cut a long name to `MAX_NAME_LENGTH`, with an ellipsis in place of its end, or of its start if `keep_end`."""
    if len(name) <= MAX_NAME_LENGTH:
        return name
    kept = MAX_NAME_LENGTH - len("...")
    return "..." + name[-kept:] if keep_end else name[:kept] + "..."


def _percent(fraction: float | None) -> str:
    return "" if fraction is None else f"{fraction:.0%}"


def _billions_per_second(amount: int | None, seconds: float) -> str:
    return f"{amount / seconds / 1e9:.1f}" if amount and seconds else ""


def calls_in(trace: Trace) -> int:
    """Count the model's calls in a trace, as the calls of the program that ran most often.

    In this way one call of a model that `torch.compile` cut into several graphs counts once.
    """
    calls = {(x.details["program"], x.correlation) for x in trace.events if "program" in x.details}
    calls_by_program = Counter(program for program, _ in calls)
    return max(calls_by_program.values(), default=0)


def _check_limit(limit: int | None) -> None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise OptionError(f"limit should be a positive whole number or None, not {limit!r}.")


def profile_table(trace: Trace, rows: list[Row], by: str, limit: int | None) -> Table:
    """Build the table of a profile's first `limit` rows, with notes on compile time, the roofline and what to tune."""
    _check_limit(limit)
    shown = rows[:limit]
    hidden = rows[len(shown) :]
    total = sum(row.seconds for row in rows)
    steps = sum(row.calls for row in rows)
    calls = calls_in(trace)

    title = f"{format_seconds(total)} in {counted(steps, 'step')}" if rows else "Nothing ran"
    if calls > 1:
        title += f" of {calls:,} calls, {format_seconds(total / calls)} for each"
    headings = (by, ">time", ">share", ">calls", ">p50", ">p99", ">GFLOP/s", ">GB/s", ">imbalance", ">roofline", "")
    cells = [_profile_cells(row, by) for row in shown]

    notes = []
    if hidden:
        hidden_seconds = sum(row.seconds for row in hidden)
        notes.append(f"The other {counted(len(hidden), 'row')}: {format_seconds(hidden_seconds)}.")
    notes += _compile_notes(trace)
    notes += _roofline_notes(trace)
    notes += trace.warnings()
    notes += _advice(rows, total)
    return Table(title, headings, cells, notes)


def _profile_cells(row: Row, by: str) -> list[str]:
    """Format one row of a profile's table."""
    return [
        _truncate(row.name, keep_end=by == "module"),
        format_seconds(row.seconds),
        f"{row.share:.1%}",
        str(row.calls),
        format_seconds(row.p50),
        format_seconds(row.p99),
        _billions_per_second(row.flops, row.seconds),
        _billions_per_second(row.bytes, row.seconds),
        _percent(row.imbalance),
        _percent(row.roofline),
        row.where,
    ]


def _compile_notes(trace: Trace) -> list[str]:
    """Write a line with the time of each phase of compiling and the cache's hits, if the trace has any phase."""
    phases: Counter[str] = Counter()
    for run in self_times(trace, Kind.COMPILE):
        phases[run.event.name] += run.duration
    if not phases:
        return []
    listed = ", ".join(f"{name} {format_seconds(nanoseconds / 1e9)}" for name, nanoseconds in phases.items())
    cache_hits = sum(1 for x in trace.events if x.kind is Kind.CACHE)
    return [f"Getting ready: {listed}; {cache_hits} cache hits."]


def _roofline_notes(trace: Trace) -> list[str]:
    """Write a line with the machine's measured peaks and bandwidths, if the trace has them."""
    roofline = trace.roofline
    if not roofline:
        return []
    peaks = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {name}" for name, peak in roofline["peaks"].items())
    bandwidths = " / ".join(f"{bandwidth / 1e9:.0f}" for _, bandwidth in roofline["bandwidths"])
    return [
        f"Measured limits of {roofline['target']} on {counted(roofline['threads'], 'thread')}: "
        f"{peaks}, and {bandwidths} GB/s from a core's cache, the shared cache and memory."
    ]


def _advice(rows: list[Row], total: float) -> list[str]:
    """Write the lines that name the few rows in which most of the `total` seconds can be saved, and say why."""
    ranked = sorted(rows, key=lambda row: -row.winnable_seconds)
    lines = []
    for row in ranked[:MAX_ADVICE_ROWS]:
        if row.winnable_seconds:
            where = f" ({row.where})" if row.where else ""
            saving = row.winnable_seconds / total
            lines.append(f"  up to {saving:4.0%} in {_truncate(row.name)}{where}: {_diagnosis(row)}")
    return ["Where most time can be won:", *lines] if lines else []


def _diagnosis(row: Row) -> str:
    """Say why a row might run faster: it is a fallback, it is below the roofline, or its threads wait."""
    if row.limit == FALLBACK:
        return "PyTorch runs it; engine.report says why"
    if row.roofline is None:
        return f"{counted(row.calls, 'call')} of about {format_seconds(row.p50)}; how near the limit is not known"
    diagnosis = f"it reaches {row.roofline:.0%} of the limit on {row.limit}"
    if (row.imbalance or 0) > NOTABLE_IMBALANCE:
        diagnosis += f", and its threads wait {_percent(row.imbalance)} of the time"
    return diagnosis


class RowChange(NamedTuple):
    """A row's seconds in two profiles. They are 0 in a profile that lacks the row."""

    name: str
    before: float
    after: float


def changes(before: tuple[Trace, list[Row]], after: tuple[Trace, list[Row]]) -> list[RowChange]:
    """Pair two profiles' rows by name, and list their seconds before and after, the largest change first.

    The seconds are for one call if both traces count their calls, and else they are totals.
    """
    old_trace, old_rows = before
    new_trace, new_rows = after
    old_calls = calls_in(old_trace)
    new_calls = calls_in(new_trace)
    if not (old_calls and new_calls):
        old_calls = new_calls = 1
    old = {row.name: row.seconds / old_calls for row in old_rows}
    new = {row.name: row.seconds / new_calls for row in new_rows}
    paired = [RowChange(name, old.get(name, 0), new.get(name, 0)) for name in old | new]
    return sorted(paired, key=lambda change: -abs(change.after - change.before))


def diff_table(before: tuple[Trace, list[Row]], after: tuple[Trace, list[Row]], by: str, limit: int | None) -> Table:
    """Build the table of the `limit` rows whose time changed most between two profiles."""
    _check_limit(limit)
    old_trace, _ = before
    new_trace, _ = after
    listed = changes(before, after)
    old_total = sum(change.before for change in listed)
    new_total = sum(change.after for change in listed)
    title = f"From {format_seconds(old_total)} to {format_seconds(new_total)}"
    if calls_in(old_trace) and calls_in(new_trace):
        title += " for each call"
    cells = [_diff_cells(change, by) for change in listed[:limit]]
    notes = [f"Before: {warning}" for warning in old_trace.warnings()]
    notes += [f"After: {warning}" for warning in new_trace.warnings()]
    return Table(title, (by, ">before", ">after", ">change", ">ratio"), cells, notes)


def _diff_cells(change: RowChange, by: str) -> list[str]:
    """Format one row of the table that compares two profiles."""
    name, before, after = change
    if not after:
        ratio = "gone"
    elif not before:
        ratio = "new"
    else:
        ratio = f"{after / before:.2f}x"
    sign = "+" if after > before else ""
    return [
        _truncate(name, keep_end=by == "module"),
        format_seconds(before),
        format_seconds(after),
        sign + format_seconds(after - before),
        ratio,
    ]
