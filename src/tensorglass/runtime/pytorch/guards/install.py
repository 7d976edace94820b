"""Puts a `GuardShortcut` in front of the guards of the frame that Dynamo is compiling, and of no other frame.

Dynamo builds a frame's guards after the backend has returned. So the backend adds a guard of its own, which checks
nothing. Building that guard hands it Dynamo's builder, through which it has the finished tree wrapped.
"""

import weakref
from functools import partial
from typing import Any

import torch
from torch._dynamo.guards import GuardManagerWrapper
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext

from tensorglass.runtime.pytorch.guards.aliases import Aliases
from tensorglass.runtime.pytorch.guards.analysis import Node
from tensorglass.runtime.pytorch.guards.shortcut import GuardShortcut
from tensorglass.system.object_words import can_watch_objects
from tensorglass.system.watched_words import WordsMatch
from tensorglass.weights.tensor_words import TensorWords, tensor_words

# The analysis relies on what each of Dynamo's guards reads, which only a look at a new release can tell.
FIRST_UNKNOWN_RELEASE = (2, 14)
# Dynamo runs fewer guards than this in less time than a call of the shortcut takes.
MIN_GUARDS = 200

# Dynamo discards a graph when an object that it guards on is freed, which the garbage collector may do in the middle
# of a shortcut. The root that called the shortcut is still running then, so none is ever freed. They hold nothing else.
_roots: list[Node] = []


def shorten_guards(words_match: WordsMatch) -> None:
    """Give the frame that is being compiled a shortcut through its guards, if this Python and PyTorch allow one."""
    context = TracingContext.try_get()
    is_known = can_watch_objects() and _knows_this_release()
    # Dynamo can't save a guard that is a Python function.
    if context is None or not is_known or torch._dynamo.config.caching_precompile:
        return
    guards = context.guards_context.dynamo_guards
    if len(guards) >= MIN_GUARDS and (tensors := tensor_words()):
        guards.add(GlobalStateSource().make_guard(partial(_wrap_when_built, tensors=tensors, words_match=words_match)))


def _knows_this_release() -> bool:
    """Whether the analysis knows this PyTorch. A prerelease counts as the release that it leads to."""
    major, minor, *_ = torch.__version__.split(".")
    return (int(major), int(minor)) < FIRST_UNKNOWN_RELEASE


def _wrap_when_built(builder: Any, guard: Any, tensors: TensorWords, words_match: WordsMatch) -> None:
    """Have this frame's `CheckFunctionManager` wrap its tree of guards, once it has finished that."""
    manager = builder.check_fn_manager

    def compile_check_fn(builder: Any, guards: list[Any], *args: Any, **kwargs: Any) -> None:
        del manager.compile_check_fn
        aliases = Aliases(builder, guards)
        manager.compile_check_fn(builder, guards, *args, **kwargs)
        tree = manager.guard_manager
        shortcut = GuardShortcut(tree.root, builder.runtime_global_scope, aliases, tensors, words_match)
        manager.guard_manager = _EnteredAt(shortcut, tree)

    manager.compile_check_fn = compile_check_fn


class _EnteredAt(GuardManagerWrapper):
    """Stands for Dynamo's `tree` in all but its `root`, which each call runs and whose only guard is `shortcut`.

    So the logs, the reasons for recompiling and `skip_guard_eval_unsafe` work on Dynamo's own guards.
    """

    def __init__(self, shortcut: GuardShortcut, tree: GuardManagerWrapper) -> None:
        root = torch._C._dynamo.guards.RootGuardManager()
        root.add_lambda_guard(weakref.proxy(shortcut), ["Tensorglass's shortcut through the guards"], None)
        _roots.append(root)
        object.__setattr__(self, "root", root)
        object.__setattr__(self, "_shortcut", shortcut)
        object.__setattr__(self, "_tree", tree)

    def __getattribute__(self, name: str) -> Any:
        if name in ("root", "_tree"):
            return object.__getattribute__(self, name)
        return getattr(self._tree, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._tree, name, value)

    def __str__(self) -> str:
        return str(self._tree)
