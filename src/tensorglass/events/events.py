"""The records that make up a profile: events, counter samples and the finished trace, for any device."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The names of the scopes that were open, the outermost first. A name may hold any character.
Scope = tuple[str, ...]


class Kind(enum.Enum):
    """The category of an event. As in CUPTI, each is either a callback or an activity."""

    # Callbacks: what the host program did, known at once.
    SCOPE = "scope"
    CALL = "call"
    OPERATOR = "operator"
    LAUNCH = "launch"
    COMPILE = "compile"
    CACHE = "cache"
    # Activities: what threads and devices did, known afterwards.
    KERNEL = "kernel"
    FALLBACK = "fallback"
    COPY = "copy"
    BARRIER = "barrier"
    RANGE = "range"  # A stretch over which hardware counters ran. Its length is no kernel's time.


ACTIVITIES = frozenset({Kind.KERNEL, Kind.FALLBACK, Kind.COPY, Kind.BARRIER, Kind.RANGE})


class Event(NamedTuple):
    """One named interval of work in a profile, with times in nanoseconds.

    `line` is its timeline: a thread of the host if `device` is None, and otherwise a stream of that GPU.
    `correlation` links an activity to the host event that caused it, and `graph_node` to the GPU graph node it replays.
    `details` may have `operator`, `module`, `source`, `step`, `threads`, `flops`, `bytes`, `weight_bytes` and others.
    """

    kind: Kind
    name: str
    start: int
    end: int
    line: int
    device: int | None = None
    correlation: int = 0
    scope: Scope = ()
    details: Mapping[str, Any] = {}
    graph_node: int = 0


class SamplerRange(NamedTuple):
    """One sampling interval, with a value for each metric. NaN means that the metric was not measured."""

    number: int
    start: int
    end: int
    values: tuple[float, ...]


@dataclass(frozen=True)
class Samples:
    """A series of counter samples for the named `metrics`, from one GPU, or from the host if `device` is None."""

    metrics: tuple[str, ...]
    ranges: list[SamplerRange]
    device: int | None = None


@dataclass
class Trace:
    """The events and counters of a finished profile. Times count from its start, `wall_start` since the epoch.

    Attributes:
        counters: By device and name, the times at which the value changed, and to what.
        dropped: By reason, how many events were offered and not kept.
        lost: By reason, how many other things were, such as annotations and samples.
    """

    events: list[Event] = field(default_factory=list)
    duration: int = 0
    wall_start: int = 0
    counters: dict[tuple[int | None, str], list[tuple[int, float]]] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    lost: dict[str, int] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    line_names: dict[tuple[int | None, int], str] = field(default_factory=dict)
    roofline: dict[str, Any] | None = None

    def warnings(self) -> list[str]:
        """List a sentence for each reason that data was dropped or lost, and then the notes."""
        dropped = [f"Dropped {count:,} events: {reason}." for reason, count in self.dropped.items()]
        lost = [f"Lost {count:,} {what}." for what, count in self.lost.items()]
        return [*dropped, *lost, *self.notes]

    def scope_tree(self) -> dict[Scope, tuple[int, int]]:
        """Number the events' scopes, and map each to its own number and its parent's. Zero stands for no scope."""
        tree: dict[Scope, tuple[int, int]] = {(): (0, 0)}
        scopes = ((*event.scope, event.name) if event.kind is Kind.SCOPE else event.scope for event in self.events)
        for scope in dict.fromkeys(scopes):
            for depth in range(1, len(scope) + 1):
                parent_number, _ = tree[scope[: depth - 1]]
                tree.setdefault(scope[:depth], (len(tree), parent_number))
        return tree

    def line_name(self, device: int | None, line: int) -> str:
        """Return the display name of a timeline, which is a host thread or a GPU stream."""
        return self.line_names.get((device, line)) or (f"Thread {line}" if device is None else f"Stream #{line}")
