"""The nest of loops and branches that the builder is in, for value numbering and loop-invariant code motion.

Emitters spell out each address in full, and most of that arithmetic repeats. It is cheaper not to emit it than to
have LLVM parse it and take it out again, and LLVM's code generator moves no division out of a loop.
"""

from dataclasses import dataclass

from tensorglass.backends.cpu.builder.llvm_writer import InstructionWriter


@dataclass(eq=False)
class Region:
    """The body of a function, a loop or a branch. A value that is defined in it can be used until it ends."""

    depth: int
    # For a loop, the writer of the block in front of it.
    preheader: InstructionWriter | None = None

    def is_among(self, nest: list["Region"]) -> bool:
        return self.depth < len(nest) and nest[self.depth] is self


def outermost_invariant_loop(nest: list[Region], definitions: list[Region]) -> Region | None:
    """Find the outermost loop of `nest` in front of which all values from the regions `definitions` are known."""
    if not all(region.is_among(nest) for region in definitions):
        return None
    deepest = max((region.depth for region in definitions), default=0)
    return next((region for region in nest[deepest + 1 :] if region.preheader), None)
