"""A GPU, by way of PyTorch: its memory, streams, graphs and libraries."""
