"""In-place buffer assignment: lets a launch write its result over a value that no later launch reads."""

from collections import Counter

from tensorglass.ir.control import Carried, Control, LoopVariable, Marker, Next, Repeat, VariableRead
from tensorglass.ir.graph import Graph, Node
from tensorglass.ir.operators import Adopt, Input, Leaf, Scatter
from tensorglass.schedule.kernels import LoopKernel, MatMulKernel, PackRowsKernel
from tensorglass.schedule.lowering import Launch
from tensorglass.schedule.operands import position
from tensorglass.schedule.terms import Load, Reduction

# For each value that is computed in place, the node that owns the buffer which it reuses.
BufferAliases = dict[Node, Node]


def compute_in_place(graph: Graph, launches: list[Launch]) -> tuple[list[Launch], BufferAliases]:
    """Choose the results that reuse a dead value's buffer. Return the launches that are still needed, and the aliases.

    An update reuses its target's buffer, as it did before tracing, and any other value reuses an operand's.
    A copy whose source and destination end up in one buffer is dropped.
    """
    last_read = _last_reads(launches)
    results = set(graph.results())
    targets = _update_targets(graph, launches, results) | _variable_targets(graph)
    writer_counts = Counter(launch.buffers[0] for launch in launches)
    aliases: BufferAliases = {}
    contents: dict[Node, Node] = {}  # By a reused buffer's owner, the value that the buffer now holds.

    def candidate_buffers(launch: Launch) -> list[Node]:
        """List the owners of the buffers that could hold the launch's result, if their contents are dead."""
        node = launch.buffers[0]
        if node in targets:
            return [targets[node]]
        if isinstance(node.op, LoopVariable | Next):
            return []
        operands = [x for x in launch.buffers[1:] if x.type == node.type and x not in results]
        owners = [aliases.get(x, x) for x in operands]
        return [owner for owner in owners if not isinstance(owner.op, Leaf | Adopt | VariableRead)]

    kept = []
    written: set[Node] = set()
    for n, launch in enumerate(launches):
        node = launch.buffers[0]
        if node in written:
            kept.append(launch)
            continue
        written.add(node)
        # Where several kernels write one value, a later one might need what an earlier one overwrote.
        if launch.kernel is not None and (writer_counts[node] == 1 or isinstance(node.op, Scatter)):
            for owner in candidate_buffers(launch):
                old = contents.get(owner, owner)
                if last_read.get(old, -1) <= n and _can_overwrite(launch, old):
                    aliases[node] = owner
                    contents[owner] = node
                    break
        if not _is_copy_onto_itself(launch, aliases):
            kept.append(launch)
    return kept, _pack_in_place(launches, aliases, last_read, results)


def _pack_in_place(
    launches: list[Launch], aliases: BufferAliases, last_read: dict[Node, int], results: set[Node]
) -> BufferAliases:
    """Let each `PackRows` overwrite its operand, if that is dense and dead. Return the new aliases.

    The packed rows are a little larger, so they become the owner of the buffer. The host takes a tensor's shape from
    its buffer's owner, so a buffer that the host reads is left alone.
    """
    on_host = {node for launch in launches if launch.kernel is None for node in launch.buffers}
    fixed_owners = {aliases.get(node, node) for node in on_host | results}
    new_owners: dict[Node, Node] = {}
    for n, launch in enumerate(launches):
        if not isinstance(kernel := launch.kernel, PackRowsKernel):
            continue
        operand = launch.buffers[kernel.a.buffer]
        owner = aliases.get(operand, operand)
        is_free = owner not in fixed_owners and not isinstance(owner.op, Leaf | Control)
        if is_free and last_read[operand] <= n and _packs_in_order(kernel, operand):
            new_owners[owner] = launch.buffers[0]
    return {node: new_owners.get(owner, owner) for node, owner in aliases.items()} | new_owners


def _packs_in_order(kernel: PackRowsKernel, operand: Node) -> bool:
    """Whether the kernel packs all of `operand`, in the order in which that lies."""
    is_dense = kernel.a.offset == position(kernel.row) * kernel.k.extent + position(kernel.k)
    return is_dense and operand.type.count == kernel.row.extent * kernel.k.extent


def _last_reads(launches: list[Launch]) -> dict[Node, int]:
    """Find the last launch that reads each value. One that a loop reads and does not make lasts to the loop's end."""
    last_read = {node: n for n, launch in enumerate(launches) for node in launch.reads}
    written_at = {launch.buffers[0]: n for n, launch in enumerate(launches)}
    for end, launch in enumerate(launches):
        if isinstance(launch.buffers[0].op, Repeat):
            start = written_at[launch.buffers[0].inputs[0]]
            for node in {node for inner in launches[start:end] for node in inner.reads}:
                made_by = node.inputs[1] if isinstance(node.op, VariableRead) else node
                if written_at.get(made_by, -1) < start:
                    last_read[node] = max(last_read[node], end)
    return last_read


def _variable_targets(graph: Graph) -> dict[Node, Node]:
    """Map each `Next` of a variable of fixed size to its `Carried`, and likewise a scatter that leads from that."""
    carried = {node.inputs[0]: node for node in graph.nodes if isinstance(node.op, Carried)}
    targets = {}
    for node in graph.nodes:
        if isinstance(node.op, Next) and node.op.row is None:
            variable, _, value = node.inputs
            if variable in carried and isinstance(variable.op, LoopVariable) and not variable.op.grows:
                targets[node] = carried[variable]
                if isinstance(value.op, Scatter) and value.inputs[0] is carried[variable]:
                    targets[value] = carried[variable]
    return targets


def _update_targets(graph: Graph, launches: list[Launch], results: set[Node]) -> dict[Node, Node]:
    """Map each update's new value to the tensor that it updates, and likewise the chain of scatters leading to it.

    What is computed before a marker is left out. A call can end there, and must not leave its state half updated.
    """
    targets = {value: target for target, value in graph.updates.items()}
    for value, target in list(targets.items()):
        while isinstance(value.op, Scatter) and isinstance(value.inputs[0].op, Scatter):
            value = value.inputs[0]
            if value not in results:
                targets[value] = target
    last_marker = max((n for n, launch in enumerate(launches) if isinstance(launch.buffers[0].op, Marker)), default=0)
    too_early = {launch.buffers[0] for launch in launches[:last_marker]}
    tolerant = {x for x in graph.updates if isinstance(x.op, Input) and x.op.allows_partial_update}
    return {value: target for value, target in targets.items() if value not in too_early or target in tolerant}


def _can_overwrite(launch: Launch, old: Node) -> bool:
    """Whether the launch can safely write its result into the buffer that holds `old`.

    It can if it reads `old` only at the element that it writes, or else before it writes to that row.
    """
    if old not in launch.buffers:
        return True
    kernel = launch.kernel
    buffer = launch.buffers.index(old)
    if not isinstance(kernel, LoopKernel | MatMulKernel):
        return False
    if isinstance(kernel, MatMulKernel) and buffer in (kernel.a.buffer, kernel.b.buffer):
        return False
    body = kernel.store.body
    for term, free in zip(body, body.free_axes(), strict=True):
        # A reduction along the row runs before the row is written, unless it is inside another reduction.
        if isinstance(term, Reduction) and term.axis == kernel.column and not free <= {kernel.row}:
            return False
    read_offsets = {term.sizes[0] for term in body if isinstance(term, Load) and term.buffer == buffer}
    return read_offsets == {kernel.store.offset}


def _is_copy_onto_itself(launch: Launch, aliases: BufferAliases) -> bool:
    """Whether the launch is a plain copy whose destination is assigned to its source's buffer."""
    if not isinstance(launch.kernel, LoopKernel) or len(launch.buffers) != 2:
        return False
    destination, source = launch.buffers
    store = launch.kernel.store
    plain_load = Load(store.dtype, sizes=(store.offset,), buffer=1)
    is_copy = destination.type == source.type and store.body == (plain_load,)
    return is_copy and aliases.get(destination) is aliases.get(source, source)
