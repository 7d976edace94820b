"""Finds the words of a CPython object's memory that change when its type, its attributes or its items do."""

import ctypes
import functools
import sys
import types
import weakref
from collections.abc import Callable
from typing import Any, cast

from tensorglass.system.watched_words import WORD, WordList, read_word

# Offsets in CPython's `PyObject` and `PyDictObject`. Each change to a dict gives it a version that no dict has had.
_TYPE = WORD
_DICT_VERSION = 3 * WORD
_IMMUTABLE_TYPE_FLAG = 1 << 8

_ATOMS = (type(None), type(...), bool, int, float, complex, str, bytes)
# These hold their attributes as pointers in their own memory, each of which is named here.
_POINTER_ATTRIBUTES: dict[type, tuple[str, ...]] = {
    types.FunctionType: ("__code__", "__defaults__", "__kwdefaults__", "__closure__", "__name__", "__qualname__"),
    types.CellType: ("cell_contents",),
    property: ("fget",),
    type: ("__name__", "__qualname__", "__mro__"),
}
# The classes whose `__getattribute__` looks only in the instance's dict and in those of its classes.
_PLAIN_LOOKUPS = (object, type, types.ModuleType, types.FunctionType, types.CellType, property, dict, tuple)

_ABSENT = object()


class Unwatchable(Exception):
    """No words of memory tell whether this value has changed."""


@functools.cache
def can_watch_objects() -> bool:
    """Whether this interpreter's objects are as this module assumes. From 3.13 on, a dict's version may stand still."""
    is_known = sys.implementation.name == "cpython" and sys.version_info < (3, 13)
    return is_known and object.__basicsize__ == 2 * WORD and hasattr(ctypes.pythonapi, "_PyObject_GetDictPtr")


@functools.cache
def _dict_pointer_function() -> Callable[[int], int | None]:
    return ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)(("_PyObject_GetDictPtr", ctypes.pythonapi))


def is_constant(value: Any) -> bool:
    """Whether nothing can change `value` or what it holds."""
    return type(value) in _ATOMS or (type(value) is tuple and all(map(is_constant, value)))


class ObjectWords:
    """Reads parts of objects, and adds to `words` what shows that reading them again would give the same objects.

    Each method takes an object that the earlier words prove to be alive, and proves the same of its result. No object
    but a constant is kept alive for that. An address alone may come to hold another object, so `on_freed` is called
    when an object that is known only by its address is freed, for as long as the caller keeps `references`.
    """

    def __init__(self, words: WordList, on_freed: Callable[[Any], Any]) -> None:
        self.words = words
        self.references: list[Any] = []
        self._on_freed = on_freed
        self._watched_classes: set[int] = set()

    def type_of(self, value: Any) -> type:
        if type(value) not in _ATOMS:
            self.words.add(id(value) + _TYPE)
            self._watch_class(type(value))
        return type(value)

    def watch_items(self, mapping: Any) -> None:
        """Watch the keys and values of a dict."""
        if not issubclass(type(mapping), dict):
            raise Unwatchable
        self.words.add(id(mapping) + _DICT_VERSION)

    def item(self, mapping: Any, key: Any) -> Any:
        self.watch_items(mapping)
        if (value := dict.get(mapping, key, _ABSENT)) is _ABSENT:
            raise Unwatchable
        return value

    def dict_of(self, value: Any) -> dict[str, Any] | None:
        """Give the dict that holds the attributes of an instance or a class, if it has one, and watch its items."""
        address = _dict_pointer_function()(id(value))
        if not address or not self.words.add(address):
            return None
        attributes = cast(dict[str, Any], ctypes.py_object.from_address(address).value)
        self.watch_items(attributes)
        return attributes

    def attribute(self, value: Any, name: str) -> Any:
        """Give what `getattr` does, provided that it would run no code of the object's own and bind no method."""
        found = self._look_up(value, name)
        if found is _ABSENT:
            raise Unwatchable
        return found

    def lacks_attribute(self, value: Any, name: str) -> bool:
        """Whether looking up an attribute finds nothing, so that only a `__getattr__` could supply it."""
        return self._look_up(value, name) is _ABSENT

    def _look_up(self, value: Any, name: str) -> Any:
        kind = self.type_of(value)
        if any("__getattribute__" in vars(base) and base not in _PLAIN_LOOKUPS for base in kind.__mro__):
            raise Unwatchable
        inherited = class_attribute(kind, name)
        if inherited is vars(object)["__class__"]:
            return kind
        for owner, names in _POINTER_ATTRIBUTES.items():
            if name in names and inherited is vars(owner)[name]:
                return self._pointer_attribute(value, owner, name)
        if hasattr(type(inherited), "__set__") or hasattr(type(inherited), "__delete__"):
            raise Unwatchable

        if issubclass(kind, type):
            self._watch_class(value)
            own = class_attribute(value, name)
            if hasattr(type(own), "__get__") and type(own) is not types.FunctionType:
                raise Unwatchable
        else:
            own = (self.dict_of(value) or {}).get(name, _ABSENT)
        if own is _ABSENT and hasattr(type(inherited), "__get__"):
            raise Unwatchable
        return inherited if own is _ABSENT else own

    def _pointer_attribute(self, value: Any, owner: type, name: str) -> Any:
        """Give an attribute that a built-in object holds as a pointer, and watch each word that points there."""
        found = getattr(value, name)
        if name == "__closure__" or (owner is type and _is_immutable(value)):
            return found
        if found is None and owner is not types.CellType:  # A null pointer stands for it, as for much else.
            raise Unwatchable
        self._watch_pointers(value, owner, found)
        self._watch_identity(found)
        return found

    def _watch_pointers(self, value: Any, owner: type, target: Any) -> None:
        body = range(id(value) + object.__basicsize__, id(value) + owner.__basicsize__, WORD)
        pointers = [address for address in body if read_word(address) == id(target)]
        if not pointers:
            raise Unwatchable
        self.words.extend(pointers)

    def _watch_identity(self, value: Any) -> None:
        """Make sure that another object at the address of `value` is not taken for it."""
        if is_constant(value):
            self.references.append(value)
        elif type(value) is dict:
            self.type_of(value)
            self.watch_items(value)
        elif type(value) is tuple:
            self.words.extend(range(id(value) + _TYPE, id(value) + tuple.__basicsize__ + len(value) * WORD, WORD))
            for item in value:
                self._watch_identity(item)
        else:
            try:
                self.references.append(weakref.ref(value, self._on_freed))
            except TypeError:
                raise Unwatchable from None

    def _watch_class(self, kind: type) -> None:
        """Watch a class's bases, and the attributes of each."""
        if id(kind) in self._watched_classes or _is_immutable(kind):
            return
        self._watched_classes.add(id(kind))
        self._watch_pointers(kind, type, kind.__mro__)
        self._watch_identity(kind.__mro__)
        self.dict_of(kind)
        for base in kind.__mro__:
            self._watch_class(base)


def class_attribute(kind: type, name: str) -> Any:
    """Find what a class or one of its bases defines under `name`, without binding it."""
    return next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), _ABSENT)


def _is_immutable(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE_FLAG)
