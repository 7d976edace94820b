"""Stand-ins for the classes around a model's tensors, since a file can't hold a class and loading imports none."""

import collections
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tensorglass.program.constants import stored_form
from tensorglass.program.pytrees import PyTree, TreeForm


@dataclass(frozen=True)
class ContainerType:
    """What a file keeps of a container's class: its name, and for a named tuple its fields."""

    name: str
    fields: tuple[str, ...] | None = None  # Those of a named tuple.


class Record(dict[Any, Any]):
    """A dict that also gives its items as attributes and by position, as Hugging Face's outputs do."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"This {type(self).__name__} has no '{name}'. It has {', '.join(map(str, self))}.")
        return self[name]

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or (isinstance(key, int) and key not in self):
            return tuple(self.values())[key]
        return super().__getitem__(key)

    def __reduce__(self) -> Any:
        return Record, (dict(self),)  # Its own class was made on loading, so pickle can't find it by name.


class Attributes:
    """A stand-in for a plain object, such as a Hugging Face cache, with its attributes and without its methods."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __reduce__(self) -> Any:
        return Attributes, (), vars(self)


@functools.lru_cache(maxsize=256)
def named_tuple(name: str, names: tuple[str, ...]) -> type:
    """Make a named tuple class that also takes `result["name"]`, which serves names that can't be attributes."""

    def item(self: Any, key: Any) -> Any:
        if isinstance(key, str) and key not in names:
            raise KeyError(f"There is no '{key}' among {', '.join(names)}.")
        return tuple.__getitem__(self, names.index(key) if isinstance(key, str) else key)

    members = {"__getitem__": item, "_names": names, "__reduce__": lambda self: (_filled, (name, names, (*self,)))}
    return type(name, (collections.namedtuple(name, names, rename=True),), members)


def _filled(name: str, names: tuple[str, ...], items: tuple[Any, ...]) -> Any:
    """Rebuild such a named tuple for pickle."""
    return named_tuple(name, names)(*items)


def to_portable(tree: PyTree) -> PyTree:
    """Replace each class and each odd constant in a pytree with a description that a file can hold."""
    if tree.form in (TreeForm.TENSOR, TreeForm.CONSTANT):
        return PyTree(tree.form, stored_form(tree.kind))
    container = ContainerType(tree.kind.__name__, getattr(tree.kind, "_names", getattr(tree.kind, "_fields", None)))
    return PyTree(tree.form, container, {stored_form(key): to_portable(child) for key, child in tree.children.items()})


def from_portable(tree: PyTree) -> PyTree:
    """Replace each described class in a stored pytree with a stand-in that can be built."""
    if tree.form in (TreeForm.TENSOR, TreeForm.CONSTANT):
        return tree
    children = {key: from_portable(child) for key, child in tree.children.items()}
    return PyTree(tree.form, _stand_in(tree.form, tree.kind), children)


@functools.lru_cache(maxsize=256)
def _stand_in(form: TreeForm, container: ContainerType) -> Callable[..., Any]:
    """Choose or make the class that plays a stored container's part."""
    if form is TreeForm.SEQUENCE and container.fields is not None:
        return named_tuple(container.name, container.fields)
    if form is TreeForm.SEQUENCE:
        return list if container.name == "list" else tuple
    if form is TreeForm.MAPPING:
        return dict if container.name == "dict" else type(container.name, (Record,), {})
    return type(container.name, (Attributes,), {})
