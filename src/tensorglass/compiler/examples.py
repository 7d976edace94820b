"""Remembers the shapes that an ONNX model's specialization was first compiled for.

A program is tuned to its example's sizes, so they are part of its key in the cache, though it serves others too. Where
the example is just whichever call came first, a later process would miss the cache on nearly every start. Compiling
for the remembered shapes finds the program again.
"""

from collections.abc import Sequence

from tensorglass.compiler.cache import digest, shared_cache
from tensorglass.compiler.job import Job
from tensorglass.compiler.keys import machine_parts
from tensorglass.frontends.onnx.model import OnnxModel
from tensorglass.program.signature import Signature

Shapes = Sequence[Sequence[int]]


def first_example(model: OnnxModel, signature: Signature, shapes: Shapes, job: Job) -> Shapes:
    """Give the shapes of the first call that had this signature's guards and values, which may be `shapes`."""
    arguments = [(x.name, [*map(str, x.shape or ())], x.pinned) for x in signature.arguments]
    guards = sorted(str(guard.holds) for guard in signature.guards)
    key = {
        "example": model.name,
        "graph": digest(model.skeleton),
        "specialization": digest(repr((arguments, guards)).encode()),
        **machine_parts(job.backend),
    }
    return shared_cache().get(key, (), lambda: tuple(map(tuple, shapes)))
