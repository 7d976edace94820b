"""Long chains of views, and of operators that change a dynamic size. Work is counted in calls, and never timed."""

import itertools
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from onnx import helper, numpy_helper
from support.helpers import assert_same, long_except

import tensorglass as tg
from tensorglass.ir import indexing, sizes

AUTO = torch.export.Dim.AUTO
# Work that is quadratic in a chain's length grows fourfold when the chain doubles.
MAX_GROWTH = 4

# Each is one link, the example's shape, and another shape to call with if the chain is dynamic.
TORCH_LINKS = {
    "shuffle": (lambda x: x.reshape(6, 35).t().reshape(-1), (210,), None),
    "shuffle and add": (lambda x: x.t().reshape(6, 35) + 1, (6, 35), None),
    "dynamic shuffle": (lambda x: x.t().reshape(x.shape), (6, 35), (4, 11)),
    "dynamic shuffle and add": (lambda x: x.t().reshape(x.shape) + 1, (6, 35), (4, 11)),
    "reflect": (lambda x: F.pad(x, (2, 1), "reflect")[..., :-3], (2, 30), (3, 17)),
    "pool": (lambda x: F.avg_pool1d(x, 3, 2, 1, ceil_mode=True), (2, 5000), (3, 4321)),
}
SHUFFLE = [("Reshape", ["six_rows"], {}), ("Transpose", [], {}), ("Reshape", ["flat"], {})]
POOL = ("MaxPool", [], {"kernel_shape": [2], "strides": [2], "pads": [0, 1], "ceil_mode": 1})
ONNX_LINKS = {
    "shuffle": (SHUFFLE, (1, 1, 210), None),
    "shuffle and negate": ([*SHUFFLE, ("Neg", [], {})], (1, 1, 210), None),
    "pool": ([POOL], (1, 1, 5000), (1, 1, 4321)),
}
CONSTANTS = {"six_rows": [6, -1], "flat": [1, 1, -1]}


def repeated(link, length):
    def chain(x):
        for _ in range(length):
            x = link(x)
        return x * 2

    return chain


def onnx_chain(link, length, dims):
    nodes = []
    for number, (kind, constants, attributes) in enumerate(link * length):
        nodes.append(helper.make_node(kind, [f"v{number}", *constants], [f"v{number + 1}"], **attributes))
    first = helper.make_tensor_value_info("v0", onnx.TensorProto.FLOAT, dims)
    last = helper.make_tensor_value_info(f"v{len(nodes)}", onnx.TensorProto.FLOAT, None)
    constants = [numpy_helper.from_array(np.array(value), name) for name, value in CONSTANTS.items()]
    graph = helper.make_graph(nodes, "chain", [first], [last], constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=9)


def counted(action, limit=sys.maxsize):
    """Run `action` with cold caches. Give its result and the calls that it made, or fail once they pass `limit`."""
    for function in (*vars(sizes).values(), *vars(indexing).values()):
        if hasattr(function, "cache_clear"):
            function.cache_clear()
    calls = itertools.count()

    def count(frame, event, _):
        if event == "call" and "/tensorglass/" in frame.f_code.co_filename and next(calls) > limit:
            pytest.fail(f"It took more than {limit:,} calls.")

    sys.setprofile(count)
    try:
        return action(), next(calls)
    finally:
        sys.setprofile(None)


@pytest.fixture(autouse=True)
def no_cache(monkeypatch):
    monkeypatch.setenv("TENSORGLASS_CACHE_BYTES", "0")
    tg.compile(torch.exp, (torch.ones(3),))  # So that no import is counted.


@pytest.mark.parametrize("name", long_except(TORCH_LINKS, *TORCH_LINKS.keys() - {"pool"}))
def test_a_pytorch_chain_takes_polynomial_work(name):
    link, shape, other_shape = TORCH_LINKS[name]
    dynamic = ({0: AUTO, 1: AUTO},) if other_shape else None
    half = 5 if name == "pool" else 7  # More pools would leave nothing of the input.

    def compile_chain(length):
        return tg.compile(repeated(link, length), (torch.ones(shape),), dynamic_shapes=dynamic, strict=True)

    _, work = counted(lambda: compile_chain(half))
    engine, _ = counted(lambda: compile_chain(2 * half), MAX_GROWTH * work)
    x = torch.randn(other_shape or shape)
    assert_same(engine(x), repeated(link, 2 * half)(x))


@pytest.mark.parametrize("name", ONNX_LINKS)
def test_an_onnx_chain_takes_polynomial_work(name):
    link, shape, other_shape = ONNX_LINKS[name]
    dims = (1, 1, "length") if other_shape else shape
    example = np.ones(shape, np.float32)
    _, work = counted(lambda: tg.compile(onnx_chain(link, 5, dims), (example,)))
    model = onnx_chain(link, 10, dims)
    engine, _ = counted(lambda: tg.compile(model, (example,)), MAX_GROWTH * work)
    x = torch.randn(other_shape or shape).numpy()
    assert_same(engine(x), onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"v0": x})[0])


@pytest.mark.parametrize("offset", [None, 1])
def test_the_index_of_a_dynamic_chain_does_not_overflow(offset):
    """Each shuffle that is composed multiplies the dividends in the index by one of the sizes."""

    def link(x):
        shuffled = x.t().reshape(x.shape)
        return shuffled if offset is None else shuffled + offset

    chain = repeated(link, 6)
    engine = tg.compile(chain, (torch.ones(3, 4),), dynamic_shapes=({0: AUTO, 1: AUTO},), guard="overflow")
    x = torch.randn(3, 100_003)
    assert torch.equal(engine(x), chain(x))


@pytest.mark.parametrize("start", ["weight", "arange"])
def test_a_long_chain_on_a_constant_is_right_and_can_be_saved(start, tmp_path):
    weight = torch.randn(6, 35)
    chain = repeated(lambda x: x.t().reshape(6, 35) + 1 if start == "arange" else x.t().reshape(6, 35), 14)

    def model(x):
        return x @ chain(weight if start == "weight" else torch.arange(210).view(6, 35)).float()

    x = torch.eye(6)
    engine, _ = counted(lambda: tg.compile(model, (x,), strict=True), 2_000_000)
    engine.save(tmp_path / "chain.tg")
    assert_same(tg.load(tmp_path / "chain.tg", trust_code=False)(x), model(x))
