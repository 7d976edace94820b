"""An ONNX model's specializations: one store of weights for them all, and files that serve every call."""

import gc
import logging
import weakref

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from support.helpers import run_python

import tensorglass as tg
from tensorglass.api.engine import core_of
from tensorglass.compiler import specializations
from tensorglass.program.container import Container
from tensorglass.weights.shared import WeightStore, gathered

draw = np.random.default_rng(0)
W, V = draw.standard_normal((2, 256, 256)).astype(np.float32)
X = draw.standard_normal((3, 256)).astype(np.float32)


def parse(text, **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> g {text}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def summed_along_a_given_axis():
    """No program serves both axes, since each gives another shape."""
    text = (
        "(float[n,256] x, int64[1] axis) => (float[?] y) { h = MatMul (x, w) y = ReduceSum <keepdims = 0> (h, axis) }"
    )
    return parse(text, w=W)


def check_sum(engine, axis, tolerance=1e-3):
    np.testing.assert_allclose(engine(X, np.array([axis])), (X @ W).sum(axis), atol=tolerance)


def branching_on_a_size():
    """One row is multiplied by `w`, and more rows by `v`. The results differ in rank."""
    text = """(float[n,256] x) => (float[] y) {
        rows = Shape <end = 1> (x)
        single = Equal (rows, one)
        y = If (single) <then_branch = a () => (float[256] p) { h = MatMul (x, w) p = Squeeze (h, zero) },
                         else_branch = b () => (float[n,256] q) { q = MatMul (x, v) }> }"""
    return parse(text, w=W, v=V, one=[1], zero=[0])


def address_of_weights(instance):
    largest = max(
        (x for x in instance.runner.program.buffers if x.storage.name == "WEIGHT"), key=lambda x: x.type.nbytes
    )
    return instance.weight_address + largest.offset


def test_the_store_keeps_one_copy_of_each_buffer_for_as_long_as_it_is_used():
    common, other = draw.integers(256, size=(2, 4096), dtype=np.uint8)
    nearly = common.copy()
    nearly[-1] ^= 1
    store = WeightStore()
    first = store.add(np.concatenate([common, other]), {0: 4096, 4096: 4096})
    block = np.concatenate([nearly, common])
    second = store.add(block, {0: 4096, 4096: 4096})
    assert second[4096] is first[0] and not np.shares_memory(second[0], block)
    assert np.array_equal(gathered(second, 8192), block)
    dropped = weakref.ref(first[4096])
    del first
    assert dropped() is None


@pytest.mark.parametrize("options", [{}, {"guard": "overflow"}], ids=str)
def test_specializations_read_one_copy_of_the_weights(options):
    engine = tg.compile(summed_along_a_given_axis(), **options)
    instances = []
    for axis in 0, 1, 0:
        check_sum(engine, axis)
        instances.append(core_of(engine).specializations.current)
    assert instances[0] is instances[2] is not instances[1]
    assert address_of_weights(instances[0]) == address_of_weights(instances[1])


def test_weights_outlive_the_specialization_that_packed_them(monkeypatch):
    monkeypatch.setattr(specializations, "MAX_SPECIALIZATIONS", 1)
    engine = tg.compile(summed_along_a_given_axis())
    for axis in 0, 1, -1, 0:
        check_sum(engine, axis)
        gc.collect()


@pytest.mark.parametrize("trust_code", [True, False])
@pytest.mark.parametrize("calls", [(), (0,), (0, 1)], ids=str)
def test_a_saved_engine_serves_every_call_and_holds_its_weights_once(calls, trust_code, tmp_path):
    engine = tg.compile(summed_along_a_given_axis())
    for axis in calls:
        check_sum(engine, axis)
    engine.save(tmp_path / "a.tg")
    assert (tmp_path / "a.tg").stat().st_size < 1.25 * W.nbytes
    tg.load(tmp_path / "a.tg").save(tmp_path / "b.tg")
    loaded = tg.load(tmp_path / "b.tg", trust_code=trust_code)
    addresses = set()
    for axis in 0, 1:
        check_sum(loaded, axis)
        addresses.add(address_of_weights(core_of(loaded).specializations.current))
    assert len(addresses) == 1
    loaded.save(tmp_path / "c.tg")
    assert (tmp_path / "c.tg").stat().st_size < 1.25 * W.nbytes
    check_sum(tg.load(tmp_path / "c.tg"), 0)


@pytest.mark.parametrize("calls", [(3,), (1, 3), (3, 1)], ids=str)
def test_the_weights_of_a_branch_that_was_not_compiled_are_saved_too(calls, tmp_path):
    engine = tg.compile(branching_on_a_size())
    for rows in calls:
        engine(X[:rows])
    engine.save(tmp_path / "a.tg")
    assert (tmp_path / "a.tg").stat().st_size < 1.25 * (W.nbytes + V.nbytes)
    loaded = tg.load(tmp_path / "a.tg")
    np.testing.assert_allclose(loaded(X[:1]), X[0] @ W, atol=1e-3, strict=True)
    np.testing.assert_allclose(loaded(X), X @ V, atol=1e-3, strict=True)


def test_a_saved_engine_needs_no_external_data_and_leaves_the_message_alone(tmp_path):
    model = parse(
        "(float[n,256] x, int64[1] axis) => (float[] y) { h = Gemm (x, w, b) y = ReduceSum (h, axis) }", w=W, b=V[0]
    )
    before = model.SerializeToString()
    tg.compile(model)
    assert model.SerializeToString() == before
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="data", size_threshold=0)
    tg.compile(tmp_path / "m.onnx").save(tmp_path / "a.tg")
    (tmp_path / "data").unlink()
    got = tg.load(tmp_path / "a.tg")(X, np.array([0]))
    np.testing.assert_allclose(got, (X @ W + V[0]).sum(0, keepdims=True), atol=1e-3)


def test_later_specializations_keep_the_options_of_the_first(tmp_path):
    model = summed_along_a_given_axis()
    model.graph.node[0].name = "/layer/MatMul"
    tg.compile(model, (X, np.array([0])), precision="int8", keep_float32=["layer"]).save(tmp_path / "a.tg")
    check_sum(loaded := tg.load(tmp_path / "a.tg"), 1)
    assert loaded.report.precision == "int8"


@pytest.mark.parametrize("calls_before_saving", [0, 1])
def test_specializations_and_saved_engines_draw_from_one_sequence(calls_before_saving, tmp_path):
    text = """(float[1,1] x, int64[1] axis) => (float[?] y) {
        noise = RandomUniformLike (x)
        y = ReduceSum <keepdims = 0> (noise, axis) }"""
    reference = tg.compile(parse(text), seed=5)
    want = [reference(X[:1, :1], np.array([0])).item() for _ in range(4)]
    engine = tg.compile(parse(text), seed=5)
    got = []
    for number, axis in enumerate([0, 1, 0, 1]):
        if number == calls_before_saving:
            engine.save(tmp_path / "a.tg")
            engine = tg.load(tmp_path / "a.tg")
        got.append(engine(X[:1, :1], np.array([axis])).item())
    assert got == want and len(set(want)) == 4


def test_a_damaged_onnx_graph_is_blamed_on_the_file(tmp_path, caplog):
    tg.compile(summed_along_a_given_axis(), (X, np.array([0]))).save(path := tmp_path / "a.tg")
    data = bytearray(path.read_bytes())
    data[Container(path).sections["onnx"][0] + 9] ^= 1
    (tmp_path / "b.tg").write_bytes(data)
    with caplog.at_level(logging.INFO, "tensorglass"):
        check_sum(loaded := tg.load(tmp_path / "b.tg"), 0)
    assert "Compiling" not in caplog.text
    with pytest.raises(tg.FileError, match="damaged in its onnx"):
        check_sum(loaded, 1)


def test_the_stored_specialization_runs_without_the_onnx_package(tmp_path):
    tg.compile(summed_along_a_given_axis(), (X, np.array([0]))).save(tmp_path / "a.tg")
    run_python(f"""
        import sys
        sys.modules["onnx"] = None
        import numpy as np, tensorglass as tg
        engine, x = tg.load({str(tmp_path / "a.tg")!r}), np.ones((2, 256), "f")
        assert engine(x, np.array([0])).shape == (256,) and "tensorglass.compiler" not in sys.modules
        try:
            engine(x, np.array([1]))
            sys.exit("it ran")
        except tg.InputError as error:
            assert "needs the package onnx" in str(error), error
    """)
