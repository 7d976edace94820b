"""Lowers grid sampling."""

from tensorglass.frontends.shared.builder import SizedBuilder
from tensorglass.ir.graph import Node
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.sizes import product


def sample_grid(g: SizedBuilder, op: GridSample, x: Node, grid: Node) -> Node:
    """Sample `x[image, channel, *space]` at `grid[image, *samples, axis]`, giving `[image, channel, *samples]`."""
    images, channels, *space = x.shape
    samples = grid.shape[1:-1]
    shape = (images, channels, *samples)
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    g.require(product(space) - 1, "the image is empty")
    return g.add(op, x, g.conform(grid, (images, *samples, len(space))))
