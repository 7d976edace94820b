"""The types of a model's inputs. Each dynamic dimension is a symbol, whose hint comes from a call or is a guess."""

from collections.abc import Sequence

from tensorglass.errors import UnsupportedOperator
from tensorglass.frontends.onnx.model import Declared
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import DType
from tensorglass.program.signature import Argument

# For a dynamic dimension other than the batch, in the order they are tried. They only guide choices such as tiles.
GUESSES = (128, 224, 16)
# Not 1, which would be taken for a broadcast.
GUESSED_BATCH = 2


def input_dtype(declared: Declared) -> DType:
    try:
        if not declared.element_type:
            raise Unsupported("it is no tensor, and sequences, maps and optionals have no kernels")
        return our_dtype(declared.element_type)
    except Unsupported as refusal:
        raise UnsupportedOperator(f"The input '{declared.name}' can't be taken: {refusal}.") from None


def guessed_shapes(inputs: Sequence[Declared], guess: int) -> list[tuple[int, ...]]:
    named: dict[str, int] = {}

    def size(axis: int, dim: int | str | None) -> int:
        guessed = guess if axis else GUESSED_BATCH
        return dim if isinstance(dim, int) else named.setdefault(dim, guessed) if dim else guessed

    return [tuple(size(axis, dim) for axis, dim in enumerate(x.shape or ())) for x in inputs]


def arguments_for(
    inputs: Sequence[Declared], shapes: Sequence[Sequence[int]], fixed: bool = False
) -> tuple[Argument, ...]:
    """A dimension that is empty in `shapes` is always fixed, since a hint of zero would guide nothing."""
    symbols: dict[tuple[str, int], Size] = {}

    def size(declared: Declared, axis: int, dim: int | str | None, hint: int) -> Size:
        if isinstance(dim, int) or hint == 0 or fixed:
            return dim if isinstance(dim, int) else hint
        name = dim or f"{declared.name}.shape[{axis}]"
        # ONNX Runtime lets dimensions of one name differ, and exporters rely on it, so that makes a second symbol.
        taken = sum(name == other for other, _ in symbols)
        return symbols.setdefault((name, hint), Symbol(name + "'" * taken, hint=hint).expr)

    arguments = []
    for declared, shape in zip(inputs, shapes, strict=True):
        dims = [None] * len(shape) if declared.shape is None else declared.shape
        hints = [*shape, *[1] * len(dims)]
        sizes = tuple(size(declared, axis, dim, hints[axis]) for axis, dim in enumerate(dims))
        arguments.append(Argument(declared.name, sizes, input_dtype(declared)))
    return tuple(arguments)
