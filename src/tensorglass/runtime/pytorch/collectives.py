"""PyTorch's functional collectives, as library steps. Each waits for its own result."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from tensorglass.errors import RankFailure
from tensorglass.ir.operators import Collective

_NAMESPACE = "_c10d_functional"
# Each takes a tensor, then its settings, then the group. A file can name no other operator.
_COLLECTIVES = ("all_reduce", "all_gather_into_tensor", "reduce_scatter_tensor", "all_to_all_single", "broadcast")
# These hand on their tensor.
WAITS = (f"{_NAMESPACE}.wait_tensor", f"{_NAMESPACE}._wrap_tensor_autograd")


def library_call(operator: str, arguments: Sequence[Any]) -> Collective | None:
    """Describe a traced operator as a `Collective`. None if it is none, or has a setting that each call computes."""
    namespace, _, name = operator.partition(".")
    if namespace != _NAMESPACE or name not in _COLLECTIVES:
        return None
    given = [tuple(x) if isinstance(x, list) else x for x in arguments[1:-1]]
    group = getattr(arguments[-1], "group_name", arguments[-1])
    parts = (part for x in given for part in (x if isinstance(x, tuple) else (x,)))
    return Collective(name, tuple(given), group) if all(isinstance(x, int | str) for x in (*parts, group)) else None


def run_collective(call: Collective, x: Tensor, groups: Mapping[str, str]) -> Any:
    """Run a collective on `x` and wait for it. `groups` gives PyTorch's names for the program's process groups."""
    if call.operator not in _COLLECTIVES or not torch.distributed.is_initialized():
        raise RankFailure(f"This engine calls {call.operator}, which needs torch.distributed's process groups.")
    operators = getattr(torch.ops, _NAMESPACE)
    with blaming_ranks(call.operator), torch.no_grad():
        started = getattr(operators, call.operator).default(x, *call.settings, groups.get(call.group, call.group))
        return operators.wait_tensor.default(started)


@contextlib.contextmanager
def blaming_ranks(action: str) -> Iterator[None]:
    """Turn an error of `torch.distributed` into a `RankFailure` that says what was being done."""
    try:
        yield
    except RuntimeError as error:
        cause = str(error).partition("\n")[0][:300]
        raise RankFailure(f"Another rank has died or stopped answering, during {action}: {cause}") from error
