"""Reads, writes and rebuilds any Python container in one way: as a dict from keys to the objects that it refers to."""

import collections
import contextlib
import enum
import functools
import sys
import threading
import types
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

T = TypeVar("T")
LruCache: Any = type(functools.cache(int))

# Nothing of a model's own is kept in the variables or the objects of these packages...
_LIBRARIES = frozenset([*sys.stdlib_module_names, "torch", "numpy", "sympy", "sentence_transformers"])
# ...except in the objects of these modules.
_HOLDER_MODULES = ("types", "collections", "argparse", "weakref", "_thread", "torch.utils.hooks", "torch.distributions")
# A longer container is data, such as a vocabulary, and would take longer to walk than the model takes to trace.
_MAX_ITEMS = 10_000

# The attributes through which each of Python's immutable wrappers refers to other objects.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.FunctionType: ("__closure__", "__defaults__", "__kwdefaults__", "__dict__"),
    functools.partial: ("func", "args", "keywords", "__dict__"),
    functools.cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    LruCache: ("__wrapped__",),
}
# `OrderedDict` comes before `dict`, whose methods would not keep its order.
_COLLECTIONS = (collections.OrderedDict, dict, list, collections.deque, set, tuple)
_IMMUTABLE_BASES = (tuple, weakref.ref, *weakref.ProxyTypes)
# Nearly all the objects in a module are of these exact types: its tables of hooks, and its settings and tensors.
_COMMON_COLLECTIONS = frozenset([collections.OrderedDict, dict, list, set, tuple])
_COMMON_LEAVES = frozenset([type(None), bool, int, float, str, Tensor, nn.Parameter])


class Field:
    """The key of an attribute, as opposed to that of an item.

    There is one for each name, so that the long paths which hold them are hashed and compared by identity.
    """

    __slots__ = ("name",)
    name: str

    def __new__(cls, name: str) -> "Field":
        if name not in _FIELDS:
            field = super().__new__(cls)
            field.name = name
            _FIELDS.setdefault(name, field)
        return _FIELDS[name]

    def __repr__(self) -> str:
        return f"Field({self.name!r})"


_FIELDS: dict[str, Field] = {}
INSTANCE_DICT = Field("__dict__")
_REFERENT = Field("")
_ABSENT = object()


@dataclass(frozen=True, eq=False)
class Namespace:
    """Those of a Python module's globals, or of a class's attributes, that have one of these `names`."""

    owner: dict[str, Any] | type
    names: set[str]

    @property
    def variables(self) -> Mapping[str, Any]:
        return vars(self.owner) if isinstance(self.owner, type) else self.owner


def is_library(module_name: Any) -> bool:
    """Whether the Python module of this name is part of Python, or of a package that keeps no model's state."""
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_ours(module_name: Any) -> bool:
    return str(module_name).partition(".")[0] == "tensorglass"


def is_container(x: Any) -> bool:
    """Whether `x` has contents that may be part of a model. Anything else is a leaf, which is known by its identity."""
    cls = type(x)
    if cls in _COMMON_COLLECTIONS:
        return len(x) <= _MAX_ITEMS
    if cls in _COMMON_LEAVES:
        return False
    if cls is types.FunctionType:
        return not is_ours(x.__globals__.get("__name__"))  # Such as the hooks that tracing adds.
    base = _collection_base(cls)
    if base is not None and base.__len__(x) > _MAX_ITEMS:
        return False
    return _is_container_class(cls)


def is_empty(x: Any) -> bool:
    """Whether `x` is one of Python's own collections with no contents, as two thirds of a model's containers are."""
    cls = type(x)
    return cls in _COMMON_COLLECTIONS and not x and not (cls is collections.OrderedDict and x.__dict__)


def is_mutable(x: Any) -> bool:
    """Whether a container is changed with `write`. Otherwise a changed one is made with `rebuilt`."""
    return type(x) not in _WRAPPERS and not issubclass(type(x), _IMMUTABLE_BASES)


def contents(x: Any) -> dict[Any, Any]:
    """Return what a container refers to, by key. None of the container's own methods is run."""
    cls = type(x)
    if cls is dict:
        return dict(x)
    if cls is collections.OrderedDict:
        # A module has a dozen of these. Leaving out their empty dicts of attributes nearly halves a model's containers.
        if attributes := x.__dict__:
            return dict([*x.items(), (INSTANCE_DICT, attributes)])
        return dict(list(x.items())) if x else {}
    if cls in _COMMON_COLLECTIONS:
        return dict(enumerate(list(x))) if x else {}
    if cls is Namespace:
        return {Field(name): value for name, value in dict(x.variables).items() if name in x.names}
    if cls in _WRAPPERS:
        return {Field(name): getattr(x, name) for name in _WRAPPERS[cls]}
    if cls is weakref.ref:
        return {_REFERENT: x()}
    if cls in weakref.ProxyTypes:
        with contextlib.suppress(ReferenceError, AttributeError):
            return {_REFERENT: x.__repr__.__self__}  # A proxy hands out its referent's bound methods.
        return {}
    if cls is types.CellType:
        with contextlib.suppress(ValueError):
            return {_REFERENT: x.cell_contents}
        return {}
    found = _items(x)
    for key, descriptor in _fields(cls).items():
        with contextlib.suppress(AttributeError):
            found[key] = descriptor(x)
    return found


def instance_dict(x: Any) -> dict[str, Any]:
    """Return an object's `__dict__`, without running any of its own methods."""
    attributes: dict[str, Any] = _fields(type(x))[INSTANCE_DICT](x)
    return attributes


def write(x: Any, new: Mapping[Any, Any]) -> None:
    """Give a mutable container these contents. What stays the same is not touched, since other threads may read it."""
    old = contents(x)
    if not old and not new:
        return
    if type(x) is collections.OrderedDict and INSTANCE_DICT not in new:
        vars(x).clear()
    for key in old | dict(new):
        if type(key) is Field and key != INSTANCE_DICT and old.get(key, _ABSENT) is not new.get(key, _ABSENT):
            _write_field(x, key.name, new.get(key, _ABSENT))
    base = _collection_base(type(x))
    old_items, new_items = ({key: item for key, item in c.items() if type(key) is not Field} for c in (old, new))
    if base is None or are_same(old_items, new_items):
        return
    if issubclass(base, dict):
        keeps_order = list(new_items) == [key for key in old_items if key in new_items]
        for key in old_items:
            if key not in new_items or not keeps_order:
                base.__delitem__(x, key)
        for key, item in new_items.items():
            base.__setitem__(x, key, item)
    else:
        base.clear(x)
        (base.update if base is set else base.extend)(x, new_items.values())


def are_same(old: Mapping[Any, Any], new: Mapping[Any, Any]) -> bool:
    """Whether two readings of a container have the very same objects under the same keys."""
    if len(old) != len(new):
        return False
    for key, item in old.items():  # noqa: SIM110  A generator would take longer to start than most take to compare.
        if new.get(key, _ABSENT) is not item:
            return False
    return True


def rebuilt(x: Any, new: Mapping[Any, Any]) -> Any:
    """Make an immutable container like `x` with these contents."""
    cls = type(x)
    parts = list(new.values())
    if issubclass(cls, tuple):
        items = [item for key, item in new.items() if type(key) is not Field]
        return cls(items) if is_library(cls.__module__) else tuple.__new__(cls, items)
    if cls is types.FunctionType:
        closure, defaults, keyword_defaults, attributes = parts
        function = types.FunctionType(x.__code__, x.__globals__, x.__name__, defaults, closure)
        function.__kwdefaults__ = keyword_defaults
        function.__qualname__ = x.__qualname__
        function.__dict__ = attributes
        return function
    if cls is functools.partial:
        # The constructor would copy the dict of keywords, which a replica fills only afterwards.
        partial: Any = functools.partial(parts[0])
        partial.__setstate__(tuple(parts))
        return partial
    if cls is LruCache:
        return functools.lru_cache(**x.cache_parameters())(*parts)
    if cls in weakref.ProxyTypes:
        return weakref.proxy(*parts)
    made = cls(*parts)
    if cls is functools.cached_property:
        made.attrname = x.attrname
    return made


def empty_like(x: Any) -> Any | None:
    """Make a mutable container of the same class with no contents, or return None if it can't safely be copied."""
    cls: Any = type(x)
    if cls in (collections.OrderedDict, dict, list, set, types.CellType, types.SimpleNamespace):
        return cls()
    # A copy would release the original's resources, or have callbacks that still act on the original.
    if cls is Namespace or hasattr(cls, "__del__") or cls.__module__ == "weakref":
        return None
    base = _collection_base(cls) or object
    try:
        empty = base.__new__(cls)
    except TypeError:  # Part of it is kept in C.
        return None
    if base is collections.deque:
        base.__init__(empty, (), x.maxlen)
    if issubclass(cls, collections.defaultdict):
        empty.default_factory = x.default_factory
    return empty


def _cached_by_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class, without keeping alive the class and whatever its methods close over."""
    results: weakref.WeakKeyDictionary[type, T] = weakref.WeakKeyDictionary()

    def cached(cls: type) -> T:
        try:
            return results[cls]
        except KeyError:
            return results.setdefault(cls, function(cls))

    return cached


@_cached_by_class
def _collection_base(cls: type) -> Any:
    return next((base for base in _COLLECTIONS if issubclass(cls, base)), None)


@_cached_by_class
def _is_container_class(cls: type) -> bool:
    if issubclass(cls, (Tensor, enum.Enum, type, types.ModuleType, torch.jit.ScriptModule, torch.Size)):
        return False
    if cls in (*_WRAPPERS, *weakref.ProxyTypes, weakref.ref, types.CellType, Namespace):
        return True
    if issubclass(cls, (nn.Module, *_COLLECTIONS)):
        return True
    if issubclass(cls, (str, bytes, int, float, weakref.ref)):
        return False
    is_holder = str(cls.__module__).startswith(_HOLDER_MODULES) or not is_library(cls.__module__)
    return is_holder and bool(_fields(cls))


@_cached_by_class
def _fields(cls: type) -> dict[Field, Any]:
    """Map the key of each slot of a class's instances, and of their `__dict__`, to a function that reads it."""
    readers: dict[Field, Any] = {}
    for base in cls.__mro__:
        if "__slots__" in vars(base):
            slots = {name: x for name, x in vars(base).items() if type(x) is types.MemberDescriptorType}
            readers |= {Field(name): slot.__get__ for name, slot in slots.items()}
    if issubclass(cls, threading.local):
        readers[INSTANCE_DICT] = vars
    elif cls.__dictoffset__:  # `vars` would go through a proxy's `__getattribute__`.
        readers[INSTANCE_DICT] = lambda x: object.__getattribute__(x, "__dict__")
    return readers


def _items(x: Any) -> dict[Any, Any]:
    base = _collection_base(type(x))
    if base is None:
        return {}
    # Each is copied in one call first, which another thread can't interrupt.
    return dict(list(base.items(x))) if issubclass(base, dict) else dict(enumerate(list(base.__iter__(x))))


def _write_field(x: Any, name: str, value: Any) -> None:
    """Set a variable, a cell or a slot, or delete it if `value` is `_ABSENT`."""
    if type(x) is Namespace and isinstance(x.owner, dict):
        if value is _ABSENT:
            x.owner.pop(name, None)
        else:
            x.owner[name] = value
        return
    # The base class's methods get past a frozen dataclass or a metaclass.
    target, base = (x.owner, type) if type(x) is Namespace else (x, object)
    name = name or "cell_contents"
    if value is _ABSENT:
        base.__delattr__(target, name)
    else:
        base.__setattr__(target, name, value)
