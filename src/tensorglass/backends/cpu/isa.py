"""The vector instruction sets, and the choice among them."""

import functools
import os
from dataclasses import dataclass

from tensorglass.errors import OptionError
from tensorglass.ir.blocks import BITS
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.system.platform import architecture, cpu_features

CACHE_LINE = 64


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


# For each set, its dot product of each precision: our name for it, LLVM's feature, and the flag that Linux lists.
DOTS = {
    ("avx512", "int8"): ("vnni", "avx512vnni", "avx512_vnni"),
    ("avx512", "bfloat16"): ("bf16", "avx512bf16", "avx512_bf16"),
    ("avx2", "int8"): ("vnni", "avxvnni", "avx_vnni"),
    ("neon", "int8"): ("dotprod", "dotprod", "asimddp"),
    ("neon", "bfloat16"): ("bf16", "bf16", "bf16"),
}


@dataclass(frozen=True)
class CpuTarget:
    """Kernels are shaped for `isa` and its `dot` product, and LLVM may use the instructions of `machine`.

    The two differ when building for another machine. LLVM then splits vectors that are too wide, and unless
    `has_dot` that instruction is spelled out in others, so the code runs here.
    """

    isa: Isa
    machine: Isa
    dot: str = ""
    has_dot: bool = False

    @property
    def architecture(self) -> str:
        return self.machine.architecture or architecture()

    @property
    def features(self) -> tuple[str, ...]:
        dots = (feature for (isa, _), (name, feature, _) in DOTS.items() if (isa, name) == (self.isa.name, self.dot))
        return (*self.machine.features, *(dots if self.has_dot else ()))

    def as_built(self) -> "CpuTarget":
        """For the machine that it is meant for."""
        return CpuTarget(self.isa, self.isa, self.dot, bool(self.dot))

    def operand_type(self, precision: str) -> DType:
        """Of activations. Without a dot product of bytes they take 16 bits, in which no pair of products saturates."""
        if precision in BITS:
            return DType.I16
        if precision == "int8":
            return {"vnni": DType.U8, "dotprod": DType.I8}.get(self.dot, DType.I16)
        return DType.BF16 if (precision, self.dot) == ("bfloat16", "bf16") else DType.F32

    def __str__(self) -> str:
        return f"cpu:{self.isa.name}" + f"+{self.dot}" * bool(self.dot)


@functools.cache
def host_isas() -> tuple[Isa, ...]:
    """The sets that this machine runs, the widest first."""
    if architecture() == "aarch64":
        return NEON, GENERIC  # Every 64-bit Arm has NEON.
    features = cpu_features()
    return *(isa for isa in (AVX512, AVX2) if features.issuperset(isa.features)), GENERIC


def usable_isas() -> list[Isa]:
    """Those of this machine's sets that `TENSORGLASS_ISA` allows."""
    cap = os.environ.get("TENSORGLASS_ISA", "").strip().lower() or AVX512.name
    if cap not in ISAS:
        raise OptionError(f"TENSORGLASS_ISA is {cap!r}. Set it to one of {', '.join(ISAS)}, or unset it.")
    allowed = list(ISAS.values())[list(ISAS).index(cap) :]
    return [isa for isa in host_isas() if isa in allowed]


def select_target(requested: str | None, precision: str = "float32") -> CpuTarget:
    """What `requested` names, or else the widest set that is usable, with any dot product that `precision` can use."""
    dots = {f"cpu:{isa}+{name}": (ISAS[isa], name, {feature, flag}) for (isa, _), (name, feature, flag) in DOTS.items()}
    if requested in (None, "cpu"):
        isa = usable_isas()[0]
        name, *spellings = DOTS.get((isa.name, precision), ("",))
        return (
            CpuTarget(isa, isa, name, True) if name and cpu_features().intersection(spellings) else CpuTarget(isa, isa)
        )
    named = {f"cpu:{name}": (isa, "", set[str]()) for name, isa in ISAS.items()} | dots
    if requested not in named:
        raise OptionError(f"There is no target {requested!r}. Choose among 'cpu', {', '.join(map(repr, named))}.")
    isa, dot, needed = named[requested]
    is_here = isa in host_isas()
    return CpuTarget(isa, isa if is_here else host_isas()[0], dot, is_here and bool(dot and cpu_features() & needed))


def can_run(built_for: str) -> bool:
    try:
        target = select_target(built_for)
    except OptionError:  # A later release's.
        return False
    return target == target.as_built() and target.isa in usable_isas()
