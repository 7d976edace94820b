"""Runs a frame's guards with a shortcut: once they have held, only those that watched memory can't settle run again."""

import logging
import weakref
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from tensorglass.runtime.pytorch.guards.aliases import Aliases, AliasesSettled, Locals
from tensorglass.runtime.pytorch.guards.analysis import GuardAnalysis, Node, module_nodes
from tensorglass.system.locks import Lock
from tensorglass.system.object_words import ObjectWords
from tensorglass.system.watched_words import WatchedWords, WordList, WordsMatch
from tensorglass.weights.tensor_words import TensorWords

logger = logging.getLogger("tensorglass")

# The guards hold this many times before they are analyzed. Dynamo itself runs them several times while it compiles.
FIRST_WAIT = 10
# An analysis costs as much as the shortcut saves in about this many calls. One that served fewer doubles the wait.
BREAK_EVEN_CALLS = 50


@dataclass(frozen=True, kw_only=True)
class _Proof:
    """Shows that all the guards hold: `words` are unchanged, and the `rest`, which they don't settle, still pass."""

    words: WatchedWords
    rest: Node
    # A tensor's guard depends on these too.
    dispatch_keys: tuple[int, int]
    references: list[Any]

    def holds(self, frame_locals: Locals) -> bool:
        return (
            _thread_dispatch_keys() == self.dispatch_keys
            and self.rest.check(AliasesSettled(frame_locals))
            and self.words.are_unchanged()
        )


def _thread_dispatch_keys() -> tuple[int, int]:
    """Give the dispatch keys that this thread adds to every tensor's and takes from them, as in inference mode."""
    return torch._C._dispatch_tls_local_include_set().raw_repr(), torch._C._dispatch_tls_local_exclude_set().raw_repr()


class _History:
    """What is known of the calls that had the same modules among their locals."""

    def __init__(self, references: list[Any]) -> None:
        self.references = references
        self.proof: _Proof | None = None
        self.proven_calls = 0
        self.full_checks = 0
        self.wait = FIRST_WAIT

    def drop_proof(self, *_: Any) -> None:
        self.proof = None


class GuardShortcut:
    """A function of a frame's locals that gives the same answer as the tree of guards at `root`."""

    def __init__(
        self,
        root: Node,
        frame_globals: dict[str, Any],
        aliases: Aliases,
        tensors: TensorWords,
        words_match: WordsMatch,
    ) -> None:
        self._root = root
        # A check that fails reorders the tree, which must not happen while another thread analyzes it.
        self._using_tree = Lock()
        # A clone of the tree does not read the thread's dispatch keys, but uses those of the tree's latest check.
        self._latest_dispatch_keys: tuple[int, int] | None = None
        self._globals = frame_globals
        self._aliases = aliases
        self._tensors = tensors
        self._words_match = words_match
        self._module_getters = module_nodes(root)
        # All modules of a class share their graph, and so its guards.
        self._histories: dict[tuple[int, ...], _History] = {}

    def __call__(self, frame_locals: Locals) -> bool:
        key = tuple([id(get(frame_locals)) for get in self._module_getters.values()])
        history = self._histories.get(key)
        proof = history.proof if history else None
        if history and proof and proof.dispatch_keys == self._latest_dispatch_keys and proof.holds(frame_locals):
            history.proven_calls += 1
            return True
        # Only Dynamo's own tree ever refuses a call, since it learns from that which guards tell the graphs apart.
        with self._using_tree.held:
            self._latest_dispatch_keys = _thread_dispatch_keys()
            if not self._root.check(frame_locals):
                return False
            self._note_full_check(key, frame_locals)
        return True

    def _note_full_check(self, key: tuple[int, ...], frame_locals: Locals) -> None:
        """Count a call for which every guard ran and held, and make a new proof if it is time to."""
        modules = {node: get(frame_locals) for node, get in self._module_getters.items()}
        if not all(issubclass(type(module), nn.Module) for module in modules.values()):
            return
        histories = self._histories
        if key not in histories:
            histories[key] = _History([weakref.ref(x, lambda _: histories.pop(key, None)) for x in modules.values()])
        history = histories[key]
        if history.proven_calls >= BREAK_EVEN_CALLS:
            history.wait = FIRST_WAIT
        history.proven_calls = 0
        history.full_checks += 1
        if history.full_checks < history.wait:
            return
        history.full_checks = 0
        history.wait *= 2
        history.proof = None
        try:
            with torch._C.DisableTorchFunction():
                proof = self._prove(modules, history)
        except Exception:  # Dynamo would take an exception for a guard that failed, and compile again.
            logger.debug("Dynamo's guards could not be analyzed, so all of them run.", exc_info=True)
            return
        # Another thread may have changed something between the full check and the analysis.
        if self._root.check(frame_locals) and proof.holds(frame_locals):
            history.proof = proof

    def _prove(self, modules: Mapping[Node, Any], history: _History) -> _Proof:
        objects = ObjectWords(WordList(), history.drop_proof)
        analysis = GuardAnalysis(objects, self._tensors)
        analysis.visit_root(self._root, modules, self._globals)
        rest = self._root.clone_manager(lambda node: node not in analysis.settled)
        if other_aliases := self._aliases.guard_on_pairs_outside(analysis.fixed_sources):
            rest.add_epilogue_lambda_guard(other_aliases, [], None)
        words = WatchedWords(objects.words, self._words_match)
        return _Proof(words=words, rest=rest, dispatch_keys=_thread_dispatch_keys(), references=objects.references)
