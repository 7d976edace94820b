"""Makes an export's static library: the C interface, the launcher, and each variant's kernels and records."""

import hashlib
from dataclasses import replace

from tensorglass.backends.cpu.backend import CpuBackend
from tensorglass.backends.cpu.codegen import cached_helper
from tensorglass.backends.cpu.isa import GENERIC, CpuTarget
from tensorglass.backends.cpu.launcher import Launcher
from tensorglass.compiler.code import helper_cache
from tensorglass.export.data import DataAddress, DataWord, DataWriter
from tensorglass.export.describing import VariantDescriber
from tensorglass.export.runtime.entry_points import ENTRY_POINTS, CInterface
from tensorglass.export.runtime.features import X86_FUNCTIONS
from tensorglass.export.runtime.records import EXPORT, SHARED_POOL, ExportField, SharedPoolField
from tensorglass.export.weights_file import WeightsFile
from tensorglass.memory.planner import ALIGNMENT
from tensorglass.program.abi import WORD
from tensorglass.program.engine_file import Interface
from tensorglass.system.archives import static_library
from tensorglass.system.elf_writer import LinkedSymbol, ObjectWriter, SymbolBinding, SymbolKind


def make_library(prefix: str, interface: Interface, weights: WeightsFile) -> bytes:
    """Make the library that goes with a file of weights. Only its entry points, under `prefix`, can be seen."""
    architecture = weights.variants[0].variant.target.architecture
    writer = ObjectWriter(architecture)
    runtime = _runtime_objects(architecture)
    export = _describe_export(writer, interface, weights)
    known = {
        EXPORT: writer.define(LinkedSymbol(EXPORT, export.symbol.section, export.offset, kind=SymbolKind.OBJECT)),
        SHARED_POOL: _define_pool(writer, runtime),
    }
    for name, code in X86_FUNCTIONS.items() if architecture == "x86_64" else ():
        offset = writer.append(".text", code, 16)
        known[name] = writer.define(LinkedSymbol(name, ".text", offset, len(code), SymbolKind.FUNC))
    defined = writer.add_objects(runtime, known)
    for name, function in ENTRY_POINTS.items():
        writer.define(replace(defined[function.symbol], name=f"{prefix}_{name}", binding=SymbolBinding.GLOBAL))
    return static_library(writer.image(), writer.global_names())


def _runtime_objects(architecture: str) -> list[bytes]:
    """Compile the C interface and the launcher for every CPU of an architecture, since they run before any check."""
    baseline = replace(GENERIC, architecture=architecture)
    target = CpuTarget(baseline, baseline)
    cache = helper_cache(CpuBackend(target))
    return [cached_helper(helper, target, cache).image for helper in (CInterface(), Launcher())]


def _describe_export(writer: ObjectWriter, interface: Interface, weights: WeightsFile) -> DataAddress:
    """Add each variant's kernels and records, and give the address of the record that lists them."""
    data = DataWriter(writer)
    targets = [placed.variant.target for placed in weights.variants]
    variants = []
    for placed in weights.variants:
        kernels = writer.add_objects((code.image for code in placed.program.code), known={})
        variants.append(VariantDescriber(data, interface, placed, kernels).describe(targets))
    fields: dict[ExportField, DataWord] = {
        ExportField.VARIANTS: data.array(variants),
        ExportField.TARGETS: data.text(" and ".join(map(str, targets))),
        ExportField.STAMP: data.raw(weights.stamp),
        ExportField.FILE_BYTES: weights.size,
        ExportField.CHECKSUM: weights.checksum,
    }
    return data.record(fields)


def _define_pool(writer: ObjectWriter, runtime: list[bytes]) -> LinkedSymbol:
    """Define the thread pool's owner as a weak symbol, which a linker merges between exports with the same runtime.

    It is hidden, so a shared library has a pool of its own, and no other's workers run its code once it is unloaded.
    """
    name = f"{SHARED_POOL}_{hashlib.sha256(b''.join(runtime)).hexdigest()[:16]}"
    size = SharedPoolField.WORDS * WORD
    offset = writer.append(".bss", bytes(size), ALIGNMENT)
    return writer.define(LinkedSymbol(name, ".bss", offset, size, SymbolKind.OBJECT, SymbolBinding.WEAK))
