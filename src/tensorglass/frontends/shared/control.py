"""Builds branches and loops, whose results may differ in shape from one side or one iteration to the next."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tensorglass.frontends.shared.builder import SizedBuilder, Unsupported
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import replaced
from tensorglass.ir.control import (
    Carried,
    Final,
    LoopHead,
    LoopVariable,
    Next,
    ReadSize,
    Repeat,
    is_late,
    late_symbols_in,
)
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import Shape, identity
from tensorglass.ir.operators import Choice
from tensorglass.ir.sizes import Size, maximum, minimum
from tensorglass.ir.types import DType, TensorType


def choose(g: SizedBuilder, condition: Node, then: Node, otherwise: Node) -> Node:
    """Build the `Choice` between two tensors of one rank. An extent in which they differ becomes a late size."""
    if (then.rank, then.dtype) != (otherwise.rank, otherwise.dtype):
        raise Unsupported(f"its branches give {then.type} and {otherwise.type}")

    def extent(x: Size, y: Size) -> Size:
        if x == y:
            return x
        bound = None if is_late(x) or is_late(y) else maximum(x, y)  # The other side's late sizes are never read.
        return g.read_size(g.add(Choice(), condition, g.scalar(x, DType.I64), g.scalar(y, DType.I64)), bound)

    shape = tuple(map(extent, then.shape, otherwise.shape))
    return g.add(Choice(), condition, _respelled(g, then, shape), _respelled(g, otherwise, shape))


def _respelled(g: SizedBuilder, x: Node, shape: Shape) -> Node:
    """View `x` with another spelling of its shape."""
    return g.full(shape, 0, x.dtype) if 0 in x.shape else g.view(x, shape, identity(shape))


@dataclass(frozen=True)
class BodyResults:
    """What a loop's body computes: whether the loop goes on, the next `values`, and its part of each other result.

    The `rows` have one shape in all iterations. Each of the `pieces` may vary along one axis. With a
    `replaced_row`, each of `values` is only that position of its carried tensor's first axis, and the rest is kept.
    """

    goes_on: Node | None
    values: Sequence[Node]
    rows: Sequence[Node] = ()
    pieces: Sequence[Node] = ()
    replaced_row: Size | None = None


class Joined(NamedTuple):
    """All iterations' pieces: concatenated along `axis` with these `lengths`, or stacked if they never vary."""

    whole: Node
    axis: int
    lengths: Node | None


@dataclass(frozen=True)
class LoopResults:
    """The carried values when a loop has ended, its rows stacked along a new first axis, and its joined pieces."""

    values: list[Node]
    stacks: list[Node]
    joined: list[Joined]


# Builds one iteration, given its number and the carried values.
Body = Callable[[Size, list[Node]], BodyResults]


def build_loop(
    g: SizedBuilder, body: Body, initial: Sequence[Node], starts: Node | None, limit: Size | None
) -> LoopResults:
    """Build a loop that carries tensors from each iteration to the next, beginning with `initial`.

    It runs if the bool `starts` is true, for at most `limit` iterations. Where either is None it stops nothing, and
    neither does a body's `goes_on` of None. The body is built again each time that a carried shape turns out to change.
    """
    g.require_control("it is a loop")
    varying: set[tuple[int, int]] = set()  # The number of a carried value, and one of its axes.
    while True:
        checkpoint = g.checkpoint()
        loop = _Loop(g, starts, limit)
        g.loops.append((loop.head, loop.number))
        try:
            values = [loop.carry(x, [a for a in range(x.rank) if (n, a) in varying]) for n, x in enumerate(initial)]
            iteration = body(loop.number, [x.current for x in values])
        finally:
            g.loops.pop()
        if iteration.replaced_row is not None:
            return loop.finish(values, iteration)
        changed = _changed_axes([x.current for x in values], iteration.values)
        if changed <= varying:
            return loop.finish(values, iteration)
        varying |= changed
        g.undo_effects(checkpoint)


def _changed_axes(before: Sequence[Node], after: Sequence[Node]) -> set[tuple[int, int]]:
    changed = set()
    for n, (old, new) in enumerate(zip(before, after, strict=True)):
        if (old.rank, old.dtype) != (new.rank, new.dtype):
            raise Unsupported(f"an iteration turns a {old.type} into a {new.type}")
        changed |= {(n, axis) for axis in range(old.rank) if old.shape[axis] != new.shape[axis]}
    return changed


@dataclass(frozen=True)
class _CarriedValue:
    """A tensor that passes from each iteration to the next. `extents` has a variable for each axis that varies."""

    variable: Node
    current: Node
    extents: dict[int, Node]


class _Loop:
    """The nodes of one loop, while it is being built."""

    def __init__(self, g: SizedBuilder, starts: Node | None, limit: Size | None) -> None:
        self.g = g
        self.limit = limit
        self.always_starts = starts is None
        self.outer_heads = [head for head, _ in g.loops[-1:]]
        self.outer_symbols = {node.op.symbol for node in g.nodes if isinstance(node.op, ReadSize)}
        self.nexts: list[Node] = []
        zero = g.full((), 0, DType.I64)
        self.counter = self._variable(zero)
        self.is_running = self._variable(self._should_run(zero, starts))
        self.head = g.add(LoopHead(), self.is_running)
        self.count = self._carried(self.counter)
        # An early iteration is guessed, so that a slice at it is not taken for an empty one.
        self.number = g.late_symbol(self.count, None if limit is None else limit - 1, guess=2).expr

    def carry(self, initial: Node, varying_axes: Sequence[int]) -> _CarriedValue:
        g = self.g
        variable = self._variable(initial, grows=bool(varying_axes))
        extents = {axis: self._variable(g.scalar(initial.shape[axis], DType.I64)) for axis in varying_axes}
        shape = self._shape(initial.shape, extents, self._carried)
        return _CarriedValue(variable, g.add(Carried(TensorType(shape, initial.dtype)), variable, self.head), extents)

    def finish(self, values: Sequence[_CarriedValue], iteration: BodyResults) -> LoopResults:
        """Give each variable its next value, and end the body.

        A piece that varies is appended to a variable of its own, and its lengths are stacked.
        """
        g = self.g
        assignments = list(zip(values, iteration.values, strict=True))
        rows = list(iteration.rows)
        appended = []
        axes = [self._varying_axis(piece) for piece in iteration.pieces]
        for piece, axis in zip(iteration.pieces, axes, strict=True):
            rows.append(piece if axis is None else g.scalar(piece.shape[axis], DType.I64))
            if axis is not None:
                appended.append(self._append(g.move_axis(piece, axis, 0)))
        results = self._close(assignments, appended, rows, iteration)
        wholes = iter(results.values[len(values) :])
        joined = []
        for stack, axis in zip(results.stacks[len(iteration.rows) :], axes, strict=True):
            if axis is None:
                joined.append(Joined(stack, 0, None))
            else:
                joined.append(Joined(g.move_axis(next(wholes), 0, axis), axis, stack))
        return LoopResults(results.values[: len(values)], results.stacks[: len(iteration.rows)], joined)

    def _append(self, piece: Node) -> _CarriedValue:
        """Make a variable that grows by the rows of each iteration's `piece`. The earlier rows are not copied."""
        g = self.g
        earlier = self.carry(g.full(replaced(piece.shape, 0, 0), 0, piece.dtype), [0])
        start = earlier.current.shape[0]
        self.nexts.append(g.add(Next(start, has_several_rows=True), earlier.variable, self.head, piece))
        self._assign(earlier.extents[0], g.scalar(start + piece.shape[0], DType.I64))
        return earlier

    def _close(
        self,
        assignments: Sequence[tuple[_CarriedValue, Node]],
        appended: Sequence[_CarriedValue],
        rows: Sequence[Node],
        iteration: BodyResults,
    ) -> LoopResults:
        """Add the nodes that end an iteration, and those that read the variables once the loop has ended.

        The results' values are those of `assignments`, and then those that were `appended` to.
        """
        g = self.g
        goes_on = iteration.goes_on
        for carried, value in assignments:
            self._assign(carried.variable, value, iteration.replaced_row)
            for axis, extent in carried.extents.items():
                self._assign(extent, g.scalar(value.shape[axis], DType.I64))
        runs_to_limit = self.always_starts and goes_on is None
        trips = self.limit if runs_to_limit else None
        stacks = [self._stack(row, trips) for row in rows]
        following = g.apply(pw.ADD, self.count, 1)
        self._assign(self.counter, following)
        self._assign(self.is_running, self._should_run(following, goes_on))
        conditions = [condition for condition, _ in g.path]
        end = g.add(Repeat(tuple(value for _, value in g.path)), self.head, *self.nexts, *conditions)

        def final(variable: Node, shape: Shape = ()) -> Node:
            return g.add(Final(TensorType(shape, variable.dtype)), variable, end)

        values = [*(x for x, _ in assignments), *appended]
        finals = [final(x.variable, self._shape(x.variable.shape, x.extents, final)) for x in values]
        if stacks and trips is None:
            trips = g.read_size(final(self.counter), self.limit)
        stacked = []
        for (variable, extents), row in zip(stacks, rows, strict=True):
            assert trips is not None
            stacked.append(final(variable, (trips, *self._shape(row.shape, extents, final))))
        return LoopResults(finals, stacked, [])

    def _may_vary(self, extent: Size) -> bool:
        return not self.outer_symbols.issuperset(late_symbols_in(extent))

    def _varying_axis(self, piece: Node) -> int | None:
        axes = [axis for axis, extent in enumerate(piece.shape) if self._may_vary(extent)]
        if len(axes) > 1:
            raise Unsupported("it collects tensors that may differ along several axes")
        return axes[0] if axes else None

    def _stack(self, row: Node, trips: Size | None) -> tuple[Node, dict[int, Node]]:
        """Make the variable that collects each iteration's `row`, and one for each extent that the body decides."""
        g = self.g
        extents = {}
        for axis, extent in enumerate(row.shape):
            if self._may_vary(extent):
                extents[axis] = self._variable(g.full((), 0, DType.I64))
                earlier = g.read_size(self._carried(extents[axis]))
                change = maximum(extent - earlier, earlier - extent) * minimum(self.number, 1)
                g.check(-change, "the rows that a loop stacks differ in shape")
                self._assign(extents[axis], g.scalar(extent, DType.I64))
        if trips is None or extents:
            variable = self._variable(g.full((0,), 0, row.dtype), grows=True)
        else:
            variable = self._variable(g.full((trips, *row.shape), 0, row.dtype))
        self._assign(variable, row, self.number)
        return variable, extents

    def _should_run(self, count: Node, condition: Node | None) -> Node:
        """Compute whether another iteration follows the first `count`."""
        g = self.g
        runs = g.full((), True, DType.BOOL) if condition is None else g.reshape(condition, ())
        if self.limit is None:
            return runs
        return g.apply(pw.AND, runs, g.apply(pw.LESS, count, g.scalar(self.limit, DType.I64)))

    def _shape(self, shape: Shape, extents: dict[int, Node], read: Callable[[Node], Node]) -> Shape:
        """Replace each extent of `shape` that has a variable with that variable's value."""
        return tuple(self.g.read_size(read(extents[a])) if a in extents else size for a, size in enumerate(shape))

    def _variable(self, initial: Node, grows: bool = False) -> Node:
        return self.g.add(LoopVariable(self.g.unique_name(), grows), initial, *self.outer_heads)

    def _carried(self, variable: Node) -> Node:
        return self.g.add(Carried(variable.type), variable, self.head)

    def _assign(self, variable: Node, value: Node, row: Size | None = None) -> None:
        self.nexts.append(self.g.add(Next(row), variable, self.head, value))
