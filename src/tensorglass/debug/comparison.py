"""The result of `tg.compare`: each layer's error against a reference, its tolerance, and their text and JSON forms."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from tensorglass.debug.iteration import Statistics, statistics_of
from tensorglass.debug.rematerialization import Array
from tensorglass.debug.subject import ComparisonSubject
from tensorglass.errors import OptionError
from tensorglass.system import files
from tensorglass.tables import Table, counted

COMPARISON_VERSION = 1
# By a tensor's dtype or an engine's precision, whichever is coarser. Each is several times the largest error that a
# sound layer was seen to make.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 1e-2, "bfloat16": 6e-2, "int8": 0.25, "int4": 1.0}
# For the float types that are not listed above, which are the 8-bit ones.
_FLOAT8_TOLERANCE = 0.25
# Values outside these bounds are taken for a mask's fill value. Masks use -10,000 and anything below it.
_LOWEST_ORDINARY = -9000
_LARGEST_ORDINARY = 1e30
# An output may inherit this many times a layer's tolerance.
INHERITED_FACTOR = 100
# How many rows a table shows on each side of the first divergence.
_CONTEXT_ROWS = 8
# How many rows a table shows if there is no divergence.
_MAX_ROWS = 24


@dataclass(frozen=True)
class Difference:
    """The element at which a tensor is furthest from the expected one, and the relative error there.

    Attributes:
        error: The largest of `|got - expected| / (|expected| + the root mean square of expected)`.
        index: Where that is. `got` and `expected` are the two values there.
        note: A description of the difference, if it is not one of a single element.
    """

    error: float
    index: tuple[int, ...] = ()
    got: float | None = None
    expected: float | None = None
    note: str = ""

    @staticmethod
    def between(got: Any, expected: Any) -> "Difference":
        """Measure how far `got` is from `expected`. If either is a `Statistics`, only statistics are compared."""
        if tuple(got.shape) != tuple(expected.shape):
            return Difference(math.inf, note=f"its shape is {list(got.shape)}, not {list(expected.shape)}")
        if isinstance(got, Statistics) or isinstance(expected, Statistics):
            return _between_statistics(statistics_of(got), statistics_of(expected))
        with np.errstate(all="ignore"):
            return _between_arrays(got, expected)

    def __str__(self) -> str:
        return self.note or f"at {list(self.index)} it has {self.got:.8g}, and the reference {self.expected:.8g}"


def _between_arrays(got: Array, expected: Array) -> Difference:
    """Find the element with the largest relative error, in two arrays of one shape. Two NaNs count as equal."""
    is_equal = got == expected
    if is_equal.all():
        return Difference(0)
    wide_got = _in_double_precision(got)
    wide_expected = _in_double_precision(expected)
    magnitudes = np.abs(wide_expected)
    # A mask's stand-in for minus infinity would dominate the root mean square, and so hide every other error.
    ordinary = magnitudes[(magnitudes < _LARGEST_ORDINARY) & (wide_expected.real > _LOWEST_ORDINARY)]
    root_mean_square = math.sqrt(np.square(ordinary).mean()) if ordinary.size else 0

    errors = np.abs(wide_got - wide_expected) / (magnitudes + root_mean_square)
    errors = np.nan_to_num(errors, nan=math.inf, posinf=math.inf)
    both_nan = np.isnan(wide_got) & np.isnan(wide_expected)
    errors = np.where(is_equal | both_nan, 0, errors)
    if got.dtype.kind in "biu":
        # Large integers that differ may be equal as floats.
        errors = np.where(is_equal, 0, np.maximum(errors, np.finfo("f8").tiny))

    index = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
    return Difference(
        error=float(errors[index]),
        index=index,
        got=float(wide_got[index].real),
        expected=float(wide_expected[index].real),
    )


def _in_double_precision(array: Array) -> Array:
    return array.astype("c16" if array.dtype.kind == "c" else "f8")


def _between_statistics(got: Statistics, expected: Statistics) -> Difference:
    """Find which of the minimum, the maximum and the mean differs most, relative to the largest magnitude."""
    if (got.nans, got.infinities) != (expected.nans, expected.infinities):
        return Difference(math.inf, note="it has another count of NaNs or infinities")
    pairs = {
        "min": (got.min or 0, expected.min or 0),
        "max": (got.max or 0, expected.max or 0),
        "mean": (got.mean or 0, expected.mean or 0),
    }
    gaps = {name: abs(ours - theirs) for name, (ours, theirs) in pairs.items()}
    worst = max(gaps, key=gaps.__getitem__)
    scale = max(abs(x) for x in (*pairs["min"], *pairs["max"]))
    ours, theirs = pairs[worst]
    return Difference(
        error=gaps[worst] / (scale or 1),
        got=ours,
        expected=theirs,
        note=f"its {worst} is {ours:.8g}, and the reference's {theirs:.8g}",
    )


def tolerance_for(given: float | None, dtype: str, *precisions: str) -> float:
    """Choose the error allowed in a tensor: `given` if set, else the loosest default of its dtype and `precisions`.

    Integers must match exactly at any precision. A precision of float32 stands for the model's own types, and so
    loosens nothing.
    """
    if given is not None:
        if not isinstance(given, int | float) or not given >= 0:
            raise OptionError(f"tolerance should be a number that is not negative, not {given!r}.")
        return given
    default = _default_tolerance(dtype)
    if default == 0:
        return default
    return max([default, *(TOLERANCES[x] for x in precisions if x != "float32")])


def _default_tolerance(dtype: str) -> float:
    """Give the default tolerance for a dtype, by NumPy's name for it."""
    if dtype in TOLERANCES:
        return TOLERANCES[dtype]
    if "float" in dtype:
        return _FLOAT8_TOLERANCE
    if "complex" in dtype:
        return TOLERANCES["float32"]
    return 0


@dataclass(frozen=True)
class Layer:
    """How one named tensor compares with the reference's.

    Attributes:
        error: The error as the engine really computes the tensor, with all that it inherited from earlier layers.
        own_error: The error that is left when its step is fed the reference's inputs. None for dumps, which can't be
            run again.
        worst: The element that decides `own_error`, or else `error`.
        kernels: The kernels that run between the layers before it and this one. The last is `kernel`.
        recomputed: Whether fusion never stored the tensor, so that it was rematerialized.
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
        """The symbol of the kernel that computes this tensor, or "" if none is known."""
        return self.kernels[-1] if self.kernels else ""

    @property
    def diverges(self) -> bool:
        """Whether the layer is past its tolerance, has changed weights, or is an output that inherited too much."""
        inherited_too_much = self.is_output and self.error > INHERITED_FACTOR * self.tolerance > 0
        within_tolerance = self.worst.error <= self.tolerance
        return bool(self.weights) or inherited_too_much or not within_tolerance

    def __str__(self) -> str:
        lines = [self._headline()]
        if self.worst.error:
            lines.append(f"  worst element: {self.worst}")
        for name, difference in self.weights.items():
            lines.append(f"  weight '{name}' differs: {difference}")
        if self.file:
            location = f"{self.file}:{self.line}" if self.line else self.file
            lines.append(f"  source: {location}")
        if self.kernels:
            lines.append(f"  kernels: {', '.join(self.kernels)}")
        return "\n".join(lines)

    def _headline(self) -> str:
        """Say in one sentence what the layer's error is, or why it diverges although that is within tolerance."""
        if self.diverges and self.worst.error <= self.tolerance:
            if self.weights:
                return f"'{self.name}' has other weights than the reference."
            return f"'{self.name}' is off by {self.error:.2g}, though no one layer is to blame."
        kind = "error" if self.own_error is None else "own error"
        return f"'{self.name}' has an {kind} of {self.worst.error:.2g}, against a tolerance of {self.tolerance:.2g}."


@dataclass(frozen=True, repr=False)
class Comparison:
    """The errors of an engine or a dump against a reference, layer by layer.

    Attributes:
        layers: One for each tensor that was compared, in the order in which the model finishes them.
        reproduce: The function behind `write_reproducer`. None if no engine was run.
    """

    layers: list[Layer]
    notes: tuple[str, ...] = ()
    reproduce: Callable[[Path], Path] | None = None
    _subject: ComparisonSubject = field(default_factory=ComparisonSubject)

    @property
    def first(self) -> Layer | None:
        """The first layer that is past its tolerance."""
        return next((layer for layer in self.layers if layer.diverges), None)

    @property
    def ranked(self) -> list[Layer]:
        """The layers by the error that each adds, the largest first. Dumps have no own errors, and go by `error`.

        A layer that only repeats an earlier one's values, as a reshape does, adds nothing and is left out.
        """
        distinct: dict[object, Layer] = {}
        for layer in self.layers:
            worst = layer.worst
            has_own_element = 0 < worst.error < math.inf and not worst.note
            distinct.setdefault((worst.error, worst.got, worst.expected) if has_own_element else layer.name, layer)
        return sorted(distinct.values(), key=lambda layer: -layer.worst.error)

    def write_reproducer(self, folder: files.Path) -> Path:
        """Write the faulty step's code and data, and a script that runs them without Tensorglass. Returns its path."""
        if self.reproduce is None:
            raise OptionError("Only a comparison that ran an engine can reproduce a step.")
        return self.reproduce(Path(folder))

    def save(self, path: files.Path) -> None:
        """Write the comparison as JSON, for `tensorglass inspect --html --comparison`."""
        files.write_text(path, json.dumps(self.as_json(), indent=1))

    def as_json(self) -> dict[str, Any]:
        """Convert the comparison to the plain data that `save` writes."""
        first = self.first
        return {
            "version": COMPARISON_VERSION,
            "first": first.name if first else None,
            "summary": summary_of(self),
            "layers": [_layer_as_json(layer) for layer in self.layers],
            "notes": self.notes,
            "subject": _subject_as_json(self._subject),
        }

    def table(self) -> str:
        """Format a table of every layer. Printing the comparison itself shows only an excerpt of a long one."""
        return self._table(range(len(self.layers))).shown()

    def _excerpt(self) -> range:
        """Choose the layers to show by default: all of a few, else those around the first divergence, else the last."""
        numbers = range(len(self.layers))
        first = self.first
        if first is None or len(numbers) <= _MAX_ROWS:
            return numbers[-_MAX_ROWS:]
        middle = self.layers.index(first)
        return numbers[max(middle - _CONTEXT_ROWS, 0) : middle + _CONTEXT_ROWS + 1]

    def _table(self, shown: range) -> Table:
        count = len(self.layers)
        title = counted(count, "layer")
        if len(shown) < count:
            title = f"{len(shown)} of {count} layers; .table() has them all"
        headings = (">", "layer", ">error", ">own error", ">tolerance", "")
        rows = [_table_row(n, self.layers[n]) for n in shown]
        return Table(title, headings, rows, notes=[*self.notes, *summary_of(self).splitlines()])

    def __repr__(self) -> str:
        return self._table(self._excerpt()).text()

    def _repr_html_(self) -> str:
        return self._table(self._excerpt()).html()


def summary_of(comparison: Comparison) -> str:
    """Describe the first divergence, or say that there is none."""
    if first := comparison.first:
        return f"First divergence: {first}"
    return f"Compared {counted(len(comparison.layers), 'layer')}: all are within their tolerance."


def subject_of(comparison: Comparison) -> ComparisonSubject:
    """Give what is known of the compared engine. This is a function so that it stays out of the public interface."""
    return comparison._subject


def _table_row(number: int, layer: Layer) -> list[str]:
    own_error = "" if layer.own_error is None else f"{layer.own_error:.1e}"
    verdict = "diverges" if layer.diverges else ""
    return [str(number), layer.name, f"{layer.error:.1e}", own_error, f"{layer.tolerance:.0e}", verdict]


def _subject_as_json(subject: ComparisonSubject) -> dict[str, Any]:
    """Convert a subject to its entry in a saved comparison. The first release wrote none, and passes over it."""
    return {"model": subject.model, "precision": subject.precision, "checksums": dict(subject.checksums)}


def _layer_as_json(layer: Layer) -> dict[str, Any]:
    """Convert a layer to its entry in a saved comparison. The keys and their order are a released format."""
    return {
        "name": layer.name,
        "error": _json_number(layer.error),
        "own_error": _json_number(layer.own_error),
        "tolerance": _json_number(layer.tolerance),
        "worst": _difference_as_json(layer.worst),
        "module": layer.module,
        "file": layer.file,
        "line": layer.line,
        "kernels": layer.kernels,
        "recomputed": layer.recomputed,
        "weights": {name: _difference_as_json(difference) for name, difference in layer.weights.items()},
        "is_output": layer.is_output,
        "diverges": layer.diverges,
    }


def _difference_as_json(difference: Difference) -> dict[str, Any]:
    """Convert a difference to its entry in a saved comparison. The keys and their order are a released format."""
    return {
        "error": _json_number(difference.error),
        "index": difference.index,
        "got": _json_number(difference.got),
        "expected": _json_number(difference.expected),
        "note": difference.note,
    }


def _json_number(number: float | None) -> float | str | None:
    """Turn NaN and the infinities into strings, since JSON has no such numbers. Other values pass through."""
    if isinstance(number, float) and not math.isfinite(number):
        return str(number)
    return number


def compare_tensors(got: Mapping[str, Array], expected: Mapping[str, Array], tolerance: float | None) -> Comparison:
    """Compare the tensors that two mappings have under the same names. Nothing is run, so there are no own errors."""
    layers = []
    for name in got:
        if name not in expected:
            continue
        ours = got[name]
        theirs = expected[name]
        allowed = max(tolerance_for(tolerance, str(x.dtype)) for x in (ours, theirs))
        worst = Difference.between(ours, theirs)
        layers.append(Layer(name, error=worst.error, own_error=None, tolerance=allowed, worst=worst, module=name))
    if not layers:
        raise OptionError("The two have no tensor's name in common.")
    notes = []
    unmatched = len(got) + len(expected) - 2 * len(layers)
    if unmatched:
        notes.append(f"Not compared: {counted(unmatched, 'tensor')} on one side only.")
    return Comparison(layers, tuple(notes))
