"""The vector instruction sets, and the choice among them."""

import functools
import os
from dataclasses import dataclass

from tensorglass.errors import OptionError
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.system.platform import architecture, x86_features


@dataclass(frozen=True)
class Tile:
    """A block of a product that is summed in registers: `rows` by `vectors` of `lanes` floats."""

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Isa:
    """`tiles` lists (rows, vectors), the fastest first. Each leaves registers for a row of b and an element of a."""

    name: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]
    architecture: str | None
    features: tuple[str, ...]

    def tile_for(self, columns: int) -> Tile:
        """The tile that covers `columns` soonest, counting the lanes that it wastes past the end."""

        def time(tile: Tile) -> float:
            # A narrow tile loads more for each multiplication, and has fewer sums in flight to hide latency.
            loads_per_product = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
            return typical(ceil_divide(columns, tile.width)) * tile.width * (3 + loads_per_product)

        return min((Tile(*shape, self.lanes) for shape in self.tiles), key=time)

    def tile_of_width(self, width: int) -> Tile:
        return next(Tile(rows, vectors, self.lanes) for rows, vectors in self.tiles if vectors * self.lanes == width)


# No tile has more than eight rows, since each row's address takes one of x86's 15 general registers.
_AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2")
AVX512 = Isa(
    "avx512", 16, ((8, 3), (8, 2), (8, 1)), "x86_64", (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq")
)
AVX2 = Isa("avx2", 8, ((6, 2), (8, 1)), "x86_64", _AVX2_FEATURES)
NEON = Isa("neon", 4, ((8, 3), (8, 2), (8, 1)), "aarch64", ("neon",))
# Without fused multiply-add each product needs a register of its own, and SSE2 has 16.
GENERIC = Isa("generic", 4, ((4, 2), (8, 1)), None, ())
ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, GENERIC)}


@dataclass(frozen=True)
class Target:
    """Kernels are shaped for `isa`, and LLVM may use the instructions of `machine`.

    The two differ when building for another machine. LLVM then splits vectors that are too wide, so the code runs here.
    """

    isa: Isa
    machine: Isa

    @property
    def architecture(self) -> str:
        return self.machine.architecture or architecture()

    def __str__(self) -> str:
        return f"cpu:{self.isa.name}"


@functools.cache
def host_isas() -> tuple[Isa, ...]:
    """The sets that this machine runs, the widest first."""
    if architecture() == "aarch64":
        return NEON, GENERIC  # Every 64-bit Arm has NEON.
    features = x86_features()
    return *(isa for isa in (AVX512, AVX2) if features.issuperset(isa.features)), GENERIC


def usable_isas() -> list[Isa]:
    """Those of this machine's sets that `TENSORGLASS_ISA` allows."""
    cap = os.environ.get("TENSORGLASS_ISA", "").strip().lower() or AVX512.name
    if cap not in ISAS:
        raise OptionError(f"TENSORGLASS_ISA is {cap!r}. Set it to one of {', '.join(ISAS)}, or unset it.")
    allowed = list(ISAS.values())[list(ISAS).index(cap) :]
    return [isa for isa in host_isas() if isa in allowed]


def select_target(requested: str | None) -> Target:
    """The set that `requested` names, or else the widest that is usable."""
    if requested in (None, "cpu"):
        return Target(usable_isas()[0], usable_isas()[0])
    named = {f"cpu:{name}": isa for name, isa in ISAS.items()}
    if requested not in named:
        raise OptionError(f"There is no target {requested!r}. Choose among 'cpu', {', '.join(map(repr, named))}.")
    isa = named[requested]
    return Target(isa, isa if isa in host_isas() else host_isas()[0])
