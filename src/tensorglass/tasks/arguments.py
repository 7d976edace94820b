"""Checks and converts the arguments that every task takes from its users."""

import dataclasses
import difflib
import numbers
from collections.abc import Mapping
from typing import Any

from tensorglass.errors import OptionError


def to_python(value: Any) -> Any:
    """Convert an array or a tensor to Python's lists and numbers, and return anything else unchanged."""
    return value.tolist() if hasattr(value, "tolist") else value


def check_setting_names(given: Mapping[str, Any], settings: type, other_names: Mapping[str, str]) -> None:
    """Raise `OptionError` for a name that is no field of the dataclass `settings`, and suggest the one meant."""
    known = [field.name for field in dataclasses.fields(settings)]
    for name in given.keys() - known:
        matches = [other_names[name]] if name in other_names else difflib.get_close_matches(name, known, 1)
        close = "".join(f" Did you mean '{match}'?" for match in matches)
        raise OptionError(f"There is no setting {name!r}.{close} The settings are {', '.join(known)}.")


def check_count(name: str, value: Any, least: int = 1) -> int:
    """Return an option's value as an int, or raise `OptionError` unless it is an integer of at least `least`."""
    if not isinstance(value, numbers.Integral) or isinstance(value, bool) or int(value) < least:
        raise OptionError(f"{name} should be a whole number of at least {least}, not {value!r}.")
    return int(value)
