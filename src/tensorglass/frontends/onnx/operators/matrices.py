"""Matrix products."""

from tensorglass.frontends.onnx.lowering import Lowering, lowers
from tensorglass.frontends.shared.builder import Unsupported
from tensorglass.frontends.shared.matrices import multiply_matrices
from tensorglass.ir import pointwise as pw
from tensorglass.ir.graph import Node
from tensorglass.ir.indexing import identity
from tensorglass.ir.sizes import Size, product
from tensorglass.ir.types import DType


@lowers("MatMul", widened=True)
def matmul(g: Lowering, a: Node, b: Node) -> Node:
    batch = g.common_shape(a.shape[:-2], b.shape[:-2])
    shape = (*batch, *a.shape[-2:-1], *b.shape[-1:] * (b.rank > 1))
    b = g.reshape(b, (*b.shape, 1)) if b.rank == 1 else b
    if product(b.shape[:-2]) == 1:
        b = g.reshape(b, b.shape[-2:])
    else:
        a = g.reshape(a, (1, *a.shape)) if a.rank == 1 else a
        a, b = (g.broadcast(x, batch + x.shape[-2:]) for x in (a, b))
    g.require_equal(a.shape[-1], b.shape[-2])
    return g.full(shape, 0, a.dtype) if 0 in shape else g.reshape(multiply_matrices(g, a, b), shape)


@lowers("Gemm", widened=True)
def general_product(
    g: Lowering,
    a: Node,
    b: Node,
    c: Node | None = None,
    *,
    alpha: float = 1,
    beta: float = 1,
    transA: int = 0,
    transB: int = 0,
) -> Node:
    def scaled(x: Node, factor: float) -> Node:
        wide = x if x.dtype.is_float or factor == 1 else g.cast(x, DType.F64)
        return x if factor == 1 else g.cast(g.apply(pw.MULTIPLY, wide, factor), x.dtype)

    if a.dtype.is_integer and not (float(alpha).is_integer() and float(beta).is_integer()):
        raise Unsupported("it scales integers by a fraction")
    a, b = (g.move_axis(x, -1, -2) if swapped else x for x, swapped in ((a, transA), (b, transB)))
    result = scaled(matmul(g, a, b), alpha)
    return result if c is None or beta == 0 else g.apply(pw.ADD, result, g.broadcast(scaled(c, beta), result.shape))


Term = tuple[Node, list[str]]  # An operand, with a letter for each axis.


@lowers("Einsum", widened=True)
def einsum(g: Lowering, *operands: Node, equation: str) -> Node:
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = [(x, _letters(text, x.rank)) for x, text in zip(operands, left.split(","), strict=True)]
    used = [letter for _, letters in terms for letter in letters]
    dots = sorted({letter for letter in used if letter.startswith("-")}, key=int)
    before, found, after = right.partition("...")
    once = sorted(letter for letter in used if used.count(letter) == 1 and letter not in dots)
    wanted = [*before, *dots * bool(found), *after] if arrow else dots + once
    extents: dict[str, Size] = {}
    for x, letters in terms:
        for letter, extent in zip(letters, x.shape, strict=True):
            (extents[letter],) = g.common_shape((extents.get(letter, 1),), (extent,))

    def arranged(term: Term, *groups: list[str]) -> Node:
        """With one axis for each group of letters, and summed over the letters that are in none."""
        (x, letters), kept = term, [letter for group in groups for letter in group]
        order = kept + [letter for letter in dict.fromkeys(letters) if letter not in kept]
        shape = tuple(extents[letter] for letter in order)
        x = g.broadcast(x, tuple(extents[letter] for letter in letters))
        x = g.view(x, shape, tuple(identity(shape)[order.index(letter)] for letter in letters))
        x = g.reduce("sum", x, range(len(kept), len(order)))
        return g.reshape(x, tuple(product(extents[letter] for letter in group) for group in groups))

    total, *rest = terms
    while rest:
        term = rest.pop(0)
        later = {*wanted, *(letter for _, letters in rest for letter in letters)}
        ours, theirs = dict.fromkeys(total[1]), dict.fromkeys(term[1])
        batch, inner = ([x for x in ours if x in theirs and (x in later) == stays] for stays in (True, False))
        rows, columns = ([x for x in a if x not in b and x in later] for a, b in ((ours, theirs), (theirs, ours)))
        result = matmul(g, arranged(total, batch, rows, inner), arranged(term, batch, inner, columns))
        total = g.reshape(result, tuple(extents[x] for x in batch + rows + columns)), batch + rows + columns
    return arranged(total, *([letter] for letter in wanted))


def _letters(text: str, rank: int) -> list[str]:
    """The axes under an ellipsis are named by their place from its end."""
    before, dots, after = text.partition("...")
    return [*before, *map(str, range(len(before) + len(after) - rank, 0) if dots else ()), *after]
