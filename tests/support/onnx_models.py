"""Small ONNX models for tests, and their comparison with ONNX Runtime."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tensorglass as tg

draw = np.random.default_rng(0)


def floats(*shape):
    return draw.standard_normal(shape).astype(np.float32)


class Fixed:
    """Marks an operand as an initializer."""

    def __init__(self, value, dtype=None):
        self.array = np.asarray(value, dtype)


def one_node(title, *operands, outputs=1, opset=21, dynamic=(), **attributes):
    """Make a model of one node, and its inputs. An operand is an array, `Fixed` or None.

    `dynamic` has the axes of the first operand that may have any size. `outputs` is a count, or a flag for each.
    """
    domain, _, kind = title.rpartition(".")
    names = ["" if x is None else f"x{n}" for n, x in enumerate(operands)]
    feed = {name: np.asarray(x) for name, x in zip(names, operands, strict=True) if name and not isinstance(x, Fixed)}
    inputs = []
    for name, x in feed.items():
        shape = [f"n{axis}" if name == "x0" and axis in dynamic else size for axis, size in enumerate(x.shape)]
        inputs.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), shape))
    weights = [numpy_helper.from_array(x.array, f"x{n}") for n, x in enumerate(operands) if isinstance(x, Fixed)]
    wanted = [True] * outputs if isinstance(outputs, int) else outputs
    results = [f"y{n}" if is_wanted else "" for n, is_wanted in enumerate(wanted)]
    node = helper.make_node(kind, names, results, domain=domain, **attributes)
    graph = helper.make_graph([node], kind, inputs, [onnx.ValueInfoProto(name=y) for y in results if y], weights)
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feed


def onnx_runtime(model, feed):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feed)


def assert_results(got, want, tolerance=1e-5):
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], want, strict=True):
        if theirs.dtype.kind == "f":
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
        else:
            np.testing.assert_array_equal(ours, theirs, strict=True)


def check_node(title, *operands, tolerance=1e-5, **settings):
    """Compare one node with ONNX Runtime's, and return its engine."""
    model, feed = one_node(title, *operands, **settings)
    want = onnx_runtime(model, feed)
    engine = tg.compile(model)
    assert_results(engine(**feed), want, tolerance)
    return engine


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}]> {text}')


def specializations_of(engine):
    return len(engine._core.specializations._instances)


def check_calls(model, *calls, specializations=1, tolerance=1e-5, **options):
    """Compare calls of one engine with ONNX Runtime's, and count how often it was compiled. Returns the engine."""
    engine = tg.compile(model, **options)
    for call in calls:
        feed = {x.name: np.asarray(value) for x, value in zip(model.graph.input, call, strict=True)}
        assert_results(engine(**feed), onnx_runtime(model, feed), tolerance)
    assert specializations_of(engine) == specializations
    return engine
