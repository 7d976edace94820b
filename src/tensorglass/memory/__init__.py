"""Static memory planning, and zero-copy views of tensors. None of this needs the compiler, LLVM or PyTorch."""

from tensorglass.memory.booking import Grantor, Registrar, Registry
from tensorglass.memory.maps import Entry, MemoryMap
from tensorglass.memory.planner import Plan, plan

__all__ = ["Entry", "Grantor", "MemoryMap", "Plan", "Registrar", "Registry", "plan"]
