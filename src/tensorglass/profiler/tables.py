"""A profile's table, and the difference between two."""

from collections import Counter

from tensorglass.errors import OptionError
from tensorglass.events.events import Kind, Trace
from tensorglass.profiler.rows import Row, own_times
from tensorglass.tables import Table, counted

MAX_NAME = 72
PLACES_TO_WIN = 3
# Threads that wait for more than this share of a step are worth a mention.
NOTABLE_IMBALANCE = 0.15


def format_seconds(seconds: float) -> str:
    unit, scale = next((pair for pair in (("s", 1), ("ms", 1e3)) if abs(seconds) * pair[1] >= 1), ("us", 1e6))
    return f"{seconds * scale:.{2 if abs(seconds * scale) < 100 else 0}f} {unit}"


def _short(name: str, keep_end: bool = False) -> str:
    return name if len(name) <= MAX_NAME else "..." + name[3 - MAX_NAME :] if keep_end else name[: MAX_NAME - 3] + "..."


def _percent(share: float | None) -> str:
    return "" if share is None else f"{share:.0%}"


def calls_in(trace: Trace) -> int:
    """Of the program that ran most often, so that a model which `torch.compile` cut into graphs counts once."""
    calls = {(x.details["program"], x.correlation) for x in trace.events if "program" in x.details}
    return max(Counter(program for program, _ in calls).values(), default=0)


def _checked(limit: int | None) -> int | None:
    if limit is not None and (type(limit) is not int or limit < 1):
        raise OptionError(f"limit should be a positive whole number or None, not {limit!r}.")
    return limit


def profile_table(trace: Trace, rows: list[Row], by: str, limit: int | None) -> Table:
    def cells(row: Row) -> list[str]:
        rates = ("" if not n or not row.seconds else f"{n / row.seconds / 1e9:.1f}" for n in (row.flops, row.bytes))
        times = (
            format_seconds(row.seconds),
            f"{row.share:.1%}",
            str(row.calls),
            *map(format_seconds, (row.p50, row.p99)),
        )
        return [
            _short(row.name, by == "module"),
            *times,
            *rates,
            _percent(row.imbalance),
            _percent(row.roofline),
            row.where,
        ]

    total, calls, shown = sum(row.seconds for row in rows), calls_in(trace), rows[: _checked(limit)]
    title = f"{format_seconds(total)} in {counted(sum(row.calls for row in rows), 'step')}" if rows else "Nothing ran"
    title += f" of {calls:,} calls, {format_seconds(total / calls)} for each" if calls > 1 else ""
    notes = (
        [f"The other {counted(len(rest), 'row')}: {format_seconds(sum(row.seconds for row in rest))}."]
        if (rest := rows[len(shown) :])
        else []
    )
    headings = (by, ">time", ">share", ">calls", ">p50", ">p99", ">GFLOP/s", ">GB/s", ">imbalance", ">roofline", "")
    return Table(
        title, headings, [*map(cells, shown)], [*notes, *_context(trace), *trace.warnings(), *_advice(rows, total)]
    )


def _context(trace: Trace) -> list[str]:
    lines = []
    phases: dict[str, int] = {}
    for run in own_times(trace, Kind.COMPILE):
        phases[run.first.name] = phases.get(run.first.name, 0) + run.end - run.start
    if phases:
        listed = ", ".join(f"{name} {format_seconds(time / 1e9)}" for name, time in phases.items())
        lines.append(f"Getting ready: {listed}; {sum(x.kind is Kind.CACHE for x in trace.events)} cache hits.")
    if roofline := trace.roofline:
        peaks = ", ".join(f"{peak / 1e9:.0f} GFLOP/s in {name}" for name, peak in roofline["peaks"].items())
        rates = " / ".join(f"{rate / 1e9:.0f}" for _, rate in roofline["bandwidths"])
        lines.append(
            f"Measured limits of {roofline['target']} on {counted(roofline['threads'], 'thread')}: "
            f"{peaks}, and {rates} GB/s from a core's cache, the shared cache and memory."
        )
    return lines


def _advice(rows: list[Row], total: float) -> list[str]:
    def reason(row: Row) -> str:
        if row.limit == "fallback":
            return "PyTorch runs it; engine.report says why"
        if row.roofline is None:
            return f"{counted(row.calls, 'call')} of about {format_seconds(row.p50)}; how near the limit is not known"
        waiting = f", and its threads wait {_percent(row.imbalance)} of the time" * (
            (row.imbalance or 0) > NOTABLE_IMBALANCE
        )
        return f"it reaches {row.roofline:.0%} of the limit on {row.limit}{waiting}"

    best = [row for row in sorted(rows, key=lambda row: -row.winnable_seconds)[:PLACES_TO_WIN] if row.winnable_seconds]
    lines = [
        f"  up to {row.winnable_seconds / total:4.0%} in {_short(row.name)}"
        f"{f' ({row.where})' * bool(row.where)}: {reason(row)}"
        for row in best
    ]
    return ["Where most time can be won:", *lines] if lines else []


def changes(before: tuple[Trace, list[Row]], after: tuple[Trace, list[Row]]) -> list[tuple[str, float, float]]:
    """Each name's seconds before and after, the largest change first. They are for one call, if both count calls."""
    counts = [calls_in(trace) for trace, _ in (before, after)]
    old, new = (
        {row.name: row.seconds / (n if all(counts) else 1) for row in rows}
        for n, (_, rows) in zip(counts, (before, after), strict=True)
    )
    return sorted(((name, old.get(name, 0), new.get(name, 0)) for name in old | new), key=lambda x: -abs(x[2] - x[1]))


def diff_table(before: tuple[Trace, list[Row]], after: tuple[Trace, list[Row]], by: str, limit: int | None) -> Table:
    def cells(name: str, old: float, new: float) -> list[str]:
        ratio = f"{new / old:.2f}x" if old and new else "new" if new else "gone"
        return [
            _short(name, by == "module"),
            *map(format_seconds, (old, new)),
            "+" * (new > old) + format_seconds(new - old),
            ratio,
        ]

    listed = changes(before, after)
    old, new = sum(x[1] for x in listed), sum(x[2] for x in listed)
    unit = " for each call" * bool(calls_in(before[0]) and calls_in(after[0]))
    notes = [
        f"{side}: {line}" for side, (trace, _) in (("Before", before), ("After", after)) for line in trace.warnings()
    ]
    title = f"From {format_seconds(old)} to {format_seconds(new)}{unit}"
    return Table(
        title, (by, ">before", ">after", ">change", ">ratio"), [cells(*x) for x in listed[: _checked(limit)]], notes
    )
