"""Derives the types of a model's inputs. A dynamic dimension is a symbol, whose hint is from a call or a guess."""

from collections.abc import Sequence

from tensorglass.errors import UnsupportedOperator
from tensorglass.frontends.onnx.model import DeclaredInput
from tensorglass.frontends.onnx.tensors import our_dtype
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.ir.sizes import Size, Symbol
from tensorglass.ir.types import DType
from tensorglass.program.signature import Argument

# Hints for a dynamic dimension other than the batch, in the order they are tried. They only guide tiling and the like.
GUESSES = (128, 224, 16)
# Not 1, which would be taken for a broadcast.
GUESSED_BATCH = 2
# What stands for the name of a dimension that has none. Some exporters write a question mark for each of them.
_UNNAMED = (None, "", "?")


def element_dtype(declared: DeclaredInput) -> DType:
    """Translate an input's element type. Raises `Unsupported` if it has no kernels."""
    if not declared.element_type:
        raise Unsupported("it is no tensor, and sequences, maps and optionals have no kernels")
    return our_dtype(declared.element_type)


def input_dtype(declared: DeclaredInput) -> DType:
    """Translate an input's element type, or raise an `UnsupportedOperator` that names the input."""
    try:
        return element_dtype(declared)
    except Unsupported as refusal:
        raise UnsupportedOperator(f"The input '{declared.name}' can't be taken: {refusal}.") from None


def guessed_shapes(inputs: Sequence[DeclaredInput], guess: int) -> list[tuple[int, ...]]:
    """Make up a shape for each input, with `GUESSED_BATCH` for a dynamic first axis and `guess` for any other.

    Dimensions of one name get one size.
    """
    named: dict[str, int] = {}

    def size(axis: int, dim: int | str | None) -> int:
        if isinstance(dim, int):
            return dim
        guessed = guess if axis else GUESSED_BATCH
        return guessed if dim in _UNNAMED else named.setdefault(str(dim), guessed)

    return [tuple(size(axis, dim) for axis, dim in enumerate(x.shape or ())) for x in inputs]


def arguments_for(
    inputs: Sequence[DeclaredInput], shapes: Sequence[Sequence[int]], fixed: bool = False
) -> tuple[Argument, ...]:
    """Describe each input, with a symbol for each dynamic dimension whose hint is namesakes from `shapes`.

    If `fixed`, every dimension is static. An empty one always is, since a hint of zero would guide nothing.
    """
    symbols: dict[tuple[str, int], Size] = {}

    def size(declared: DeclaredInput, axis: int, dim: int | str | None, hint: int) -> Size:
        if isinstance(dim, int):
            return dim
        if hint == 0 or fixed:
            return hint
        name = f"{declared.name}.shape[{axis}]" if dim in _UNNAMED else str(dim)
        # ONNX Runtime lets dimensions of one name differ, and exporters rely on it, so that makes a second symbol.
        namesakes = sum(name == other for other, _ in symbols)
        return symbols.setdefault((name, hint), Symbol(name + "'" * namesakes, hint=hint).expr)

    arguments = []
    for declared, shape in zip(inputs, shapes, strict=True):
        dims = [None] * len(shape) if declared.shape is None else declared.shape
        hints = [*shape, *[1] * len(dims)]
        sizes = tuple(size(declared, axis, dim, hints[axis]) for axis, dim in enumerate(dims))
        arguments.append(Argument(declared.name, sizes, input_dtype(declared)))
    return tuple(arguments)
