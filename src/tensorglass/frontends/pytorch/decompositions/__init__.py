"""Decomposes the operators for which PyTorch has no decomposition, or one whose results differ from eager's."""

from tensorglass.frontends.pytorch.decompositions import arithmetic, layers, losses, selection  # noqa: F401
from tensorglass.frontends.pytorch.decompositions.registry import DECOMPOSITIONS

__all__ = ["DECOMPOSITIONS"]
