"""Generates the code that asks the CPU for its features, and picks the variant to run."""

from collections.abc import Collection, Iterable
from dataclasses import replace
from enum import IntEnum

from tensorglass.backends.cpu.builder import Builder, Pointer, Value
from tensorglass.backends.cpu.builder.symbols import address_of, constant_text
from tensorglass.backends.cpu.isa import DOT_EXTENSIONS, ISAS, CpuTarget
from tensorglass.export.interface import ExportStatus
from tensorglass.export.runtime.functions import (
    GeneratedFunction,
    call_for_int,
    each_record,
    is_set,
    is_zero,
    items_of,
    return_if,
)
from tensorglass.export.runtime.messages import fail
from tensorglass.export.runtime.records import EXPORT, ExportField, ModelField, VariantField
from tensorglass.ir.types import DType


class FeatureWord(IntEnum):
    """The words in which a system reports features: x86's `cpuid` by leaf and register, or Arm's auxiliary vector."""

    LEAF_1_ECX = 0
    LEAF_7_EBX = 1
    LEAF_7_ECX = 2
    LEAF_7_1_EAX = 3
    EXTENDED_1_ECX = 4
    XCR0 = 5  # The registers that the operating system saves.
    HWCAP = 6
    HWCAP2 = 7


# The bits that must be set for each feature, by LLVM's name for it.
FEATURE_BITS: dict[str, dict[FeatureWord, int]] = {
    "fma": {FeatureWord.LEAF_1_ECX: 1 << 12},
    "popcnt": {FeatureWord.LEAF_1_ECX: 1 << 23},
    "avx": {FeatureWord.LEAF_1_ECX: 1 << 28, FeatureWord.XCR0: 0b110},
    "f16c": {FeatureWord.LEAF_1_ECX: 1 << 29},
    "bmi": {FeatureWord.LEAF_7_EBX: 1 << 3},
    "avx2": {FeatureWord.LEAF_7_EBX: 1 << 5},
    "bmi2": {FeatureWord.LEAF_7_EBX: 1 << 8},
    "avx512f": {FeatureWord.LEAF_7_EBX: 1 << 16, FeatureWord.XCR0: 0b11100000},
    "avx512dq": {FeatureWord.LEAF_7_EBX: 1 << 17},
    "avx512bw": {FeatureWord.LEAF_7_EBX: 1 << 30},
    "avx512vl": {FeatureWord.LEAF_7_EBX: 1 << 31},
    "avx512vnni": {FeatureWord.LEAF_7_ECX: 1 << 11},
    "avxvnni": {FeatureWord.LEAF_7_1_EAX: 1 << 4},
    "avx512bf16": {FeatureWord.LEAF_7_1_EAX: 1 << 5},
    "sse4a": {FeatureWord.EXTENDED_1_ECX: 1 << 6},
    "neon": {FeatureWord.HWCAP: 1 << 1},
    "dotprod": {FeatureWord.HWCAP: 1 << 20},
    "bf16": {FeatureWord.HWCAP2: 1 << 14},
}
_HAS_XGETBV = 1 << 27
_AT_HWCAP = 16
_AT_HWCAP2 = 26

_CPUID = "tensorglass_cpuid"
_XGETBV = "tensorglass_xgetbv"
# LLVM has no intrinsic for `cpuid`, and llvmlite can assemble only for the machine that it runs on.
X86_FUNCTIONS = {
    # cpuid(leaf, subleaf, results) stores EAX, EBX and ECX.
    _CPUID: bytes.fromhex(
        "53"  # push rbx
        "4989d0"  # mov r8, rdx
        "89f8"  # mov eax, edi
        "89f1"  # mov ecx, esi
        "0fa2"  # cpuid
        "418900"  # mov [r8], eax
        "41895804"  # mov [r8 + 4], ebx
        "41894808"  # mov [r8 + 8], ecx
        "5b"  # pop rbx
        "c3"  # ret
    ),
    # xgetbv() returns XCR0.
    _XGETBV: bytes.fromhex(
        "31c9"  # xor ecx, ecx
        "0f01d0"  # xgetbv
        "c3"  # ret
    ),
}


def required_bits(target: CpuTarget, held: Collection[CpuTarget]) -> list[int]:
    """Give the bits that a CPU needs in each `FeatureWord` for an export with the targets `held` to pick `target`.

    An extension with no instruction of its own, such as "fadd", runs on any CPU of its ISA. So its flag is asked for
    only if other CPUs have the plain ISA to go to.
    """
    features = list(target.features)
    if replace(target, dot="", has_dot=False) in held:
        features += (x.linux_flag for x in DOT_EXTENSIONS.values() if x.name == target.dot and not x.llvm_feature)
    return _bits_of(features)


def _bits_of(features: Iterable[str]) -> list[int]:
    words = [0] * len(FeatureWord)
    for feature in features:
        for word, bits in FEATURE_BITS[feature].items():
            words[word] |= bits
    return words


@GeneratedFunction
def choose_variant(b: Builder, model: Pointer) -> None:
    """Give a model the first variant that this CPU can run and that `TENSORGLASS_ISA` allows. Returns a status."""
    export = b.pointer(address_of(b, EXPORT))
    widest = _widest_allowed_isa(b)
    present = _read_features(b)
    missing = b.variable(0)
    with each_record(b, export[ExportField.VARIANTS]) as (_, variant):
        missing.value = _missing_feature(b, items_of(b, variant[VariantField.FEATURES]), present)
        with b.when(is_zero(b, missing.value) & (variant[VariantField.ISA] >= widest)):
            model[ModelField.VARIANT] = variant.address
            b.return_early(ExportStatus.OK)

    # The last variant asks the least of a CPU, so it is the one to explain.
    targets = export[ExportField.TARGETS]
    with b.when(is_zero(b, missing.value)):
        message = "This export has code for {text}, which TENSORGLASS_ISA rules out. Unset it, or add --target {text}."
        fail(b, ExportStatus.UNSUPPORTED_CPU, message, targets, _best_target(b, present, widest))
    with b.when(is_set(b, missing.value)):
        message = "This export has code for {text}, but this CPU lacks {text}. Export again, and add --target {text}."
        fail(b, ExportStatus.UNSUPPORTED_CPU, message, targets, missing.value, _best_target(b, present, widest))


@GeneratedFunction
def _missing_feature(b: Builder, required: Pointer, present: Pointer) -> None:
    """Return the name of the first feature whose `required` bits are not all `present`, or else null."""
    for name, words in FEATURE_BITS.items():
        for word, bits in words.items():
            return_if(b, is_set(b, required[word] & ~present[word] & bits), constant_text(b, name))


@GeneratedFunction
def _best_target(b: Builder, present: Pointer, widest: Value) -> Value:
    """Name the target of the widest ISA whose features are `present`, from the position `widest` in `ISAS` on."""
    required = b.stack_array(DType.I64, len(FeatureWord))
    for position, isa in enumerate(ISAS.values()):
        for word, bits in enumerate(_bits_of(isa.features)):
            required[word] = bits
        is_usable = is_zero(b, _missing_feature(b, required, present)) & (widest <= position)
        return_if(b, is_usable, constant_text(b, str(CpuTarget(isa, isa))))
    return constant_text(b, "")  # The last ISA needs no feature, so this is never reached.


def _widest_allowed_isa(b: Builder) -> Value:
    """Find the position in `ISAS` of the one that `TENSORGLASS_ISA` names, or fail if it names none."""
    given = b.call("getenv", constant_text(b, "TENSORGLASS_ISA"))
    widest = b.variable(0)
    with b.when(is_set(b, given)), b.when(b.call("strlen", given) > 0):
        widest.value = -1
        for position, name in enumerate(ISAS):
            is_named = is_zero(b, call_for_int(b, "strcasecmp", given, constant_text(b, name)))
            widest.value = b.where(is_named, position, widest.value)
        with b.when(widest.value < 0):
            message = f"TENSORGLASS_ISA is '{{text}}'. Set it to one of {', '.join(ISAS)}, or unset it."
            fail(b, ExportStatus.BAD_CALL, message, given)
    return widest.value


def _read_features(b: Builder) -> Pointer:
    """Fill an array with each `FeatureWord`, which is zero if this CPU has no such word."""
    words = b.stack_array(DType.I64, len(FeatureWord))
    for word in FeatureWord:
        words[word] = 0
    if b.target.architecture == "aarch64":
        words[FeatureWord.HWCAP] = b.call("getauxval", _AT_HWCAP)
        words[FeatureWord.HWCAP2] = b.call("getauxval", _AT_HWCAP2)
        return words

    def cpuid(leaf: int, subleaf: int = 0) -> dict[str, Value]:
        results = b.stack_array(DType.U32, 3)
        b.call(_CPUID, leaf, subleaf, results)
        return {name: b.convert(results[n], DType.I64) for n, name in enumerate(("eax", "ebx", "ecx"))}

    words[FeatureWord.LEAF_1_ECX] = cpuid(1)["ecx"]
    words[FeatureWord.EXTENDED_1_ECX] = cpuid(0x80000001)["ecx"]
    highest_leaf = cpuid(0)["eax"]
    with b.when(highest_leaf >= 7):
        leaf_7 = cpuid(7)
        words[FeatureWord.LEAF_7_EBX] = leaf_7["ebx"]
        words[FeatureWord.LEAF_7_ECX] = leaf_7["ecx"]
        words[FeatureWord.LEAF_7_1_EAX] = cpuid(7, 1)["eax"]
    with b.when(is_set(b, words[FeatureWord.LEAF_1_ECX] & _HAS_XGETBV)):
        words[FeatureWord.XCR0] = b.call(_XGETBV)
    return words
