"""What `torch.export` assumed of the dynamic sizes while it traced.

It records most as guards. But it takes every dynamic size to be at least 2, so a question such as `length > 1` gets
its answer with no guard. The model's own such questions are recorded here, and tried at size 1.
"""

import functools
import itertools
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.in_place import is_view_at
from tensorglass.frontends.pytorch.sources import is_users, users_line

# For each of PyTorch's expressions that held while tracing, words on where it was asked.
Assumed = dict[Any, str]
# Every combination of these is tried at size 1, and any further ones are refused there.
MAX_SYMBOLS_TRIED = 4


@contextmanager
def recording_questions() -> Iterator[Assumed]:
    asked: Assumed = {}
    original: Any = torch.SymBool.__bool__
    tracer = threading.get_ident()

    def answer(question: Any) -> bool:
        holds, frame = bool(original(question)), sys._getframe(1)
        frame = sys._getframe(2) if frame.f_code.co_name == "__bool__" else frame  # As for `if size:`.
        if threading.get_ident() == tracer and is_users(frame.f_code.co_filename):
            expr = question.node.expr if holds else sympy.Not(question.node.expr)
            asked.setdefault(expr, f", which {frame.f_code.co_filename}:{frame.f_lineno} asks about")
        return holds

    torch.SymBool.__bool__ = answer  # type: ignore[method-assign]
    try:
        yield asked
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]


def _dynamic_sizes(fakes: Sequence[Any]) -> list[Any]:
    sizes = (size for fake in fakes for size in (fake.shape if isinstance(fake, Tensor) else [fake]))
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def shape_environment(fakes: Sequence[Any]) -> Any:
    return next((size.node.shape_env for size in _dynamic_sizes(fakes)), None)


def guards_of(environment: Any) -> Assumed:
    return {environment.replace(guard.expr): "" for guard in environment.guards if not is_incidental(guard)}


def is_incidental(guard: Any) -> bool:
    """Whether a guard only says that PyTorch took none of its shortcuts for equal strides, or for sizes of 0 and 1."""
    place = guard.sloc.framework_loc
    in_pytorch = not is_users(getattr(place, "filename", str(place)))
    return (in_pytorch and isinstance(guard.expr, sympy.Ne)) or _rules_out_small_sizes(guard.expr)


def _rules_out_small_sizes(expr: Any) -> bool:
    if isinstance(expr, sympy.Or | sympy.And):
        return (any if isinstance(expr, sympy.Or) else all)(map(_rules_out_small_sizes, expr.args))
    if not expr.is_Relational or any(type(part).__name__.endswith("Mod") for part in sympy.preorder_traversal(expr)):
        return False
    expr = expr.reversed if expr.lhs.is_Integer else expr
    one_sided = all(term.is_Integer or not term.could_extract_minus_sign() for term in sympy.Add.make_args(expr.lhs))
    return one_sided and (expr.rel_op, expr.rhs) in (("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2))


def stated_minimums(program: ExportedProgram, dynamic_shapes: Any) -> dict[Any, int]:
    """By symbol, or by the name of a `Dim`. Export's own ranges don't tell a stated 2 from the 2 that it assumes."""
    named = {dim.__name__: dim.min for dim in pytree.tree_leaves(dynamic_shapes) if hasattr(dim, "__name__")}
    return {size: 1 for size, span in program.range_constraints.items() if span.lower == 1} | named


def small_size_conditions(asked: Assumed, fakes: Sequence[Any], agree: Callable[[Mapping[Any, Any]], bool]) -> Assumed:
    """The model's questions, with an exception for each set of sizes of 1 at which it and its graph `agree` anyway.

    A question about 0 is settled before it can be recorded, so that size is tried for every symbol.
    """
    environment, hints = shape_environment(fakes), _example_sizes(fakes)
    kept, guards = {environment.replace(expr): place for expr, place in asked.items()}, guards_of(environment)
    doubtful = {symbol for expr in kept for symbol in expr.free_symbols if _fails(expr, {**hints, symbol: sympy.S.One})}
    symbols, harmless = sorted(doubtful & hints.keys(), key=str)[:MAX_SYMBOLS_TRIED], []
    for ones in itertools.product((False, True), repeat=len(symbols)):
        sizes = {**hints, **dict.fromkeys(itertools.compress(symbols, ones), sympy.S.One)}
        if any(ones) and not any(_fails(expr, sizes) for expr in guards) and agree(sizes):
            exactly = [sympy.Eq(symbol, 1) if one else symbol > 1 for symbol, one in zip(symbols, ones, strict=True)]
            harmless.append((sizes, sympy.And(*exactly)))
    conditions = {
        sympy.Or(expr, *(case for sizes, case in harmless if _fails(expr, sizes))): place
        for expr, place in kept.items()
    }
    for symbol in sorted({s for size in _dynamic_sizes(fakes) for s in size.node.expr.free_symbols}, key=str):
        if environment.var_to_range[symbol].lower <= 2 and not agree({**hints, symbol: sympy.S.Zero}):
            conditions[sympy.Ne(symbol, 0, evaluate=False)] = ", and does something else at 0"
    return conditions


def copying_conditions(
    copies: Sequence[fx.Node], fakes: Sequence[Any], agree: Callable[[Mapping[Any, Any]], bool]
) -> Assumed:
    """Rules out the sizes of 1 at which one of `copies` is a view, if the model and its graph then don't `agree`."""
    hints, conditions = _example_sizes(fakes), {}
    agrees_with = functools.cache(lambda ones: agree(hints | dict.fromkeys(ones, sympy.S.One)))
    for copy in copies:
        sizes = _dynamic_sizes([copy.all_input_nodes[0].meta["val"]])
        symbols = sorted({symbol for size in sizes for symbol in size.node.expr.free_symbols}, key=str)
        place = ", since at 1 a write would pass through the copy at {}:{}".format(*users_line(copy.stack_trace or ""))
        for count in range(1, len(symbols) + 1) if hints.keys() >= {*symbols} else ():
            for ones in itertools.combinations(symbols, count):
                if is_view_at(copy, hints | dict.fromkeys(ones, sympy.S.One)) and not agrees_with(ones):
                    conditions[sympy.Or(*(sympy.Ne(symbol, 1) for symbol in ones))] = place
    return conditions


def _example_sizes(fakes: Sequence[Any]) -> dict[Any, Any]:
    environment = shape_environment(fakes)
    return dict(getattr(environment, "backed_var_to_val", None) or environment.var_to_val)


def _fails(expr: Any, sizes: Mapping[Any, Any]) -> bool:
    try:
        return expr.xreplace(sizes) is sympy.false
    except ArithmeticError:
        return True
