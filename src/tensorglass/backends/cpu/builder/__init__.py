"""A typed vector builder over LLVM. Kernels are written against this, and never see LLVM's IR."""

from tensorglass.backends.cpu.builder.control import StackSlot
from tensorglass.backends.cpu.builder.function import Builder, Helper, Module
from tensorglass.backends.cpu.builder.pointers import Pointer
from tensorglass.backends.cpu.builder.values import Integer, Mask, Value

__all__ = ["Builder", "Helper", "Integer", "Mask", "Module", "Pointer", "StackSlot", "Value"]
