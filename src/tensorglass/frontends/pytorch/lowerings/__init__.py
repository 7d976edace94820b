"""Lowers ATen's operators to our IR. An operator with no lowering here is decomposed into ones that have one."""

from tensorglass.frontends.pytorch.lowerings import (  # noqa: F401
    convolution,
    indexing,
    layers,
    norms,
    pointwise,
    pooling,
    recurrent,
    reductions,
    resizing,
    shapes,
    sorting,
)
from tensorglass.frontends.pytorch.lowerings.compaction import LATE_LOWERINGS
from tensorglass.frontends.pytorch.lowerings.registry import LOWERINGS, Lowering

__all__ = ["LATE_LOWERINGS", "LOWERINGS", "Lowering"]
