"""Dynamo's guard that pairs of expressions give the same object, in a form that a shortcut can cut down.

Dynamo makes one Python function of all such pairs, which is slow. Each clone of a tree of guards shares that function.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch._dynamo.guards import _get_closure_vars

Locals = dict[str, Any]


class AliasesSettled(Locals):
    """A frame's locals, for which the guard on all the pairs passes without looking."""


class Aliases:
    """The pairs of one frame."""

    def __init__(self, builder: Any, guards: Sequence[Any]) -> None:
        """Take the pairs from Dynamo's `GuardBuilder`, and add our guard on them to its tree."""
        descriptions = dict(builder.object_aliasing_guard_codes)
        self._scope = {"G": builder.scope["G"], **_get_closure_vars()}
        self._pairs: dict[str, tuple[str, str]] = {}
        for guard in guards:
            if guard.create_fn_name() != "DUPLICATE_INPUT":
                continue
            first, second = guard.create_fn.keywords["source_b"], guard.originating_source
            if (code := f"{first.name} is {second.name}") in descriptions:
                self._pairs[code] = (first.name, second.name)
                # The analysis sees only values that have a node.
                builder.get_guard_manager_from_source(first)
                builder.get_guard_manager_from_source(second)

        others = [pair for pair in builder.object_aliasing_guard_codes if pair[0] not in self._pairs]
        builder.object_aliasing_guard_codes = others
        if all_hold := self.guard_on_pairs_outside(set()):
            builder.guard_manager.root.add_epilogue_lambda_guard(
                lambda frame_locals: type(frame_locals) is AliasesSettled or all_hold(frame_locals),
                [descriptions[code] for code in self._pairs],
                None,
            )

    def guard_on_pairs_outside(self, fixed_sources: set[str]) -> Callable[[Locals], bool] | None:
        """Make the guard on those pairs of which an expression is not in `fixed_sources`, if there are any."""
        codes = [code for code, pair in self._pairs.items() if not fixed_sources.issuperset(pair)]
        return eval(f"lambda L: {' and '.join(codes)}", self._scope) if codes else None
