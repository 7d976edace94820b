"""What `torch.export` assumed of the dynamic sizes while it traced.

It records most as guards. But it takes every dynamic size to be at least 2, so a question such as `length > 1` gets
its answer with no guard. The model's own such questions are recorded here, and tried at size 1.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from tensorglass.frontends.pytorch.sources import is_users

# For each of PyTorch's expressions that held while tracing, words on where it was asked.
Assumed = dict[Any, str]


@contextmanager
def recording_questions() -> Iterator[Assumed]:
    asked: Assumed = {}
    original: Any = torch.SymBool.__bool__
    tracer = threading.get_ident()

    def answer(question: Any) -> bool:
        holds, frame = bool(original(question)), sys._getframe(1)
        if threading.get_ident() == tracer and is_users(frame.f_code.co_filename):
            expr = question.node.expr if holds else sympy.Not(question.node.expr)
            asked.setdefault(expr, f", which {frame.f_code.co_filename}:{frame.f_lineno} asks about")
        return holds

    torch.SymBool.__bool__ = answer  # type: ignore[method-assign]
    try:
        yield asked
    finally:
        torch.SymBool.__bool__ = original  # type: ignore[method-assign]


def shape_environment(fakes: Sequence[Any]) -> Any:
    sizes = (size for fake in fakes for size in (fake.shape if isinstance(fake, Tensor) else [fake]))
    return next((size.node.shape_env for size in sizes if isinstance(size, torch.SymInt)), None)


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
    """Export reports a minimum of 2 for `Dim.AUTO` and `Dim.DYNAMIC` too, so a 2 counts only where it was stated."""
    stated = [dim for dim in pytree.tree_leaves(dynamic_shapes) if dim is not None and not isinstance(dim, int)]
    lows = {getattr(getattr(dim, "root", dim), "min", None) for dim in stated}
    most = 2 if 2 in lows and None not in lows else 1
    ranges = program.range_constraints.items()
    return {size: int(span.lower) for size, span in ranges if size.is_Symbol and 0 <= span.lower <= most}


def questions_that_matter(
    asked: Assumed, fakes: Sequence[Any], examples: Sequence[Any], agree: Callable[[list[Any]], bool]
) -> Assumed:
    """Drop each question whose answer changes at size 1, if the model and its graph `agree` there all the same."""
    environment = shape_environment(fakes)
    kept = {environment.replace(expr): place for expr, place in asked.items()}
    hints = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    for symbol in sorted({symbol for expr in kept for symbol in expr.free_symbols} & hints.keys(), key=str):
        sizes = {**hints, symbol: sympy.Integer(1)}
        changed = [expr for expr in kept if _fails(expr, sizes)]
        guarded = any(_fails(expr, sizes) for expr in guards_of(environment))
        if changed and not guarded and agree([_cut(x, fake, sizes) for x, fake in zip(examples, fakes, strict=True)]):
            kept = {expr: place for expr, place in kept.items() if expr not in changed}
    return kept


def _fails(expr: Any, sizes: Mapping[Any, Any]) -> bool:
    try:
        return expr.xreplace(sizes) is sympy.false
    except ArithmeticError:
        return True


def _cut(x: Any, fake: Any, sizes: Mapping[Any, Any]) -> Any:
    def value(size: Any) -> int:
        return int(size.node.expr.xreplace(sizes) if isinstance(size, torch.SymInt) else size)

    if not isinstance(x, Tensor):
        return value(fake) if isinstance(fake, torch.SymInt) else x
    x = x[tuple(slice(value(size)) for size in fake.shape)].contiguous()
    # An example of zeros would let different formulas agree.
    return x + torch.rand(x.shape, dtype=x.dtype, generator=torch.Generator()) / 8 if x.is_floating_point() else x
