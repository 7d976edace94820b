"""Tensorglass behind the interfaces that ONNX's users know: ONNX Runtime's session, and ONNX's standard backend."""

from tensorglass.onnx import backend
from tensorglass.onnx.session import InferenceSession
from tensorglass.onnx.settings import ExecutionMode, GraphOptimizationLevel, SessionOptions, get_available_providers

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "InferenceSession",
    "SessionOptions",
    "backend",
    "get_available_providers",
]
