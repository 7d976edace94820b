"""Checks the writes to its inputs that an `ExportedProgram` claims, since export can emit false ones.

When a model assigns to a buffer, export appends a `copy_` to the placeholder in that buffer's position. If the buffer,
or one before it, was None or not yet registered, that is another placeholder, and may be the caller's input.
"""

import copy

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.graph_signature import user_inputs


def without_stray_writes(program: ExportedProgram) -> ExportedProgram:
    """Return the program, or a copy of it without the writes that were meant for a cache and went to an input.

    Raises `CaptureError` if such a write was meant for state, since the program no longer says for which.
    """
    inputs = user_inputs(program)
    strays = [node for node in program.graph.nodes if _is_assignment(node) and node.args[0] in inputs]
    if not strays:
        return program
    varying = {node.name for node in inputs} | set(program.graph_signature.inputs_to_buffers)
    for stray in strays:
        if _depends_on(stray.all_input_nodes[-1], varying):
            raise CaptureError(
                f"This ExportedProgram overwrites its input '{stray.args[0]}' where the model assigns to a buffer, "
                "as torch.export does when a buffer starts as None. Give tg.compile the module itself."
            )
    names = {stray.name for stray in strays}
    module = copy.deepcopy(program.graph_module)
    for original, node in list(zip(program.graph.nodes, module.graph.nodes, strict=True)):
        if original.name in names:
            module.graph.erase_node(node)
    module.recompile()
    repaired = copy.copy(program)
    repaired._graph_module = module
    return repaired


def _is_assignment(node: fx.Node) -> bool:
    """Whether export appended this node for an assignment. It gives such a `copy_` the metadata of its source."""
    if node.target is not torch.ops.aten.copy_.default or node.users or not isinstance(node.args[1], fx.Node):
        return False
    function = node.meta.get("torch_fn")
    # The parts of an assignment to a slice also come from one function.
    is_indexing = function is not None and function[1].endswith(".__setitem__")
    return function is not None and function == node.args[1].meta.get("torch_fn") and not is_indexing


def _depends_on(result: fx.Node, names: set[str]) -> bool:
    """Whether `result` is computed from the elements of a placeholder with one of these names."""
    found = {result}
    for node in reversed(result.graph.nodes):
        if node in found and isinstance(node.meta.get("val"), Tensor | list | tuple):
            found.update(node.all_input_nodes)
    return any(node.name in names for node in found)
