"""The tensors that were recorded in one call, and the statistics that can be kept in place of their elements."""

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
    """A summary of a tensor: its type, its range and mean, and how many elements are NaN or infinite.

    `min`, `max` and `mean` are of the finite elements, and None if there are none.
    """

    dtype: str
    shape: tuple[int, ...]
    min: float | None
    max: float | None
    mean: float | None
    nans: int
    infinities: int

    @staticmethod
    def of(array: NDArray[Any]) -> "Statistics":
        """Summarize an array. Complex elements count by their magnitudes."""
        with np.errstate(all="ignore"):
            values = np.abs(array) if array.dtype.kind == "c" else array
            if values.dtype.name not in ("float32", "float64") and values.dtype.kind not in "iu":
                values = values.astype("f8")
            is_finite = np.isfinite(values)
            finite = values if is_finite.all() else values[is_finite]
            nans = int(np.isnan(values).sum())
            return Statistics(
                dtype=array.dtype.name,
                shape=array.shape,
                min=finite.min().item() if finite.size else None,
                max=finite.max().item() if finite.size else None,
                mean=_mean(finite) if finite.size else None,
                nans=nans,
                infinities=array.size - finite.size - nans,
            )


def _mean(finite: NDArray[Any]) -> float:
    """Average finite values. If their sum overflows, each is divided by the count first."""
    mean = float(finite.mean(dtype="f8"))
    return mean if math.isfinite(mean) else float((finite / finite.size).sum())


def statistics_of(value: NDArray[Any] | Statistics) -> Statistics:
    """Give the statistics of a recorded value, which is an array or already a `Statistics`."""
    return value if isinstance(value, Statistics) else Statistics.of(value)


@dataclass(eq=False, repr=False)
class Iteration(Mapping[str, Any]):
    """The recorded tensors of one call. It maps each name to its array, or to its `Statistics` if only those were kept.

    Attributes:
        recomputed: The names of the tensors that fusion never stored, which were rematerialized from real buffers.
        omitted: The names that did not fit the byte budget.
        error: What the call raised. The tensors are then only those that it had stored by that point.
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
        """Slice one request's tokens out of a batched iteration. Tensors without a token axis are left out."""
        if request_id not in self.request_ids:
            raise UnknownKey(f"Iteration {self.number} served {list(self.request_ids)}, and not {request_id!r}.")
        position = self.request_ids.index(request_id)
        sliced = {}
        for name, (axis, counts) in self.rows.items():
            batched = self.get(name)
            if isinstance(batched, np.ndarray):
                start = sum(counts[:position])
                end = sum(counts[: position + 1])
                sliced[name] = batched.take(range(start, end), axis)
        return Iteration(
            number=self.number,
            request_ids=(request_id,),
            tensors=sliced,
            recomputed=self.recomputed,
            error=self.error,
            rows={name: (axis, (counts[position],)) for name, (axis, counts) in self.rows.items() if name in sliced},
        )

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
        """The total size of the arrays, in bytes. Statistics count for nothing."""
        return sum(x.nbytes for x in self.tensors.values() if isinstance(x, np.ndarray))

    def _table(self) -> Table:
        """Build a table with each tensor's statistics."""
        rows = [self._table_row(name, statistics_of(value)) for name, value in self.items()]
        title = f"Iteration {self.number}"
        if self.request_ids:
            title += f", requests {list(self.request_ids)}"
        notes = []
        if self.omitted:
            notes.append(f"{len(self.omitted)} more did not fit max_bytes.")
        if self.error:
            notes.append(self.error)
        return Table(title, ("tensor", "type", ">min", ">max", ">mean", ">NaN", ">inf", ""), rows, notes)

    def _table_row(self, name: str, statistics: Statistics) -> list[str]:
        tensor_type = f"{statistics.dtype}{list(statistics.shape)}"
        numbers = ["" if x is None else f"{x:.4g}" for x in (statistics.min, statistics.max, statistics.mean)]
        origin = "recomputed" if name in self.recomputed else ""
        return [name, tensor_type, *numbers, str(statistics.nans), str(statistics.infinities), origin]

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()
