"""A typed vector builder over LLVM. Kernels are written against this, and never see LLVM's IR."""

from tensorglass.targets.cpu.builder.control import Variable
from tensorglass.targets.cpu.builder.function import Builder, Helper, Module
from tensorglass.targets.cpu.builder.pointers import Pointer
from tensorglass.targets.cpu.builder.values import Integer, Mask, Value

__all__ = ["Builder", "Helper", "Integer", "Mask", "Module", "Pointer", "Value", "Variable"]
