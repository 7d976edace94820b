"""Sorts a tree of Dynamo's guards into those that watched words of memory settle, and those that must still run.

Each node of the tree reads a value from its parent's through an *accessor*, and has *leaf* guards on that value. A
value is *fixed* if the watched words prove that it is still the same object. A leaf is *settled* if they also prove
that it gives the same answer. An accessor or a leaf of any kind that is not listed here stays with Dynamo.
"""

import ast
import functools
import operator
import re
import sys
import types
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn

from tensorglass.runtime.pytorch.guards.aliases import Locals
from tensorglass.system.object_words import ObjectWords, Unwatchable, class_attribute, is_constant
from tensorglass.weights.tensor_words import TensorWords

# One of Dynamo's `GuardManager`s.
Node = Any

_IDENTITY_LEAVES = ("ID_MATCH", "NONE_MATCH", "NOT_NONE", "TRUE_MATCH", "FALSE_MATCH")
_DICT_LEAVES = ("DICT_CONTAINS", "DICT_LENGTH", "DICT_VERSION")
_INDEX_ACCESSORS = ("TupleGetItemGuardAccessor", "GetItemGuardAccessor")
_ATTRIBUTE_ACCESSORS = {
    "CodeGuardAccessor": "__code__",
    "ClosureGuardAccessor": "__closure__",
    "FuncDefaultsGuardAccessor": "__defaults__",
    "FuncKwDefaultsGuardAccessor": "__kwdefaults__",
    "TypeMROGuardAccessor": "__mro__",
}
# `nn.Module.__getattr__` looks in these.
_MODULE_MEMBERS = ("_parameters", "_buffers", "_modules")

_ACCESSOR = re.compile(r"(\w+)(?:\((.*)\))?", re.DOTALL)
_LOCAL = re.compile(r"FrameLocalsGuardAccessor\(key='(\w+)'")
_NO_HASATTR = re.compile(r"not hasattr\(.*?, '(\w+)'\)\s*(?:#|$)")


def module_nodes(root: Node) -> dict[Node, Callable[[Locals], Any]]:
    """Find the nodes of the modules among a frame's locals, each with a function that gets its value from those.

    A module may also be an item of a tuple, as `self` is in a decorator that takes `*args`.
    """
    getters: dict[Node, Callable[[Locals], Any]] = {}
    for description, node in _described_children(root):
        if not (local := _LOCAL.match(description)):
            continue
        getters[node] = operator.methodcaller("get", local[1])
        if node.get_type_of_guarded_value() is tuple:
            for item_description, item in _described_children(node):
                accessor, index = _parse_accessor(item_description)
                if accessor == "TupleGetItemGuardAccessor":
                    getters[item] = functools.partial(_item_of_local, local[1], index)
    return {node: get for node, get in getters.items() if issubclass(node.get_type_of_guarded_value(), nn.Module)}


def _item_of_local(name: str, index: int, frame_locals: Locals) -> Any:
    items = frame_locals.get(name)
    return items[index] if type(items) is tuple and 0 <= index < len(items) else None


def _described_children(node: Node) -> list[tuple[str, Node]]:
    """List a node's children, each with the description of its accessor."""
    return list(zip((accessor.repr() for accessor in node.get_accessors()), node.get_child_managers(), strict=True))


class GuardAnalysis:
    """Walks a tree of guards along with the values that it guards, and has `objects` watch those values."""

    def __init__(self, objects: ObjectWords, tensors: TensorWords) -> None:
        self._objects = objects
        self._tensors = tensors
        # The topmost nodes under which every value is fixed and every leaf settled.
        self.settled: set[Node] = set()
        # Dynamo's expression for each fixed value.
        self.fixed_sources: set[str] = set()
        # Another thread must not free a value while its words are being read.
        self._values: list[Any] = []

    def visit_root(self, root: Node, modules: Mapping[Node, nn.Module], frame_globals: dict[str, Any]) -> None:
        """Visit the frame's globals, and the nodes in `modules` with their values. The caller vouches for those."""
        values: dict[Node, Any] = dict(modules)
        for description, node in _described_children(root):
            if description == "GlobalsGuardAccessor":
                values[node] = frame_globals
        self.settled |= {node for node, value in values.items() if self._visit(node, value)}

    def _visit(self, node: Node, value: Any) -> bool:
        """Visit a node whose value is fixed, and tell whether it is settled with all that is below it."""
        self._values.append(value)
        self.fixed_sources.add(node.get_source())
        if _is_script(value):
            return False
        children = dict(self._children(node, value))
        settled = {child for child, is_settled in children.items() if is_settled}
        # Such a node checks its dict's length by itself.
        has_own_check = hasattr(node, "get_key_value_managers") and not self._watches_order(value)
        if len(settled) == len(children) and not has_own_check and self._are_leaves_settled(node, value):
            return True
        self.settled |= settled
        return False

    def _children(self, node: Node, value: Any) -> Iterator[tuple[Node, bool]]:
        """Visit each child whose value is fixed. Yields every child, with whether it is settled."""
        if hasattr(node, "get_key_value_managers"):
            items = list(dict.items(value)) if self._watches_order(value) else None
            for index, pair in node.get_key_value_managers().items():
                for side, child in enumerate(pair):
                    if child is not None:
                        yield child, items is not None and self._visit(child, items[index][side])
            for child in _accessor_children(node):
                yield child, False
            return
        for description, child in _described_children(node):
            try:
                child_value = self._access(value, *_parse_accessor(description))
            except Unwatchable:
                yield child, False
            else:
                yield child, self._visit(child, child_value)

    def _watches_order(self, mapping: Any) -> bool:
        """Watch a dict's items, if that covers their order. An `OrderedDict` keeps its order apart."""
        kind = self._objects.type_of(mapping)
        is_covered = issubclass(kind, dict) and not issubclass(kind, OrderedDict)
        if is_covered:
            self._objects.watch_items(mapping)
        return is_covered

    def _access(self, value: Any, accessor: str, argument: Any) -> Any:
        """Give what an accessor reads from a fixed value, and fix that too. Raises `Unwatchable`."""
        objects = self._objects
        if accessor == "DictGetItemGuardAccessor" and argument is not None:
            return objects.item(value, argument)
        if accessor in ("GetGenericDictGuardAccessor", "TypeDictGuardAccessor"):
            if (attributes := objects.dict_of(value)) is not None:
                return attributes
        elif accessor == "GetAttrGuardAccessor":
            return objects.attribute(value, argument)
        elif accessor in _ATTRIBUTE_ACCESSORS and issubclass(type(value), type | types.FunctionType):
            return objects.attribute(value, _ATTRIBUTE_ACCESSORS[accessor])
        elif accessor == "TypeGuardAccessor":
            return objects.type_of(value)
        elif accessor in _INDEX_ACCESSORS and type(value) is tuple and type(argument) is int:
            return value[argument]
        raise Unwatchable

    def _are_leaves_settled(self, node: Node, value: Any) -> bool:
        try:
            return all(self._is_settled(leaf, value) for leaf in node.get_leaf_guards())
        except Unwatchable:
            return False

    def _is_settled(self, leaf: Any, value: Any) -> bool:
        objects = self._objects
        kind = type(leaf).__name__
        if kind in _IDENTITY_LEAVES:
            return True
        if kind == "TYPE_MATCH":
            objects.type_of(value)
            return True
        if kind == "EQUALS_MATCH":
            return is_constant(value) or type(value) in (torch.dtype, torch.device)
        if kind == "LENGTH_CHECK" and type(value) is tuple:
            return True
        if kind in _DICT_LEAVES or (kind == "LENGTH_CHECK" and type(value) in (dict, OrderedDict)):
            objects.watch_items(value)
            return True
        if kind == "TENSOR_MATCH":
            objects.type_of(value)
            return self._tensors.watch_metadata(value, objects.words)
        if kind == "DIMENSION_DYNAMIC_MARKING_GUARD":  # `mark_dynamic` and its relatives set attributes.
            objects.type_of(value)
            return not any(name.startswith("_dynamo") and "indices" in name for name in objects.dict_of(value) or ())
        if kind == "NO_HASATTR":
            match = _NO_HASATTR.match(leaf.verbose_code_parts()[0])
            return match is not None and self._lacks_attribute(value, match[1])
        return False

    def _lacks_attribute(self, value: Any, name: str) -> bool:
        objects = self._objects
        if not objects.lacks_attribute(value, name):
            return False
        if class_attribute(type(value), "__getattr__") is nn.Module.__getattr__:
            for member in _MODULE_MEMBERS:
                objects.watch_items(objects.attribute(value, member))
            return True
        return not hasattr(type(value), "__getattr__") and objects.lacks_attribute(value, "__getattr__")


def _accessor_children(node: Node) -> list[Node]:
    """List the children that a node for a dict's keys and values has besides those."""
    return list(torch._C._dynamo.guards.GuardManager.get_child_managers(node))


def _is_script(value: Any) -> bool:
    """Whether `value` is the main module or its globals, which a loop at a script's top level changes for each call."""
    main = sys.modules.get("__main__")
    return main is not None and (value is main or value is vars(main))


@functools.lru_cache(maxsize=1024)
def _parse_accessor(description: str) -> tuple[str, Any]:
    """Read an accessor's kind and its argument, such as a key, from its description. Dynamo offers them no other way.

    The argument is None unless it is an attribute's name, a string or an integer.
    """
    match = _ACCESSOR.fullmatch(description)
    if match is None:
        return "", None
    kind, text = match.groups()
    if kind == "GetAttrGuardAccessor":
        return kind, text
    is_literal = text is not None and re.fullmatch(r"-?\d+|'[^'\\]*'", text)
    return kind, ast.literal_eval(text) if is_literal else None
