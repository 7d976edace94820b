"""Pytrees: the tuples, lists, dicts, dataclasses and plain objects around a model's tensors."""

from __future__ import annotations

import dataclasses
import enum
import gc
import types
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from tensorglass.errors import CaptureError, InputError
from tensorglass.program.constants import named_constant, resolved, stands_for
from tensorglass.tables import counted

MAX_DEPTH = 32


class TreeForm(enum.Enum):
    """The kind of a node in a pytree."""

    TENSOR = enum.auto()
    CONSTANT = enum.auto()
    SEQUENCE = enum.auto()
    MAPPING = enum.auto()
    OBJECT = enum.auto()


@dataclass(frozen=True)
class PyTree:
    """The structure of a value, without its tensors.

    `kind` is a container's class, a constant's value, or a tensor's own name if it has one.
    """

    form: TreeForm
    kind: Any = None
    children: dict[Any, PyTree] = dataclasses.field(default_factory=dict)

    @staticmethod
    def of(value: Any, is_tensor: Callable[[Any], bool], found: list[Any], parents: tuple[int, ...] = ()) -> PyTree:
        """Describe the structure of `value`, and append its tensors to `found`."""
        if is_tensor(value):
            found.append(value)
            return PyTree(TreeForm.TENSOR)
        form, items = _open(value)
        if id(value) in parents or len(parents) > MAX_DEPTH:
            raise CaptureError(f"A {type(value).__name__} contains itself, or is nested more than {MAX_DEPTH} deep.")
        before = len(found)
        children = {key: PyTree.of(item, is_tensor, found, (*parents, id(value))) for key, item in items.items()}
        if form is TreeForm.CONSTANT and any(map(is_tensor, gc.get_referents(value))):
            raise CaptureError(f"A {type(value).__name__} holds tensors. Use a tuple, a list, a dict or a dataclass.")
        if form is TreeForm.CONSTANT or (form is TreeForm.OBJECT and len(found) == before):
            return PyTree(TreeForm.CONSTANT, value)
        return PyTree(form, type(value), children)

    def fill(self, tensors: Iterator[Any]) -> Any:
        """Unflatten: build a value of this structure from the next items of `tensors`."""
        if self.form is TreeForm.TENSOR:
            return next(tensors)
        if self.form is TreeForm.CONSTANT:
            return resolved(self.kind)
        items = {key: child.fill(tensors) for key, child in self.children.items()}
        if self.form is TreeForm.SEQUENCE:
            return self.kind(*items.values()) if hasattr(self.kind, "_fields") else self.kind(items.values())
        if self.form is TreeForm.MAPPING:
            # Hugging Face's outputs are dicts and dataclasses at once.
            result = self.kind(**items) if hasattr(self.kind, "__dataclass_fields__") else self.kind()
            for key, item in items.items():
                result[resolved(key)] = item
            return result
        result = object.__new__(self.kind)
        for name, item in items.items():
            object.__setattr__(result, name, item)
        return result

    def take(self, value: Any, path: str, found: list[Any]) -> None:
        """Flatten: append `value`'s tensors to `found`. If its structure differs, an error names `path`."""
        if self.form is TreeForm.TENSOR:
            found.append(value)
        elif self.form is TreeForm.CONSTANT:
            if not stands_for(self.kind, value):
                raise InputError(
                    f"Input '{path}' should be {self.kind!r}, but is {_brief(value)}. An engine is compiled for one "
                    "value of each argument that is not a tensor: compile another, or pass a tensor."
                )
        else:
            form, items = _open(value)
            if form is not self.form:
                raise InputError(f"Input '{path}' should be a {self.kind.__name__}, but is {_brief(value)}.")
            if items.keys() != self.children.keys():
                items = self._with_own_keys(items, path)
            for key, child in self.children.items():
                child.take(items[key], self._path(path, key), found)

    def _with_own_keys(self, items: Mapping[Any, Any], path: str) -> Mapping[Any, Any]:
        """Match a caller's keys with the stand-ins that a file gave for them. Raises `InputError` if they differ."""
        if len(items) == len(self.children):
            matched = {own: item for own in self.children for key, item in items.items() if stands_for(own, key)}
            if len(matched) == len(items):
                return matched
        is_sequence = self.form is TreeForm.SEQUENCE
        expected, given = (f"{len(x)} items" if is_sequence else list(x) for x in (self.children, items))
        raise InputError(f"Input '{path}' should hold {expected}, but holds {given}.")

    def paths(self, path: str) -> list[str]:
        """Name each tensor by the way to it from `path`, such as `output.logits` or `x[0]`."""
        inner = [name for key, child in self.children.items() for name in child.paths(self._path(path, key))]
        return [self.kind or path] if self.form is TreeForm.TENSOR else inner

    def _path(self, path: str, key: Any) -> str:
        return f"{path}[{key}]" if self.form is TreeForm.SEQUENCE else f"{path}.{key}"


def _open(value: Any) -> tuple[TreeForm, Mapping[Any, Any]]:
    """Classify a value, and give its children by key."""
    if isinstance(value, tuple | list):
        return TreeForm.SEQUENCE, dict(enumerate(value))
    if isinstance(value, Mapping):
        return TreeForm.MAPPING, value
    if callable(value) or isinstance(value, enum.Enum | types.ModuleType):
        return TreeForm.CONSTANT, {}
    if hasattr(value, "__dict__"):
        return TreeForm.OBJECT, vars(value)
    if dataclasses.is_dataclass(value):
        return TreeForm.OBJECT, {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return TreeForm.CONSTANT, {}


def _brief(value: Any) -> str:
    """Describe a value for an error's message."""
    is_short = value is None or isinstance(value, bool | int | float | str) or named_constant(value)
    return repr(value) if is_short else f"a {type(value).__name__}"


@dataclass(frozen=True)
class Parameters:
    """The structure of each argument that a model was compiled with. `positional` names those that go by position."""

    trees: dict[str, PyTree]
    positional: tuple[str, ...]

    def take(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[Any]:
        """Bind a call's arguments to the parameters, and flatten them."""
        given = dict(zip(self.positional, args, strict=False))
        problems = [f"{len(args)} positional arguments"] if len(args) > len(self.positional) else []
        problems += [f"'{name}' twice" for name in kwargs if name in given]
        given.update(kwargs)
        problems += [f"an unexpected '{name}'" for name in given if name not in self.trees]
        problems += [f"no '{name}'" for name in self.trees if name not in given]
        if problems:
            raise InputError(
                f"The engine takes {counted(len(self.trees), 'argument')} "
                f"({', '.join(self.trees)}), but the call has {' and '.join(problems)}."
            )
        found: list[Any] = []
        for name, tree in self.trees.items():
            tree.take(given[name], name, found)
        return found

    def paths(self) -> list[str]:
        """Name each tensor among the arguments, in flat order."""
        return [path for name, tree in self.trees.items() for path in tree.paths(name)]

    @property
    def flat_count(self) -> int:
        """The number of arguments if each is a bare tensor that can go by position, which needs no binding. Else -1."""
        flat = all(tree.form is TreeForm.TENSOR for tree in self.trees.values())
        return len(self.trees) if flat and tuple(self.trees) == self.positional[: len(self.trees)] else -1


def as_call(args: Any, kwargs: Mapping[str, Any] | None) -> tuple[tuple[Any, ...], Mapping[str, Any]]:
    """Normalize the ways to give an example call: a tuple or a list, one value, or a dict in place of `kwargs`."""
    if isinstance(args, Mapping) and not kwargs:
        return (), args
    return tuple(args) if isinstance(args, tuple | list) else (args,), kwargs or {}
