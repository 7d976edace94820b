"""Builds the copies that end an iteration of a loop, which give each variable its next value."""

from dataclasses import replace

from tensorglass.ir.control import Carried, LoopVariable, Next, Repeat
from tensorglass.ir.graph import Alias, Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.operators import ViewOp
from tensorglass.schedule.fusion import Fusion
from tensorglass.schedule.in_place import BufferAliases
from tensorglass.schedule.lowering import KernelWriter, Launch


def assign_variables(launches: list[Launch], aliases: BufferAliases) -> list[Launch]:
    """Insert before each `Repeat` a copy of every `Next` that was not computed in its variable's own buffer.

    They come after all the iteration's other launches, which may read the old values.
    """
    result = []
    for launch in launches:
        marker = launch.buffers[0]
        if isinstance(marker.op, Repeat):
            pending = [x for x in marker.inputs if isinstance(x.op, Next) and x not in aliases and 0 not in x.shape]
            result += [replace(_assignment(x), sources=x.sources, path=launch.path) for x in pending]
        result.append(launch)
    return result


def _assignment(value: Node) -> Launch:
    """Build the launch that copies a `Next` to its variable, or to some rows of it."""
    variable, head, _ = value.inputs
    assert isinstance(value.op, Next) and isinstance(variable.op, LoopVariable)
    row = value.op.row
    written = value.type
    place = None
    if row is not None:
        index = identity(value.shape)
        if not value.op.has_several_rows:
            index = (0, *index)
            written = replace(written, shape=(1, *value.shape))
        written = replace(written, shape=(row + written.shape[0], *written.shape[1:]))
        place = ViewOp((row + index[0], *index[1:]), value.shape)
    # A growing target's type tells the runtime how much room the variable needs.
    target = Node(Carried(written), (variable, head), written, value.sources) if variable.op.grows else variable
    destination = None if place is None else Alias(target, place)
    return KernelWriter(target, Fusion(stored={value}, matmuls={}), destination).pointwise(value)
