"""Stand-ins for the constants around a model's tensors that a file can't hold, such as enums, dtypes and devices."""

import enum
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np

_PLAIN_TYPES = (type(None), bool, int, float, str, bytes)
# PyTorch's classes whose instances are known by how they print. They go by name, since PyTorch may not be loaded.
_TORCH_CLASSES = ("dtype", "device", "layout", "memory_format")


@dataclass(frozen=True, repr=False)
class Described:
    """The printed form of a constant that has no name."""

    text: str

    def __repr__(self) -> str:
        return self.text


@dataclass(frozen=True, kw_only=True, repr=False, eq=False)
class NamedConstant:
    """An enum's member, a dtype or a device, as a file keeps it. It equals the constant that it stands for."""

    # The module and the qualified name of the constant's class.
    module: str
    owner: str
    name: str
    # An enum member's value, if that is plain.
    value: Any
    # How the constant prints.
    text: str
    # A plain value with the same hash as the constant, so that one finds the other in a dict.
    hashed_as: Any

    def __repr__(self) -> str:
        return self.text

    def __hash__(self) -> int:
        return hash(self.hashed_as)

    def __eq__(self, other: object) -> bool:
        named = other if isinstance(other, NamedConstant) else named_constant(other)
        return named is not None and named._identity() == self._identity()

    def _identity(self) -> tuple[Any, ...]:
        # A class moves between `__main__` and its own module as it is run or imported, so the module takes no part.
        return self.owner, self.name, repr(self.value)

    def resolve(self) -> Any:
        """Return the constant itself if its class is already loaded, and otherwise this stand-in.

        Nothing is imported, and nothing that the file names is called.
        """
        try:
            found = self._look_up()
        except (RuntimeError, TypeError, ValueError):
            return self
        return found if self == found else self

    def _look_up(self) -> Any:
        if (self.module, self.owner) == ("numpy", "dtype"):
            return np.dtype(self.name)
        scope: Any = sys.modules.get(self.module)
        if self.module == "torch" and self.owner in _TORCH_CLASSES and scope is not None:
            return scope.device(self.name) if self.owner == "device" else vars(scope).get(self.name)
        for part in self.owner.split("."):
            scope = getattr(scope, "__dict__", {}).get(part)
        if not isinstance(scope, enum.EnumMeta):
            return None
        return next((member for member in vars(scope)["_value2member_map_"].values() if self == member), None)


def named_constant(x: Any) -> NamedConstant | None:
    """Describe an enum's member, a dtype, a device, a layout or a memory format. Returns None for anything else."""
    cls = type(x)
    text = f"{x}" if isinstance(x, enum.Enum | np.dtype) else ""
    if isinstance(x, enum.Enum):
        value = x._value_ if type(x._value_) in _PLAIN_TYPES else None
        # An enum that is also an int or a str hashes as its value.
        hashed_as = x._name_ if hash(x) == hash(x._name_) else value
        name = x._name_ or ""  # An empty set of flags has none.
        return NamedConstant(
            module=cls.__module__, owner=cls.__qualname__, name=name, value=value, text=text, hashed_as=hashed_as
        )
    if isinstance(x, np.dtype):
        return NamedConstant(module="numpy", owner="dtype", name=text, value=None, text=text, hashed_as=text)
    if cls.__module__ == "torch" and cls.__name__ in _TORCH_CLASSES:
        name = str(x).removeprefix("torch.")
        return NamedConstant(module="torch", owner=cls.__name__, name=name, value=None, text=str(x), hashed_as=name)
    return None


def stored_form(x: Any) -> Any:
    """Return what a file keeps of a constant or a dict's key."""
    if type(x) in (*_PLAIN_TYPES, Described, NamedConstant):
        return x
    if type(x) is tuple:
        return tuple(map(stored_form, x))
    return named_constant(x) or Described(repr(x))


def resolved(stored: Any) -> Any:
    """Undo `stored_form`, as far as the classes that are loaded allow."""
    if type(stored) is tuple:
        return tuple(map(resolved, stored))
    return stored.resolve() if type(stored) is NamedConstant else stored


def stands_for(expected: Any, given: Any) -> bool:
    """Whether a caller's constant or key is the `expected` one, which may be a stand-in from a file.

    A process that lacks the constant's class gives the text that it prints as, or an enum member's value.
    """
    if type(expected) is NamedConstant:
        spellings = [expected.text] if expected.value is None else [expected.text, expected.value]
        return expected == given or any(stands_for(spelling, given) for spelling in spellings)
    if type(expected) is Described and named_constant(given):  # The first release stored named constants so too.
        return expected.text == repr(given)
    if type(expected) is tuple and type(given) is tuple:
        return len(expected) == len(given) and all(map(stands_for, expected, given))
    return given is expected or (type(given) is type(expected) and bool(given == expected))
