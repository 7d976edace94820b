"""Reads a comparison back from the JSON that `Comparison.save` and `tensorglass compare --json` write."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorglass.debug.comparison import COMPARISON_VERSION, Comparison, Difference, Layer
from tensorglass.debug.subject import ComparisonSubject
from tensorglass.errors import FileError
from tensorglass.system import files


def read_comparison(path: files.Path) -> Comparison:
    """Read a saved comparison. Any fault in it is raised as a `FileError`."""
    try:
        saved = json.loads(Path(path).read_bytes())
        if saved["version"] > COMPARISON_VERSION:
            raise ValueError("it is of a newer version")
        comparison = Comparison(
            layers=[_read_layer(layer) for layer in saved["layers"]],
            notes=tuple(map(str, saved["notes"])),
            _subject=_read_subject(saved["subject"]) if "subject" in saved else ComparisonSubject(),
        )
        repr(comparison)  # Format it, so that nonsense is found now and is blamed on the file.
        return comparison
    except OSError as error:
        raise FileError(f"Can't read '{path}': {error.strerror}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError) as error:
        raise FileError(f"'{path}' is not a saved comparison: {error!r}.") from None


def _read_subject(saved: Mapping[str, Any]) -> ComparisonSubject:
    checksums = {name: int(checksum) for name, checksum in saved["checksums"].items()}
    return ComparisonSubject(str(saved["model"]), str(saved["precision"]), checksums)


def _read_layer(saved: Mapping[str, Any]) -> Layer:
    return Layer(
        name=str(saved["name"]),
        error=float(saved["error"]),
        own_error=_optional_float(saved["own_error"]),
        tolerance=float(saved["tolerance"]),
        worst=_read_difference(saved["worst"]),
        module=str(saved["module"]),
        file=str(saved["file"]),
        line=int(saved["line"]),
        kernels=tuple(map(str, saved["kernels"])),
        recomputed=bool(saved["recomputed"]),
        weights={name: _read_difference(difference) for name, difference in saved["weights"].items()},
        is_output=bool(saved["is_output"]),
    )


def _read_difference(saved: Mapping[str, Any]) -> Difference:
    return Difference(
        error=float(saved["error"]),
        index=tuple(map(int, saved["index"])),
        got=_optional_float(saved["got"]),
        expected=_optional_float(saved["expected"]),
        note=str(saved["note"]),
    )


def _optional_float(saved: Any) -> float | None:
    """Read a number or None. `float` also reads the strings that stand for NaN and the infinities."""
    return None if saved is None else float(saved)
