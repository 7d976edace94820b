"""Format 1 of the engine file: the tag and the keys of every record that each section may hold.

The strings here are the format, and never change. To rename a class, change only the class. To rename a field, keep
its key and add it to `renamed`. Some values belong to the format too: the names of pointwise formulas, of recurrent
cells and of axes, and the strings in `ReductionKind`, `MatMulPrecision` and `NanPolicy`.
"""

import dataclasses
import functools
from typing import Any

from tensorglass.ir import control
from tensorglass.ir import operators as op
from tensorglass.ir.bags import EmbeddingBag
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.sampling import GridSample
from tensorglass.ir.searching import SearchSorted, TruePositions
from tensorglass.ir.sizes import Size, Symbol, Variable, variables
from tensorglass.ir.suppression import Suppress
from tensorglass.ir.types import BlockScales, DType, TensorType
from tensorglass.program import program
from tensorglass.program.constants import Described, NamedConstant
from tensorglass.program.encoding import RecordType, Schema, enumeration, record
from tensorglass.program.formulas import ShapeGuard, SizeFormula
from tensorglass.program.portable import ContainerType
from tensorglass.program.program import Storage
from tensorglass.program.pytrees import Parameters, PyTree, TreeForm
from tensorglass.program.signature import Argument, Signature
from tensorglass.weights.store import TensorLocation

DTYPE = enumeration(
    "DType",
    BOOL=DType.BOOL,
    U8=DType.U8,
    U16=DType.U16,
    U32=DType.U32,
    U64=DType.U64,
    I8=DType.I8,
    I16=DType.I16,
    I32=DType.I32,
    I64=DType.I64,
    F16=DType.F16,
    BF16=DType.BF16,
    F32=DType.F32,
    F64=DType.F64,
    U2=DType.U2,
    U4=DType.U4,
    I2=DType.I2,
    I4=DType.I4,
)

_COMMON: Schema = (
    DTYPE,
    record("TensorType", TensorType, ["shape", "dtype", "scales"]),
    record("BlockScales", BlockScales, ["axis", "block", "dtype", "bits"]),
    record("Source", Source, ["operator", "module", "file", "line"]),
    record("View", op.ViewOp, ["index", "shape"]),
    record("LibraryCall", op.Collective, ["operator", "settings", "group"]),
)

INTERFACE: Schema = (
    *_COMMON,
    record("Argument", Argument, ["name", "shape", "dtype", "foreign_dtype", "shows_layout", "row_major", "pinned"]),
    record(
        "Signature",
        Signature,
        ["arguments", "output_orders", "derived", "conditions"],
        renamed={"conditions": "guards"},
    ),
    record("SizeFormula", SizeFormula, ["function", "operands"]),
    record("Condition", ShapeGuard, ["holds", "otherwise"]),
    enumeration(
        "Form",
        TENSOR=TreeForm.TENSOR,
        CONSTANT=TreeForm.CONSTANT,
        SEQUENCE=TreeForm.SEQUENCE,
        MAPPING=TreeForm.MAPPING,
        OBJECT=TreeForm.OBJECT,
    ),
    record("Nest", PyTree, ["form", "kind", "children"]),
    record("Parameters", Parameters, ["nests", "positional"], renamed={"nests": "trees"}),
    record("Container", ContainerType, ["name", "fields"]),
    record("Described", Described, ["text"]),
    record("Named", NamedConstant, ["module", "owner", "name", "value", "text", "hashed_as"]),
)

_KERNEL_STEP = record(
    "KernelStep",
    program.KernelStep,
    ["symbol", "buffers", "scratch", "sizes", "tasks", "work", "sources", "checks", "title", "flops", "reach"],
)


def _write_kernel_step(step: program.KernelStep) -> dict[str, Any]:
    """Write a step. Format 1 stores a size argument that is just a symbol as that symbol."""
    symbols: dict[Size, Variable] = {x.expr: x for x in variables(*step.sizes)}
    return _KERNEL_STEP.write(step) | {"sizes": tuple(symbols.get(size, size) for size in step.sizes)}


def _read_kernel_step(**stored: Any) -> program.KernelStep:
    """Read a step. Format 1 has no key for a step's library, and spells it as the first word of the symbol."""
    step: program.KernelStep = _KERNEL_STEP.read(**stored)
    step = dataclasses.replace(step, sizes=tuple(x.expr if isinstance(x, Symbol) else x for x in step.sizes))
    first_word = step.symbol.partition("_")[0]
    return dataclasses.replace(step, library=first_word) if first_word in ("cublas", "cudnn") else step


CODE: Schema = (
    *_COMMON,
    record(
        "Program",
        program.Program,
        [
            "buffers",
            "steps",
            "inputs",
            "outputs",
            "mutated",
            "arena",
            "code",
            "launcher",
            "values",
            "weights",
            "rounded",
        ],
        renamed={"rounded": "quantized"},
    ),
    record("Buffer", program.Buffer, ["name", "storage", "type", "offset", "key"]),
    enumeration(
        "Storage",
        INPUT=Storage.INPUT,
        OUTPUT=Storage.OUTPUT,
        WEIGHT=Storage.WEIGHT,
        ARENA=Storage.ARENA,
        STATE=Storage.STATE,
        ADOPTED=Storage.ADOPTED,
        OBJECT=Storage.OBJECT,
        GROWING=Storage.GROWING,
    ),
    record("Code", program.Code, ["symbol", "image"]),
    record("Placement", program.Placement, ["buffer", "view", "steps"]),
    dataclasses.replace(_KERNEL_STEP, write=_write_kernel_step, read=_read_kernel_step),
    record("BranchStep", program.BranchStep, ["buffers", "expected", "target", "sources"]),
    record("SizeStep", program.SizeStep, ["buffers", "symbol", "sources"]),
    record("GuardStep", program.GuardStep, ["size", "otherwise", "sources"]),
    record("ReserveStep", program.ReserveStep, ["buffers", "sources"]),
    record("HostStep", program.HostStep, ["function", "buffers", "reason", "sources"]),
)


@functools.cache
def graph_schema() -> Schema:
    """List the records of the graph section. Most loads never read it, and so need not import these operators."""
    from tensorglass.ir import pointwise as pw
    from tensorglass.ir.activations import Activation
    from tensorglass.ir.convolution import Convolution, Window
    from tensorglass.ir.grouped import GroupedMatMul
    from tensorglass.ir.paging import PagedAttention
    from tensorglass.ir.quantization import Dequantize, IntegerConvolution, LookUp, Quantize, Unpack
    from tensorglass.ir.recurrence import CELLS, Cell, CustomGru, CustomLstm, CustomRnn, Recurrence, ResetFirstGru
    from tensorglass.ir.spans import SpanAttention

    cell = record("Cell", Cell, ["name", "gates", "states"])
    return (
        *_COMMON,
        record(
            "Graph",
            Graph,
            ["nodes", "inputs", "outputs", "updates", "names", "weights", "rounded"],
            renamed={"rounded": "quantized"},
        ),
        record("Node", Node, ["op", "inputs", "type", "sources"]),
        record("Alias", Alias, ["node", "view"]),
        record(
            "Home", TensorLocation, ["offset", "type", "view", "rounded", "scale"], renamed={"rounded": "quantized"}
        ),
        record("Input", op.Input, ["name", "type"], added=["allows_partial_update"]),
        record("Weight", op.Weight, ["name", "type"]),
        record("State", op.State, ["name", "type"]),
        record("Full", op.Full, ["literal", "type"]),
        record("Iota", op.Iota, ["value", "shape"]),
        record("Concat", op.Concat, ["axis"]),
        record("Gather", op.Gather, ["index", "lookups", "wraps"]),
        record("Scatter", op.Scatter, ["index", "lookups", "wraps", "combine"]),
        record("Choice", op.Choice),
        record("ReadSize", control.ReadSize, ["symbol"]),
        record("CheckSize", control.CheckSize, ["path", "size", "otherwise"]),
        record("LoopVariable", control.LoopVariable, ["name", "grows"]),
        record("LoopHead", control.LoopHead),
        record("Carried", control.Carried, ["type"]),
        record("Next", control.Next, ["row", "has_several_rows"]),
        record("Repeat", control.Repeat, ["path"]),
        record("Final", control.Final, ["type"]),
        # These two stand for library steps, and for fallbacks that no result needs.
        record("HostCall", op.HostCall, ["name", "function", "reason", "has_effects"]),
        record("Adopt", op.Adopt, ["type"]),
        record("Scan", op.Scan, ["combine"]),
        record("Sort", op.Sort, ["count"]),
        record("SearchSorted", SearchSorted, ["after_equals"]),
        record("TruePositions", TruePositions, ["count"]),
        record("EmbeddingBag", EmbeddingBag, ["mode", "padding"]),
        record("Suppress", Suppress, []),
        record("GridSample", GridSample, ["mode", "padding", "align_corners", "pads_taps", "channels_last"]),
        record("Reduce", op.Reduce, ["combine"]),
        record("Softmax", op.Softmax),
        record("LayerNorm", op.LayerNorm, ["eps"]),
        record("RmsNorm", op.RmsNorm, ["eps"]),
        record("MatMul", op.MatMul, ["precision"]),
        record("GroupedMatMul", GroupedMatMul, ["precision"]),
        record("Attention", op.Attention, ["scale", "causal", "undefined"]),
        record("SpanAttention", SpanAttention, ["scale", "causal", "undefined", "longest", "queries"]),
        record(
            "PagedAttention",
            PagedAttention,
            ["scale", "window"],
            added=["softcap", "has_sinks", "has_slopes", "has_biases"],
        ),
        record("Convolution", Convolution, ["slides", "precision", "direct"], renamed={"slides": "windows"}),
        record("Slide", Window, ["count", "taps", "stride", "dilation", "before"]),
        record("Recurrence", Recurrence, ["cell"], added=["gate_order"]),
        record("CustomRnn", CustomRnn, ["activations", "clip"]),
        record("CustomLstm", CustomLstm, ["activations", "clip", "is_coupled", "has_peepholes"]),
        record("CustomGru", CustomGru, ["activations", "clip"]),
        record("ResetFirstGru", ResetFirstGru, ["activations", "clip"]),
        record("IntegerConvolution", IntegerConvolution, ["windows"]),
        record("Quantize", Quantize),
        record("Dequantize", Dequantize),
        record("Unpack", Unpack, ["bits", "signed"]),
        record("LookUp", LookUp, ["book"]),
        record("Copy", pw.Copy),
        record("Cast", pw.Cast, ["dtype"]),
        record("Bitcast", pw.Bitcast, ["dtype"]),
        record("Where", pw.Where),
        record("Activation", Activation, ["name", "alpha", "beta"]),
        # These two hold Python functions, so they are found again by name.
        RecordType("Formula", pw.Formula, lambda x: {"name": x.name}, lambda name: pw.FORMULAS[name]),
        RecordType("Cell", Cell, cell.write, lambda name, **_: CELLS[name]),
    )
