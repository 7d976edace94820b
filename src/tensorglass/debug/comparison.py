"""How far each layer is from a reference."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.debug.iteration import Statistics
from tensorglass.debug.rematerialization import Array
from tensorglass.errors import FileError, OptionError
from tensorglass.system import files
from tensorglass.tables import Table, counted

COMPARISON_VERSION = 1
# By a tensor's dtype or an engine's precision, whichever is coarser. Each is several times the largest error that a
# sound layer was seen to make.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2, "int8": 0.25, "int4": 1.0}
# Masks use -10,000 and anything below it.
_LOWEST_ORDINARY = -9000
# An output may inherit this many times a layer's tolerance.
INHERITED_FACTOR = 100
# How many rows a table shows on each side of the first divergence, and in all if there is none.
_CONTEXT_ROWS, _MAX_ROWS = 8, 24


@dataclass(frozen=True)
class Difference:
    """`error` is the largest of `|got - expected| / (|expected| + the root mean square of expected)`, at `index`."""

    error: float
    index: tuple[int, ...] = ()
    got: float | None = None
    expected: float | None = None
    note: str = ""

    @staticmethod
    def between(got: Any, expected: Any) -> "Difference":
        if tuple(got.shape) != tuple(expected.shape):
            return Difference(math.inf, note=f"its shape is {list(got.shape)}, not {list(expected.shape)}")
        if isinstance(got, Statistics) or isinstance(expected, Statistics):
            return _between_statistics(*(x if isinstance(x, Statistics) else Statistics.of(x) for x in (got, expected)))
        with np.errstate(all="ignore"):
            if (got == expected).all():
                return Difference(0)
            a, b = (x.astype("c16" if x.dtype.kind == "c" else "f8") for x in (got, expected))
            # A mask's stand-in for minus infinity would hide every other error.
            sizes = np.abs(b)
            ordinary = sizes[(sizes < 1e30) & (b.real > _LOWEST_ORDINARY)]
            errors = np.abs(a - b) / (sizes + (math.sqrt(np.square(ordinary).mean()) if ordinary.size else 0))
            errors = np.where(
                (got == expected) | (np.isnan(a) & np.isnan(b)), 0, np.nan_to_num(errors, nan=math.inf, posinf=math.inf)
            )
            if got.dtype.kind in "biu":
                errors = np.where(got == expected, 0, np.maximum(errors, np.finfo("f8").tiny))
        index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        return Difference(float(errors[index]), index, float(a[index].real), float(b[index].real))

    def __str__(self) -> str:
        return self.note or f"at {list(self.index)} it has {self.got:.8g}, and the reference {self.expected:.8g}"


def _between_statistics(got: Statistics, expected: Statistics) -> Difference:
    if (got.nans, got.infinities) != (expected.nans, expected.infinities):
        return Difference(math.inf, note="it has another count of NaNs or infinities")
    pairs = {name: (getattr(got, name) or 0, getattr(expected, name) or 0) for name in ("min", "max", "mean")}
    name, scale = (
        max(pairs, key=lambda x: abs(pairs[x][0] - pairs[x][1])),
        max(abs(x) for x in (*pairs["min"], *pairs["max"])),
    )
    a, b = pairs[name]
    return Difference(abs(a - b) / (scale or 1), (), a, b, f"its {name} is {a:.8g}, and the reference's {b:.8g}")


def tolerance_for(given: float | None, dtype: str, *precisions: str) -> float:
    """A precision of float32 stands for the model's own types."""
    if given is not None:
        if not isinstance(given, int | float) or not given >= 0:
            raise OptionError(f"tolerance should be a number that is not negative, not {given!r}.")
        return given
    own = TOLERANCES.get(dtype, 0.25 if "float" in dtype else TOLERANCES["float32"] if "complex" in dtype else 0)
    return max([own, *(TOLERANCES[x] for x in precisions if x != "float32" and own)])


@dataclass(frozen=True)
class Layer:
    """One named tensor. Its own error is what is left when its step is fed the reference's inputs.

    Attributes:
        error: With all that it inherited, as the engine really computes it.
        own_error: None for dumps, which can't be run again.
        worst: The element that decides `own_error`, or else `error`.
        kernels: Those that run between the layers before it and this one. The last is `kernel`.
        weights: For each of the module's weights that differs from the reference's, how.
    """

    name: str
    error: float
    own_error: float | None
    tolerance: float
    worst: Difference
    module: str = ""
    file: str = ""
    line: int = 0
    kernels: tuple[str, ...] = ()
    recomputed: bool = False
    weights: Mapping[str, Difference] = field(default_factory=dict)
    is_output: bool = False

    @property
    def kernel(self) -> str:
        return self.kernels[-1] if self.kernels else ""

    @property
    def diverges(self) -> bool:
        is_far_off = self.is_output and self.error > INHERITED_FACTOR * self.tolerance > 0
        return bool(self.weights) or is_far_off or not self.worst.error <= self.tolerance

    def __str__(self) -> str:
        kind = "error" if self.own_error is None else "own error"
        lines = [f"'{self.name}' has an {kind} of {self.worst.error:.2g}, against a tolerance of {self.tolerance:.2g}."]
        if self.diverges and self.worst.error <= self.tolerance:
            why = (
                "has other weights than the reference"
                if self.weights
                else f"is off by {self.error:.2g}, though no one layer is to blame"
            )
            lines = [f"'{self.name}' {why}."]
        lines += [f"  worst element: {self.worst}" if self.worst.error else ""]
        lines += [f"  weight '{name}' differs: {how}" for name, how in self.weights.items()]
        lines += [f"  source: {self.file}" + f":{self.line}" * bool(self.line) if self.file else ""]
        lines += [f"  kernels: {', '.join(self.kernels)}" if self.kernels else ""]
        return "\n".join(filter(None, lines))


@dataclass(frozen=True, repr=False)
class Comparison:
    """`layers` are in the order in which the model finishes them."""

    layers: list[Layer]
    notes: tuple[str, ...] = ()
    reproduce: Callable[[Path], Path] | None = None

    @property
    def first(self) -> Layer | None:
        """The first layer that is past its tolerance."""
        return next((layer for layer in self.layers if layer.diverges), None)

    def write_reproducer(self, folder: files.Path) -> Path:
        """Write the faulty step's code and data, and a script that runs them without Tensorglass. Returns its path."""
        if self.reproduce is None:
            raise OptionError("Only a comparison that ran an engine can reproduce a step.")
        return self.reproduce(Path(folder))

    def save(self, path: files.Path) -> None:
        """As JSON, for `tensorglass inspect --html --comparison`."""
        files.write_text(path, json.dumps(self.as_json(), indent=1))

    def as_json(self) -> dict[str, Any]:
        layers = [_as_json(dataclasses.asdict(x) | {"diverges": x.diverges}) for x in self.layers]
        first = self.first
        summary = (
            f"First divergence: {first}"
            if first
            else f"Compared {counted(len(layers), 'layer')}: all are within their tolerance."
        )
        return {
            "version": COMPARISON_VERSION,
            "first": first and first.name,
            "summary": summary,
            "layers": layers,
            "notes": self.notes,
        }

    def table(self) -> str:
        """Every layer."""
        return self._table(range(len(self.layers))).shown()

    def _table(self, shown: range | None = None) -> Table:
        first, count = self.first, len(self.layers)
        if shown is None:
            middle = self.layers.index(first) if first and count > _MAX_ROWS else None
            shown = (
                range(count)[-_MAX_ROWS:]
                if middle is None
                else range(count)[max(middle - _CONTEXT_ROWS, 0) : middle + _CONTEXT_ROWS + 1]
            )
        rows = [
            [
                str(n),
                x.name,
                f"{x.error:.1e}",
                "" if x.own_error is None else f"{x.own_error:.1e}",
                f"{x.tolerance:.0e}",
                "diverges" * x.diverges,
            ]
            for n, x in ((n, self.layers[n]) for n in shown)
        ]
        title = (
            f"{len(shown)} of {count} layers; .table() has them all" if len(shown) < count else counted(count, "layer")
        )
        notes = [*self.notes, *self.as_json()["summary"].splitlines()]
        return Table(title, (">", "layer", ">error", ">own error", ">tolerance", ""), rows, notes)

    def __repr__(self) -> str:
        return self._table().text()

    def _repr_html_(self) -> str:
        return self._table().html()


def _as_json(x: Any) -> Any:
    """JSON has no NaN and no infinity."""
    if isinstance(x, dict):
        return {name: _as_json(value) for name, value in x.items()}
    return str(x) if isinstance(x, float) and not math.isfinite(x) else x


def read_comparison(path: files.Path) -> dict[str, Any]:
    try:
        found: dict[str, Any] = json.loads(Path(path).read_bytes())
        if found["version"] > COMPARISON_VERSION:
            raise ValueError("it is of a newer version")
        layers = [
            {"name": str(x["name"]), **{k: x[k] for k in ("error", "own_error", "tolerance", "diverges")}}
            for x in found["layers"]
        ]
        return {"first": found["first"], "summary": str(found["summary"]), "layers": layers}
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"'{path}' is not a saved comparison: {error!r}.") from None


def compare_tensors(got: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float | None) -> Comparison:
    layers = []
    for name in (name for name in got if name in expected):
        ours, theirs = got[name], expected[name]
        allowed = max(tolerance_for(tolerance, str(x.dtype)) for x in (ours, theirs))
        difference = Difference.between(ours, theirs)
        layers.append(Layer(name, difference.error, None, allowed, difference, name))
    if not layers:
        raise OptionError("The two have no tensor's name in common.")
    unmatched = len(got) + len(expected) - 2 * len(layers)
    return Comparison(layers, (f"Not compared: {counted(unmatched, 'tensor')} on one side only.",) * bool(unmatched))
