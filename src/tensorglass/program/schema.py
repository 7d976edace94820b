"""Which classes each stored part may hold. Their names and fields are the file format, so keep them or migrate them."""

import functools

from tensorglass.ir import operators as op
from tensorglass.ir.graph import Alias, Graph, Node, Source
from tensorglass.ir.types import BlockScales, DType, TensorType
from tensorglass.program import program
from tensorglass.program.encoding import Readers, readers
from tensorglass.program.formulas import Condition, Formula
from tensorglass.program.homes import Home
from tensorglass.program.nests import Form, Nest, Parameters
from tensorglass.program.portable import Container, Described
from tensorglass.program.signature import Argument, Signature

_COMMON = (DType, TensorType, BlockScales, Source, op.View, op.LibraryCall)
INTERFACE = readers(_COMMON, (Argument, Signature, Formula, Condition, Form, Nest, Parameters, Container, Described))
PROGRAM = readers(
    _COMMON,
    (program.Compiled, program.Program, program.Buffer, program.Storage, program.Code, program.Placement),
    (program.KernelStep, program.BranchStep, program.HostStep),
)


@functools.cache
def graph_readers() -> Readers:
    """Most loads never read the graph, and so need not import these."""
    from tensorglass.ir import pointwise as pw
    from tensorglass.ir.convolution import Convolution, Slide
    from tensorglass.ir.paging import PagedAttention
    from tensorglass.ir.recurrence import CELLS, Recurrence

    by_name: Readers = {"Formula": lambda name: pw.FORMULAS[name], "Cell": lambda name, **_: CELLS[name]}
    return dict(by_name) | readers(
        (*_COMMON, Graph, Node, Alias, Home),
        (op.Input, op.Weight, op.State, op.Full, op.Iota, op.Concat, op.Gather, op.Scatter, op.Choice),
        (op.HostCall, op.Adopt),  # Library steps, and fallbacks that no result needs.
        (op.Scan, op.Sort, op.Reduce, op.Softmax, op.LayerNorm, op.RmsNorm, op.MatMul, op.Attention),
        (pw.Copy, pw.Cast, pw.Bitcast, pw.Where, Convolution, Slide, Recurrence, PagedAttention),
    )
