"""Loads the two-dimensional tiles that the matmul and attention kernels pass to `tl.dot`."""

from collections.abc import Mapping

from tensorglass.backends.cuda.kernels.writer import Integer, MaskedRange, TritonValue, TritonWriter
from tensorglass.ir.sizes import Axis
from tensorglass.schedule.kernels import Access

# The least that `tl.dot` takes along each side.
MIN_DOT_SIDE = 16

# For each axis of a tensor, the positions that a tile covers.
TileRanges = Mapping[Axis, MaskedRange]


def tile_offsets(w: TritonWriter, access: Access, ranges: TileRanges) -> Integer:
    """Emit the offset of each element of a tile within the buffer of `access`."""
    return w.size(access.offset, {axis: x.positions for axis, x in ranges.items()})


def tile_masks(ranges: TileRanges) -> list[TritonValue | None]:
    return [x.mask for x in ranges.values()]


def load_tile(w: TritonWriter, access: Access, ranges: TileRanges, shape: tuple[int, int]) -> TritonValue:
    """Load the tile that `ranges` select from a tensor, broadcast to `shape`. Elements out of bounds are zero."""
    tile = w.load(access.buffer, tile_offsets(w, access, ranges), *tile_masks(ranges))
    return w.let(f"tl.broadcast_to({tile}, {shape})", tile.dtype)
