"""Imports the graph that an engine file stores, for when its code can't or may not be used."""

import numpy as np

from tensorglass.frontends.imported import ImportedModel
from tensorglass.frontends.shared.shape_guards import bounds_guards
from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import HostCall, State, Weight
from tensorglass.ir.sizes import evaluate
from tensorglass.ir.verifier import verify
from tensorglass.program.engine_file import EngineFile
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.weights.sources import OverlaidWeights
from tensorglass.weights.store import StoredTensors, TensorLocations


def import_engine_file(file: EngineFile, host: Host | None) -> ImportedModel:
    """Read the graph. Its weights are unpacked when they are asked for. `host` runs its collectives, if it has any."""
    graph, weight_locations, state_locations = file.graph()
    weight_block = np.frombuffer(file.container.section("weights"), np.uint8)
    state_block = np.frombuffer(file.container.section("state"), np.uint8)
    weights = OverlaidWeights(
        StoredTensors(state_block, state_locations), StoredTensors(weight_block, weight_locations)
    )
    _check_agreement(graph, file.interface.signature, weight_locations | state_locations)
    return ImportedModel(file.header.model, graph, file.interface.signature, weights, host, is_from_checkpoint=True)


def _check_agreement(graph: Graph, signature: Signature, locations: TensorLocations) -> None:
    """Raise `ValueError` if the file's parts contradict each other. Kernels trust the types that they are given."""
    verify(graph, blame="loading")
    needed = graph.needed_by(graph.results())
    if any(isinstance(node.op, HostCall) and isinstance(node.op.function, int) for node in needed):
        raise ValueError("it needs PyTorch")
    if [(x.shape, x.dtype) for x in signature.arguments if x.dtype] != [(x.shape, x.dtype) for x in graph.inputs]:
        raise ValueError("its inputs are not the interface's")
    if [sorted(order) for order in signature.output_orders] != [list(range(x.rank)) for x in graph.outputs]:
        raise ValueError("its outputs are not the interface's")
    for node in graph.nodes:
        op = node.op
        if isinstance(op, Weight | State) and op.name in locations and locations[op.name].shape != node.shape:
            raise ValueError(f"'{op.name}' is stored with another shape")
    hints = signature.example_sizes()
    sizes = signature.sizes_for([[evaluate(extent, hints) for extent in x.shape or ()] for x in signature.arguments])
    for guard in bounds_guards(graph.nodes, fixed_too=True):
        if guard not in signature.guards and not guard.holds.compute(sizes):
            raise ValueError(guard.otherwise)
