"""ONNX models to our graph, with neither PyTorch nor ONNX Runtime."""
