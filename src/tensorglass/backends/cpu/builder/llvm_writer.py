"""Writes an LLVM module as text, a line for each instruction.

This does the job of `llvmlite.ir`, which makes several objects for each instruction and takes several times as long,
all of it under the GIL. Nothing is checked here, since LLVM's parser and verifier check every type and use.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager

from tensorglass.backends.cpu.builder.llvm_values import (
    POINTER,
    VOID,
    LlvmType,
    LlvmValue,
    global_address,
    integer_type,
    listed,
    vector_type,
)

_BOOL = integer_type(1)
# The metadata that a branch names if its condition is likely to hold, or unlikely to.
_BRANCH_HINTS = {None: "", True: ", !prof !0", False: ", !prof !1"}
_METADATA = ('!0 = !{!"branch_weights", i32 99, i32 1}', '!1 = !{!"branch_weights", i32 1, i32 99}')


class ModuleWriter:
    """A module's functions and global variables, by symbol."""

    def __init__(self) -> None:
        self.globals: dict[str, FunctionWriter | str] = {}

    def define_function(
        self, symbol: str, returns: LlvmType, parameters: Sequence[LlvmType], attributes: str
    ) -> FunctionWriter:
        function = FunctionWriter(symbol, returns, parameters, attributes)
        self._add(symbol, function)
        return function

    def declare_function(
        self, symbol: str, returns: LlvmType, parameters: Sequence[LlvmType], attributes: str = ""
    ) -> None:
        self._add(symbol, f"declare {returns} {global_address(symbol).text}({', '.join(parameters)}) {attributes}")

    def define_variable(self, symbol: str, qualifiers: str, initial: LlvmValue) -> None:
        """Define a global variable. `qualifiers` start with its linkage, and end with `global` or `constant`."""
        self._add(symbol, f"{global_address(symbol).text} = {qualifiers} {initial.typed}")

    def declare_variable(self, symbol: str, type: LlvmType) -> None:
        self._add(symbol, f"{global_address(symbol).text} = external global {type}")

    def _add(self, symbol: str, entry: FunctionWriter | str) -> None:
        if symbol in self.globals:
            raise ValueError(f"The module already has the symbol '{symbol}'.")
        self.globals[symbol] = entry

    def text(self) -> str:
        entries = (x if isinstance(x, str) else x.text() for x in self.globals.values())
        return "\n".join([*entries, *_METADATA])


class Block:
    """A basic block. Its terminator is kept apart, so that instructions can still be added in front of it."""

    def __init__(self, label: str) -> None:
        self.label = label
        self.lines: list[str] = []
        self.terminator = ""


class FunctionWriter:
    """A function's parameters and basic blocks, and the numbers that name its values and labels."""

    def __init__(self, symbol: str, returns: LlvmType, parameters: Sequence[LlvmType], attributes: str) -> None:
        self.numbers = itertools.count()
        self.parameters = [LlvmValue(type, f"%.{next(self.numbers)}") for type in parameters]
        self._header = f"define {returns} {global_address(symbol).text}({listed(self.parameters)}) {attributes} {{"
        self._blocks: list[Block] = []

    def append_block(self) -> Block:
        self._blocks.append(Block(f".{next(self.numbers)}"))
        return self._blocks[-1]

    def text(self) -> str:
        lines = [self._header]
        for block in self._blocks:
            lines += [f"{block.label}:", *block.lines, block.terminator]
        return "\n".join([*lines, "}"])


class InstructionWriter:
    """Appends instructions to `block`, one of a function's basic blocks. Opcodes and predicates have LLVM's names."""

    def __init__(self, function: FunctionWriter, block: Block) -> None:
        self.function = function
        self.block = block

    def _assign(self, type: LlvmType, instruction: str) -> LlvmValue:
        """Append an instruction, and name its result."""
        register = f"%.{next(self.function.numbers)}"
        self.block.lines.append(f"{register} = {instruction}")
        return LlvmValue(type, register)

    def binary(self, opcode: str, x: LlvmValue, y: LlvmValue) -> LlvmValue:
        return self._assign(x.type, f"{opcode} {x.typed}, {y.text}")

    def negate(self, x: LlvmValue) -> LlvmValue:
        return self._assign(x.type, f"fneg {x.typed}")

    def compare(self, predicate: str, x: LlvmValue, y: LlvmValue, lanes: int) -> LlvmValue:
        """Compare lane by lane. `predicate` includes its opcode, as in `icmp slt`."""
        return self._assign(vector_type(_BOOL, lanes), f"{predicate} {x.typed}, {y.text}")

    def select(self, condition: LlvmValue, then: LlvmValue, otherwise: LlvmValue) -> LlvmValue:
        return self._assign(then.type, f"select {condition.typed}, {then.typed}, {otherwise.typed}")

    def cast(self, opcode: str, x: LlvmValue, to: LlvmType) -> LlvmValue:
        return x if x.type == to else self._assign(to, f"{opcode} {x.typed} to {to}")

    def bitcast(self, x: LlvmValue, to: LlvmType) -> LlvmValue:
        return self.cast("bitcast", x, to)

    def insert_element(self, vector: LlvmValue, element: LlvmValue, index: LlvmValue) -> LlvmValue:
        return self._assign(vector.type, f"insertelement {vector.typed}, {element.typed}, {index.typed}")

    def extract_element(self, vector: LlvmValue, index: LlvmValue, result: LlvmType) -> LlvmValue:
        return self._assign(result, f"extractelement {vector.typed}, {index.typed}")

    def shuffle(self, x: LlvmValue, y: LlvmValue, order: LlvmValue, result: LlvmType) -> LlvmValue:
        return self._assign(result, f"shufflevector {x.typed}, {y.typed}, {order.typed}")

    def allocate(self, type: LlvmType, count: int) -> LlvmValue:
        return self._assign(POINTER, f"alloca {type}, i32 {count}")

    def element_address(self, base: LlvmValue, element: LlvmType, index: LlvmValue) -> LlvmValue:
        return self._assign(POINTER, f"getelementptr {element}, {base.typed}, {index.typed}")

    def load(self, type: LlvmType, address: LlvmValue, is_aligned: bool = False) -> LlvmValue:
        return self._assign(type, f"load {type}, {address.typed}{_alignment(is_aligned)}")

    def store(self, x: LlvmValue, address: LlvmValue, is_aligned: bool = False) -> None:
        self.block.lines.append(f"store {x.typed}, {address.typed}{_alignment(is_aligned)}")

    def atomic_load(self, type: LlvmType, address: LlvmValue, alignment: int) -> LlvmValue:
        return self._assign(type, f"load atomic {type}, {address.typed} seq_cst, align {alignment}")

    def atomic_store(self, x: LlvmValue, address: LlvmValue, ordering: str, alignment: int) -> None:
        self.block.lines.append(f"store atomic {x.typed}, {address.typed} {ordering}, align {alignment}")

    def atomic_add(self, address: LlvmValue, x: LlvmValue) -> None:
        self._assign(x.type, f"atomicrmw add {address.typed}, {x.typed} seq_cst")

    def compare_exchange(self, address: LlvmValue, expected: LlvmValue, x: LlvmValue) -> LlvmValue:
        """Atomically replace `expected` with `x`, and return whether that happened."""
        exchange = f"cmpxchg {address.typed}, {expected.typed}, {x.typed} seq_cst seq_cst"
        pair = self._assign(f"{{{x.type}, {_BOOL}}}", exchange)
        return self._assign(_BOOL, f"extractvalue {pair.typed}, 1")

    def call(self, callee: LlvmValue, returns: LlvmType, arguments: Sequence[LlvmValue]) -> LlvmValue:
        instruction = f"call {returns} {callee.text}({listed(arguments)})"
        if returns != VOID:
            return self._assign(returns, instruction)
        self.block.lines.append(instruction)
        return LlvmValue(VOID, "")

    def empty_assembly(
        self, constraints: str, returns: LlvmType, arguments: Sequence[LlvmValue], has_side_effects: bool
    ) -> LlvmValue:
        """Call inline assembly that has no instruction, and so only hides from LLVM what the constraints name."""
        keyword = "asm sideeffect" if has_side_effects else "asm"
        return self.call(LlvmValue(POINTER, f'{keyword} "", "{constraints}"'), returns, arguments)

    def jump(self, target: Block) -> None:
        self._terminate(f"br label %{target.label}")

    def branch(self, condition: LlvmValue, then: Block, otherwise: Block, likely: bool | None = None) -> None:
        self._terminate(f"br {condition.typed}, label %{then.label}, label %{otherwise.label}{_BRANCH_HINTS[likely]}")

    def ret(self, result: LlvmValue) -> None:
        self._terminate(f"ret {result.typed}")

    def _terminate(self, instruction: str) -> None:
        assert not self.block.terminator, "The block has already ended."
        self.block.terminator = instruction

    @contextmanager
    def if_then(self, condition: LlvmValue, likely: bool | None) -> Iterator[None]:
        """Write the `with` body into blocks that run only if `condition` holds."""
        then = self.function.append_block()
        after = self.function.append_block()
        self.branch(condition, then, after, likely)
        with self._arm(then, after):
            yield
        self.block = after

    @contextmanager
    def if_else(
        self, condition: LlvmValue
    ) -> Iterator[tuple[AbstractContextManager[None], AbstractContextManager[None]]]:
        """Write a two-way branch, and give a context for the body of each way."""
        then, otherwise, after = (self.function.append_block() for _ in range(3))
        self.branch(condition, then, otherwise)
        yield self._arm(then, after), self._arm(otherwise, after)
        self.block = after

    @contextmanager
    def _arm(self, first: Block, after: Block) -> Iterator[None]:
        """Write the `with` body from the block `first` on, and jump to `after` unless the body has returned."""
        self.block = first
        yield
        if not self.block.terminator:
            self.jump(after)


def _alignment(is_aligned: bool) -> str:
    """Spell an access's alignment. Where none is stated, LLVM assumes the type's own."""
    return "" if is_aligned else ", align 1"
