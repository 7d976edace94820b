"""Has Dynamo trace again at once if its graph's symbolic floats are all layers' settings, such as a norm's epsilon.

Under `dynamic=True` each float is symbolic at first. AOTAutograd would find that these must be constants and ask for
the same thing, but only after tracing the graph twice.
"""

from typing import Any

import torch
from torch import fx
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import TensorifyState
from torch.utils._sympy.symbol import SymT, symbol_is_type

# Where the functions of `torch.nn.functional` are defined.
_LAYER_MODULES = ("torch.nn.functional", "torch._C._nn")


def specialize_float_settings(module: fx.GraphModule, shape_env: Any) -> None:
    """Raise the exception that restarts Dynamo with constants for its floats, unless the graph computes with one."""
    floats = [str(symbol) for symbol in shape_env.backed_var_to_val if symbol_is_type(symbol, SymT.FLOAT)]
    pending = [name for name in floats if not TensorifyState.should_specialize(name)]
    if not pending or not all(map(_is_setting, filter(_is_symbolic_float, module.graph.nodes))):
        return
    for name in pending:
        TensorifyState.specialize(name)
    raise TensorifyScalarRestartAnalysis


def _is_symbolic_float(node: fx.Node) -> bool:
    value = node.meta.get("example_value")
    if not isinstance(value, torch.SymFloat):
        return False
    return any(symbol_is_type(symbol, SymT.FLOAT) for symbol in value.node.expr.free_symbols)


def _is_setting(node: fx.Node) -> bool:
    return all(getattr(user.target, "__module__", None) in _LAYER_MODULES for user in node.users)
