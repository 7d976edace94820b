"""Runs a model's Python, in a trace or eagerly, without harm to the model or to a thread that is calling it."""

import itertools
import types
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from tensorglass.frontends.pytorch.lru_caches import read_only_cache
from tensorglass.frontends.pytorch.objects import (
    INSTANCE_DICT,
    Field,
    LruCache,
    are_same,
    contents,
    is_container,
    is_empty,
    is_mutable,
    rebuilt,
    write,
)
from tensorglass.frontends.pytorch.reachability import ObjectGraph
from tensorglass.frontends.pytorch.replica import Replica
from tensorglass.frontends.pytorch.snapshots import ContainerSnapshot, objects_in, write_back

# The keys that lead to an object. The first is the number of a root: 0 for the model, and then the namespaces.
Path = tuple[Any, ...]
# The dicts in which a module keeps what the user knows as its attributes.
_MODULE_DICTS = ("_modules", "_parameters", "_buffers")
# A recurrent layer's list of its own parameters, which it rebuilds whenever they are swapped.
_DERIVED_ATTRIBUTES = ("_flat_weights", "_flat_weight_refs")
# An eager run gets its own copy of a buffer up to this size, in case it writes to one that the trace did not.
_MAX_COPIED_BYTES = 1 << 20


class ModelLeaf(NamedTuple):
    """An object that is no container, or a small array's bytes, and whether only the model can reach it."""

    value: Any
    is_private: bool


class Sandbox:
    """A model whose runs leave nothing behind.

    `model` is a replica, unless `in_place` is set or a replica would behave differently. What can't be replicated, such
    as a global, is put back after each run that left a tensor there.
    """

    def __init__(self, model: Any, *, in_place: bool = False) -> None:
        graph = self._graph = ObjectGraph(model)
        replica = Replica(model, graph)
        in_place = in_place or replica.is_looked_up
        # The model lies in a cell, so that even one that is immutable, such as a partial, can be replaced.
        self._cell = types.CellType(model if in_place else replica.of(model))
        # Whether the model's code may reach the original, and so may not work on the replica.
        self.has_aliases = replica.has_aliases and not in_place
        # Whether a run has left a traced value in the original.
        self.reached_original = False

        self._copies = {} if in_place else replica.copies
        self._originals = {id(copy): graph.containers.get(key) for key, copy in self._copies.items()}
        self._private = {id(self._cell), *(replica.originals if in_place else self._originals)}
        self._roots = [self._cell, *graph.namespaces]
        self._containers = [self._cell, *(self._to_replica(x) for x in graph.containers.values() if is_mutable(x))]
        self._undo = ExitStack()  # Takes back what the open run has substituted or assigned.

    @property
    def model(self) -> Any:
        return self._cell.cell_contents

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Open a run in which the model is traced. Its inference tensors, which export refuses, become ordinary."""
        replaced = [x for key, x in self._graph.containers.items() if key in self._copies and is_mutable(x)]
        originals = ContainerSnapshot(replaced)
        try:
            with self._undoing(_is_fake), self._substituting(_as_ordinary_tensor):
                yield
        finally:
            if harmed := originals.holding_new(_is_fake):
                self.reached_original = True
                write_back(harmed)

    @contextmanager
    def running(self, written: Sequence[Tensor]) -> Iterator[Callable[[Tensor], Tensor]]:
        """Open a run in eager mode, which may write to the tensors in `written`.

        Yields the function from each of the model's tensors to the one that the run uses in its place.
        """
        writable = {x.untyped_storage()._cdata for x in written if _is_dense(x)}
        storages: dict[int, Any] = {}

        def own_copy(x: Any) -> Any:
            if not _is_dense(x):
                return x
            storage = x.untyped_storage()
            is_small_buffer = not isinstance(x, nn.Parameter) and storage.nbytes() <= _MAX_COPIED_BYTES
            if storage._cdata not in writable and not is_small_buffer:
                return x
            if storage._cdata not in storages:
                storages[storage._cdata] = storage.clone()
            return _tensor_over(storages[storage._cdata], x)

        with self._undoing(_is_tensor), self._substituting(own_copy):
            yield own_copy

    def leaves(self) -> dict[Path, ModelLeaf]:
        """Map a path to each leaf that the model can reach now. A container is entered by its shortest path only."""
        found = {}
        seen = set(self._copies)  # Another thread may be changing the originals.
        for number, root in enumerate(self._roots):
            pending: deque[tuple[Path, Any, bool]] = deque([((number,), root, number == 0)])
            while pending:
                path, x, is_private = pending.popleft()
                if not is_container(x):
                    found[path] = ModelLeaf(x.tobytes() if _is_small_array(x) else x, is_private)
                elif id(x) not in seen:
                    if is_mutable(x):
                        seen.add(id(x))
                        is_private = id(x) in self._private or (is_private and id(x) not in self._graph.containers)
                    for key, part in contents(x).items():
                        if not is_empty(part) and not _is_derived(key):
                            pending.append(((*path, key), part, is_private))
        return found

    def assign(self, path: Path, value: Any) -> None:
        """Put `value` at `path`, until the run ends."""
        number, *keys = path
        self._assign(self._roots[number], keys, value)

    def read(self, path: Path) -> Any:
        """Return the object at `path`. Raises `KeyError` if there is none."""
        number, *keys = path
        x = self._roots[number]
        for key in keys:
            x = (contents(x) if is_container(x) else {})[key]
        return x

    def holds(self, path: Path) -> bool:
        """Whether there is a container at `path`."""
        try:
            return is_container(self.read(path))
        except KeyError:
            return False

    def was_container(self, path: Path) -> bool:
        """Whether the object at `path` is a container that the model had before any run."""
        return id(self._to_original(self.read(path))) in self._graph.containers

    def name(self, path: Path) -> str:
        """Spell a path as the user would, such as `layers.0.cache[1]`."""
        number, *keys = path
        x = self._roots[number]
        name = ""
        holds_attributes = False
        for key in keys:
            if type(x) is types.CellType:
                name = self._graph.cell_names.get(id(self._to_original(x)), name)
            elif key == INSTANCE_DICT or (holds_attributes and key in _MODULE_DICTS):
                pass
            elif type(key) is Field or holds_attributes:
                name += f".{getattr(key, 'name', key)}"
            else:
                name += f"[{key!r}]"
            holds_attributes = key == INSTANCE_DICT or (holds_attributes and key in _MODULE_DICTS)
            x = contents(x).get(key) if is_container(x) else None
        return name.strip(".")

    def _assign(self, container: Any, keys: Sequence[Any], value: Any) -> Any:
        """Put `value` at the end of `keys`, and return `container`, or its successor if it is immutable."""
        key, *rest = keys
        old = contents(container)
        new = old | {key: self._assign(old[key], rest, value) if rest else value}
        if are_same(old, new):
            return container
        if not is_mutable(container):
            return rebuilt(container, new)
        self._undo.callback(write, container, old)
        write(container, new)
        return container

    def _private_arrays(self) -> list[Any]:
        """List the model's small NumPy arrays, which even a trace writes to in place."""
        private = (x for x in self._containers if id(x) in self._private and not is_empty(x))
        return [part for x in private for part in contents(x).values() if _is_small_array(part)]

    def _to_replica(self, x: Any) -> Any:
        return self._copies.get(id(x), x)

    def _to_original(self, x: Any) -> Any:
        return self._originals.get(id(x), x)

    @contextmanager
    def _undoing(self, is_harmful: Callable[[Any], bool]) -> Iterator[None]:
        """On exit, put back the model's own containers, and the shared ones if one of them got a harmful value."""
        private = ContainerSnapshot(x for x in self._containers if id(x) in self._private)
        shared = ContainerSnapshot(x for x in self._containers if id(x) not in self._private)
        try:
            yield
        finally:
            undone = private.changed()
            harmed = shared.holding_new(is_harmful)
            if harmed:
                # A cache's key or length may lie beside it. A list is more likely a log, perhaps another thread's.
                undone += harmed + [(x, before) for x, before in shared.changed() if type(x) is not list]
            write_back(undone)

    @contextmanager
    def _substituting(self, replace_tensor: Callable[[Any], Any]) -> Iterator[None]:
        """Pass each tensor through `replace_tensor`, and make each LRU cache read-only, until the block ends."""
        replacements: dict[int, tuple[Any, Any]] = {}  # The old object too, so that its id is not reused.
        borrowed = set(self._graph.containers)
        arrays = {id(x): x.copy() for x in self._private_arrays()}

        def replace(x: Any) -> Any:
            if id(x) not in replacements:
                replacements[id(x)] = (x, make_replacement(x))
            return replacements[id(x)][1]

        def make_replacement(x: Any) -> Any:
            if type(x) is LruCache:
                return read_only_cache(x, self._to_original, borrow, self._to_original(x))
            if _is_tensor(x):
                return replace_tensor(x)
            if id(x) in arrays:
                return arrays[id(x)]
            if not is_container(x) or is_mutable(x):
                return x
            old = contents(x)
            new = {key: replace(part) for key, part in old.items()}
            return x if are_same(old, new) else rebuilt(x, new)

        def borrow(cached: Any) -> Any:
            """Take an entry of an LRU cache, which may be a container that the run goes on to fill."""
            if id(cached) not in self._graph.containers:
                snapshot = ContainerSnapshot(
                    x for x in objects_in(cached, borrowed) if is_container(x) and is_mutable(x)
                )
                self._undo.callback(lambda: write_back(snapshot.holding_new(_is_tensor)))
            return self._to_replica(cached)

        def put_back(container: Any, old: dict[Any, Any], new: dict[Any, Any]) -> None:
            now = contents(container)
            write(container, now | {key: old[key] for key in old if key in now and now[key] is new[key]})

        with self._undo:
            for container in itertools.filterfalse(is_empty, self._containers):
                old = contents(container)
                new = {key: part if is_empty(part) else replace(part) for key, part in old.items()}
                if not are_same(old, new):
                    self._undo.callback(put_back, container, old, new)
                    write(container, new)
            yield


def _is_tensor(x: Any) -> bool:
    return issubclass(type(x), Tensor)


def _is_small_array(x: Any) -> bool:
    return type(x) is np.ndarray and x.flags.writeable and x.nbytes <= _MAX_COPIED_BYTES


def _is_derived(key: Any) -> bool:
    return type(key) is str and key in _DERIVED_ATTRIBUTES


def _is_fake(x: Any) -> bool:
    """Whether `x` means something only within a trace."""
    if _is_tensor(x):
        return bool(torch._subclasses.fake_tensor.is_fake(x))
    return type(x) in (torch.SymInt, torch.SymFloat, torch.SymBool)


def _is_dense(x: Any) -> bool:
    """Whether `x` is a plain tensor or parameter, which its storage and its strides describe in full."""
    is_plain = type(x) in (Tensor, nn.Parameter) and x.layout is torch.strided
    return is_plain and not (x.is_nested or x.is_quantized or x.is_meta or x.is_conj() or x.is_neg())


def _as_ordinary_tensor(x: Any) -> Any:
    """Return an ordinary tensor over the memory of an inference tensor. Any other tensor is returned as it is."""
    return _tensor_over(x.untyped_storage(), x) if _is_dense(x) and x.is_inference() else x


def _tensor_over(storage: Any, like: Tensor) -> Tensor:
    """Make an ordinary tensor or parameter over `storage`, with the layout and the attributes of `like`."""
    with torch.inference_mode(False), torch.no_grad():
        x = torch.empty(0, dtype=like.dtype, device=like.device)
        x.set_(storage, like.storage_offset(), like.shape, like.stride())
        if isinstance(like, nn.Parameter):
            x = nn.Parameter(x, like.requires_grad)
    vars(x).update(vars(like))
    return x
