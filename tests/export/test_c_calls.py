"""An exported library must give the Python engine's bits, and refuse what it refuses in the same words."""

import re
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_int64

import ml_dtypes
import numpy as np
import onnx.parser
import pytest
import torch
from support.exports import CError, CModel, CTensor, assert_same_bits, export, needs_c_compiler
from support.onnx_models import floats

import tensorglass as tg

pytestmark = needs_c_compiler
ANY = torch.export.Dim.AUTO


def sentences(batch, length):
    draw = np.random.default_rng(batch + length)
    return draw.integers(1000, size=(batch, length)), draw.random((batch, length), np.float32)


def from_onnx(text, **options):
    return tg.compile(onnx.parser.parse_model('<ir_version: 10, opset_import: ["" : 21]>' + text), **options)


def from_function(function, *example, **options):
    module = type("Function", (torch.nn.Module,), {"forward": staticmethod(function)})()
    return tg.compile(module, example, **options)


@pytest.fixture(scope="module")
def model(tagger_folder):
    return CModel(tagger_folder)


@pytest.fixture
def exported(tmp_path):
    return lambda engine, **options: CModel(export(engine, tmp_path / "export"), **options)


@pytest.mark.parametrize("threads", [1, 8])
def test_every_shape_and_thread_count_gives_pythons_bits(tagger, tagger_folder, threads):
    model = CModel(tagger_folder, threads=threads)
    for shape in (2, 32), (1, 1), (7, 128), (7, 128), (0, 5), (3, 17):
        inputs = sentences(*shape)
        assert_same_bits(model(*inputs), tagger(*inputs))


def test_threads_share_a_model_and_each_has_its_own_error(tagger, model):
    def call(length):
        inputs = sentences(4, length)
        for _ in range(10):
            if length > 128:
                with pytest.raises(CError, match=f"not {length}"):
                    model(*inputs)
            else:
                assert_same_bits(model(*inputs), tagger(*inputs))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(124, 132)))


def test_tensors_are_described(model):
    library = model.library
    described = [library.model_input(model.handle, c_int64(1))[0], library.model_output(model.handle, c_int64(0))[0]]
    assert [(x.name, x.dtype, x.extents) for x in described] == [
        (b"weights", 1, (-1, -1)),
        (b"output[0]", 1, (-1, -1, 96)),
    ]
    assert not library.model_input(model.handle, c_int64(2))
    assert not library.model_output(model.handle, c_int64(-1))


def test_a_call_runs_in_the_memory_that_was_stated(tagger, model):
    inputs = sentences(5, 40)
    arena_bytes, outputs = model.plan(*inputs)
    assert arena_bytes == tagger.arena_bytes(*inputs) > 0
    assert outputs == [((5, 40, 96), 5 * 40 * 96 * 4), ((5, 40), 5 * 40 * 8)]
    memory = np.full(arena_bytes + 64, 7, np.uint8)
    out = [np.empty((5, 40, 96), np.float32), np.empty((5, 40), np.int64)]
    model(*inputs, out=out, arena=memory[:arena_bytes])
    assert_same_bits(out, tagger(*inputs))
    assert (memory[:arena_bytes] != 7).any()
    assert (memory[arena_bytes:] == 7).all()
    with pytest.raises(CError, match=f"TOO_SMALL: .*arena of {arena_bytes} bytes"):
        model(*inputs, arena=memory[: arena_bytes - 1])
    with pytest.raises(CError, match=r"TOO_SMALL: Output 'output\[1\]' takes 1600 bytes, but was given 320"):
        model(*inputs, out=[out[0], out[1][0]])
    with pytest.raises(CError, match=r"overwrite input 'tokens', since output 'output\[1\]' shares"):
        model(*inputs, out=[out[0], inputs[0]])
    with pytest.raises(CError, match="the arena"):
        model(*inputs, out=[out[0], memory[:1600].view(np.int64)], arena=memory)


@pytest.mark.parametrize("shapes", [[(2, 129)] * 2, [(2, 8), (3, 8)], [(8,), (2, 8)], [(2, 8), (2, 8, 1)]])
def test_wrong_shapes_get_pythons_message(tagger, model, shapes):
    inputs = np.zeros(shapes[0], np.int64), np.zeros(shapes[1], np.float32)
    with pytest.raises(tg.InputError) as in_python:
        tagger(*inputs)
    with pytest.raises(CError) as in_c:
        model(*inputs)
    assert str(in_c.value) == f"BAD_INPUT: {in_python.value}"


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": 6}, "should be int64, but is int32"),
        ({"dtype": -5}, "of no known type"),
        ({"rank": 1 << 40}, "its rank is 1099511627776"),
        ({"rank": -(2**63)}, "its rank is -9223372036854775808"),
        ({"shape": (-2, 8)}, "must be at least 0, not -2"),
        ({"data": None}, "has no data"),
        ({"data": 4}, "multiple of 8"),
        ({"bytes": 127}, "has 127 bytes, but its shape calls for 128"),
    ],
)
def test_a_wrong_description_names_the_input(model, changes, message):
    tokens, weights = sentences(2, 8)
    tensor = CTensor.of(tokens)
    for field, value in changes.items():
        setattr(tensor, field, value)
    with pytest.raises(CError, match=f"BAD_INPUT: Input 'tokens' .*{message}"):
        model(tensor, weights)


def test_shapes_that_no_machine_can_hold_are_refused(tagger_folder, model):
    inputs = sentences(2, 8)
    tensors = [*map(CTensor.of, inputs)]
    for tensor in tensors:
        tensor.shape[0] = 2**62
        tensor.bytes = 2**63 - 1
    with pytest.raises(CError, match="OUT_OF_MEMORY: The system refused"):
        model(*tensors)
    with pytest.raises(CError, match=r"OUT_OF_MEMORY: .* memory_limit is 100\."):
        CModel(tagger_folder, memory_limit=100)(*inputs)
    with pytest.raises(CError, match="BAD_CALL: The number of inputs should be 2, not 1"):
        model(inputs[0])
    with pytest.raises(CError, match="BAD_CALL: threads should be from 1 to 512"):
        CModel(tagger_folder, threads=513)


def test_a_bad_index_names_its_input_and_leaves_the_model_usable(tagger, model):
    tokens, weights = sentences(4, 64)
    bad = tokens.copy()
    bad[3, 5] = 1000
    with pytest.raises(tg.IndexOutOfRange) as in_python:
        tagger(bad, weights)
    with pytest.raises(CError) as in_c:
        model(bad, weights)
    assert str(in_c.value) == f"INDEX_OUT_OF_RANGE: {in_python.value} Check the values of input 'tokens'."
    assert_same_bits(model(tokens, weights), tagger(tokens, weights))


def test_each_step_is_timed_under_its_module(tagger, model):
    steps = model.steps()
    nanoseconds = np.full(len(steps) + 1, -1)
    inputs = sentences(4, 64)
    assert_same_bits(model(*inputs, nanoseconds=nanoseconds), tagger(*inputs))
    assert (nanoseconds[:-1] > 0).all()
    assert nanoseconds[-1] == -1
    assert ["head", "aten.linear"] in [step[:2] for step in steps]


def test_each_handle_has_its_own_state_which_starts_as_saved(tmp_path):
    class Counter(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.zeros(3, dtype=torch.int64))

        def forward(self, x, divisor):
            self.total += x // divisor
            x += 1
            return self.total * 1

    ones = np.ones(3, np.int64)
    engine = tg.compile(Counter(), (torch.ones(3, dtype=torch.int64), torch.ones(3, dtype=torch.int64)))
    engine(5 * ones, ones)
    folder = export(engine, tmp_path / "export")
    first = CModel(folder)
    with ThreadPoolExecutor(4) as pool:
        totals = pool.map(lambda _: first(ones.copy(), ones)[0][0], range(100))
    assert sorted(totals) == list(range(6, 106))
    x = 2 * ones
    assert_same_bits(CModel(folder)(x, ones), 7 * ones)
    assert x.tolist() == [3, 3, 3]
    with pytest.raises(CError, match=r"DIVISION_BY_ZERO: .* input 'divisor'"):
        first(x, 0 * ones)
    with pytest.raises(CError, match="overwrite input 'divisor', since input 'x' shares"):
        first(x, x)


def test_outputs_are_row_major_and_formulas_are_computed(exported):
    def function(x):
        return (x * 2).permute(2, 0, 1), x[:, : torch.sym_int(x.shape[1] * 0.7)].half() * x.shape[1] ** -0.5, x, x

    engine = from_function(function, torch.randn(3, 10, 5), dynamic_shapes=({1: ANY},))
    model = exported(engine)
    for length in 10, 23:
        x = floats(3, length, 5)
        assert not engine(x)[0].flags.c_contiguous
        assert_same_bits(model(x), engine(x))


def test_late_sizes_are_delivered_and_guarded(exported):
    engine = from_onnx(
        """late (float[n, m] x, int64 count) => (int64[2, k] where, int64[c] counted, int64[c] first) {
            where = NonZero(x)
            zero = Constant<value_int = 0>()
            one = Constant<value_int = 1>()
            found = Size(where)
            limit = Mul(count, found)
            counted = Range(zero, limit, one)
            first = Gather(counted, zero)
        }"""
    )
    model = exported(engine)
    x = np.eye(40, 50, dtype=np.float32)
    for count in np.array(1), np.array(20_000), np.array(3):
        assert_same_bits(model(x, count), engine(x, count))
    assert model.plan(x, count)[1] == [((2, -1), -1), ((-1,), -1), ((), 8)]
    out = [np.empty(999, np.int64), np.empty(999, np.int64), np.empty(1, np.int64)]
    assert_same_bits(model(x, count, out=out, arena=np.empty(1 << 20, np.uint8)), engine(x, count))
    with pytest.raises(CError, match="TOO_SMALL: Output 'counted' takes 64000 bytes"):
        model(x, np.array(100), out=out)
    with pytest.raises(CError, match=r"TOO_SMALL: The sizes that this call's data gives .* this one has"):
        model(x, np.array(20_000), arena=np.empty(1 << 20, np.uint8))
    with pytest.raises(CError, match="OUT_OF_MEMORY: The system refused"):
        model(x, np.array(2**50))
    with pytest.raises(CError, match=r"BAD_INPUT: .*counted#0 = 0.* index 0 is out of range.* input 'x' or 'count'"):
        model(x, np.array(0))


def test_a_loop_grows_its_variable_within_the_limit_and_is_timed(tmp_path):
    engine = from_onnx(
        """looping (float[64] x, int64 count) => (float[n, 64] rows) {
            always = Constant<value = bool {1}>()
            last, rows = Loop(count, always, x) <body = body (int64 i, bool go, float[64] y) =>
                (bool on, float[64] next, float[64] row) {
                    on = Identity(go)
                    next = Add(y, x)
                    row = Neg(next)
                }>
        }"""
    )
    folder = export(engine, tmp_path / "export")
    model = CModel(folder)
    limited = CModel(folder, memory_limit=100_000)
    x = floats(64)
    nanoseconds = np.zeros(len(model.steps()), np.int64)
    for count in map(np.array, (0, 3, 1000)):
        assert_same_bits(model(x, count, nanoseconds=nanoseconds), engine(x, count))
    assert nanoseconds.max() >= 1000, "each iteration takes a nanosecond at least"
    with pytest.raises(CError, match=r"OUT_OF_MEMORY: .* memory_limit is 100000"):
        limited(x, count)
    assert_same_bits(limited(x, np.array(100)), engine(x, np.array(100)))


@pytest.mark.parametrize("seed", [7, None])
def test_random_numbers_follow_the_seed(exported, seed):
    engine = from_onnx("noise (float[8] x) => (float[8] y) { y = RandomNormalLike(x) }", seed=seed)
    model = exported(engine)
    x = floats(8)
    ours = [model(x)[0].tobytes() for _ in range(2)]
    assert ours[0] != ours[1]
    assert (ours == [engine(x).tobytes() for _ in range(2)]) == (seed is not None)


def test_an_input_that_decides_an_axis_must_keep_its_value(exported):
    engine = from_onnx("axis (float[2, 3] x, int64 axis) => (float[2, 3] y) { y = CumSum(x, axis) }")
    x = floats(2, 3)
    expected = engine(x, np.array(1))
    model = exported(engine)
    assert_same_bits(model(x, np.array(1)), expected)
    with pytest.raises(CError, match=r"BAD_INPUT: Input 'axis' decides .* \[1\]"):
        model(x, np.array(0))


def test_a_name_that_looks_like_a_messages_blank_stays_text(exported):
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["" : 21]> m (float[4] x, int64[2] i) => (float[2] y) { y = Gather(x, i) }'
    )
    model.graph.input[1].name = model.graph.node[0].input[1] = "i\x1a999999999d\x1a0s\x1a7t\x1a"
    engine = tg.compile(model)
    escaped = re.escape(r"i\x1a999999999d\x1a0s\x1a7t\x1a")
    library = exported(engine)
    with pytest.raises(CError, match=f"INDEX_OUT_OF_RANGE: Index 9 .*{escaped}"):
        library(floats(4), np.array([0, 9]))
    for call in library, engine:
        with pytest.raises((CError, tg.InputError), match=rf"{escaped}.*\[3\]"):
            call(floats(4), np.arange(3))


@pytest.mark.long
@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("int8", np.float32),
        ("int4", np.float32),
        ("bfloat16", np.float32),
        ("float32", ml_dtypes.bfloat16),
        ("float32", np.float64),
    ],
)
def test_every_precision_gives_pythons_bits_on_each_target(tmp_path, monkeypatch, precision, dtype):
    layers = torch.nn.Conv2d(8, 32, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(32 * 36, 64)
    kind = getattr(torch, np.dtype(dtype).name)
    network = torch.nn.Sequential(*layers).eval().to(kind)
    engine = tg.compile(network, (torch.randn(2, 8, 8, 8).to(kind),), precision=precision)
    folder = export(engine, tmp_path / "export", "--target", "cpu:generic", "--target", "cpu")
    x = floats(2, 8, 8, 8).astype(dtype)
    assert_same_bits(CModel(folder)(x), engine(x))
    monkeypatch.setenv("TENSORGLASS_ISA", "generic")
    assert_same_bits(CModel(folder)(x), tg.load(tmp_path / "export.tg")(x))
