"""The CPU backend: machine code through LLVM, run on the thread pool."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from tensorglass.backends.cpu.isa import CpuTarget, can_run, select_target
from tensorglass.backends.interface import Backend, CompiledKernel, GraphPass, HelperCache, Listing, Tuner
from tensorglass.ir.types import DType
from tensorglass.options import Options
from tensorglass.program import abi
from tensorglass.program.engine_file import Header
from tensorglass.program.program import Code, Program
from tensorglass.program.signature import Signature
from tensorglass.runtime.host import Host
from tensorglass.runtime.native.runner import NativeRunner
from tensorglass.system.platform import architecture

if TYPE_CHECKING:
    from tensorglass.ir.graph import Graph
    from tensorglass.schedule.kernels import Kernel


@dataclass(frozen=True)
class CpuBackend(Backend):
    """Compiles for one ISA. Its methods import the compiler as they need it, so that loading a file needs no LLVM."""

    target: CpuTarget

    family = "cpu"
    uses_thread_pool = True
    emits_object_files = True
    reads_weights_in_place = False
    keeps_encodings = True
    has_control = True
    has_image_kernels = True

    @classmethod
    def select(cls, options: Options, gpu: int | None, is_language_model: bool) -> Self:
        precision = "int8" if options.precision == "int4" else options.precision  # Both use integer dot products.
        target = select_target(options.target, precision)
        # A language model mostly multiplies a row or two, where Winograd's inner product only adds steps.
        if target.has_spare_adders and (is_language_model or not options.winograd):
            target = CpuTarget(target.isa, target.machine)
        return cls(target)

    @classmethod
    def why_stored_code_cannot_run(cls, header: Header, requested: str | None) -> str | None:
        if requested not in (None, cls.family) and str(select_target(requested)) != header.target:
            return f"its code is for {header.target}, and {requested} was asked for"
        if (convention := header.calling_convention) != abi.VERSION:
            return f"release {header.release} had calling convention {convention}, and this has {abi.VERSION}"
        if (header.system, header.architecture) != (sys.platform, architecture()):
            return f"its code is for {header.system} on {header.architecture}"
        if not can_run(header.target):
            return f"its code is for {header.target}, which this CPU lacks or TENSORGLASS_ISA rules out"
        return None

    @property
    def name(self) -> str:
        return str(self.target)

    @property
    def architecture(self) -> str:
        return self.target.architecture

    @property
    def features(self) -> tuple[str, ...]:
        return self.target.features

    @property
    def host(self) -> CpuBackend:
        return self

    def for_saving(self) -> CpuBackend:
        return CpuBackend(self.target.as_built())

    def for_graph(self, graph: Graph, options: Options, is_whole_model: bool) -> CpuBackend:
        from tensorglass.ir.quantization import IntegerConvolution
        from tensorglass.passes.bfloat16_products import gains_by_bfloat16_dot
        from tensorglass.passes.packing import loses_by_pairing

        lacks_dot = not self.target.dot or self.target.has_spare_adders
        if lacks_dot and any(isinstance(node.op, IntegerConvolution) for node in graph.nodes):
            return CpuBackend(select_target(options.target, "int8"))
        # The CPUs with spare adders are AMD's, and only there is the bfloat16 dot product faster than two FMAs.
        if self.target.has_spare_adders and gains_by_bfloat16_dot(graph):
            return CpuBackend(select_target(options.target, "bfloat16"))
        # The graphs of one `torch.compile`d module must all pack alike, in order to share their weights.
        is_free_to_choose = is_whole_model and options.target in (None, self.family)
        if self.target.has_spare_adders and is_free_to_choose and loses_by_pairing(graph):
            return CpuBackend(CpuTarget(self.target.isa, self.target.machine))
        return self

    def passes(self) -> Sequence[GraphPass]:
        from tensorglass.backends.cpu.kernels.microkernels import isa_for
        from tensorglass.passes.bfloat16_products import use_bfloat16_dot
        from tensorglass.passes.block_matmuls import pack_block_weights
        from tensorglass.passes.fused_depthwise import fuse_depthwise
        from tensorglass.passes.integer_convolutions import pack_integer_weights
        from tensorglass.passes.matrix_vector import stream_matrix_vector_products
        from tensorglass.passes.packing import pack_weights
        from tensorglass.passes.scaled_weights import scale_after_multiplying
        from tensorglass.passes.winograd import use_winograd
        from tensorglass.passes.winograd_lines import use_winograd_on_lines

        def panel_width(columns: int, dtype: DType = DType.F32) -> int:
            return isa_for(self.target.isa, dtype).panel_width(columns)

        pack = functools.partial(
            pack_weights,
            panel_width=panel_width,
            operand_type=self.target.operand_type,
            may_pair=self.target.has_spare_adders,
        )
        pack_integers = functools.partial(
            pack_integer_weights,
            panel_width=self.target.isa.integer_panel_width,
            depthwise_width=2 * self.target.isa.lanes,
        )
        pack_blocks = functools.partial(pack_block_weights, panel_width=panel_width)
        winograd_on_lines = functools.partial(use_winograd_on_lines, panel_width=panel_width)
        tile_rows, _ = self.target.isa.tiles[0]
        fuse = functools.partial(fuse_depthwise, panel_width=panel_width, tile_rows=tile_rows)
        bfloat16_dot = [functools.partial(use_bfloat16_dot, panel_width=panel_width)]
        has_bfloat16_dot = self.target.operand_type("bfloat16") is DType.BF16
        return (
            stream_matrix_vector_products,
            *(bfloat16_dot if has_bfloat16_dot else ()),
            scale_after_multiplying,
            functools.partial(use_winograd, panel_width=panel_width, lanes=self.target.isa.lanes),
            winograd_on_lines,
            fuse,
            pack_integers,
            pack_blocks,
            pack,
        )

    def generate_kernel(self, kernel: Kernel, dtypes: tuple[DType, ...], helpers: HelperCache) -> CompiledKernel:
        from tensorglass.backends.cpu import codegen

        return codegen.generate_kernel(kernel, dtypes, self.target, helpers)

    def generate_launcher(self, helpers: HelperCache) -> Code:
        from tensorglass.backends.cpu import codegen
        from tensorglass.backends.cpu.launcher import Launcher

        return codegen.cached_helper(Launcher(), self.target, helpers)

    def listings(self, kernel: Kernel, dtypes: tuple[DType, ...]) -> list[Listing]:
        from tensorglass.backends.cpu.listings import listings_of

        return listings_of(kernel, dtypes, self.target)

    def tuner(self) -> Tuner | None:
        from tensorglass.backends.cpu.tuner import CpuTuner

        return CpuTuner() if self == self.for_saving() else None

    def make_runner(
        self, model: str, program: Program, signature: Signature, host: Host | None, options: Options
    ) -> NativeRunner:
        return NativeRunner(model, program, signature, host, options.memory_limit, options.guard)
