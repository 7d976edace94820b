"""`tensorglass.onnx.InferenceSession`, with ONNX Runtime's as the oracle."""

import logging
import pickle
import queue
import sys
import warnings

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime.capi import onnxruntime_pybind11_state as their_errors
from support.helpers import run_python

import tensorglass as tg
from tensorglass.onnx import GraphOptimizationLevel, InferenceSession, SessionOptions

pytestmark = pytest.mark.filterwarnings("error")
draw = np.random.default_rng(0)
X = draw.standard_normal((3, 20)).astype(np.float32)
FEED = {"x": X, "k": np.array(2)}


def parse(text, **weights):
    header = '<ir_version: 9, opset_import: ["" : 17, "ai.onnx.ml" : 3], producer_name: "us", doc_string: "Why.">'
    model = onnx.parser.parse_model(f"{header} net {text}")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString()


MODEL = parse(
    """(float[batch,20] x, int64 k, float[30] bias) => (float[batch,?] y, int64 twice) {
        y = Gemm (x, w, bias)
        twice = Add (k, k) }""",
    w=draw.standard_normal((20, 30)).astype(np.float32),
    bias=np.arange(30, dtype=np.float32),
)
REFUSED = parse("""(float[n,20] x) => (float[n,20] y) {
    a = ai.onnx.ml.Binarizer <threshold = 0.5> (x)
    y = ai.onnx.ml.Normalizer <norm = "L1"> (a) }""")


def oracle(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(model, options)


def assert_outputs(got, want):
    assert type(got) is list
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, 1e-5, 1e-5, strict=True)


@pytest.fixture(scope="module")
def session():
    return InferenceSession(MODEL)


@pytest.mark.parametrize("kind", [str, lambda path: path, lambda path: path.read_bytes()], ids=["str", "Path", "bytes"])
def test_a_model_is_a_path_or_bytes(kind, tmp_path):
    (path := tmp_path / "model").write_bytes(MODEL)
    session = InferenceSession(kind(path), None, [("CPUExecutionProvider", {"any": 1})], disabled_optimizers=["X"])
    assert_outputs(session.run(None, FEED), oracle(MODEL).run(None, FEED))
    assert isinstance(session.engine, tg.Engine)


def test_it_describes_the_model_as_onnx_runtime_does(session):
    theirs = oracle(MODEL)
    for method in "get_inputs", "get_outputs", "get_overridable_initializers":
        ours, want = ([(x.name, x.type, x.shape) for x in getattr(s, method)()] for s in (session, theirs))
        assert ours == want
    metadata = theirs.get_modelmeta()
    assert vars(session.get_modelmeta()) == {name: getattr(metadata, name) for name in dir(metadata) if name[0] != "_"}
    assert session.get_providers() == theirs.get_providers()
    assert session.get_provider_options() == theirs.get_provider_options()


@pytest.mark.parametrize(
    ("names", "changes"),
    [
        ([], {}),
        (["twice"], {}),
        (("twice", "y"), {}),
        (None, {"x": [list(range(20))]}),
        (None, {"x": np.asfortranarray(X)}),
        (None, {"x": ort.OrtValue.ortvalue_from_numpy(X)}),
        (None, {"k": np.array([3])}),
        (None, {"bias": np.ones(30, np.float32)}),
        (None, {"bias": None, "unknown": None}),
    ],
)
def test_it_takes_the_feeds_that_onnx_runtime_does(session, names, changes):
    for feed in FEED | changes, FEED:
        assert_outputs(session.run(names, feed), oracle(MODEL).run(names, feed))


@pytest.mark.parametrize(
    ("names", "feed", "message"),
    [
        (None, {"x": X}, "'k' is missing"),
        (None, {"x": X, "q": X}, "'k' is missing and there is no input 'q'"),
        (["z"], FEED, "no output 'z'"),
        ("y", FEED, "should be a list"),
        (None, [X], "should be a dict"),
        (None, FEED | {"x": X.astype(float)}, "should be float32"),
        (None, FEED | {"x": [[1], [1, 2]]}, "can't be made an array"),
        (None, FEED | {"x": X[0]}, "1 dimensions, not 2"),
    ],
)
def test_a_wrong_call_names_its_fault(session, names, feed, message):
    with pytest.raises(tg.InputError, match=message):
        session.run(names, feed)


SEQUENCES = {
    "listed": "t = Transpose (x) s = ReduceSum <keepdims = 0> (x) y = SequenceConstruct (x, t, s)",
    "empty": "y = SequenceEmpty ()",
    "rows": "y = SplitToSequence <keepdims = 0> (x)",
    "chunks": "y = SplitToSequence (x, k)",
    "lengths": "c = Constant <value = int64[3] {5, 0, 15}> () y = SplitToSequence <axis = 1> (x, c)",
    "loop": """e = SequenceEmpty ()
        y = Loop (k, , e) <body = step (int64 i, bool c, seq(float[]) s) => (bool more, seq(float[]) longer) {
            more = Identity (c)
            row = Gather (x, i)
            half = Constant <value = float {0.5}> ()
            mask = Greater (row, half)
            kept = Compress (row, mask)
            longer = SequenceInsert (s, kept) }>""",
}


@pytest.mark.parametrize("case", SEQUENCES)
def test_a_sequence_comes_back_as_a_list(case):
    model = parse(f"(float[n,20] x, int64 k) => (seq(float[]) y, float[n,20] z) {{ {SEQUENCES[case]} z = Neg (x) }}")
    session = InferenceSession(model, strict=True)
    assert [(x.name, x.type) for x in session.get_outputs()] == [("y", "seq(tensor(float))"), ("z", "tensor(float)")]
    for feed in FEED, {"x": X[:1], "k": np.array(1)}:
        sequence, tensor = oracle(model).run(None, feed)
        got, *others = session.run(None, feed)
        assert_outputs(got, sequence)
        assert_outputs(others, [tensor])
        assert_outputs(session.run(["z", "y"], feed)[1], sequence)


def terminated():
    options = ort.RunOptions()
    options.terminate = True
    return options


PICKING = parse("(float[3,20] x, int64 k) => (float[20] y) { y = Gather (x, k) }")
MISTAKES = {
    "NoSuchFile": lambda kind, options: kind("absent.onnx", options),
    "InvalidProtobuf": lambda kind, options: kind(b"no model", options),
    "Fail": lambda kind, options: kind(parse("(float[2] a, float[3] b) => (float[2] y) { y = Add (a, b) }"), options),
    "Fail, on request": lambda kind, options: kind(PICKING, options).run(None, FEED, terminated()),
    "InvalidArgument, type": lambda kind, options: kind(PICKING, options).run(None, FEED | {"x": X.astype(float)}),
    "InvalidArgument, index": lambda kind, options: kind(PICKING, options).run(None, FEED | {"k": np.array(3)}),
}


@pytest.mark.parametrize("case", MISTAKES)
def test_an_error_is_ours_and_of_the_class_that_onnx_runtime_raises(case):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    for kind in ort.InferenceSession, InferenceSession:
        with pytest.raises(getattr(their_errors, case.partition(",")[0])) as caught:
            MISTAKES[case](kind, options)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert isinstance(caught.value, type(copy)) and isinstance(copy, tg.TensorglassError)
    assert str(copy) == str(caught.value)


@pytest.mark.parametrize("kind", [SessionOptions, ort.SessionOptions])
def test_the_options_can_name_the_folder_of_external_data(kind, tmp_path):
    onnx.save(onnx.load_from_string(MODEL), tmp_path / "m.onnx", save_as_external_data=True)
    options = kind()
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
    session = InferenceSession((tmp_path / "m.onnx").read_bytes(), options, strict=True)
    assert_outputs(session.run(None, FEED), oracle(MODEL).run(None, FEED))


def test_onnx_runtimes_own_format_is_handed_over(tmp_path):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.optimized_model_filepath = str(path := tmp_path / "m.ort")
    want = ort.InferenceSession(PICKING, options).run(None, FEED)
    with pytest.warns(tg.TensorglassWarning, match=r"own \.ort format"):
        assert_outputs(InferenceSession(path).run(None, FEED), want)
    with pytest.raises(tg.FileError, match=r"own \.ort format"):
        tg.compile(path)


@pytest.mark.parametrize("kind", [SessionOptions, ort.SessionOptions])
def test_the_thread_count_is_honoured(kind):
    options = kind()
    options.intra_op_num_threads = 3
    session = InferenceSession(MODEL, sess_options=options, providers=ort.get_available_providers())
    assert session.engine.threads == 3 and session.get_session_options() is options


def test_what_it_can_not_do_gets_a_warning_and_nonsense_an_error():
    with pytest.warns(UserWarning, match="passes over CUDAExecutionProvider"):
        session = InferenceSession(MODEL, providers=["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]
    with pytest.raises(tg.OptionError, match="should be a SessionOptions"):
        InferenceSession(MODEL, ["CPUExecutionProvider"])
    with pytest.raises(tg.OptionError, match="provider_options has 2"):
        InferenceSession(MODEL, None, ["CPUExecutionProvider"], [{}, {}])
    with pytest.raises(tg.FileError, match="truncated"):
        InferenceSession(MODEL[:-40])
    with pytest.raises(TypeError, match="not a NoneType"):
        InferenceSession(None)


def test_bindings_ort_values_and_asynchronous_runs(session):
    want = oracle(MODEL).run(None, FEED)
    y = np.zeros((3, 30), np.float32)
    binding = session.io_binding()
    binding.bind_input("x", "cpu", 0, np.float32, X.shape, X.ctypes.data)
    binding.bind_cpu_input("k", FEED["k"])
    binding.bind_output("y", "cpu", 0, np.float32, y.shape, y.ctypes.data)
    binding.bind_output("twice")
    session.run_with_iobinding(binding)
    assert_outputs([y, binding.get_outputs()[1].numpy()], want)
    assert_outputs(binding.copy_outputs_to_cpu(), want)
    values = {name: ort.OrtValue.ortvalue_from_numpy(x) for name, x in FEED.items()}
    assert_outputs([x.numpy() for x in session.run_with_ort_values(None, values)], want)
    answers = queue.Queue()
    session.run_async(None, FEED, lambda *answer: answers.put(answer), "mine")
    outputs, *rest = answers.get(timeout=60)
    assert_outputs(outputs, want)
    assert rest == ["mine", ""]


def test_a_refused_model_is_handed_over_with_one_warning(monkeypatch):
    want = oracle(REFUSED).run(None, {"x": X})
    monkeypatch.setattr(ort, "InferenceSession", InferenceSession)
    options = SessionOptions(intra_op_num_threads=1, graph_optimization_level=GraphOptimizationLevel.ORT_ENABLE_BASIC)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        session = ort.InferenceSession(REFUSED, options)
        assert_outputs(session.run(None, {"x": X}), want)
    (warning,) = caught
    assert warning.category is tg.TensorglassWarning and warning.filename == __file__
    assert "Binarizer" in str(warning.message) and "Normalizer" in str(warning.message)
    assert session.engine is None and [x.name for x in session.get_inputs()] == ["x"]


def test_a_refusal_stands_if_it_is_strict_or_nobody_can_take_the_model(monkeypatch):
    with pytest.raises(tg.UnsupportedOperator, match="Binarizer"):
        InferenceSession(REFUSED, strict=True)
    with pytest.raises(tg.UnsupportedOperator, match=r"(?s)Unheard.*can't run it either"):
        InferenceSession(parse("(float x) => (float y) { y = Unheard (x) }"))
    monkeypatch.setitem(sys.modules, "onnxruntime.capi.onnxruntime_inference_collection", None)
    with pytest.raises(tg.UnsupportedOperator, match="Binarizer"):
        InferenceSession(REFUSED)


def test_a_second_session_finds_the_program_whatever_the_sizes_of_its_first_call(caplog):
    model = parse("(float[n,m] x, int64[1] axis) => (float[?] y) { y = ReduceSum <keepdims = 0> (x, axis) }")
    for x, expected in (X, "Compiling net"), (X[:2, :7], "Found net in the cache"):
        session = InferenceSession(model)
        for axis in 0, 1:
            caplog.clear()
            with caplog.at_level(logging.INFO, "tensorglass"):
                assert_outputs(session.run(None, {"x": x, "axis": [axis]}), [x.sum(axis)])
            assert caplog.text.count("Key:") == caplog.text.count(expected) == 1


@pytest.mark.long
def test_a_second_process_generates_no_code_and_needs_no_other_runtime(tmp_path):
    (tmp_path / "m.onnx").write_bytes(MODEL)
    for expected in "Compiling m.onnx", "Found m.onnx in the cache":
        run_python(f"""
            import io, logging, os, sys
            os.environ |= {{"TENSORGLASS_CACHE_DIR": {str(tmp_path)!r}, "TENSORGLASS_CACHE_BYTES": "9999999"}}
            sys.modules["torch"] = sys.modules["onnxruntime"] = None
            logging.basicConfig(stream=(log := io.StringIO()), level=logging.INFO)
            from tensorglass.onnx import InferenceSession
            assert InferenceSession({str(tmp_path / "m.onnx")!r}).run(["twice"], {{"x": [[0] * 20], "k": 4}}) == [8]
            assert log.getvalue().count("Key:") == log.getvalue().count({expected!r}) == 1, log.getvalue()
        """)
