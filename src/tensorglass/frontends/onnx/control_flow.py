"""Imports `If`, `Loop` and `Scan`, whose attributes are graphs."""

from collections.abc import Callable, Sequence
from typing import Any

from tensorglass.errors import CaptureError, InvalidGraph
from tensorglass.frontends.onnx.lowering import OnnxLowering, axis_in
from tensorglass.frontends.onnx.model import OnnxGraph
from tensorglass.frontends.onnx.sequences import Appended, Pieces, TensorSequence, appended_item, chained
from tensorglass.frontends.onnx.size_arithmetic import larger
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.control import BodyResults, build_loop, choose
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Input
from tensorglass.ir.sizes import Size
from tensorglass.ir.types import DType
from tensorglass.program.abi import MAX_TAPE_VALUE

Value = Node | TensorSequence
# Translates a graph, given the values of its inputs, and returns those of its outputs.
Inline = Callable[[OnnxGraph, Sequence[Value]], list[Any]]
# What building a graph raises when a node's operands or attributes don't fit it.
INVALID_NODE_ERRORS = (InvalidGraph, ArithmeticError, AttributeError, LookupError, NameError, TypeError, ValueError)
# A loop over sequences is written out if it is this short, and may then do anything to them.
MAX_UNROLLED_ITERATIONS = 64


def import_if(
    g: OnnxLowering, inline: Inline, condition: Node, *, then_branch: OnnxGraph, else_branch: OnnxGraph
) -> list[Value]:
    """Translate an `If` to `Choice` nodes, if the data decides it and both branches give tensors of the same ranks.

    Otherwise only the branch that the example takes is inlined, with a guard that each call takes it too.
    """
    branches = {True: then_branch, False: else_branch}
    if not g.depends_on_input(condition) and (not g.depends_on_late_size(condition) or _is_constant(g, condition)):
        return inline(branches[g.decide(condition)], [])
    predicate = g.reshape(condition, ())
    checkpoint = g.checkpoint()
    then, otherwise = (_try_branch(g, inline, branches[side], predicate, side) for side in (True, False))
    if then and otherwise and all(_can_choose(g, *pair) for pair in zip(then, otherwise, strict=True)):
        return [choose(g, predicate, *pair) for pair in zip(then, otherwise, strict=True)]
    g.undo_effects(checkpoint)
    if not g.has_control or _is_flag(g, condition):
        return inline(branches[g.decide(condition)], [])
    if g.loops and then and otherwise and g.depends_on_input(condition) and g.depends_on_late_size(condition):
        raise Unsupported("each iteration's data picks a side, and the sides differ in rank or give sequences")
    return inline(branches[g.assume(predicate, likely=then is not None)], [])


def _is_constant(g: OnnxLowering, x: Node) -> bool:
    return not g.depends_on_input(x) and None not in g.constant_elements(x)


def _try_branch(g: OnnxLowering, inline: Inline, branch: OnnxGraph, predicate: Node, side: bool) -> list[Any] | None:
    """Translate one side of an `If`. Returns None if it is not valid, which it need only be when it is taken."""
    outer_path = g.path
    g.path += ((predicate, side),)
    try:
        return inline(branch, [])
    except INVALID_NODE_ERRORS as error:
        if isinstance(error, CaptureError):
            raise
        return None
    finally:
        g.path = outer_path
        g.forget_values()


def _can_choose(g: OnnxLowering, x: object, y: object) -> bool:
    if not (isinstance(x, Node) and isinstance(y, Node)):
        return False
    return x.type == y.type or (g.has_control and (x.rank, x.dtype) == (y.rank, y.dtype))


def _is_flag(g: OnnxLowering, condition: Node) -> bool:
    """Tell whether only inputs of one integer or bool decide `condition`, so that few values of them will be seen."""
    inputs = [x for x in Graph(g.nodes, [], []).needed_by([condition]) if isinstance(x.op, Input)]
    are_flags = all(x.type.count == 1 and not x.dtype.is_float for x in inputs)
    return bool(inputs) and are_flags and not g.depends_on_late_size(condition)


def import_loop(
    g: OnnxLowering,
    inline: Inline,
    trip_count: Node | None = None,
    condition: Node | None = None,
    *initial: Value,
    body: OnnxGraph,
) -> list[Value]:
    """Translate a `Loop`. As in ONNX Runtime, the body's condition counts even if there is no first one."""
    limit = None if trip_count is None else larger(g, g.sizes(trip_count)[0], 0)
    if isinstance(limit, int) and limit >= MAX_TAPE_VALUE:  # Exporters write this for a `while`.
        limit = None
    starts = _unless_true(g, condition)
    changed = [n for n in range(len(initial)) if not _passes_through(body, n + 2, n + 1)]
    tensors = {n: x for n in changed if isinstance(x := initial[n], Node)}
    sequences = {n: x for n in changed if not isinstance(x := initial[n], Node)}
    if sequences and starts is None and isinstance(limit, int) and 0 < limit <= MAX_UNROLLED_ITERATIONS:
        checkpoint = g.checkpoint()
        if unrolled := _unroll(g, inline, body, limit, initial):
            return unrolled
        g.undo_effects(checkpoint)

    def iterate(number: Size, carried: list[Node]) -> BodyResults:
        given = (
            dict(enumerate(initial)) | dict(zip(tensors, carried, strict=True)) | dict.fromkeys(sequences, Appended())
        )
        goes_on, *results = inline(body, [g.scalar(number, DType.I64), g.full((), True, DType.BOOL), *given.values()])
        return BodyResults(
            goes_on=_unless_true(g, goes_on),
            values=[results[n] for n in tensors],
            rows=results[len(initial) :],
            pieces=[appended_item(results[n]) for n in sequences],
        )

    loop = build_loop(g, iterate, list(tensors.values()), starts, limit)
    finals: dict[int, Value] = dict(enumerate(initial))
    finals.update(zip(tensors, loop.values, strict=True))
    for (n, earlier), (whole, axis, lengths) in zip(sequences.items(), loop.joined, strict=True):
        finals[n] = chained(g, earlier, Pieces(whole, axis, lengths or 1, keeps_axis=lengths is not None))
    return [*finals.values(), *loop.stacks]


def _unless_true(g: OnnxLowering, condition: Node | None) -> Node | None:
    return None if condition is None or g.constant_value(condition) else condition


def _passes_through(body: OnnxGraph, input_number: int, output_number: int) -> bool:
    """Tell whether one of a graph's outputs is one of its inputs, or an `Identity` of that."""
    name = body.inputs[input_number]
    copies = [x.outputs[0] for x in body.operations if x.title == "Identity" and x.inputs == (name,)]
    return body.outputs[output_number] in (name, *copies)


def _unroll(
    g: OnnxLowering, inline: Inline, body: OnnxGraph, count: int, initial: Sequence[Value]
) -> list[Value] | None:
    """Write out `count` iterations of a `Loop`. Returns None if its condition may end it sooner."""
    values = list(initial)
    rows = []
    for number in range(count):
        goes_on, *results = inline(body, [g.scalar(number, DType.I64), g.full((), True, DType.BOOL), *values])
        if _unless_true(g, goes_on):
            return None
        values = results[: len(values)]
        rows.append([g.reshape(x, (1, *x.shape)) for x in results[len(values) :]])
    return [*values, *(g.concat(column, 0) for column in zip(*rows, strict=True))]


def import_scan(
    g: OnnxLowering,
    inline: Inline,
    *inputs: Node,
    body: OnnxGraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> list[Value]:
    """Translate a `Scan`: a loop over one axis of each of the last inputs, which carries the others."""
    if not 0 < num_scan_inputs <= len(inputs):
        raise ValueError(f"it scans {num_scan_inputs} of its {len(inputs)} inputs")
    states = inputs[:-num_scan_inputs]

    def setting(values: Sequence[int], n: int) -> int:
        return values[n] if values else 0

    def in_direction(x: Node, is_reversed: int) -> Node:
        return g.slice(x, 0, x.shape[0] - 1, x.shape[0], -1) if is_reversed else x

    scanned = []
    for n, x in enumerate(inputs[len(states) :]):
        by_step = g.move_axis(x, axis_in(setting(scan_input_axes, n), x.rank), 0)
        scanned.append(in_direction(by_step, setting(scan_input_directions, n)))
        g.require_equal(by_step.shape[0], scanned[0].shape[0])

    def iterate(number: Size, carried: list[Node]) -> BodyResults:
        slices = [g.reshape(g.slice(x, 0, number, 1), x.shape[1:]) for x in scanned]
        results = inline(body, [*carried, *slices])
        return BodyResults(None, results[: len(states)], results[len(states) :])

    loop = build_loop(g, iterate, states, None, scanned[0].shape[0])
    stacks = [in_direction(x, setting(scan_output_directions, n)) for n, x in enumerate(loop.stacks)]
    return [
        *loop.values,
        *(g.move_axis(x, 0, axis_in(setting(scan_output_axes, n), x.rank)) for n, x in enumerate(stacks)),
    ]


CONTROL_FLOW: dict[str, Callable[..., list[Value]]] = {"If": import_if, "Loop": import_loop, "Scan": import_scan}
