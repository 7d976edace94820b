"""Imports ONNX models into our IR, using neither PyTorch nor ONNX Runtime."""
