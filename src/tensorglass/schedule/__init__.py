"""Turns a graph into an ordered list of fused kernels, described independently of the target."""
