"""Finds the objects that a model's call can reach: through its attributes, and through the names in its code."""

import functools
import site
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from tensorglass.frontends.pytorch.objects import Namespace, contents, is_container, is_library, is_ours

# The methods that a call runs though no code names them.
_IMPLICIT_METHODS = ("forward", "__call__", "__getattr__", "__getitem__", "__setitem__", "__enter__", "__exit__")
_INSTALLED_FOLDERS = (*site.getsitepackages(), site.getusersitepackages())


class ObjectGraph:
    """The containers that can be reached from a model, each with its contents as they were when the graph was made.

    Code is followed by name, as in a conservative call graph. A function reaches the globals that it names, and a class
    or a Python module gives those of its attributes that any reached function names.
    """

    def __init__(self, model: Any) -> None:
        # Both are by id, since a container need not be hashable.
        self.containers: dict[int, Any] = {}
        self.contents: dict[int, dict[Any, Any]] = {}
        # The name of the variable that each closure cell holds.
        self.cell_names: dict[int, str] = {}
        self._attribute_names = set(_IMPLICIT_METHODS)
        self._namespaces: dict[tuple[int, bool], Namespace] = {}
        self._classes: set[type] = set()

        pending = [model]
        while pending:
            self._walk(pending)
            pending = self._newly_named()
        self._children = {
            key: [id(child) for child in parts.values() if id(child) in self.containers] if parts else []
            for key, parts in self.contents.items()
        }

    @property
    def namespaces(self) -> list[Namespace]:
        return list(self._namespaces.values())

    def children(self, container: int) -> list[int]:
        """List the containers that one refers to directly."""
        return self._children[container]

    def reachable(self, starts: Iterable[int], enters: Callable[[Any], bool]) -> set[int]:
        """Find `starts` and the containers that they lead to, through those that `enters` accepts."""
        found = set(starts)
        pending = list(found)
        while pending:
            for child in self.children(pending.pop()):
                if child not in found and enters(self.containers[child]):
                    found.add(child)
                    pending.append(child)
        return found

    def _walk(self, pending: list[Any]) -> None:
        while pending:
            x = pending.pop()
            if id(x) in self.containers:
                continue
            if issubclass(type(x), type):
                self._add_class(x)
            elif issubclass(type(x), types.ModuleType):
                self._add_python_module(x)
            elif is_container(x):
                self.containers[id(x)] = x
                self.contents[id(x)] = contents(x)
                pending += self.contents[id(x)].values()
                self._add_class(type(x))
                if type(x) is types.FunctionType:
                    self._add_function(x)

    def _newly_named(self) -> list[Any]:
        """Read the namespaces with all the names that are known by now, and list the values that this adds."""
        added = []
        for namespace in self._namespaces.values():
            known = self.contents.get(id(namespace), {})
            if len(known) < len(namespace.names & namespace.variables.keys()) or not known:
                self.containers[id(namespace)] = namespace
                self.contents[id(namespace)] = contents(namespace)
                added += [value for key, value in self.contents[id(namespace)].items() if key not in known]
        return added

    def _add_class(self, cls: type) -> None:
        if cls not in self._classes:
            self._classes.add(cls)
            for base in cls.__mro__:
                if _is_users(base.__module__):
                    self._namespaces.setdefault((id(base), True), Namespace(base, self._attribute_names))

    def _add_python_module(self, module: types.ModuleType) -> None:
        variables = vars(module)
        if _is_users(variables.get("__name__")):
            self._namespaces.setdefault((id(variables), True), Namespace(variables, self._attribute_names))

    def _add_function(self, function: types.FunctionType) -> None:
        self.cell_names.update(zip(map(id, function.__closure__ or ()), function.__code__.co_freevars, strict=True))
        variables = function.__globals__
        if not _is_users(variables.get("__name__")):
            return
        names, strings = _names_in(function.__code__)
        self._namespaces.setdefault((id(variables), False), Namespace(variables, set())).names.update(names)
        self._attribute_names.update(names, strings)
        # What an installed package imports inside its functions is optional parts, such as a whole HTTP client.
        if not function.__code__.co_filename.startswith(_INSTALLED_FOLDERS):
            for module in _imported_by_name(names, variables.get("__package__")):
                self._add_python_module(module)


def _is_users(module_name: Any) -> bool:
    return not is_library(module_name) and not is_ours(module_name)


@functools.lru_cache(maxsize=4096)
def _names_in(code: types.CodeType) -> tuple[frozenset[str], frozenset[str]]:
    """Collect the globals and attributes that code names, and the strings that it may give to `getattr`."""
    names = set(code.co_names)
    strings = {x for x in code.co_consts if isinstance(x, str) and x.isidentifier()}
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            inner_names, inner_strings = _names_in(constant)
            names |= inner_names
            strings |= inner_strings
    return frozenset(names), frozenset(strings)


def _imported_by_name(names: Iterable[str], package: Any) -> Iterator[types.ModuleType]:
    """Yield the loaded modules that an `import` inside a function with these names may mean."""
    for name in names:
        for candidate in (name, f"{package}.{name}"):
            if isinstance(module := sys.modules.get(candidate), types.ModuleType):
                yield module
