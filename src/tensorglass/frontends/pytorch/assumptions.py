"""Finds the shape guards under which a graph from `torch.export` computes the same as the model.

Export records most of them itself. But it takes every dynamic size to be at least 2, so a test such as `length > 1`
gets its answer with no guard. The model's own such tests are recorded here, and the model is tried at sizes 0 and 1.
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
from tensorglass.frontends.pytorch.sources import is_user_file, users_line

# SymPy expressions that held while tracing, each with a clause for the error message that says where it arose.
Guards = dict[Any, str]
# Says whether the model and its graph give the same results when the symbols have the given values.
AgreesAt = Callable[[Mapping[Any, Any]], bool]
# Every combination of this many symbols is tried at size 1, and any further ones are refused there.
MAX_SYMBOLS_TRIED = 4
# The comparisons with a constant that every size of 2 or more satisfies.
_NOT_SMALL = (("!=", 0), ("!=", 1), (">", 0), (">", 1), (">=", 1), (">=", 2))


@contextmanager
def recording_size_tests() -> Iterator[Guards]:
    """Yield a dict that records each branch on a symbolic size that the user's code takes on this thread."""
    tests: Guards = {}
    original: Any = torch.SymBool.__bool__
    tracing_thread = threading.get_ident()

    def recording_bool(test: Any) -> bool:
        holds = bool(original(test))
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__bool__":  # As for `if size:`, which comes through `SymInt.__bool__`.
            frame = sys._getframe(2)
        if threading.get_ident() == tracing_thread and is_user_file(frame.f_code.co_filename):
            expr = test.node.expr if holds else sympy.Not(test.node.expr)
            tests.setdefault(expr, f", which {frame.f_code.co_filename}:{frame.f_lineno} asks about")
        return holds

    torch.SymBool.__bool__ = recording_bool  # type: ignore[method-assign]
    try:
        yield tests
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]


def shape_environment(fakes: Sequence[Any]) -> Any:
    """Return the `ShapeEnv` of these traced values, or None if all their sizes are static."""
    return next((size.node.shape_env for size in _dynamic_sizes(fakes)), None)


def guards_of(environment: Any) -> Guards:
    """Collect the guards that PyTorch recorded in a `ShapeEnv`, other than the incidental ones."""
    return {environment.replace(guard.expr): "" for guard in environment.guards if not is_incidental(guard)}


def is_incidental(guard: Any) -> bool:
    """Whether a guard only says that PyTorch took none of its shortcuts for equal strides, or for sizes of 0 and 1."""
    location = guard.sloc.framework_loc
    in_pytorch = not is_user_file(getattr(location, "filename", str(location)))
    return (in_pytorch and isinstance(guard.expr, sympy.Ne)) or _only_excludes_small_sizes(guard.expr)


def _only_excludes_small_sizes(expr: Any) -> bool:
    """Whether `expr` says no more than that some size is not 0 or 1."""
    if isinstance(expr, sympy.Or):
        return any(map(_only_excludes_small_sizes, expr.args))
    if isinstance(expr, sympy.And):
        return all(map(_only_excludes_small_sizes, expr.args))
    if not expr.is_Relational or any(type(part).__name__.endswith("Mod") for part in sympy.preorder_traversal(expr)):
        return False
    if expr.lhs.is_Integer:
        expr = expr.reversed
    terms = sympy.Add.make_args(expr.lhs)
    subtracts_a_size = any(not term.is_Integer and term.could_extract_minus_sign() for term in terms)
    return not subtracts_a_size and (expr.rel_op, expr.rhs) in _NOT_SMALL


def stated_minimums(program: ExportedProgram, dynamic_shapes: Any) -> dict[Any, int]:
    """Collect the lower bounds that the user gave the dynamic sizes, by symbol or by the name of a `Dim`.

    Export's own ranges don't tell a stated 2 from the 2 that it assumes.
    """
    by_name = {dim.__name__: dim.min for dim in pytree.tree_leaves(dynamic_shapes) if hasattr(dim, "__name__")}
    by_symbol = {size: 1 for size, bounds in program.range_constraints.items() if bounds.lower == 1}
    return by_symbol | by_name


def small_size_guards(size_tests: Guards, fakes: Sequence[Any], agrees_at: AgreesAt) -> Guards:
    """Build the guards that reject sizes of 0 and 1 where the model would take another path than the traced one.

    Each of the model's `size_tests` becomes a guard, relaxed for the sizes of 1 at which the graph agrees anyway.
    PyTorch answers a test against 0 before it can be recorded, so that size is tried for every symbol.
    """
    environment = shape_environment(fakes)
    hints = _example_sizes(fakes)
    tests = {environment.replace(expr): origin for expr, origin in size_tests.items()}
    exceptions = _agreeing_unit_sizes(tests, guards_of(environment), hints, agrees_at)
    guards = {}
    for expr, origin in tests.items():
        allowed = [predicate for sizes, predicate in exceptions if _fails(expr, sizes)]
        guards[sympy.Or(expr, *allowed)] = origin
    for symbol in _symbols_in(fakes):
        if environment.var_to_range[symbol].lower <= 2 and not agrees_at({**hints, symbol: sympy.S.Zero}):
            guards[sympy.Ne(symbol, 0, evaluate=False)] = ", and does something else at 0"
    return guards


def _agreeing_unit_sizes(
    tests: Guards, export_guards: Guards, hints: dict[Any, Any], agrees_at: AgreesAt
) -> list[tuple[dict[Any, Any], Any]]:
    """Set to 1 each subset of the symbols for which that breaks one of `tests`, and list the subsets that still agree.

    Each comes as the sizes that were tried, and a predicate that holds when exactly those symbols are 1.
    """
    breaking = {symbol for expr in tests for symbol in expr.free_symbols if _fails(expr, _with_ones(hints, [symbol]))}
    symbols = sorted(breaking & hints.keys(), key=str)[:MAX_SYMBOLS_TRIED]
    agreeing = []
    for is_one in itertools.product((False, True), repeat=len(symbols)):
        ones = list(itertools.compress(symbols, is_one))
        sizes = _with_ones(hints, ones)
        if not ones or any(_fails(expr, sizes) for expr in export_guards):
            continue
        if agrees_at(sizes):
            terms = [sympy.Eq(symbol, 1) if symbol in ones else symbol > 1 for symbol in symbols]
            agreeing.append((sizes, sympy.And(*terms)))
    return agreeing


def copy_guards(copies: Sequence[fx.Node], fakes: Sequence[Any], agrees_at: AgreesAt) -> Guards:
    """Build the guards that reject sizes of 1 at which one of `copies` would be a view, and so change the results.

    `copies` are calls such as `contiguous` that copied while tracing, from `copies_that_writes_rely_on`.
    """
    hints = _example_sizes(fakes)
    agrees_with_ones = functools.cache(lambda ones: agrees_at(_with_ones(hints, ones)))
    guards = {}
    for copy in copies:
        symbols = _symbols_in([copy.all_input_nodes[0].meta["val"]])
        if not hints.keys() >= set(symbols):  # A size depends on the data.
            continue
        file, line = users_line(copy.stack_trace or "")
        origin = f", since at 1 a write would pass through the copy at {file}:{line}"
        for count in range(1, len(symbols) + 1):
            for ones in itertools.combinations(symbols, count):
                if is_view_at(copy, _with_ones(hints, ones)) and not agrees_with_ones(ones):
                    guards[sympy.Or(*(sympy.Ne(symbol, 1) for symbol in ones))] = origin
    return guards


def _dynamic_sizes(fakes: Sequence[Any]) -> list[Any]:
    """List the `SymInt`s among these traced values and in their shapes."""
    sizes: list[Any] = []
    for fake in fakes:
        sizes.extend(fake.shape if isinstance(fake, Tensor) else [fake])
    return [size for size in sizes if isinstance(size, torch.SymInt)]


def _symbols_in(fakes: Sequence[Any]) -> list[Any]:
    """List the SymPy symbols that the sizes of these traced values depend on, sorted by name."""
    return sorted({symbol for size in _dynamic_sizes(fakes) for symbol in size.node.expr.free_symbols}, key=str)


def _example_sizes(fakes: Sequence[Any]) -> dict[Any, Any]:
    """Map each symbol to its value in the example."""
    environment = shape_environment(fakes)
    return dict(getattr(environment, "backed_var_to_val", None) or environment.var_to_val)


def _with_ones(sizes: dict[Any, Any], symbols: Sequence[Any]) -> dict[Any, Any]:
    """Copy `sizes`, with each of `symbols` set to 1."""
    return sizes | dict.fromkeys(symbols, sympy.S.One)


def _fails(expr: Any, sizes: Mapping[Any, Any]) -> bool:
    """Whether `expr` is false at these sizes, or divides by zero there."""
    try:
        return expr.xreplace(sizes) is sympy.false
    except ArithmeticError:
        return True
