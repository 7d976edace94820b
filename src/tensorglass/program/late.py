"""How the arena is planned for buffers whose size is late, which is to say that a kernel computes it."""

from collections.abc import Collection

from tensorglass.ir.sizes import BinaryAtom, LateSymbol, Size, Symbol, substitute, terms_of, typical, variables

# A bound can be far above any real size, as that of a detector's boxes is once each box has a patch of features.
# Past this many bytes at the example's sizes, a buffer waits for its real size.
MAX_BOUNDED_BYTES = 16 << 20


def planned_bytes(nbytes: Size, late: Collection[Symbol]) -> Size:
    """Give the room that the arena keeps for a buffer: its size at the bounds of the `late` symbols, if that is small.

    The room of such a buffer is known before the call. Any other gets its own size.
    """
    if not late or variables(nbytes).isdisjoint(late):
        return nbytes
    bound = _at_bounds(nbytes, late)
    return nbytes if bound is None or typical(bound) > MAX_BOUNDED_BYTES else bound


def _at_bounds(size: Size, late: Collection[Symbol]) -> Size | None:
    """Put each late symbol at its bound. Returns None unless `size` is linear in those and grows with each of them."""
    bounds: dict[Symbol, Size] = {}
    for monomial, coefficient in terms_of(size).items():
        factors = [atom for atom in monomial if not atom.variables.isdisjoint(late)]
        if not factors:
            continue
        symbol = factors[0]
        has_signed_factor = any(isinstance(x, BinaryAtom) or (isinstance(x, Symbol) and x.low < 0) for x in monomial)
        if len(factors) > 1 or coefficient < 0 or has_signed_factor or not isinstance(symbol, LateSymbol):
            return None
        bound = None if symbol.bound is None else _at_bounds(symbol.bound, late)
        if bound is None:
            return None
        bounds[symbol] = bound
    return substitute(size, bounds)
