"""Works out how loops walk memory: the digits of a flattened axis, and the axes that are adjacent in every operand."""

from collections.abc import Sequence

from tensorglass.ir.sizes import Axis, Size, binary_atoms_in, stride_along, substitute, typical

# Up to this stride, a vector is loaded as a few contiguous ones and a shuffle, and no cache line is wasted.
MAX_SMALL_STRIDE = 4


def is_small_stride(stride: Size | None) -> bool:
    """Tell whether elements that are `stride` apart are near enough to be read along that axis."""
    return isinstance(stride, int) and -1 <= stride <= MAX_SMALL_STRIDE


def split_axis(axis: Axis, offsets: Sequence[Size], shortest: int = 2) -> tuple[Axis, Axis] | None:
    """Split `axis` into an outer and an inner one, at the least number by which `offsets` divide it.

    Give None if nothing divides it evenly into an inner axis of `shortest` positions or more.
    """
    atoms = (atom for offset in offsets for atom in binary_atoms_in(offset))
    divisors = [atom.right for atom in atoms if atom.function == "div" and atom.left == axis.expr]
    usable = [d for d in divisors if axis.extent % d == 0 and typical(d) >= shortest]
    if not usable:
        return None
    divisor = min(usable, key=typical)
    return Axis(f"{axis.name}_outer", axis.extent // divisor), Axis(f"{axis.name}_inner", divisor)


def digits_of(axis: Axis, offsets: Sequence[Size]) -> tuple[list[Axis], Size]:
    """Undo the reshapes that merged several axes into `axis`, as far as `offsets` have to divide it.

    Give those axes, the outermost first, and the position along `axis` as an expression in them.
    """
    parts = split_axis(axis, offsets)
    if parts is None:
        return [axis], axis.expr
    outer, inner = parts
    position = outer.expr * inner.extent + inner.expr
    digits, outer_position = digits_of(outer, [substitute(offset, {axis: position}) for offset in offsets])
    return [*digits, inner], outer_position * inner.extent + inner.expr


def contiguous_run(innermost: Axis, axes: Sequence[Axis], offsets: Sequence[Size]) -> list[Axis]:
    """List the longest run of `axes` that ends at `innermost`, and that each of `offsets` walks with one stride."""

    def continues(outer: Axis, inner: Axis, offset: Size) -> bool:
        stride = stride_along(offset, inner)
        return stride is not None and stride_along(offset, outer) == stride * inner.extent

    run = [innermost]
    while True:
        following = [x for x in axes if x not in run and all(continues(x, run[0], offset) for offset in offsets)]
        if not following:
            return run
        run.insert(0, following[-1])
