"""Copies a model's modules and the Python objects around them, but none of its tensors."""

import types
import weakref
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from torch import nn

from tensorglass.frontends.pytorch.objects import (
    INSTANCE_DICT,
    LruCache,
    contents,
    empty_like,
    instance_dict,
    is_mutable,
    rebuilt,
    write,
)
from tensorglass.frontends.pytorch.reachability import ObjectGraph


class Replica:
    """A copy of the containers that belong to a model, in which references to each other are redirected.

    What its code also reaches through a global or a class stays shared, since that code would go on using the original.
    A closure's variables stay shared too, unless they lead to something that is copied.
    """

    def __init__(self, model: Any, graph: ObjectGraph) -> None:
        self._graph = graph
        # The copy of each container, by the original's id.
        self.copies: dict[int, Any] = {}
        held = graph.reachable([id(model)] if id(model) in graph.containers else [], enters=lambda _: True)
        empties = {key: empty_like(graph.containers[key]) for key in held if is_mutable(graph.containers[key])}

        roots = [*map(id, graph.namespaces), *(key for key, empty in empties.items() if empty is None)]
        shared = graph.reachable(roots, enters=lambda x: not (_is_module(x) and id(x) in held))
        modules = {key for key in held - shared if _is_module(graph.containers[key])}
        # The containers that are the model's own, whether or not the copy is used.
        self.originals = self._with_referrers(self._owned_by(model, modules, held - shared), held - shared)
        # Whether the model's code may reach one of its modules without going through the copy.
        self.has_aliases = any(child in modules for key in shared for child in graph.children(key))
        # Whether a table that is not redirected holds one of those containers, so that the copy is not found in it.
        lists = [key for key in shared if type(graph.containers[key]) in (list, set, tuple)]
        listed_layers = {child for key in lists for child in graph.children(key)} - {id(model)}
        self.is_looked_up = not self.originals.isdisjoint([*listed_layers, *self._fixed_references()])

        self._fill({key: empties[key] for key in self.originals if key in empties})

    def of(self, x: Any) -> Any:
        """Return the copy of `x`, or `x` itself if it is shared."""
        if id(x) in self.originals and id(x) not in self.copies:
            parts = {key: self.of(part) for key, part in self._graph.contents[id(x)].items()}
            self.copies[id(x)] = rebuilt(x, parts)
        return self.copies.get(id(x), x)

    def _fixed_references(self) -> Iterator[int]:
        """Yield the ids in the keys and the leaves that copying does not redirect."""
        for container, parts in self._graph.contents.items():
            for key, part in parts.items():
                is_redirected = container in self.originals and (type(key) is int or id(key) in self.originals)
                if not is_redirected and type(key) is not str:
                    yield from _identities(key)
                if id(part) not in self._graph.containers:
                    yield from _identities(part)

    def _owned_by(self, model: Any, modules: set[int], candidates: set[int]) -> set[int]:
        """Find the candidates that the model and its modules hold as data, and not through a function."""
        starts = modules | ({id(model)} & candidates if not _is_function(model) else set())
        return self._graph.reachable(starts, enters=lambda x: id(x) in candidates and not _is_function(x))

    def _with_referrers(self, owned: set[int], candidates: set[int]) -> set[int]:
        """Add to `owned` the candidates that lead to it, such as a closure over a module, and their attribute dicts."""
        referrers = defaultdict(list)
        for key in candidates:
            for child in self._graph.children(key):
                referrers[child].append(key)
        found = set(owned)
        pending = list(owned)
        while pending:
            added = set(referrers[pending.pop()]) - found
            found |= added
            pending += added
        return found

    def _fill(self, empties: dict[int, Any]) -> None:
        """Make `empties` the copies of the mutable containers, and give them their contents."""
        graph = self._graph
        self.copies |= empties
        attributes = {}
        for key, empty in empties.items():
            original = graph.contents[key].get(INSTANCE_DICT)
            if original is graph.containers[key]:  # A dict whose items are also its attributes.
                object.__setattr__(empty, "__dict__", empty)
            elif original is not None:
                self.copies[id(original)] = instance_dict(empty)
                attributes[key] = original
        # Attributes come first, since an object in a set or among a dict's keys may need them for its hash.
        for key, original in attributes.items():
            parts = graph.contents.get(id(original)) or contents(original)
            instance_dict(empties[key]).update({name: self.of(part) for name, part in parts.items()})
        unfilled = [key for key in empties if graph.contents[key]]
        for key in sorted(unfilled, key=lambda key: isinstance(empties[key], dict | set)):
            write(self.copies[key], {self._key(name): self.of(part) for name, part in graph.contents[key].items()})

    def _key(self, key: Any) -> Any:
        """Redirect a dict's key, which may be a container or the `id` of one."""
        return id(self.copies[key]) if type(key) is int and key in self.copies else self.of(key)


def _is_module(x: Any) -> bool:
    return issubclass(type(x), nn.Module)


def _is_function(x: Any) -> bool:
    return type(x) in (types.FunctionType, LruCache)


def _identities(x: Any) -> list[int]:
    """List the ids of the objects that a key or a leaf stands for: as itself, a weak reference, an `id` or a member."""
    cls = type(x)
    if cls is int:
        return [x]
    if cls is weakref.ref:
        return [id(x())]
    if cls is types.MappingProxyType:
        return [identity for item in x.items() for identity in _identities(item)]
    if cls in (tuple, frozenset, weakref.WeakSet):
        return [identity for member in x for identity in _identities(member)]
    return [id(x)]
