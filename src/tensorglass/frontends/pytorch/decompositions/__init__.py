"""Our own decompositions, for where PyTorch has none, or one that differs from eager."""

from tensorglass.frontends.pytorch.decompositions import arithmetic, layers, resampling, selection  # noqa: F401
from tensorglass.frontends.pytorch.decompositions.registry import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
