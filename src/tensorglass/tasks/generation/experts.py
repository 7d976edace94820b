"""Runs a Transformers mixture of experts as grouped matmuls, by replacing the implementation of its experts.

It also defines the operator `torch.ops.tensorglass.grouped_matmul`: its eager reference, and its lowering to the IR.
"""

import contextlib
import functools
import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.integrations.moe import ExpertsInterface

from tensorglass.frontends.pytorch.lowerings.registry import Lowering, lowers
from tensorglass.ir.graph import Node
from tensorglass.ir.grouped import GroupedMatMul
from tensorglass.tasks.generation.causal_lm import configuring, overriding

# The name under which our experts function is registered.
_IMPLEMENTATION = "tensorglass_grouped"


@torch.library.custom_op("tensorglass::grouped_matmul", mutates_args=())
def grouped_matmul(rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    """Multiply each group of adjacent rows by its own matrix. `ir.grouped.GroupedMatMul` describes the operands."""
    groups = rows.split(sizes.tolist())
    return torch.cat([group @ matrix for group, matrix in zip(groups, matrices, strict=True)])


@grouped_matmul.register_fake
def _fake_result(rows: Tensor, matrices: Tensor, sizes: Tensor) -> Tensor:
    return rows.new_empty(rows.shape[0], matrices.shape[2])


@lowers("tensorglass::grouped_matmul")
def _lower(g: Lowering, rows: Node, matrices: Node, sizes: Node) -> Node:
    return g.add(GroupedMatMul(), rows, matrices, sizes)


def _run_experts(experts: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """Give each token the weighted sum of its chosen experts' results. The parameters' names are Transformers'.

    There is a row for each choice that a token made, and the rows are sorted by expert. The gate, the activation and
    any norm are the module's own. A token's sum is in the order of its choices, so the batch does not affect its bits.
    """
    choices = top_k_index.flatten()
    expert_of_row, choice_of_row = choices.sort(stable=True)
    sizes = choices.new_zeros(len(experts.down_proj)).index_add(0, choices, torch.ones_like(choices))

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(experts, name)
        result: Tensor = grouped_matmul(rows, weight if experts.is_transposed else weight.mT, sizes)
        return result + getattr(experts, f"{name}_bias")[expert_of_row] if experts.has_bias else result

    rows = hidden_states[choice_of_row // top_k_index.shape[1]]
    # Early releases of Transformers 5 lack the flags that are read with a default.
    if getattr(experts, "has_gate", True):
        rows = experts._apply_gate(project(rows, "gate_up_proj"))
    else:
        rows = experts.act_fn(project(rows, "up_proj"))
    rows = project(rows, "down_proj")
    if getattr(experts, "has_post_expert_norm", False):
        rows = experts._apply_post_expert_norm(rows, expert_of_row)
    row_of_choice = choice_of_row.argsort().view_as(top_k_index)
    return (rows[row_of_choice] * top_k_weights[..., None]).sum(1)


class _SizesStayTensors(TorchFunctionMode):
    """A mode in which a router's count of each expert's rows becomes a list of tensors, which tracing can follow."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.tolist:
            return list(args[0])
        # This is what a traced tensor's `tolist` calls.
        return args[0] if function is Tensor.item else function(*args, **(kwargs or {}))


def _is_grouped_linear(module: Any) -> bool:
    """Tell whether a module multiplies rows that are sorted by expert, given how many each expert has."""
    weight = getattr(module, "weight", None)
    return getattr(weight, "ndim", 0) == 3 and "expert_size" in inspect.signature(module.forward).parameters


def _run_grouped_linear(module: Any, inputs: Tensor, expert_size: list[Tensor]) -> Tensor:
    result: Tensor = grouped_matmul(inputs, module.weight.mT, torch.stack(expert_size))
    return result


@contextlib.contextmanager
def grouping_experts(model: Any) -> Iterator[None]:
    """Make the experts of `model` run as grouped matmuls, within a `with` block."""
    with contextlib.ExitStack() as changes:
        changes.enter_context(_replacing_interface(model))
        if grouped_linears := [module for module in model.modules() if _is_grouped_linear(module)]:
            changes.enter_context(_SizesStayTensors())
        for module in grouped_linears:
            changes.enter_context(overriding(module, "forward", functools.partial(_run_grouped_linear, module)))
        yield


def _replacing_interface(model: Any) -> contextlib.AbstractContextManager[None]:
    """Make the modules of `model` that use Transformers' experts interface call `_run_experts`."""
    ExpertsInterface.register(_IMPLEMENTATION, _run_experts)
    # A part of a model may have a configuration of its own. The interface gives `_apply_gate` to all that use it.
    configs = [
        module.config for module in model.modules() if hasattr(module, "_apply_gate") and "config" in vars(module)
    ]
    return configuring(configs, "_experts_implementation", _IMPLEMENTATION)
