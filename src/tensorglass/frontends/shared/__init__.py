"""Lowerings that the PyTorch and ONNX frontends share, written over symbolic sizes."""
