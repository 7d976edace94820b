"""Typed addresses, and the loads and stores through them."""

from __future__ import annotations

from tensorglass.backends.cpu.builder.control import StructuredControl
from tensorglass.backends.cpu.builder.llvm_values import POINTER, VOID, LlvmValue, llvm_type, mangled, vector_type
from tensorglass.backends.cpu.builder.values import Integer, Mask, Operand, Value
from tensorglass.backends.cpu.isa import AVX512
from tensorglass.ir.types import DType


class Pointer:
    """A pointer to elements of `dtype` in the generated code.

    Indexing it loads or stores a scalar, while `load` and `store` move a vector. Offsets count elements.
    Masked-off lanes are never accessed, and load as zero.
    """

    def __init__(self, b: StructuredControl, raw: LlvmValue, dtype: DType) -> None:
        self.b = b
        self.raw = raw
        self.dtype = dtype
        self._stored = DType.U8 if dtype is DType.BOOL else dtype  # A bool is a byte in memory.

    def __add__(self, offset: Integer) -> Pointer:
        index = self.b.value(offset)
        if index.known == 0:
            return self
        raw = self.b.ir.element_address(self.raw, llvm_type(self._stored), index.raw)
        return Pointer(self.b, raw, self.dtype)

    @property
    def address(self) -> Value:
        return Value(self.b, self.b.ir.cast("ptrtoint", self.raw, llvm_type(DType.I64)), DType.I64)

    def __getitem__(self, offset: Integer) -> Value:
        return self._loaded((self + offset)._load_unmasked(1))

    def __setitem__(self, offset: Integer, value: Operand) -> None:
        self.b.ir.store(self._to_store(value, 1), (self + offset).raw)

    def load(self, offset: Integer, mask: Mask = None) -> Value:
        """Load a vector of consecutive elements."""
        b = self.b
        at = self + offset
        if mask is None:
            return self._loaded(at._load_unmasked(b.lanes))
        if b.target.machine is AVX512:
            return self._loaded(self._masked_load("load", at.raw, "p0", mask))
        # Other ISAs' masked accesses are slow or made lane by lane, so a mask that is all on or off avoids them.
        result = b.variable(b.constant(0, self._stored, b.lanes))
        with b.if_else(b.any(~mask)) as (partial, full):
            with partial, b.when(b.any(mask)):
                result.value = self._masked_load("load", at.raw, "p0", mask)
            with full:
                result.value = at._load_unmasked(b.lanes)
        return self._loaded(result.value)

    def load_strided(self, offset: Integer, stride: int) -> Value:
        """Load elements that are a small `stride` apart, by shuffling the contiguous vectors that span them."""
        b = self.b
        if stride == -1:
            forwards = (self + (offset - (b.lanes - 1)))._load_unmasked(b.lanes)
            return self._loaded(b.shuffle(forwards, None, range(b.lanes)[::-1]))
        wanted = [lane * stride for lane in range(b.lanes)]
        result = (self + offset)._load_unmasked(b.lanes)
        held = [min(element, b.lanes - 1) for element in wanted]  # The lane of `result` that has each so far.
        for part in range(1, stride):
            first = min(part * b.lanes, wanted[-1] + 1 - b.lanes)  # The last one ends at the last element.
            vector = (self + (offset + first))._load_unmasked(b.lanes)
            order = [
                b.lanes + x - first if 0 <= x - first < b.lanes else old for x, old in zip(wanted, held, strict=True)
            ]
            result = b.shuffle(result, vector, order)
            held = list(range(b.lanes))
        return self._loaded(result)

    def store(self, offset: Integer, value: Operand, mask: Mask = None) -> None:
        """Store a vector to consecutive elements. A scalar `value` is broadcast."""
        b = self.b
        at = (self + offset).raw
        raw = self._to_store(value, b.lanes)
        if mask is None:
            b.ir.store(raw, at)
        elif b.target.machine is AVX512:
            # LLVM 22 turns a truncation and a store of one known lane into a store of the wide element.
            may_be_truncated = self.dtype.size < 8 and self.dtype is not DType.F32
            if may_be_truncated:
                mask = b.opaque(b.broadcast(mask))
            self._masked_store("store", raw, at, "p0", mask)
        else:
            with b.if_else(b.any(~mask)) as (partial, full):
                with partial:
                    self._masked_store("store", raw, at, "p0", mask)
                with full:
                    b.ir.store(raw, at)

    def store_strided(self, offset: Integer, stride: int, value: Value) -> None:
        """Store a vector to elements that are `stride` apart, lane by lane. A scatter would also compute addresses."""
        first = self + offset
        for lane in range(self.b.lanes):
            first[lane * stride] = self.b.lane(value, lane)

    def gather(self, offsets: Value, mask: Mask = None) -> Value:
        return self._loaded(self._masked_load("gather", self._addresses(offsets), f"v{self.b.lanes}p0", mask))

    def scatter(self, offsets: Value, value: Operand, mask: Mask = None) -> None:
        raw = self._to_store(value, self.b.lanes)
        self._masked_store("scatter", raw, self._addresses(offsets), f"v{self.b.lanes}p0", mask)

    def prefetch(self, offset: Integer = 0) -> None:
        """Prefetch the cache line at `offset` into L2. The address need not be mapped."""
        read, second_level, data = (self.b.constant(n, DType.I32).raw for n in (0, 2, 1))
        self.b.call_raw("llvm.prefetch.p0", VOID, [(self + offset).raw, read, second_level, data])

    def atomic_load(self, offset: Integer) -> Value:
        raw = self.b.ir.atomic_load(llvm_type(self.dtype), (self + offset).raw, self.dtype.size)
        return Value(self.b, raw, self.dtype)

    def atomic_store(self, offset: Integer, value: Integer, ordering: str = "seq_cst") -> None:
        self.b.ir.atomic_store(self._to_store(value, 1), (self + offset).raw, ordering, self.dtype.size)

    def atomic_add(self, offset: Integer, value: Integer) -> None:
        self.b.ir.atomic_add((self + offset).raw, self._to_store(value, 1))

    def compare_exchange(self, offset: Integer, expected: Integer, value: Integer) -> Value:
        """Atomically replace the element with `value` if it equals `expected`, and return whether it did."""
        raw = self.b.ir.compare_exchange((self + offset).raw, self._to_store(expected, 1), self._to_store(value, 1))
        return Value(self.b, raw, DType.BOOL)

    def _load_unmasked(self, lanes: int) -> Value:
        return Value(self.b, self.b.ir.load(llvm_type(self._stored, lanes), self.raw), self._stored, lanes)

    def _loaded(self, value: Value) -> Value:
        """Convert a value from its type in memory to its type in registers."""
        return self.b.convert(value, self.dtype)

    def _to_store(self, value: Operand, lanes: int) -> LlvmValue:
        """Broadcast an operand to `lanes`, and convert it to its type in memory."""
        return self.b.convert(self.b.value(value, self.dtype, lanes), self._stored).raw

    def _addresses(self, offsets: Value) -> LlvmValue:
        addresses = self.address + offsets * self.dtype.size
        return self.b.ir.cast("inttoptr", addresses.raw, vector_type(POINTER, self.b.lanes))

    def _raw_mask(self, mask: Mask) -> LlvmValue:
        return self.b.value(True if mask is None else mask, DType.BOOL, self.b.lanes).raw

    def _masked_load(self, kind: str, at: LlvmValue, at_type: str, mask: Mask) -> Value:
        """Call `llvm.masked.<kind>`, a load or a gather. `at_type` is the mangled type of the address `at`."""
        zeros = self.b.constant(0, self._stored, self.b.lanes).raw
        symbol = f"llvm.masked.{kind}.{mangled(self._stored, self.b.lanes)}.{at_type}"
        raw = self.b.call_raw(symbol, zeros.type, [at, self._raw_mask(mask), zeros])
        return Value(self.b, raw, self._stored, self.b.lanes)

    def _masked_store(self, kind: str, raw: LlvmValue, at: LlvmValue, at_type: str, mask: Mask) -> None:
        symbol = f"llvm.masked.{kind}.{mangled(self._stored, self.b.lanes)}.{at_type}"
        self.b.call_raw(symbol, VOID, [raw, at, self._raw_mask(mask)])
