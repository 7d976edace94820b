"""The tensors of one call."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tensorglass.errors import UnknownKey
from tensorglass.events.requests import RequestIds
from tensorglass.tables import Table


@dataclass(frozen=True)
class Statistics:
    """`min`, `max` and `mean` are of the finite elements, and None if there are none."""

    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    mean: float | None
    nans: int
    infinities: int

    @staticmethod
    def of(array: NDArray[Any]) -> "Statistics":
        with np.errstate(all="ignore"):
            values = np.abs(array) if array.dtype.kind == "c" else array
            values = (
                values
                if values.dtype.name in ("float32", "float64") or values.dtype.kind in "iu"
                else values.astype("f8")
            )
            is_finite = np.isfinite(values)
            finite, nans = values if is_finite.all() else values[is_finite], int(np.isnan(values).sum())
            low, high = (finite.min().item(), finite.max().item()) if finite.size else (None, None)
            mean = float(finite.mean(dtype="f8")) if finite.size else None
            mean = mean if mean is None or math.isfinite(mean) else float((finite / finite.size).sum())
        return Statistics(array.dtype.name, array.shape, low, high, mean, nans, array.size - finite.size - nans)


@dataclass(eq=False, repr=False)
class Iteration(Mapping[str, Any]):
    """Maps each name to its array, or to its `Statistics` if only those were kept.

    Attributes:
        recomputed: The names that fusion never stored, which were computed on the side from real buffers.
        omitted: The names that did not fit the byte budget.
        error: What the call raised. Then there is only what it had stored by then.
        rows: For a language model's tensors, the axis that runs over tokens, and how many each request has.
    """

    number: int
    request_ids: RequestIds = ()
    tensors: Mapping[str, Any] = field(default_factory=dict)
    recomputed: frozenset[str] = frozenset()
    omitted: tuple[str, ...] = ()
    error: str | None = None
    rows: Mapping[str, tuple[int, Sequence[int]]] = field(default_factory=dict)

    def for_request(self, request_id: int | str) -> "Iteration":
        """That request's rows of each tensor that has rows for tokens."""
        if request_id not in self.request_ids:
            raise UnknownKey(f"Iteration {self.number} served {list(self.request_ids)}, and not {request_id!r}.")
        place, own = self.request_ids.index(request_id), {}
        for name, (axis, counts) in self.rows.items():
            if isinstance(whole := self.get(name), np.ndarray):
                own[name] = whole.take(range(sum(counts[:place]), sum(counts[: place + 1])), axis)
        return Iteration(self.number, (request_id,), own, self.recomputed, error=self.error)

    def __getitem__(self, name: str) -> Any:
        if name not in self.tensors:
            why = "did not fit max_bytes" if name in self.omitted else "was not recorded"
            raise UnknownKey(f"The tensor '{name}' {why}.")
        return self.tensors[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.tensors)

    def __len__(self) -> int:
        return len(self.tensors)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in self.tensors.values() if isinstance(x, np.ndarray))

    def _table(self) -> Table:
        rows = []
        for name, value in self.items():
            x = value if isinstance(value, Statistics) else Statistics.of(value)
            numbers = ["" if number is None else f"{number:.4g}" for number in (x.min, x.max, x.mean)]
            origin = "recomputed" if name in self.recomputed else ""
            rows.append([name, f"{x.dtype}{list(x.shape)}", *numbers, str(x.nans), str(x.infinities), origin])
        title = f"Iteration {self.number}" + f", requests {list(self.request_ids)}" * bool(self.request_ids)
        notes = [f"{len(self.omitted)} more did not fit max_bytes."] * bool(self.omitted) + [self.error or ""] * bool(
            self.error
        )
        return Table(title, ("tensor", "type", ">min", ">max", ">mean", ">NaN", ">inf", ""), rows, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
