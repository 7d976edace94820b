"""Recording, comparing, profiling and the report page, on programs whose data decides their sizes and their steps."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from support.onnx_models import onnx_runtime
from support.pages import listed_steps, profile_of, report_of

import tensorglass as tg

X = np.random.default_rng(0).standard_normal((6, 8)).astype(np.float32)
W = np.random.default_rng(1).standard_normal((8, 8)).astype(np.float32) / 4
CONSTANTS = "int64[1] first = {0}, int64[1] second = {1}, bool yes = {1}, float zero = {0}"


def parse(signature, body, cut=0.0, gain=2.0):
    constants = f"<{CONSTANTS}, float cut = {{{cut}}}, float gain = {{{gain}}}>"
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 17]> net {signature} {constants} {{ {body} }}')


def picking(**constants):
    """Keep the rows whose sums are large enough, and go on with those."""
    body = """
        sums = ReduceSum <keepdims = 0> (x, second)
        mask = Greater (sums, cut)
        kept = Compress <axis = 0> (x, mask)
        mixed = MatMul (kept, w)
        scaled = Mul (mixed, gain)
        bent = Tanh (scaled)
        y = MatMul (bent, w)
        unused = NonZero (x)"""
    return parse("(float[n,8] x, float[8,8] w) => (float[?,8] y)", body, **constants)


def looping(**constants):
    """Append a row in each iteration, so that each multiplies more rows than the last."""
    body = """
        start = Sqrt (x)
        grown, sums = Loop (count, yes, start) <body = step (int64 i, bool c, float[?,8] rows)
            => (bool more, float[?,8] longer, float total) {
            more = Identity (c)
            mixed = MatMul (rows, w)
            scaled = Mul (mixed, gain)
            head = Slice (scaled, first, second, first)
            longer = Concat <axis = 0> (scaled, head)
            total = ReduceSum <keepdims = 0> (longer)
        }>
        bent = Tanh (grown)
        y = MatMul (bent, w)"""
    return parse("(float[n,8] x, float[8,8] w, int64 count) => (float[?,8] y, float[?] sums)", body, **constants)


def ranking(**constants):
    """The data decides the result's rank, so each side is a specialization, and a call may have to start again."""
    body = """
        total = ReduceSum <keepdims = 0> (x)
        is_large = Greater (total, cut)
        y = If (is_large) <then_branch = a () => (p) { p = Unsqueeze (x, first) },
                           else_branch = b () => (q) { q = Neg (x) }>"""
    return parse("(float[n,8] x) => (y)", body, **constants)


def looped(count):
    return {"x": abs(X), "w": W, "count": np.array(count)}


CALLS = {
    "late sizes": (picking, [{"x": x, "w": W} for x in (X, abs(X), -abs(X), X[:3])], "kept mixed scaled bent y"),
    "loop": (looping, [looped(count) for count in (3, 0, 1)], "start grown sums bent y"),
    "restart": (ranking, [{"x": x} for x in (abs(X), -abs(X), abs(X))], "total is_large y"),
}


def values_in_onnx_runtime(model, feed, names):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    return dict(zip(names, onnx_runtime(model, feed), strict=True))


@pytest.mark.parametrize("options", [{}, {"guard": "overflow"}], ids=str)
@pytest.mark.parametrize("case", CALLS)
def test_a_dump_has_each_call_once_with_its_true_tensors(case, options, tmp_path):
    make, feeds, names = CALLS[case]
    engine = tg.compile(make(), check_finite=True, **options)
    with engine.dump(tmp_path, "*"):
        for feed in feeds:
            engine(**feed)
    iterations = tg.load_dumps(tmp_path)
    assert [(x.number, x.error) for x in iterations] == [(number, None) for number in range(len(feeds))]
    for iteration, feed in zip(iterations, feeds, strict=True):
        assert set(names.split()) <= set(iteration)
        computed = [name for name in iteration if name not in feed]
        for name, want in values_in_onnx_runtime(make(), feed, computed).items():
            if not (name == "sums" and not want.size):  # ONNX Runtime can't tell the rank of rows that it never made.
                np.testing.assert_allclose(iteration[name], want, 1e-4, 1e-5, err_msg=name, strict=True)


def test_a_loops_result_is_read_from_its_buffer():
    engine = tg.compile(looping())
    with engine.record("grown") as recording:
        engine(**looped(2))
    assert not recording[0].recomputed


@pytest.mark.parametrize("case", CALLS)
def test_a_sound_model_agrees_with_onnx_runtime(case):
    make, feeds, names = CALLS[case]
    engine = tg.compile(make())
    for feed in feeds[:3]:
        comparison = tg.compare(engine, make(), feed)
        assert comparison.first is None and set(names.split()) <= {layer.name for layer in comparison.layers}


@pytest.mark.parametrize(("case", "faulty"), [("late sizes", ["scaled"]), ("loop", ["grown", "sums"])])
def test_a_fault_is_blamed_on_its_layer(case, faulty):
    make, feeds, _ = CALLS[case]
    comparison = tg.compare(tg.compile(make(gain=2.5)), make(), feeds[0])
    assert comparison.first.name == faulty[0]
    # A tensor that is never stored passes its error on to the next that is.
    assert [x.name for x in comparison.layers if x.own_error > 1e-4 and x.name != "bent"] == faulty


@pytest.mark.parametrize(("case", "faulty"), [("late sizes", "mask"), ("restart", "is_large")])
def test_a_wrong_size_is_blamed_on_what_decided_it(case, faulty):
    make, feeds, _ = CALLS[case]
    comparison = tg.compare(tg.compile(make(cut=99.0)), make(), feeds[0])
    assert comparison.first.name == faulty and comparison.layers[-1].error == np.inf


def test_a_layer_after_a_loop_has_only_its_own_kernels():
    layers = {x.name: x for x in tg.compare(tg.compile(looping()), looping(), looped(2)).layers}
    assert len(layers["bent"].kernels) == 1 < len(layers["grown"].kernels)


def test_a_reproducer_runs_at_the_late_sizes_and_refuses_a_loop(tmp_path):
    comparison = tg.compare(tg.compile(picking(gain=2.5)), picking(), {"x": X, "w": W})
    script = comparison.write_reproducer(tmp_path)
    result = subprocess.run([sys.executable, script], capture_output=True, text=True, timeout=120)
    assert result.returncode == 1 and "bent" in result.stdout and not result.stderr
    with pytest.raises(tg.OptionError, match="A loop computes 'grown'"):
        tg.compare(tg.compile(looping(gain=2.5)), looping(), looped(2)).write_reproducer(tmp_path)


def test_check_finite_tells_a_loop_from_what_comes_before_it():
    engine = tg.compile(looping(gain=1e30), check_finite=True)
    for feed, operator in (looped(3), "onnx.Loop"), (looped(3) | {"x": X}, "onnx.Sqrt"):
        with pytest.raises(tg.NotFinite) as caught:
            engine(**feed)
        assert caught.value.operator == operator


def test_a_saved_engine_starts_a_call_again_too(tmp_path):
    tg.compile(ranking()).save(tmp_path / "model.tg")
    for x in abs(X), -abs(X):
        np.testing.assert_array_equal(
            tg.load(tmp_path / "model.tg")(x), onnx_runtime(ranking(), {"x": x})[0], strict=True
        )


@pytest.mark.parametrize("suffix", [".json", ".xplane.pb"])
def test_a_profile_has_each_iteration_with_its_own_work(suffix, tmp_path):
    profile = profile_of((tg.compile(looping()), *looped(4).values()))
    profile.save(tmp_path / f"profile{suffix}")
    for found in profile, tg.load_profile(tmp_path / f"profile{suffix}"):
        kernels = [x for x in found.events if x.kind.value == "kernel"]
        matmuls = [x for x in kernels if x.name.startswith("matmul") and "iteration" in x.details]
        assert [(x.details["iteration"], x.details["flops"]) for x in matmuls] == [
            (n, 2 * (len(X) + n) * W.size) for n in range(4)
        ]
        assert {x.details["operator"] for x in matmuls} == {"onnx.MatMul"}
        rows = found.rows("kernel")
        assert sum(row.calls for row in rows) == len(kernels)
        assert sum(row.seconds for row in rows) == pytest.approx(sum(x.end - x.start for x in kernels) / 1e9)


@pytest.mark.parametrize("case", ["late sizes", "loop"])
def test_the_page_shows_a_comparison_and_a_profile(case, visit, tmp_path):
    make, (feed, *_), _ = CALLS[case]
    engine = tg.compile(make())
    page = visit(report_of(engine, tmp_path, tg.compare(engine, make(), feed), profile_of((engine, *feed.values()))))
    assert len(listed_steps(page)) > len(engine.report.kernels)
    text = page.locator("body").inner_text()
    assert "The data decides" in text and "These are not the times" not in text
