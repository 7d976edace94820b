"""Describes each vector ISA and its register tiles, and selects the target to compile for."""

import functools
import os
from dataclasses import dataclass
from typing import NamedTuple

from tensorglass.errors import OptionError
from tensorglass.ir.blocks import BLOCK_BITS
from tensorglass.ir.sizes import ceil_divide, typical
from tensorglass.ir.types import DType
from tensorglass.system.platform import architecture, cpu_features

CACHE_LINE = 64
# With more panels than this, the faster tile gains more than equal tasks do.
MAX_EQUAL_PANELS = 16


@dataclass(frozen=True)
class Tile:
    """A microkernel's register tile: the block of a matmul's output that it accumulates in registers.

    The tile has `rows` rows (BLIS's MR), each of `vectors` vectors of `lanes` elements. `width` is BLIS's NR.
    """

    rows: int
    vectors: int
    lanes: int

    @property
    def width(self) -> int:
        return self.vectors * self.lanes


@dataclass(frozen=True)
class Isa:
    """A vector instruction set: its width in 32-bit lanes, its register tiles and the CPU features that it needs.

    `tiles` lists (rows, vectors), the fastest first. Each leaves registers for a row of B and an element of A.
    """

    name: str
    lanes: int
    tiles: tuple[tuple[int, int], ...]
    architecture: str | None
    features: tuple[str, ...]

    @property
    def accumulators(self) -> int:
        """How many vector registers a microkernel has for accumulators, beside those for its operands."""
        return max(rows * vectors for rows, vectors in self.tiles)

    def tile_for(self, columns: int) -> Tile:
        """Choose the fastest register tile for an output of `columns` columns, counting the lanes wasted on padding."""

        def cost(tile: Tile) -> float:
            # A narrow tile loads more for each multiplication, and has fewer accumulators to hide latency.
            loads_per_fma = (tile.rows + tile.vectors) / (tile.rows * tile.vectors)
            padded_columns = typical(ceil_divide(columns, tile.width)) * tile.width
            return padded_columns * (3 + loads_per_fma)

        return min((Tile(*shape, self.lanes) for shape in self.tiles), key=cost)

    def panel_width(self, columns: int) -> int:
        """Choose the width of a weight's panels: the fastest tile's, unless two vectors cut it into a few equal ones.

        A matmul of few rows has a task for each panel. 512 columns keep 16 threads busy as 16 panels, and not as 11.
        """
        fastest = self.tile_for(columns).width
        pair = 2 * self.lanes
        return pair if columns % fastest and columns % pair == 0 and columns <= MAX_EQUAL_PANELS * pair else fastest

    def integer_panel_width(self, columns: int) -> int:
        """Choose an integer kernel's panel width: two vectors, which requantize fastest, unless that pads too much."""
        pair = 2 * self.lanes
        return pair if -columns % pair <= columns // 8 else self.tile_for(columns).width

    def tile_of_width(self, width: int) -> Tile:
        return next(Tile(rows, vectors, self.lanes) for rows, vectors in self.tiles if vectors * self.lanes == width)


# No tile has more rows, since each row's address takes one of x86's 15 general registers.
MAX_TILE_ROWS = 8
# On AVX-512, a tile of 6 rows by 4 vectors is within 1% of 8 by 3.
_AVX2_FEATURES = ("avx", "avx2", "fma", "f16c", "bmi", "bmi2", "popcnt")
_AVX512_FEATURES = (*_AVX2_FEATURES, "avx512f", "avx512vl", "avx512bw", "avx512dq")
AVX512 = Isa("avx512", lanes=16, tiles=((8, 3), (8, 2), (8, 1)), architecture="x86_64", features=_AVX512_FEATURES)
AVX2 = Isa("avx2", lanes=8, tiles=((6, 2), (8, 1)), architecture="x86_64", features=_AVX2_FEATURES)
NEON = Isa("neon", lanes=4, tiles=((8, 3), (8, 2), (8, 1)), architecture="aarch64", features=("neon",))
# Without fused multiply-add each product needs a register of its own, and SSE2 has 16.
GENERIC = Isa("generic", lanes=4, tiles=((4, 2), (8, 1)), architecture=None, features=())
ISAS = {isa.name: isa for isa in (AVX512, AVX2, NEON, GENERIC)}


class DotExtension(NamedTuple):
    """An ISA extension that adds a dot-product instruction, as a target's name, LLVM and Linux each spell it."""

    name: str
    llvm_feature: str
    linux_flag: str

    def is_on_host(self) -> bool:
        return not cpu_features().isdisjoint((self.llvm_feature, self.linux_flag))


# The dot-product extensions, by ISA and precision.
DOT_EXTENSIONS = {
    ("avx512", "int8"): DotExtension("vnni", "avx512vnni", "avx512_vnni"),
    ("avx512", "bfloat16"): DotExtension("bf16", "avx512bf16", "avx512_bf16"),
    # Not an instruction, but adders beside the FMA units, for Winograd's inner product. Of the CPUs with AVX-512, only
    # AMD's have those, and only they have SSE4a.
    ("avx512", "float32"): DotExtension("fadd", llvm_feature="", linux_flag="sse4a"),
    ("avx2", "int8"): DotExtension("vnni", "avxvnni", "avx_vnni"),
    ("neon", "int8"): DotExtension("dotprod", "dotprod", "asimddp"),
    ("neon", "bfloat16"): DotExtension("bf16", "bf16", "bf16"),
}


@dataclass(frozen=True)
class CpuTarget:
    """The CPU that code is generated for.

    Kernels are tiled for `isa` and the dot-product extension named `dot`, while LLVM may use only the instructions of
    `machine`. The two differ when building for another machine, so that the code still runs here: LLVM splits vectors
    that are too wide, and unless `has_dot` the dot product is emulated.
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
        """The CPU features that LLVM may use."""
        if not self.has_dot:
            return self.machine.features
        dots = [dot for (isa, _), dot in DOT_EXTENSIONS.items() if isa == self.isa.name and dot.name == self.dot]
        return (*self.machine.features, *(dot.llvm_feature for dot in dots if dot.llvm_feature))

    @property
    def has_spare_adders(self) -> bool:
        """Whether additions run beside FMAs at full speed, so that Winograd's inner product gains."""
        return self.dot == "fadd"

    def as_built(self) -> "CpuTarget":
        """Return this target as it is compiled for a machine that has its ISA and dot product, with no emulation."""
        return CpuTarget(self.isa, self.isa, self.dot, bool(self.dot))

    def operand_type(self, precision: str) -> DType:
        """Return the type in which a matmul of `precision` takes its activations.

        Without an 8-bit dot product, int8 activations are held in 16 bits, where no pair of products saturates.
        Products with 4-bit weights are too small to saturate x86's `pmaddubsw`.
        """
        if precision == "w4a8" and (self.dot == "dotprod" or self.isa.architecture == "x86_64"):
            return DType.I8
        if precision in BLOCK_BITS:
            return DType.I16
        if precision == "int8":
            return {"vnni": DType.U8, "dotprod": DType.I8}.get(self.dot, DType.I16)
        return DType.BF16 if (precision, self.dot) == ("bfloat16", "bf16") else DType.F32

    def __str__(self) -> str:
        return f"cpu:{self.isa.name}+{self.dot}" if self.dot else f"cpu:{self.isa.name}"


@functools.cache
def host_isas() -> tuple[Isa, ...]:
    """List the ISAs that this machine supports, the widest first."""
    if architecture() == "aarch64":
        return NEON, GENERIC  # Every 64-bit Arm has NEON.
    features = cpu_features()
    supported = [isa for isa in (AVX512, AVX2) if features.issuperset(isa.features)]
    return (*supported, GENERIC)


def usable_isas() -> list[Isa]:
    """List the ISAs that this machine supports and that `TENSORGLASS_ISA` allows, the widest first."""
    cap = os.environ.get("TENSORGLASS_ISA", "").strip().lower() or AVX512.name
    if cap not in ISAS:
        raise OptionError(f"TENSORGLASS_ISA is {cap!r}. Set it to one of {', '.join(ISAS)}, or unset it.")
    allowed = list(ISAS.values())[list(ISAS).index(cap) :]
    return [isa for isa in host_isas() if isa in allowed]


def select_target(requested: str | None, precision: str = "float32") -> CpuTarget:
    """Return the target that `requested` names, such as "cpu:avx2+vnni", or the best one here for None or "cpu"."""
    if requested is None or requested == "cpu":
        return _best_host_target(precision)
    named: dict[str, tuple[Isa, DotExtension | None]] = {f"cpu:{name}": (isa, None) for name, isa in ISAS.items()}
    named |= {f"cpu:{name}+{dot.name}": (ISAS[name], dot) for (name, _), dot in DOT_EXTENSIONS.items()}
    if requested not in named:
        raise OptionError(f"There is no target {requested!r}. Choose among 'cpu', {', '.join(map(repr, named))}.")
    isa, dot = named[requested]
    is_on_host = isa in host_isas()
    machine = isa if is_on_host else host_isas()[0]
    if dot is None:
        return CpuTarget(isa, machine)
    return CpuTarget(isa, machine, dot.name, has_dot=is_on_host and dot.is_on_host())


def _best_host_target(precision: str) -> CpuTarget:
    """Choose the widest usable ISA, with its dot-product extension for `precision` if this machine has one."""
    isa = usable_isas()[0]
    dot = DOT_EXTENSIONS.get((isa.name, precision))
    if dot is not None and dot.is_on_host():
        return CpuTarget(isa, isa, dot.name, has_dot=True)
    return CpuTarget(isa, isa)


def can_run(built_for: str) -> bool:
    """Tell whether code that was compiled for the target named `built_for` can run here, under `TENSORGLASS_ISA`."""
    try:
        target = select_target(built_for)
    except OptionError:  # The target is one that a later release added.
        return False
    return target == target.as_built() and target.isa in usable_isas()
