"""Records the contents of Python containers, to find what a run changes in them and to put it back."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorglass.frontends.pytorch.objects import are_same, contents, is_container, write


class ContainerSnapshot:
    """The contents of some mutable containers at one moment."""

    def __init__(self, containers: Iterable[Any]) -> None:
        self._readings = [(x, contents(x)) for x in containers]

    def changed(self) -> list[tuple[Any, dict[Any, Any]]]:
        """List the containers that have changed since, each with its contents of then."""
        return [(x, before) for x, before in self._readings if not are_same(before, contents(x))]

    def holding_new(self, is_wanted: Callable[[Any], bool]) -> list[tuple[Any, dict[Any, Any]]]:
        """List those of the changed containers whose new keys or values lead to an object that `is_wanted`."""
        known = {id(x) for x, _ in self._readings}
        found = []
        for container, before in self.changed():
            added = [pair for pair in contents(container).items() if before.get(pair[0]) is not pair[1]]
            if any(map(is_wanted, objects_in(added, set(known)))):
                found.append((container, before))
        return found


def objects_in(value: Any, seen: set[int]) -> Iterator[Any]:
    """Yield `value` and all that it leads to, but for the containers whose ids are in `seen`, to which it adds."""
    pending = [value]
    while pending:
        x = pending.pop()
        if not is_container(x):
            yield x
        elif id(x) not in seen:
            seen.add(id(x))
            pending += contents(x).values()
            yield x


def write_back(readings: Iterable[tuple[Any, dict[Any, Any]]]) -> None:
    for container, before in readings:
        write(container, before)
