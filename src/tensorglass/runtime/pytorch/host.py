"""PyTorch as the host that runs fallbacks."""

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from tensorglass.ir.operators import Collective
from tensorglass.ir.sizes import Expr, Symbol, evaluate
from tensorglass.ir.types import DType
from tensorglass.program.formulas import Computed
from tensorglass.runtime.pytorch.collectives import run_collective
from tensorglass.runtime.pytorch.tensors import TORCH, TORCH_DTYPES, from_numpy
from tensorglass.runtime.tensors import TensorAdapter


@dataclass(frozen=True)
class HostOperand:
    """A placeholder, in a fallback's arguments, for the step's operand of that number."""

    number: int


@dataclass(frozen=True)
class CallArgument:
    """A placeholder, in a fallback's arguments, for the engine call's own argument of that number."""

    number: int


@dataclass(frozen=True)
class HostFunction:
    """One fallback: a Python function, and its arguments with placeholders for what each call brings."""

    target: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]


class TorchHost:
    """The `Host` that runs fallbacks and collectives in PyTorch. The importer fills its list of `functions`."""

    def __init__(self, groups: Mapping[str, str] | None = None) -> None:
        """`groups` gives PyTorch's name for a process group that the program knows by another."""
        self.groups: Mapping[str, str] = groups or {}
        self.tensors: TensorAdapter = TORCH
        self.functions: list[HostFunction] = []

    @property
    def draws_random_numbers(self) -> bool:
        return any(torch.Tag.nondeterministic_seeded in getattr(x.target, "tags", ()) for x in self.functions)

    def borrow(self, address: int, shape: tuple[int, ...], dtype: DType) -> Any:
        if 0 in shape:
            return torch.empty(shape, dtype=TORCH_DTYPES[dtype], device="cpu")
        memory = (ctypes.c_uint8 * (math.prod(shape) * dtype.size)).from_address(address)
        return torch.frombuffer(memory, dtype=TORCH_DTYPES[dtype]).view(shape)

    def call(
        self, function: int | Collective, operands: list[Any], sizes: dict[Symbol, int], arguments: Sequence[Any]
    ) -> Any:
        if isinstance(function, Collective):
            return run_collective(function, operands[0], self.groups)

        def fill(x: Any) -> Any:
            if isinstance(x, list | tuple):
                return [fill(item) for item in x] if isinstance(x, list) else tuple(map(fill, x))
            if isinstance(x, CallArgument):
                argument = arguments[x.number]
                return from_numpy(argument) if isinstance(argument, np.ndarray) else argument
            if isinstance(x, Computed):
                return x.formula.compute(sizes)
            return (
                operands[x.number] if isinstance(x, HostOperand) else evaluate(x, sizes) if isinstance(x, Expr) else x
            )

        called = self.functions[function]
        # The graph already has whatever casts tracing asked for.
        with torch.no_grad(), torch._C._DisableAutocast():
            return called.target(*fill(called.args), **{name: fill(x) for name, x in called.kwargs.items()})

    def detach(self, result: Any, borrowed: list[Any]) -> Any:
        def own(x: Tensor) -> Tensor:
            # A sparse tensor may hold borrowed memory in any of its parts.
            shared = x.layout is not torch.strided or any(TORCH.may_overlap(x, lent) for lent in borrowed)
            return x.clone() if shared else x

        if not borrowed:
            return result
        return own(result) if isinstance(result, Tensor) else tree_map_only(Tensor, own, result)
