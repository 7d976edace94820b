"""Typed addresses, and the loads and stores through them."""

from __future__ import annotations

from typing import Any

from llvmlite import ir

from tensorglass.backends.cpu.builder.control import Control
from tensorglass.backends.cpu.builder.values import Integer, Mask, Operand, Value, llvm_type, mangled
from tensorglass.backends.cpu.isa import AVX512
from tensorglass.ir.types import DType

POINTER = ir.PointerType()


class Pointer:
    """Offsets count elements. Masked-off lanes are never touched, and load as zero."""

    def __init__(self, b: Control, raw: Any, dtype: DType) -> None:
        self.b, self.raw, self.dtype = b, raw, dtype
        self._stored = DType.U8 if dtype is DType.BOOL else dtype

    def __add__(self, offset: Integer) -> Pointer:
        if isinstance(offset, int) and offset == 0:
            return self
        raw = self.b.ir.gep(self.raw, [self.b.value(offset).raw], source_etype=llvm_type(self._stored))
        return Pointer(self.b, raw, self.dtype)

    @property
    def address(self) -> Value:
        return Value(self.b, self.b.ir.ptrtoint(self.raw, llvm_type(DType.I64)), DType.I64)

    def __getitem__(self, offset: Integer) -> Value:
        return self._loaded((self + offset)._load_whole(1))

    def __setitem__(self, offset: Integer, value: Operand) -> None:
        self.b.ir.store(self._to_store(value, 1), (self + offset).raw, align=1)

    def load(self, offset: Integer, mask: Mask = None) -> Value:
        b, at = self.b, self + offset
        if mask is None:
            return self._loaded(at._load_whole(b.lanes))
        if b.target.machine is AVX512:
            return self._loaded(self._masked_load("load", at.raw, "p0", mask))
        # Other sets' masked accesses are slow or made lane by lane, so a mask that is all on or off avoids them.
        result = b.variable(b.constant(0, self._stored, b.lanes))
        with b.if_else(b.any(~mask)) as (partial, whole):
            with partial, b.when(b.any(mask)):
                result.value = self._masked_load("load", at.raw, "p0", mask)
            with whole:
                result.value = at._load_whole(b.lanes)
        return self._loaded(result.value)

    def store(self, offset: Integer, value: Operand, mask: Mask = None) -> None:
        b, at, raw = self.b, (self + offset).raw, self._to_store(value, self.b.lanes)
        if mask is None:
            b.ir.store(raw, at, align=1)
        elif b.target.machine is AVX512:
            # LLVM 22 turns a truncation and a store of one known lane into a store of the wide element.
            truncated = self.dtype.size < 8 and self.dtype is not DType.F32
            self._masked_store("store", raw, at, "p0", b.opaque(b.broadcast(mask)) if truncated else mask)
        else:
            with b.if_else(b.any(~mask)) as (partial, whole):
                with partial:
                    self._masked_store("store", raw, at, "p0", mask)
                with whole:
                    b.ir.store(raw, at, align=1)

    def gather(self, offsets: Value, mask: Mask = None) -> Value:
        return self._loaded(self._masked_load("gather", self._addresses(offsets), f"v{self.b.lanes}p0", mask))

    def scatter(self, offsets: Value, value: Operand, mask: Mask = None) -> None:
        raw = self._to_store(value, self.b.lanes)
        self._masked_store("scatter", raw, self._addresses(offsets), f"v{self.b.lanes}p0", mask)

    def prefetch(self, offset: Integer = 0) -> None:
        """Ask for a cache line in the second level. Any address will do, mapped or not."""
        read, second_level, data = (self.b.constant(n, DType.I32).raw for n in (0, 2, 1))
        self.b.call_raw("llvm.prefetch.p0", ir.VoidType(), [(self + offset).raw, read, second_level, data])

    def atomic_load(self, offset: Integer) -> Value:
        raw = self.b.ir.load_atomic((self + offset).raw, "seq_cst", self.dtype.size, typ=llvm_type(self.dtype))
        return Value(self.b, raw, self.dtype)

    def atomic_store(self, offset: Integer, value: Integer, ordering: str = "seq_cst") -> None:
        # llvmlite's atomic store still wants a pointer that knows its element type.
        typed = self.b.ir.inttoptr((self + offset).address.raw, llvm_type(self.dtype).as_pointer())
        self.b.ir.store_atomic(self._to_store(value, 1), typed, ordering, self.dtype.size)

    def atomic_add(self, offset: Integer, value: Integer) -> None:
        self.b.ir.atomic_rmw("add", (self + offset).raw, self._to_store(value, 1), "seq_cst")

    def compare_exchange(self, offset: Integer, expected: Integer, value: Integer) -> Value:
        """Whether the word was `expected`, and so is now `value`."""
        pair = self.b.ir.cmpxchg((self + offset).raw, self._to_store(expected, 1), self._to_store(value, 1), "seq_cst")
        return Value(self.b, self.b.ir.extract_value(pair, 1), DType.BOOL)

    def _load_whole(self, lanes: int) -> Value:
        return Value(self.b, self.b.ir.load(self.raw, align=1, typ=llvm_type(self._stored, lanes)), self._stored, lanes)

    def _loaded(self, value: Value) -> Value:
        return self.b.convert(value, self.dtype)

    def _to_store(self, value: Operand, lanes: int) -> Any:
        return self.b.convert(self.b.value(value, self.dtype, lanes), self._stored).raw

    def _addresses(self, offsets: Value) -> Any:
        addresses = self.address + offsets * self.dtype.size
        return self.b.ir.inttoptr(addresses.raw, ir.VectorType(POINTER, self.b.lanes))

    def _lanes_on(self, mask: Mask) -> Any:
        return self.b.value(True if mask is None else mask, DType.BOOL, self.b.lanes).raw

    def _masked_load(self, kind: str, at: Any, at_type: str, mask: Mask) -> Value:
        zeros = self.b.constant(0, self._stored, self.b.lanes).raw
        symbol = f"llvm.masked.{kind}.{mangled(self._stored, self.b.lanes)}.{at_type}"
        return Value(
            self.b, self.b.call_raw(symbol, zeros.type, [at, self._lanes_on(mask), zeros]), self._stored, self.b.lanes
        )

    def _masked_store(self, kind: str, raw: Any, at: Any, at_type: str, mask: Mask) -> None:
        symbol = f"llvm.masked.{kind}.{mangled(self._stored, self.b.lanes)}.{at_type}"
        self.b.call_raw(symbol, ir.VoidType(), [raw, at, self._lanes_on(mask)])
