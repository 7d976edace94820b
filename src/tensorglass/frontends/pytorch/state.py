"""Turns the tensors that a model carries from call to call, wherever it keeps them, into buffers that it writes to."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.graph_signature import is_traced, weights_in
from tensorglass.frontends.pytorch.in_place import written_placeholders
from tensorglass.frontends.pytorch.sandbox import ModelLeaf, Path, Sandbox
from tensorglass.frontends.pytorch.sources import tensors_in

# An error lists no more names than this, since each layer of a model may have the same one.
_MAX_LISTED = 3


@dataclass(frozen=True)
class Change:
    """A leaf of the model that a call replaced. `old` or `new` is None if there was nothing at its path."""

    path: Path
    old: Any
    new: Any
    is_private: bool


@dataclass(frozen=True, eq=False)
class StateSlot:
    """A place in the model that holds state. `initial` is a tensor or a pytree of them, and is a copy."""

    path: Path
    name: str
    initial: Any


def changes_between(before: Mapping[Path, ModelLeaf], after: Mapping[Path, ModelLeaf]) -> list[Change]:
    """List what a call changed. Outside the model's own objects only tensors and numbers count."""
    changes = []
    for path, leaf in {**before, **after}.items():
        old, new = (side[path].value if path in side else None for side in (before, after))
        if not _is_same(old, new) and (leaf.is_private or is_traced(new) or _is_number(new)):
            changes.append(Change(path, old, new, leaf.is_private))
    return changes


@contextmanager
def recording_changes(module: nn.Module, sandbox: Sandbox) -> Iterator[list[Change]]:
    """Yield a list that gets what a call of `module` changes in the sandbox's model."""
    changes: list[Change] = []
    before: dict[Path, ModelLeaf] = {}
    with (
        module.register_forward_pre_hook(lambda *_: before.update(sandbox.leaves()), prepend=True),
        module.register_forward_hook(lambda *_: changes.extend(changes_between(before, sandbox.leaves()))),
    ):
        yield changes


def find_state(
    sandbox: Sandbox, program: ExportedProgram, changes: Sequence[Change], known: Sequence[StateSlot]
) -> list[StateSlot]:
    """Find the state that a trace shows, other than the `known` slots and the buffers that it only writes in place.

    That is each tensor that was read and then replaced by one of the same type, and each plain one that was written to.
    """
    taken = {slot.path for slot in known}
    replaced = [change for change in changes if keeps_type(change) and change.path not in taken]
    needed = {change.path for change in replaced if is_read(program, sandbox.read(change.path))}
    # Along a delay line, a tensor is moved towards the place where it is read.
    while sources := _moved_into(needed | taken, changes, replaced) - needed:
        needed |= sources
    paths = [change.path for change in replaced if change.path in needed]
    constants = set(program.graph_signature.inputs_to_lifted_tensor_constants)
    weights = weights_in(program)
    written = [weights[node] for node in written_placeholders(program.graph) if node.name in constants]
    if written:
        leaves = sandbox.leaves().items()
        paths += [path for path, leaf in leaves if any(_is_same_view(leaf.value, x) for x in written)]
    return [state_slot(sandbox, path, sandbox.read(path)) for path in dict.fromkeys(paths) if path not in taken]


def state_slot(sandbox: Sandbox, path: Path, value: Any) -> StateSlot:
    """Describe the state at `path`, which starts as a copy of `value`."""
    with torch.inference_mode(False):
        initial = pytree.tree_map_only(Tensor, lambda x: x.detach().clone(), value)
    return StateSlot(path, sandbox.name(path), initial)


def keeps_type(change: Change) -> bool:
    """Whether a tensor was replaced by one with the same device, dtype and shape, at the example's sizes."""
    old, new = change.old, change.new
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    return (old.dtype, old.device, _example_shape(old)) == (new.dtype, new.device, _example_shape(new))


def is_read(program: ExportedProgram, tensor: Any) -> bool:
    """Whether the program uses this tensor of the model's."""
    return any(node.users and _is_same_view(tensor, x) for node, x in weights_in(program).items())


@contextmanager
def carrying(module: nn.Module, sandbox: Sandbox, slots: Sequence[StateSlot]) -> Iterator[dict[str, str]]:
    """Give `module` a buffer for each tensor of state, and yield the user's name for each of those buffers.

    A call starts with the buffers in their slots, and ends by copying to them what the slots hold then. Its result must
    already be a flat tuple.
    """
    keys: dict[Path, list[str]] = {slot.path: [] for slot in slots}
    names: dict[str, str] = {}

    def buffers_of(slot: StateSlot) -> list[Any]:
        return [module._buffers[key] for key in keys[slot.path]]

    def load(*_: Any) -> None:
        for slot in slots:
            sandbox.assign(slot.path, pytree.tree_unflatten(buffers_of(slot), pytree.tree_structure(slot.initial)))

    def store(module: nn.Module, args: Any, result: tuple[Any, ...]) -> tuple[Any, ...]:
        pairs = [pair for slot in slots for pair in zip(buffers_of(slot), _final_values(sandbox, slot), strict=True)]
        updates = [(buffer, value) for buffer, value in pairs if not _is_same_view(buffer, value)]
        overwritten = [buffer.untyped_storage() for buffer, _ in updates]

        def kept(x: Any) -> Any:
            """Copy a tensor that one of the writes would change."""
            is_dense = isinstance(x, Tensor) and x.layout is torch.strided
            return x.clone() if is_dense and any(x.untyped_storage() is storage for storage in overwritten) else x

        result = tuple(map(kept, result))
        for buffer, value in [(buffer, kept(value)) for buffer, value in updates]:
            buffer.copy_(value)
        return result

    with ExitStack() as undo:
        for slot in slots:
            sandbox.assign(slot.path, None)  # Or export would list the tensor that was there under the same name.
            for position, tensor in pytree.tree_leaves_with_path(slot.initial):
                key = f"tensorglass_state_{len(names)}"
                keys[slot.path].append(key)
                names[key] = slot.name + pytree.keystr(position)
                module._buffers[key] = tensor
                undo.callback(module._buffers.pop, key)
        if slots:
            undo.enter_context(module.register_forward_pre_hook(load, prepend=True))
            undo.enter_context(module.register_forward_hook(store))
        yield names


def _moved_into(paths: set[Path], changes: Sequence[Change], candidates: Sequence[Change]) -> set[Path]:
    """Find the paths of those `candidates` whose old value a call has moved to one of `paths`."""
    moved = {id(change.new) for change in changes if change.path in paths}
    return {change.path for change in candidates if id(change.old) in moved}


def _final_values(sandbox: Sandbox, slot: StateSlot) -> list[Any]:
    """List the tensors that a call has left in a slot. Raises `CaptureError` unless they are like the initial ones."""
    try:
        values = pytree.tree_leaves(sandbox.read(slot.path))
    except KeyError:
        values = []
    initial = tensors_in(slot.initial)
    if len(values) != len(initial) or not all(map(_has_type_of, values, initial)):
        raise unsupported_state([slot.name])
    return values


def unsupported_state(names: Iterable[str]) -> CaptureError:
    """Build the error for a model whose results depend on what earlier calls left under these names."""
    quoted = [f"'{name}'" for name in dict.fromkeys(names)]
    listed = ", ".join(quoted[:_MAX_LISTED]) + (" and more" if len(quoted) > _MAX_LISTED else "")
    return CaptureError(
        f"The model's result depends on what earlier calls left in {listed}, which an engine can't carry. "
        "An engine's state is tensors that keep their shape and dtype, and that exist before the first call or "
        "start as zeros.\nKeep it in such a tensor, pass it as an argument and return it, or use "
        "torch.compile(model, backend='tensorglass')."
    )


def _has_type_of(x: Any, like: Tensor) -> bool:
    """Whether `x` is a tensor like this one. Comparing a dynamic size makes a shape guard of it."""
    return isinstance(x, Tensor) and x.dtype is like.dtype and x.device == like.device and x.shape == like.shape


def _example_shape(x: Tensor) -> list[Any]:
    return [size.node.hint if isinstance(size, torch.SymInt) else size for size in x.shape]


def _is_number(x: Any) -> bool:
    return type(x) in (int, float)


def _is_same(old: Any, new: Any) -> bool:
    if type(old) is type(new) and type(old) in (int, float, str, bytes):
        return old is new or bool(old == new)
    return _is_same_view(old, new)


def _is_same_view(x: Any, y: Any) -> bool:
    """Whether two objects are one, or are tensors with the same elements of the same storage."""
    if x is y:
        return True
    if not all(issubclass(type(t), Tensor) and t.layout is torch.strided and not t.is_nested for t in (x, y)):
        return False
    if x.untyped_storage() is not y.untyped_storage():
        return False
    # As text, since comparing symbolic sizes adds guards.
    return len({f"{t.dtype} {t.shape} {t.stride()} {t.storage_offset()}" for t in (x, y)}) == 1
