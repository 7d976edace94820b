"""The runtime's adapters for PyTorch: its tensors, fallbacks, collectives and profiler."""
