"""From a graph to an ordered list of fused kernels, for any target."""
