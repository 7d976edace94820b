"""Gets an engine file's program and packed weights for each target of an export, or says why it can't be exported."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass

from tensorglass.api.engine import core_of
from tensorglass.api.loading import load_engine
from tensorglass.api.saving import program_to_save
from tensorglass.backends.cpu.isa import AVX2, AVX512, ISAS, NEON, CpuTarget, select_target
from tensorglass.backends.selection import family_of
from tensorglass.engine.instance import Instance
from tensorglass.engine.unlinked import open_unlinked
from tensorglass.errors import FileError, OptionError, UnsupportedOperator, UnsupportedSystem
from tensorglass.export.interface import MAX_RANK
from tensorglass.program import abi
from tensorglass.program.engine_file import LANGUAGE, SPEECH, EngineFile
from tensorglass.program.program import Program
from tensorglass.tasks.embedding.description import EMBEDDER, RERANKER

# By the section that its file has. The first match wins.
_TASKS = {SPEECH: "a transcriber", LANGUAGE: "a language model", EMBEDDER: "an embedder", RERANKER: "a reranker"}


@dataclass(frozen=True)
class ExportVariant:
    """A model as it is compiled for one target. `instance` has the weights and the state that `program` reads."""

    target: CpuTarget
    program: Program
    instance: Instance


def check_exportable(file: EngineFile) -> None:
    """Raise, with the reason and the way forward, if running the file's engine takes more than generated code."""
    name = file.container.name
    if sys.platform != "linux":
        raise UnsupportedSystem("An export is a library for Linux, and is made on Linux. Copy the engine file there.")
    for section, task in _TASKS.items():
        if section in file.container.sections:
            raise UnsupportedOperator(
                f"'{name}' is {task}, whose tokenizer and request loop run in Python. Either compile the bare model, "
                "without --task, and tokenize in your program, or call it over HTTP through tensorglass serve."
            )
    if file.header.has_library_steps:
        raise UnsupportedOperator(
            f"'{name}' calls collectives, which need PyTorch. Compile the whole model for one rank, and export that."
        )
    if not file.is_compiled:
        raise FileError(
            f"'{name}' was saved before it was compiled, and C can't compile it. Compile it again with --example."
        )
    signature = file.interface.signature
    for argument in signature.arguments:
        if argument.dtype is None:
            raise UnsupportedOperator(
                f"'{name}' takes '{argument.name}', which is no tensor that kernels can read. Pass it as one, or "
                "make it a constant of the model."
            )
    ranks = [*(len(argument.shape or ()) for argument in signature.arguments), *map(len, signature.output_orders)]
    if max(ranks, default=0) > MAX_RANK:
        raise UnsupportedOperator(f"A tensor in C has at most {MAX_RANK} dimensions. Have '{name}' merge some.")


def variants_of(file: EngineFile, requested: Sequence[str]) -> list[ExportVariant]:
    """Give a variant for each of the `requested` targets, or else for the file's own, with the fastest first."""
    names = requested or [file.header.target]
    for name in names:
        if not family_of(name).emits_object_files:
            raise OptionError(f"An export runs on a CPU, not on {name}. Choose a --target such as cpu:avx2.")
    architectures = {select_target(name).as_built().architecture for name in names}
    if len(architectures) > 1:
        raise OptionError(f"A library is for one architecture, and {', '.join(names)} are not. Export each apart.")
    # The compiler may add a dot product to "cpu", so equal targets are known only afterwards.
    variants = {x.target: x for x in (_variant(file, name) for name in dict.fromkeys(names))}
    return sorted(variants.values(), key=lambda x: (list(ISAS).index(x.target.isa.name), not x.target.dot))


def advice_on(held: Sequence[CpuTarget]) -> list[str]:
    """Say which common CPUs an export for the targets `held` would refuse or is not tuned for, and what to ask for."""
    advice = []
    wanted = []
    plain_avx512 = CpuTarget(AVX512, AVX512)
    if any(target.has_spare_adders for target in held) and plain_avx512 not in held:
        advice.append("Its AVX-512 code is tuned for AMD's CPUs. Intel's run it too, but may be faster with their own.")
        wanted.append(plain_avx512)
    # Every server of an architecture has these features.
    baseline = AVX2 if held[0].architecture == AVX2.architecture else NEON
    if extra := [feature for feature in held[-1].features if feature not in baseline.features]:
        advice.append(f"It opens only on a CPU with {', '.join(extra)}.")
        wanted.append(CpuTarget(baseline, baseline))
    if wanted:
        options = " ".join(f"--target {target}" for target in (*held, *wanted))
        advice.append(f"To serve other CPUs too, export it with: {options}")
    return advice


def _variant(file: EngineFile, target: str) -> ExportVariant:
    """Take the file's own code if that is for `target`, whether or not it can run here. Otherwise compile its graph."""
    if not _has_code_for(file, target):
        instance = core_of(load_engine(file, trust_code=False, given={"target": target})).specializations.current
        program, backend = program_to_save(instance)
        # "cpu" may turn out to be the file's own target. Only its code and weights are sure to give the engine's bits.
        if not _has_code_for(file, backend.name):
            return ExportVariant(select_target(backend.name).as_built(), program, instance)
    file.verify()
    instance = open_unlinked(file).specializations.current
    return ExportVariant(select_target(file.header.target).as_built(), instance.program, instance)


def _has_code_for(file: EngineFile, target: str) -> bool:
    header = file.header
    is_usable = (header.target, header.system, header.calling_convention) == (target, "linux", abi.VERSION)
    return is_usable and select_target(target).as_built().architecture == header.architecture
