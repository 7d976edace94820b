"""Tensorglass behind ONNX's standard interface."""

from tensorglass.onnx import backend

__all__ = ["backend"]
