"""Describes a variant in the records that the C interface's code reads. `runtime/records.py` lays them out."""

from collections.abc import Collection, Mapping

import numpy as np

from tensorglass.backends.cpu.isa import ISAS, CpuTarget
from tensorglass.errors import UnsupportedOperator
from tensorglass.export.blame import InputBlame
from tensorglass.export.data import DataAddress, DataWord, DataWriter
from tensorglass.export.interface import DTYPE_CODES, StepInfoField, TensorField
from tensorglass.export.runtime.features import required_bits
from tensorglass.export.runtime.outputs import UNKNOWN
from tensorglass.export.runtime.records import (
    KernelCheckField,
    OperandField,
    ShapeCheckField,
    StepFaultField,
    SymbolField,
    VariantField,
)
from tensorglass.export.weights_file import PlacedVariant
from tensorglass.ir.graph import Source
from tensorglass.ir.indexing import Shape
from tensorglass.ir.sizes import Size, product, variables
from tensorglass.ir.types import TensorType
from tensorglass.program.abi import CallField, StepField
from tensorglass.program.engine_file import Interface
from tensorglass.program.formula_tape import BeyondTape
from tensorglass.program.program import THREADS, GuardStep, KernelStep, SizeStep, Step, Storage
from tensorglass.program.tape import NUMBER_BLANK, blank, without_stray_blanks
from tensorglass.runtime.checks import by_zero_message, guard_message, guarded_size, out_of_range_message
from tensorglass.runtime.native.shape_tape import ShapeTape
from tensorglass.runtime.native.step_table import TableTemplate
from tensorglass.system.elf_writer import LinkedSymbol


def shape_tape_of(interface: Interface) -> ShapeTape:
    """Compile an engine's shape checks, or refuse it if they need Python."""
    try:
        return ShapeTape(interface.signature)
    except BeyondTape as formula:
        raise UnsupportedOperator(
            f"The model computes {formula} from its inputs' shapes, which only Python can. Write that size with "
            "other arithmetic, or compile the model for fixed shapes."
        ) from None


def shown_type(stored: TensorType, order: tuple[int, ...]) -> TensorType:
    """Give an output's type as the caller sees it, from that of its buffer, whose axes are in `order`."""
    return TensorType(tuple(stored.shape[order.index(axis)] for axis in range(len(order))), stored.dtype)


def _strides(stored: Shape, order: tuple[int, ...]) -> list[Size]:
    """Give the strides, in elements, of an output that is not row-major. For one that is, give none."""
    long_axes = [axis for axis, extent in zip(order, stored, strict=True) if extent != 1]
    if long_axes == sorted(long_axes):
        return []
    return [product(stored[order.index(axis) + 1 :]) for axis in range(len(order))]


class VariantDescriber:
    """Writes the records of one variant. `kernels` are the symbols of its code."""

    def __init__(
        self, data: DataWriter, interface: Interface, placed: PlacedVariant, kernels: Mapping[str, LinkedSymbol]
    ) -> None:
        self._data = data
        self._interface = interface
        self._placed = placed
        self._kernels = kernels
        self._program = program = placed.program
        self._shape_tape = shape_tape_of(interface)
        self._blame = InputBlame(placed.variant.instance.traced(), interface.parameters.paths())

        sizes: list[Size] = [THREADS.expr, *(program.buffers[n].type.nbytes for n in program.inputs)]
        for n, order in zip(program.outputs, interface.signature.output_orders, strict=True):
            stored = program.buffers[n].type
            sizes += [stored.nbytes, *stored.shape, *_strides(stored.shape, order)]
        # The loader writes the kernels' addresses, and a model's thread count is set when it is opened.
        self._template = TableTemplate(program, address_of=lambda _: 0, threads=None, further_sizes=sizes)

    def describe(self, held: Collection[CpuTarget]) -> DataAddress:
        """Write all the records, and give the address of the variant's own. `held` are all the export's targets."""
        data = self._data
        program = self._program
        template = self._template
        shape_tape = self._shape_tape
        variant = self._placed.variant
        checks = (self._shape_check(*check) for check in shape_tape.checks)
        symbols = (
            data.record({SymbolField.REGISTER: register, SymbolField.WORD: template.symbol_words[symbol]})
            for symbol, register in shape_tape.symbol_registers.items()
            if symbol in template.symbol_words
        )
        fields: dict[VariantField, DataWord] = {
            VariantField.TARGET: data.text(str(variant.target)),
            VariantField.ISA: list(ISAS).index(variant.target.isa.name),
            VariantField.FEATURES: data.array(required_bits(variant.target, held)),
            VariantField.INPUTS: data.array(map(self._input, range(len(program.inputs)))),
            VariantField.OUTPUTS: data.array(map(self._output, range(len(program.outputs)))),
            VariantField.STEPS: data.array(map(self._step, program.steps)),
            VariantField.SHAPE_TAPE: data.array(shape_tape.instructions.ravel().tolist()),
            VariantField.SHAPE_REGISTERS: data.array(shape_tape.initial.tolist()),
            VariantField.SHAPE_CHECKS: data.array(checks),
            VariantField.SYMBOLS: data.array(symbols),
            VariantField.TAPE: data.array(template.tape.ravel().tolist()),
            VariantField.TABLE: self._table(),
            VariantField.FIRST_SECTION_END: template.section_ends[0],
            VariantField.THREADS_WORD: template.symbol_words[THREADS],
            VariantField.ARENA_WORD: template.arena_word,
            VariantField.CALL_WORDS: max([CallField.TENSORS, *template.slots]) + 1,
            VariantField.HAS_LATE_SIZES: bool(program.late_sizes),
            VariantField.STATE_OFFSET: self._placed.state_offset,
            VariantField.STATE_BYTES: variant.instance.state_block.size,
            VariantField.IS_RANDOM: variant.instance.generator is not None,
        }
        return data.record(fields)

    def _shape_check(self, register: int, otherwise: str) -> DataAddress:
        message = self._message(otherwise, len(self._shape_tape.initial), len(self._program.inputs))
        fields: dict[ShapeCheckField, DataWord] = {ShapeCheckField.REGISTER: register, ShapeCheckField.MESSAGE: message}
        return self._data.record(fields)

    def _table(self) -> DataAddress:
        words: list[DataWord] = self._template.blank.tolist()
        for number, step in enumerate(self._program.steps):
            if isinstance(step, KernelStep):
                words[number * len(StepField) + StepField.FUNCTION] = DataAddress(self._kernels[step.symbol])
        return self._data.array(words)

    def _operand(self, role: str, name: str, buffer: int, shown: TensorType) -> dict[int, DataWord]:
        """Give the fields that inputs and outputs both have, the first of which are a `tensorglass_tensor`."""
        stored = self._program.buffers[buffer].type
        extents = (extent if isinstance(extent, int) else UNKNOWN for extent in shown.shape)
        return {
            TensorField.NAME: self._data.text(name),
            TensorField.DTYPE: DTYPE_CODES[shown.dtype],
            TensorField.RANK: len(shown.shape),
            **dict(enumerate(extents, TensorField.SHAPE)),
            OperandField.LABEL: self._data.text(f"{role} '{name}'"),
            OperandField.SLOT: self._template.slots[buffer],
            OperandField.ITEM_BYTES: shown.dtype.size,
            OperandField.BYTES_WORD: self._template.size_words[stored.nbytes],
        }

    def _input(self, position: int) -> DataAddress:
        buffer = self._program.inputs[position]
        stored = self._program.buffers[buffer].type
        fields = self._operand("input", self._interface.parameters.paths()[position], buffer, stored)
        fields[OperandField.FIRST_REGISTER] = self._shape_tape.argument_registers[position]
        fields[OperandField.IS_WRITTEN] = position in self._program.mutated
        if (pinned := self._interface.signature.arguments[position].pinned) is not None:
            fields[OperandField.PINNED] = self._data.raw(np.array(pinned, stored.dtype.numpy).tobytes())
            fields[OperandField.PINNED_TEXT] = self._data.text(str(list(pinned)))
        return self._data.record(fields, max(OperandField) + 1)

    def _output(self, position: int) -> DataAddress:
        program = self._program
        buffer = program.outputs[position]
        order = self._interface.signature.output_orders[position]
        stored = program.buffers[buffer].type
        shown = shown_type(stored, order)
        words = self._template.size_words
        fields = self._operand("output", self._interface.result.paths("output")[position], buffer, shown)
        fields[OperandField.EXTENT_WORDS] = self._data.array(words[extent] for extent in shown.shape)
        if strides := _strides(stored.shape, order):
            fields[OperandField.STRIDE_WORDS] = self._data.array(words[stride] for stride in strides)
        fields[OperandField.OFFSET_WORD] = int(self._template.offset_words[buffer])
        late = [n for n, extent in enumerate(shown.shape) if not variables(extent).isdisjoint(program.late_sizes)]
        assert program.buffers[buffer].storage is (Storage.ARENA if late else Storage.OUTPUT)
        fields[OperandField.LATE_AXES] = sum(1 << axis for axis in late)
        return self._data.record(fields, max(OperandField) + 1)

    def _step(self, step: Step) -> DataAddress:
        data = self._data
        source = step.title if isinstance(step, KernelStep) else step.sources[0]
        fields: dict[int, DataWord] = {
            StepInfoField.MODULE: data.text(source.module),
            StepInfoField.OPERATION: data.text(source.operator),
            StepInfoField.LOCATION: data.text(source.location if source.file else ""),
            StepInfoField.KERNEL: data.text(step.symbol if isinstance(step, KernelStep) else ""),
        }
        if isinstance(step, KernelStep):
            fields[StepFaultField.CHECKS] = data.array(self._check(*check) for check in step.checks.items())
        else:
            fields[StepFaultField.SOURCE] = data.text(str(source))
        words = self._template.symbol_words
        if isinstance(step, GuardStep | SizeStep):
            blanks = {symbol: blank(words[symbol], NUMBER_BLANK) for symbol in self._program.late_sizes}
            message = guard_message(step, blanks) + self._blame.for_size(guarded_size(step))
            fields[StepFaultField.MESSAGE] = self._message(message, len(self._template.blank))
        if isinstance(step, SizeStep):
            fields[StepFaultField.SIZE_WORD] = words[step.symbol]
            fields[StepFaultField.LOWEST_SIZE] = step.symbol.low
        return data.record(fields, max(StepFaultField) + 1)

    def _check(self, number: int, source: Source) -> DataAddress:
        index = blank(CallField.FAULT_VALUE.value, NUMBER_BLANK)
        extent = blank(CallField.FAULT_LIMIT.value, NUMBER_BLANK)
        blame = self._blame.for_check(source)
        out_of_range = out_of_range_message(source, index, extent) + blame
        by_zero = by_zero_message(source) + blame
        fields: dict[KernelCheckField, DataWord] = {
            KernelCheckField.FAULT: number + 1,
            KernelCheckField.OUT_OF_RANGE: self._message(out_of_range, CallField.TENSORS),
            KernelCheckField.BY_ZERO: self._message(by_zero, CallField.TENSORS),
        }
        return self._data.record(fields)

    def _message(self, text: str, values: int, shapes: int = 0) -> DataAddress:
        """Store an error's text, whose blanks are filled in from so many `values`, and inputs' `shapes`."""
        return self._data.text(without_stray_blanks(text, values, shapes))
