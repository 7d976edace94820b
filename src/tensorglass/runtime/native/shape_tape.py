"""A signature's shape checks as a tape, which generated code runs both for Python and in an export to C."""

from collections.abc import Sequence

import numpy as np

from tensorglass.errors import InputError
from tensorglass.ir.sizes import Symbol
from tensorglass.program.abi import TapeField
from tensorglass.program.signature import Signature
from tensorglass.program.tape import Tape, fill_blanks, saturated
from tensorglass.runtime.native.step_table import RunTape


class ShapeTape:
    """The instructions that turn a call's shapes into its symbolic sizes, and into the verdict of each check.

    Each argument's rank and extents are set from the register `argument_registers[n]` on. `checks` has a register and a
    message for each check, which fails if that register is zero. Raises `BeyondTape` if a formula needs Python.
    """

    def __init__(self, signature: Signature) -> None:
        tape = Tape(late=(), known={})
        self._ranks = [len(argument.shape or ()) for argument in signature.arguments]
        given = [[tape.new_register() for _ in range(1 + rank)] for rank in self._ranks]
        self.argument_registers = [rank.number for rank, *_ in given]
        checks = signature.checks(tape, [rank for rank, *_ in given], [extents for _, *extents in given])
        self.checks = [(tape.register(holds), otherwise) for holds, otherwise in checks]
        self.symbol_registers = {
            symbol: (tape.new_register(word) if isinstance(word, int) else word).number
            for symbol, word in tape.known.items()
        }
        self.instructions = np.array(tape.sections[0], np.int64).reshape(-1, len(TapeField))
        self.initial = np.array(tape.initial, np.int64)

    def sizes_for(self, shapes: Sequence[Sequence[int]], run_tape: RunTape) -> dict[Symbol, int]:
        """Work out each symbolic size from the arguments' shapes. Raises `InputError` if they can't be served."""
        registers = self.initial.copy()
        for first, rank, shape in zip(self.argument_registers, self._ranks, shapes, strict=True):
            words = [len(shape), *map(saturated, shape[:rank])]
            registers[first : first + len(words)] = words
        run_tape(self.instructions.ctypes.data, registers.ctypes.data, 0, len(self.instructions))
        values = registers.tolist()
        for register, otherwise in self.checks:
            if not values[register]:
                raise InputError(fill_blanks(otherwise, values, shapes))
        return {symbol: values[register] for symbol, register in self.symbol_registers.items()}
