"""Kernels as Triton's source, for NVIDIA GPUs."""
