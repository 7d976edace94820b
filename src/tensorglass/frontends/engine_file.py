"""Compiles an engine file's graph again, where its stored code can't or may not be used."""

import logging

import numpy as np

from tensorglass.compiler.compilation import Compilation
from tensorglass.compiler.targets import choose_target
from tensorglass.engine.instance import Instance, StoredTensors
from tensorglass.errors import OptionError, OutOfMemory
from tensorglass.frontends.shared.shape_guards import bounds_guards
from tensorglass.ir.graph import Graph
from tensorglass.ir.operators import HostCall, State, Weight
from tensorglass.ir.sizes import evaluate
from tensorglass.ir.verifier import verify
from tensorglass.options import Options
from tensorglass.program.engine_file import EngineFile
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.tensors import NUMPY
from tensorglass.system.garbage import without_full_collections
from tensorglass.system.pages import return_free_heap

logger = logging.getLogger("tensorglass")


@without_full_collections()
def rebuild(file: EngineFile, reason: str, options: Options, host: Host | None) -> Instance:
    logger.info("Compiling '%s' again from its graph, since %s.", file.container.name, reason)
    target, signature = choose_target(options), file.interface.signature
    graph, weight_homes, state_homes = file.graph()
    weights, state = (np.frombuffer(file.container.section(name), np.uint8) for name in ("weights", "state"))
    with file.reading("graph", passing=(OptionError, OutOfMemory)):
        tensors = {**StoredTensors(weights, weight_homes), **StoredTensors(state, state_homes)}
        _check_agreement(graph, signature, {name: x.shape for name, x in tensors.items()})
        instance = Compilation(file.header.model, graph, signature, target, options, host).instance(NUMPY, tensors)
    return_free_heap()
    return instance


def _check_agreement(graph: Graph, signature: Signature, shapes: dict[str, tuple[int, ...]]) -> None:
    """Kernels trust the types that they are given, so the file's parts must tell the same story."""
    verify(graph, blame="loading")
    if any(
        isinstance(node.op, HostCall) and isinstance(node.op.function, int) for node in graph.needed_by(graph.results())
    ):
        raise ValueError("it needs PyTorch")
    if [(x.shape, x.dtype) for x in signature.arguments if x.dtype] != [(x.shape, x.dtype) for x in graph.inputs]:
        raise ValueError("its inputs are not the interface's")
    if [sorted(order) for order in signature.output_orders] != [list(range(x.rank)) for x in graph.outputs]:
        raise ValueError("its outputs are not the interface's")
    for node in graph.nodes:
        if isinstance(node.op, Weight | State) and shapes.get(node.op.name, node.shape) != node.shape:
            raise ValueError(f"'{node.op.name}' is stored with another shape")
    hints = signature.example_sizes()
    sizes = signature.sizes_for([[evaluate(extent, hints) for extent in x.shape or ()] for x in signature.arguments])
    for condition in bounds_guards(graph.nodes, fixed_too=True):
        if condition not in signature.guards and not condition.holds.compute(sizes):
            raise ValueError(condition.otherwise)
