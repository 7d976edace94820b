"""Finds out whether a graph forgets something that the model remembers, by making several calls of each in a row."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.probe import EagerProbe, all_close, tensors_of_call
from tensorglass.frontends.pytorch.sandbox import ModelLeaf, Path, Sandbox
from tensorglass.frontends.pytorch.state import Change, StateSlot, changes_between, state_slot

# The second call shows whether the first left anything that matters, and further ones catch a short cycle.
_MAX_CALLS = 4
# The last call is made as if this many had gone before, which is past the end of any warm-up.
_CALLS_SKIPPED = 100_003


@dataclass(frozen=True)
class Stream:
    """What the model did in eager mode on consecutive calls."""

    # The tensors of each call's result.
    results: list[list[Tensor]]
    # The paths of all that those calls changed.
    changed: list[Path]
    # The state that did not exist before the first call, with zeros for its initial value.
    late_state: list[StateSlot]


def run_stream(probe: EagerProbe) -> Stream:
    """Call the model until a call changes nothing or fails, as it may on the example's values."""
    sandbox = probe.sandbox
    results = []
    changed: list[Path] = []
    late_state: dict[Path, StateSlot] = {}
    with probe.running():
        first = before = sandbox.leaves()
        # The tensors that calls have made, with their values, since a later call may write to them in place.
        made: dict[Path, tuple[Tensor, Tensor]] = {}
        for result in _calls(sandbox.model, probe.examples, _MAX_CALLS):
            results.append(result)
            after = sandbox.leaves()
            changes = changes_between(before, after)
            paths = [change.path for change in changes]
            paths += [path for path, (x, value) in made.items() if not all_close([x], [value])]
            changed += paths
            late_state |= _late_state(sandbox, first, [path for path in paths if path in made])
            if not paths and not probe.slots:
                break
            tensors = {path: after[path].value for path in changed if path in after}
            made = {path: (x, x.clone()) for path, x in tensors.items() if _is_dense(x)}
            before = after
            if len(results) == _MAX_CALLS - 1:
                _advance_counters(sandbox, changes)
    # A place inside an object that a call made can't be given a value before the first call.
    return Stream(results, changed, [slot for path, slot in late_state.items() if sandbox.holds(path[:-1])])


def agreeing_calls(probe: EagerProbe, stream: Stream) -> int:
    """Count the leading calls of the model's `stream` for which the graph gives the same results."""
    count = 0
    with probe.running() as graph:
        for actual, expected in zip(_calls(graph, probe.examples, len(stream.results)), stream.results, strict=False):
            if not all_close(expected, actual):
                break
            count += 1
    return count


def _advance_counters(sandbox: Sandbox, changes: Sequence[Change]) -> None:
    """Move each of the model's own integers on, as if the last call's change to it had been repeated many times."""
    for change in changes:
        if change.is_private and type(change.old) is type(change.new) is int:
            sandbox.assign(change.path, change.new + (change.new - change.old) * _CALLS_SKIPPED)


def _calls(function: Callable[..., Any], examples: tuple[Any, Any], count: int) -> Iterator[list[Tensor]]:
    """Yield the tensors that each call gives, on inputs that differ from call to call, until one fails."""
    for number in range(count):
        varied = [_vary(x, number) for x in pytree.tree_leaves(examples)]
        try:
            result = tensors_of_call(function, pytree.tree_unflatten(varied, pytree.tree_structure(examples)))
        except Exception:
            return
        yield result


def _vary(x: Any, number: int) -> Any:
    """Make the input for the call of this number: floats get noise, and the elements of other tensors are rotated."""
    if not _is_dense(x):
        return x
    if x.is_floating_point():
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(number), device="cpu")
        return x + noise.to(x)
    return x.roll(number)


def _late_state(sandbox: Sandbox, first: Mapping[Path, ModelLeaf], paths: Sequence[Path]) -> dict[Path, StateSlot]:
    """Describe the places that were empty or zero at `first` and now hold the tensors at `paths`, as state of zeros."""
    occupied = {path[:n] for path, leaf in first.items() for n in range(len(path) + (not _is_blank(leaf.value)))}
    slots = {}
    for path in paths:
        # The model may have put a tuple of tensors where there was nothing.
        for place in (path[:n] for n in range(2, len(path) + 1) if path[:n] not in occupied):
            with contextlib.suppress(KeyError):
                value = sandbox.read(place)
                if all(map(_is_dense, pytree.tree_leaves(value))) and not sandbox.was_container(place):
                    slots[place] = state_slot(sandbox, place, pytree.tree_map(torch.zeros_like, value))
                    break
    return slots


def _is_blank(x: Any) -> bool:
    """Whether `x` may stand for state that has yet to get its shape: None, or a zero that broadcasts."""
    if _is_dense(x):
        return x.numel() == 1 and not x.is_meta and not x.any()
    return x is None or (type(x) in (int, float) and x == 0)


def _is_dense(x: Any) -> bool:
    return issubclass(type(x), Tensor) and x.layout is torch.strided and not x.is_nested
