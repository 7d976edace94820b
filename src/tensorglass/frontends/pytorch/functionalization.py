"""Removes the in-place writes from an exported program, with PyTorch's functionalization."""

import warnings
from typing import Any

import torch
from torch import fx
from torch._export.utils import _get_decomp_for_cia
from torch.export import ExportedProgram

from tensorglass.errors import CaptureError
from tensorglass.frontends.pytorch.capture_errors import capture_error
from tensorglass.frontends.pytorch.graph_signature import user_inputs
from tensorglass.frontends.pytorch.in_place import is_opaque, is_write
from tensorglass.frontends.pytorch.sources import operator_name
from tensorglass.frontends.pytorch.workarounds import splits_as_views

aten = torch.ops.aten
# These update their running statistics when they train, though their schemas don't say so.
_NORMS_WITH_STATE = ("aten.batch_norm", "aten.instance_norm", "aten.native_batch_norm", "aten._batch_norm_impl_index")
# These may return their argument's memory, though their schemas don't say so.
_UNDECLARED_VIEWS = (aten.type_as.default, aten.meshgrid.default, aten.meshgrid.indexing)


def functionalize_program(model: Any, original: ExportedProgram) -> ExportedProgram:
    """Return a program that computes the same as `original` with no in-place writes. `model` is for error messages.

    Functionalization traces again, so a program that is already functional is returned as it is.
    """
    if is_functional(original.graph):
        return original
    _refuse_dual_tensors(original)
    try:
        with torch.no_grad(), splits_as_views(original.graph_module), warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            functional: ExportedProgram = original.run_decompositions(_required_decompositions(original))
    except Exception as error:
        raise capture_error(error, model) from error
    # A module may return an input as it is, and then the placeholder carries the name of that module's output.
    for before, after in zip(user_inputs(original), user_inputs(functional), strict=True):
        after.meta["custom"] = before.meta.get("custom", {})
    return functional


def _refuse_dual_tensors(program: ExportedProgram) -> None:
    """Raise `CaptureError` for forward-mode autograd outside `torch.func.jvp`, whose tangents a second trace loses."""
    names = {operator_name(node.target) for node in program.graph.nodes}
    if "aten._make_dual" in names and "_jvp_increment_nesting" not in names:
        raise CaptureError(
            "The model makes dual tensors, whose tangents torch.export loses. Use torch.func.jvp, or "
            "torch.compile(model, backend='tensorglass')."
        )


def is_functional(graph: fx.Graph) -> bool:
    """Whether no call of an ATen graph writes to a tensor, or could hide a write."""
    return not any(is_opaque(node) or is_write(node) or _updates_statistics(node) for node in graph.nodes)


def _updates_statistics(node: fx.Node) -> bool:
    """Whether `node` is a batch or instance norm in training mode that has running statistics to update."""
    if operator_name(node.target) not in _NORMS_WITH_STATE:
        return False
    has_running_mean = node.args[3] is not None
    return has_running_mean and bool(node.args[5])


def _required_decompositions(program: ExportedProgram) -> dict[Any, Any]:
    """Build the table of decompositions for the program's operators that would mislead functionalization if kept."""
    targets = (node.target for node in program.graph.nodes if _hides_write_or_view(node))
    return {target: _get_decomp_for_cia(target) for target in targets}


def _hides_write_or_view(node: Any) -> bool:
    """Whether the call writes to an argument or may return a view, in a way that functionalization would not see."""
    if node.target is aten.instance_norm.default:
        return _updates_statistics(node)
    if node.target is aten.einsum.default:
        return len(node.args[1]) == 1  # With one operand it may be just a transpose or a diagonal.
    return node.target in _UNDECLARED_VIEWS
