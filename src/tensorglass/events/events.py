"""What a profile is made of. Nothing here assumes a CPU or a GPU."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

# The names of the scopes that were open, the outermost first. A name may hold any character.
Scope = tuple[str, ...]


class Kind(enum.Enum):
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
    """Times are in nanoseconds. `line` is a thread of the host if `device` is None, and else a stream of that GPU.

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
    """A value for each metric. NaN means that it was not measured."""

    number: int
    start: int
    end: int
    values: tuple[float, ...]


@dataclass(frozen=True)
class Samples:
    metrics: tuple[str, ...]
    ranges: list[SamplerRange]
    device: int | None = None


@dataclass
class Trace:
    """A finished collection. Its times count from its start, which was at `wall_start` since the epoch.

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
        dropped = [f"Dropped {count:,} events: {reason}." for reason, count in self.dropped.items()]
        return [*dropped, *(f"Lost {count:,} {what}." for what, count in self.lost.items()), *self.notes]

    def scope_tree(self) -> dict[Scope, tuple[int, int]]:
        """Each scope's number and its parent's. Zero stands for no scope."""
        tree: dict[Scope, tuple[int, int]] = {(): (0, 0)}
        for scope in dict.fromkeys((*x.scope, x.name) if x.kind is Kind.SCOPE else x.scope for x in self.events):
            for depth in range(1, len(scope) + 1):
                tree.setdefault(scope[:depth], (len(tree), tree[scope[: depth - 1]][0]))
        return tree

    def line_name(self, device: int | None, line: int) -> str:
        return self.line_names.get((device, line)) or (f"Thread {line}" if device is None else f"Stream #{line}")
