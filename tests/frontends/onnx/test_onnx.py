import collections
import itertools
import logging
import os
import pickle

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
import transformers
from onnx import helper, numpy_helper
from onnx.reference import ReferenceEvaluator
from support import onnx_nodes
from support.helpers import assert_same, kernel_kinds, run_python, with_statistics
from support.hub import skip_if_hub_is_unreachable

import tensorglass as tg
from tensorglass.frontends.onnx.functions import why_missing
from tensorglass.frontends.onnx.model import MAX_NODES, Operation
from tensorglass.onnx import backend

draw = np.random.default_rng(0)


def floats(*shape):
    return draw.standard_normal(shape).astype(np.float32)


def parse(text, opset=17, functions="", **weights):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : {opset}, "my" : 1]> g {text} {functions}')
    model.graph.initializer.extend(numpy_helper.from_array(np.asarray(x), name) for name, x in weights.items())
    return model


def agrees(model, *inputs, engine=None, tolerance=1e-5):
    engine = engine or tg.compile(model)
    want = ReferenceEvaluator(model).run(
        None, {x.name: array for x, array in zip(model.graph.input, inputs, strict=True)}
    )
    got = engine(*inputs)
    for ours, theirs in zip(got if isinstance(got, tuple) else [got], want, strict=True):
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, strict=True)
    return engine


def operators(engine):
    graph = engine._core.specializations.current.traced()
    return {node.op.label for node in graph.needed_by(graph.outputs)}


@pytest.mark.parametrize("share", range(4))
@pytest.mark.long
def test_onnx_node_tests_pass_or_are_refused(share):
    outcomes = {case.name: onnx_nodes.outcome(case) for case in onnx_nodes.cases()[share::4]}
    assert {name: detail for name, (result, detail) in outcomes.items() if result == "failed"} == {}
    assert collections.Counter(result for result, _ in outcomes.values())["passed"] >= 0.84 * len(outcomes)


@pytest.mark.hub
def test_someone_elses_minilm_without_pytorch(tmp_path):
    from huggingface_hub import hf_hub_download

    with skip_if_hub_is_unreachable():
        path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    run_python(f"""
        import sys
        sys.modules["torch"] = sys.modules["onnxruntime"] = None
        import tensorglass as tg
        tg.compile({path!r}).save({str(tmp_path / "a.tg")!r})
    """)
    engine, session = tg.load(tmp_path / "a.tg"), onnxruntime.InferenceSession(path)
    assert kernel_kinds(engine).count("attention") == 6 and {"gelu", "layernorm"} <= operators(engine)
    for shape in (1, 1), (3, 17), (2, 200):
        mask = (np.arange(shape[1]) <= draw.integers(shape[1], size=(shape[0], 1))).astype(np.int64)
        feed = {"input_ids": draw.integers(30000, size=shape), "attention_mask": mask, "token_type_ids": 1 - mask}
        assert np.abs(engine(**feed) - session.run(None, feed)[0]).max() < 1e-4


class First(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x)[0]


SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 24}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("config", "found"),
    [
        (transformers.BertConfig(**SMALL), {"attention", "gelu", "layernorm"}),
        pytest.param(
            transformers.LlamaConfig(**SMALL, num_key_value_heads=2, use_cache=False),
            {"attention", "rmsnorm"},
            marks=pytest.mark.long,
        ),
        (transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1]), {"convolution"}),
    ],
    ids=lambda x: getattr(x, "model_type", ""),
)
def test_what_pytorch_exports_serves_every_size(config, found, tmp_path, caplog):
    model = with_statistics(First(transformers.AutoModel.from_config(config)))
    image = config.model_type == "resnet"

    def example(batch, length):
        return torch.randn(batch, 3, length + 20, 33) if image else torch.randint(50, (batch, length))

    dims = ({0: "batch", 1 + image: "length"},)
    torch.onnx.export(model, (example(2, 9),), tmp_path / "m é.onnx", dynamic_shapes=dims, verbose=False)
    engine = tg.compile(tmp_path / "m é.onnx")
    with caplog.at_level(logging.INFO, "tensorglass"):
        for x in example(1, 1), example(3, 21):
            assert_same(engine(x), model(x), 1e-4)
    assert found <= operators(engine) and "Compiling" not in caplog.text


ATTENTION = """(float[2,3,6,6] q, float[2,3,6,6] k, float[2,3,6,6] v, float[2,1,1,6] mask) => (float[2,3,6,6] y) {
    kt = Transpose <perm = PERM> (k)
    raw = MatMul (q, kt)
    scaled = Div (raw, root)
    masked = Add (scaled, mask)
    weights = Softmax <axis = AXIS> (masked)
    y = MatMul (weights, v)
}"""


@pytest.mark.parametrize(
    ("perm", "axis", "opset", "matches"),
    [
        ("[0,1,3,2]", -1, 17, True),
        ("[0,1,2,3]", 3, 11, True),  # Still attention, with other keys.
        ("[0,1,3,2]", 2, 17, False),
        ("[0,1,3,2]", 1, 17, False),
    ],
)
def test_attention_matches_only_along_its_axis(perm, axis, opset, matches):
    model = parse(ATTENTION.replace("PERM", perm).replace("AXIS", str(axis)), opset, root=np.float32(3))
    mask = floats(2, 1, 1, 6)
    mask[1] = -np.inf  # A softmax over nothing is NaN, and must stay so.
    with np.errstate(invalid="ignore"):
        assert ("attention" in kernel_kinds(agrees(model, *floats(3, 2, 3, 6, 6), mask))) == matches


def test_attention_matches_with_a_position_bias_and_a_mask():
    text = ATTENTION.replace("PERM", "[0,1,3,2]").replace("AXIS", "-1")
    text = text.replace("masked = Add (scaled, mask)", "biased = Add (bias, scaled)  masked = Add (biased, mask)")
    model = parse(text, root=np.float32(3), bias=floats(3, 6, 6))
    assert "attention" in kernel_kinds(agrees(model, *floats(3, 2, 3, 6, 6), floats(2, 1, 1, 6)))


def test_softmax_before_opset_13_takes_all_the_later_axes():
    model, x = parse("(float[2,3,4] x) => (float[2,3,4] y) { y = Softmax <axis = 1> (x) }", 11), floats(2, 3, 4)
    assert_same(tg.compile(model)(torch.tensor(x)), torch.tensor(x).flatten(1).softmax(1).view(2, 3, 4))


NORM = """(float[5,5] x) => (float[5,5] y) {
    mean = ReduceMean <axes = [%d], keepdims = %d> (x)
    centred = Sub (x, mean)
    squares = Pow (centred, power)
    variance = ReduceMean <axes = [%d]> (squares)
    padded = Add (variance, eps)
    root = Sqrt (padded)
    y = Div (centred, root)
}"""


@pytest.mark.parametrize(
    ("settings", "power", "found"),
    [
        ((-1, 1, 1), 2, {"layernorm"}),
        ((0, 1, 1), 2, {"rmsnorm"}),
        ((1, 0, 1), 2, {"rmsnorm"}),
        ((1, 1, 0), 2, set()),
        ((1, 1, 1), 4, set()),
    ],
)
def test_norms_match_exactly(settings, power, found):
    engine = agrees(parse(NORM % settings, power=np.float32(power), eps=np.float32(0.1)), floats(5, 5))
    assert operators(engine) & {"layernorm", "rmsnorm"} == found


@pytest.mark.parametrize(("root", "gated", "matches"), [(2**0.5, "x", True), (1.414, "x", False), (2**0.5, "a", False)])
def test_gelu_matches_exactly(root, gated, matches):
    text = f"""(float[9] x) => (float[9] y) {{
        a = Div (x, root)  b = Erf (a)  c = Add (one, b)  d = Mul (half, {gated})  y = Mul (c, d) }}"""
    model = parse(text, root=np.float32(root), one=np.float32(1), half=np.float32(0.5))
    assert ("gelu" in operators(agrees(model, floats(9)))) == matches


RESHAPE = (
    "(float[n,6] x, int64[2] shape) => (float[a,b] y, float[n,300] z) { y = Reshape (x, shape) z = MatMul (x, w) }"
)


def test_an_inferred_size_in_another_place_compiles_again(caplog, tmp_path):
    model = parse(RESHAPE, w=floats(6, 300))
    engine = tg.compile(model)
    with caplog.at_level(logging.INFO, "tensorglass"):
        for rows, shape in (4, [-1, 3]), (7, [-1, 3]), (4, [2, -1]), (4, [-1, 3]):
            agrees(model, floats(rows, 6), np.array(shape), engine=engine)
    assert caplog.text.count("for another case") == 2  # The first was compiled for a shape with no -1.
    with pytest.raises(tg.InputError, match=r"can't take the .*Reshape"):
        engine(floats(4, 6), np.array([5, -1]))
    engine.save(tmp_path / "a.tg")
    y, z = outputs = tg.load(tmp_path / "a.tg")(shape=np.array([-1, 3]), x=floats(5, 6))
    assert outputs.y is outputs["y"] is y and (y.shape, z.shape) == ((10, 3), (5, 300))
    agrees(model, floats(4, 6), np.array([2, -1]), engine=tg.load(tmp_path / "a.tg"))


def test_sizes_that_break_an_assumption_get_a_case_of_their_own():
    text = """(float[a,?] x, float[b,?] z) => (float[?,?] y) {
        total = Add (x, z)
        y = Slice (total, start, end, axis) }"""
    model = parse(text, start=[-5], end=[200], axis=[1])
    engine = tg.compile(model)
    for left, right in [
        ((2, 9), (2, 9)),
        ((1, 9), (4, 9)),
        ((4, 3), (4, 1)),
        ((0, 300), (1, 300)),
        ((2, 203), (2, 203)),
    ]:
        agrees(model, floats(*left), floats(*right), engine=engine)
    with pytest.raises(tg.InputError, match="do not broadcast"):
        engine(floats(2, 9), floats(3, 9))
    with pytest.raises(tg.InputError, match="3 dimensions, not 2"):
        engine(floats(2, 9, 1), floats(3, 9))


def test_if_on_the_data_is_a_branch_and_on_a_shape_is_decided():
    text = """(float[n,4] x) => (float[?,4] y, float[?] z) {
        total = ReduceSum <keepdims = 0> (x)
        positive = Greater (total, zero)
        y = If (positive) <then_branch = a () => (float[n,4] p) { p = Exp (x) },
                           else_branch = b () => (float[n,4] q) { q = Neg (x) }>
        rows = Shape <end = 1> (x)
        single = Equal (rows, one)
        z = If (single) <then_branch = c () => (float[4] r) { r = Squeeze (x) },
                         else_branch = d () => (float[n] s) { s = ReduceMax <axes = [1], keepdims = 0> (x) }>
    }"""
    engine = tg.compile(model := parse(text, zero=np.float32(0), one=[1]))
    for x in floats(3, 4) + 5, floats(5, 4) - 5, floats(1, 4):
        assert "choice" in operators(agrees(model, x, engine=engine))


def test_nodes_out_of_order_are_sorted_and_a_cycle_is_refused():
    text = """(float[3] x, bool c) => (float[3] y) {
        y = If (c) <then_branch = a () => (float[3] p) { p = Neg (r)  r = Add (late, x) },
                    else_branch = b () => (float[3] q) { q = Identity (x) }>
        late = Mul (early, x)
        early = Add (x, x) }"""
    assert tg.compile(parse(text))(np.float32([1, 2, 3]), np.array(True)).tolist() == [-3, -10, -21]
    with pytest.raises(tg.CaptureError, match="nothing before it defines 'y'"):
        tg.compile(parse("(float[3] x) => (float[3] y) { y = Add (x, z)  z = Neg (y) }"))


def test_functions_of_the_model_with_attributes():
    function = """<domain: "my", opset_import: ["" : 17]>
        Leak <slope> (x) => (y) { y = LeakyRelu <alpha: float = @slope> (x) }"""
    model = parse("(float[2] x) => (float[2] y) { a = my.Leak <slope = 0.5> (x) y = my.Leak (a) }", 17, function)
    np.testing.assert_allclose(tg.compile(model)(np.float32([3, -8])), [3, -0.04], 1e-6)


def test_integer_products_are_exact_past_what_float32_holds():
    text = "(uint8[n,1500] x) => (int32[n,20] y) { y = MatMulInteger (x, w, zero, w_zero) }"
    w = draw.integers(100, 128, (1500, 20)).astype(np.int8)
    x = draw.integers(240, 256, (3, 1500)).astype(np.uint8)
    got = tg.compile(parse(text, w=w, zero=np.uint8(1), w_zero=np.int8(-128)))(x)
    np.testing.assert_array_equal(got, (x.astype(int) - 1) @ (w.astype(int) + 128))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("style", ["dynamic", "QDQ", "QOperator"])
def test_what_onnx_runtime_quantizes(style, tmp_path):
    from onnxruntime import quantization

    text = """(float[n,40,5,5] x) => (float[n,6,3,7] y) { a = Conv (x, k, bias) y = MatMul (a, w) }"""
    onnx.save(parse(text, 19, k=floats(6, 40, 3, 3), bias=floats(6), w=floats(3, 7)), tmp_path / "a.onnx")
    x, paths = floats(2, 40, 5, 5), (tmp_path / "a.onnx", tmp_path / "q.onnx")
    if style == "dynamic":
        quantization.quantize_dynamic(*paths)
    else:
        feeds = iter([{"x": x}])
        reader = type("Reader", (), {"get_next": lambda self: next(feeds, None)})()
        quantization.quantize_static(*paths, reader, quantization.QuantFormat[style], per_channel=True)
    agrees(onnx.load(paths[1]), x, engine=tg.compile(paths[1]))


@pytest.fixture
def external(tmp_path):
    model = parse("(float[2,20] x) => (float[2,30] y) { y = MatMul (x, w) }", w=floats(20, 30))
    (folder := tmp_path / "my modèl").mkdir()
    onnx.save(model, folder / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0)

    def relocate(location):
        moved = onnx.load(folder / "m.onnx", load_external_data=False)
        moved.graph.initializer[0].external_data[0].value = str(location)
        (folder / "moved.onnx").write_bytes(moved.SerializeToString())
        return folder / "moved.onnx"

    return folder, relocate


def test_external_data_comes_only_from_within_the_folder(external):
    folder, relocate = external
    agrees(onnx.load(folder / "m.onnx"), floats(2, 20), engine=tg.compile(folder / "m.onnx"))
    (outside := folder.parent / "secret").write_bytes((folder / "m.data").read_bytes())
    (folder / "link").symlink_to(outside)
    for location in "../secret", outside, "link":
        with pytest.raises(tg.FileError, match="outside the model's folder"):
            tg.compile(relocate(location))
    with pytest.raises(tg.FileError, match="no such file"):
        tg.compile(relocate("absent"))
    os.truncate(folder / "m.data", 100)
    with pytest.raises(tg.FileError, match="truncated"):
        tg.compile(folder / "m.onnx")


def test_a_hub_snapshot_of_links_finds_its_data(external):
    folder, _ = external
    (blobs := folder.parent / "blobs").mkdir()
    for number, name in enumerate(["m.onnx", "m.data"]):
        (folder / name).symlink_to((folder / name).rename(blobs / str(number)))
    assert tg.compile(folder / "m.onnx")(floats(2, 20)).shape == (2, 30)


@pytest.mark.parametrize("shared", [["m.onnx", "m.data"], ["m.data"], ["m.onnx"]])
def test_a_hub_snapshot_finds_its_data_in_the_shared_store_and_nowhere_else(shared, external):
    folder, _ = external
    (blobs := folder.parent / "hub/models--a--b/blobs").mkdir(parents=True)
    for digit, name in zip("12", ["m.onnx", "m.data"], strict=True):
        blob = (folder / name).rename(blobs / (digit * 64))
        (folder / name).symlink_to(os.path.relpath(blob, folder))
        if name in shared:
            (prefix := folder.parent / "hub/blobs" / (digit * 2)).mkdir(parents=True)
            blob.symlink_to(blob.rename(prefix / blob.name))
    assert tg.compile(folder / "m.onnx")(floats(2, 20)).shape == (2, 30)
    data = (folder / "m.data").read_bytes()
    for place in "hub/token", "hub/blobs/notes", "hub/models--c--d/blobs/" + "2" * 64, "other/blobs/22/" + "2" * 64:
        (outside := folder.parent / place).parent.mkdir(parents=True, exist_ok=True)
        outside.write_bytes(data)
        blob.unlink()
        blob.symlink_to(outside)
        with pytest.raises(tg.FileError, match="outside the model's folder"):
            tg.compile(folder / "m.onnx")


def test_missing_operators_are_listed_together():
    text = "(float[3,3] x) => (float[?] y) { a = my.Spell (x) b = my.Magic (a) c = my.Spell (b) y = ImageDecoder (c) }"
    with pytest.raises(tg.UnsupportedOperator, match=r"(?s)ImageDecoder.*my.Magic.*my.Spell \(2 of them"):
        tg.compile(parse(text, 20))
    assert not backend.is_compatible(parse(text))
    with pytest.raises(tg.UnsupportedOperator, match="opset 7 or later"):
        tg.compile(parse("(float[3] x) => (float[3] y) { y = Add (x, x) }", 6))


def test_the_backend_runs_one_node():
    (y,) = backend.run_node(helper.make_node("Sub", ["a", "b"], ["y"]), [np.float32([3]), np.float32([1])])
    assert y.tolist() == [2] and backend.supports_device("CPU") and not backend.supports_device("CUDA")


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "it is empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"\x89TGLASS\n", "compiled already"),
        (b"Just some text.", "not an ONNX model"),
        (parse(RESHAPE, w=np.ones((6, 300), "f")).SerializeToString()[:3000], "truncated"),
    ],
    ids=range(5),
)
def test_a_bad_file_names_its_fault(data, message, tmp_path):
    (tmp_path / "m.onnx").write_bytes(data)
    with pytest.raises(tg.FileError, match=message):
        tg.compile(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Add (x, ghost)", "nothing before it defines 'ghost'"),
        ("y = Transpose <perm = [0, 0]> (x)", "repeat"),
        ("y = MatMul (x, x)", "3 and 2 should be equal"),
        ("i = Constant <value = int64[3,3] {0,0,0,0,0,0,0,0,0}> () y = GatherElements <axis = 1> (x, i)", "too short"),
    ],
)
def test_an_invalid_model_names_its_node(body, message):
    with pytest.raises(tg.CaptureError, match=message):
        tg.compile(parse(f"(float[2,3] x) => (float[?] y) {{ {body} }}"))


def test_limits():
    model = parse("(float[1] x) => (float[1] y) { y = Neg (x) }")
    model.graph.node.extend([model.graph.node[0]] * MAX_NODES)
    with pytest.raises(tg.FileError, match="more than 50,000 nodes"):
        tg.compile(model)
    endless = '<domain: "my", opset_import: ["my" : 1]> Again (x) => (y) { y = my.Again (x) }'
    with pytest.raises(tg.CaptureError, match="nested more than 16 deep"):
        tg.compile(parse("(float[1] x) => (float[1] y) { y = my.Again (x) }", 17, endless))


def test_an_operator_that_is_read_at_one_opset_is_read_at_every_one():
    def reads(kind, opset):
        return why_missing(Operation(kind, "", "", (), (), {}), {"": opset}) is None

    kinds = [x.name for x in onnx.defs.get_all_schemas() if not x.domain and reads(x.name, 21)]
    assert [(kind, n) for kind in kinds for n in range(9, 22) if onnx.defs.has(kind, n) and not reads(kind, n)] == []


@pytest.mark.parametrize("opset", [11, 13, 17])
def test_operators_whose_function_bodies_came_later(opset):
    text = """(float[2,3,4,5] x) => (float[2,3,4,1] y) {
        a = LeakyRelu (x)  b = Elu (a)  c = HardSigmoid (b)  d = MeanVarianceNormalization (c)  e = PRelu (d, x)
        f = Selu (e)  y = ReduceL2 <axes = [-1]> (f) }"""
    model, x = parse(text, opset), floats(2, 3, 4, 5)
    want = onnxruntime.InferenceSession(model.SerializeToString()).run(None, {"x": x})[0]
    np.testing.assert_allclose(tg.compile(model)(x), want, 1e-4)


def test_float16_sums_do_not_overflow():
    text = "(float16[70000] x) => (float16[70000] y, float16[1] z) { y = Softmax (x) z = ReduceL2 (x) }"
    y, z = pickle.loads(pickle.dumps(tg.compile(parse(text, 18))(np.full(70000, 9, np.float16))))
    assert y[0] == np.float16(1 / 70000) and z == np.float16(9 * 70000**0.5)


@pytest.mark.parametrize("mode", ["round_prefer_floor", "round_prefer_ceil"])
def test_nearest_resizing_breaks_ties_as_it_says(mode):
    text = (
        f'(float[n] x, float[m] z) => (float[m] y) {{ s = Shape (z) y = Resize <nearest_mode = "{mode}"> (x, , , s) }}'
    )
    engine = tg.compile(parse(text))
    for length, count in itertools.product(range(1, 25), repeat=2):
        doubled = (2 * np.arange(count) + 1) * length  # Twice the position, plus one, times the count.
        want = (doubled - (mode == "round_prefer_floor")) // (2 * count)
        assert engine(np.arange(length, dtype="f"), floats(count)).tolist() == want.tolist()


def test_branches_that_are_not_taken_share_nothing():
    branches = """<then_branch = a () => (float[1] p) { p = Gather (x, j) },
                   else_branch = b () => (float[1] q) { q = Neg (w) }>"""
    text = f"""(float[3] x, int64[1] j, bool c, bool d) => (float[1] y, float[1] z) {{
        y = If (c) {branches}  z = If (d) {branches} }}"""
    agrees(parse(text, w=floats(1)), floats(3), np.array([9]), np.array(False), np.array(False))


def test_empty_dimensions(tmp_path):
    model = parse(
        "(float[n,3] x) => (float[?,3] y) { a = Slice (x, one, end) y = ReduceMax <axes = [0]> (a) }", one=[1], end=[99]
    )
    assert tg.compile(model)(floats(1, 3)).tolist() == [[-np.inf] * 3]
    model = parse(
        "(float[p,3] w, float[n,3] x) => (float[?,3] y) { a = Concat <axis = 0> (w, x) y = Softmax <axis = 0> (a) }"
    )
    tg.compile(model).save(tmp_path / "a.tg")
    agrees(model, floats(0, 3), floats(2, 3), engine=tg.load(tmp_path / "a.tg"))


@pytest.mark.parametrize(("body", "message"), [("Add (x, ghost)", "ghost"), ("Add (x, k)", "mixes float32 and int64")])
def test_what_no_size_could_mend_is_refused_at_once(body, message):
    with pytest.raises(tg.CaptureError, match=message):
        tg.compile(parse(f"(float[n] x) => (float[n] y) {{ y = {body} }}", k=[1]))
