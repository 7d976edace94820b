"""`If`, `Loop`, `Scan` and sequences, with ONNX Runtime as the oracle."""

import signal
import threading

import numpy as np
import pytest
from support.onnx_models import assert_results, check_calls, floats, onnx_runtime, parse

import tensorglass as tg

i64 = np.int64
f32 = np.float32
BOTH_MODES = pytest.mark.parametrize("options", [{}, {"guard": "overflow"}], ids=["plain", "guarded"])
CONSTANTS = "<int64[1] first = {0}, int64 zero = {0}, int64 one = {1}, float half = {0.5}, bool yes = {1}>"


@BOTH_MODES
def test_the_sides_of_an_if_may_differ_in_shape(options):
    model = parse(f"""m (float[n, 3] x) => (y) {CONSTANTS} {{
        total = ReduceSum <keepdims = 0> (x)
        is_large = Greater (total, half)
        z = If (is_large) <
            then_branch = a () => (float[?, ?] r) {{ r = Concat <axis = 0> (x, x) }},
            else_branch = b () => (float[?, ?] r) {{
                mask = Greater (x, half)
                k = NonZero (mask)
                r = Cast <to = 1> (k)
            }}
        >
        y = Neg (z)
    }}""")
    x = floats(4, 3)
    check_calls(model, [x + 1], [x - 1], [x[:1] + 3], [x - 9], [x + 1], **options)


def test_the_sides_of_an_if_may_differ_in_rank():
    model = parse(f"""m (float[n] x) => (y) {CONSTANTS} {{
        total = ReduceSum <keepdims = 0> (x)
        is_large = Greater (total, half)
        y = If (is_large) <
            then_branch = a () => (r) {{ r = Unsqueeze (x, first) }},
            else_branch = b () => (r) {{ r = Neg (x) }}
        >
    }}""")
    check_calls(model, *([floats(4) + shift] for shift in (3, -3, 4, -4)), specializations=2)


def test_a_branch_that_is_not_taken_checks_nothing():
    model = parse(f"""m (float[n] x) => (y) {CONSTANTS} {{
        mask = Greater (x, half)
        kept = Compress (x, mask)
        count = Size (kept)
        has_any = Greater (count, zero)
        y = If (has_any) <
            then_branch = a () => (r) {{ r = Gather (kept, zero) }},
            else_branch = b () => (r) {{ r = Identity (half) }}
        >
    }}""")
    check_calls(model, [f32([0, 2, 3])], [f32([0, 0])], [f32([7])])


FIBONACCI = f"""m (int64 count, bool go, float[n] a0, float[n] b0) => (a, b, all) {CONSTANTS} {{
    a, b, all = Loop (count, go, a0, b0) <body = step (int64 i, bool c, float[n] p, float[n] q)
        => (bool more, float[n] p2, float[n] q2, float[n] row) <float most = {{1000}}> {{
        p2 = Identity (q)
        q2 = Add (p, q)
        largest = ReduceMax <keepdims = 0> (q2)
        more = Less (largest, most)
        number = Cast <to = 1> (i)
        row = Mul (p, number)
    }}>
}}"""


def fibonacci_calls():
    return [[i64(n), True, np.ones(k, f32), np.arange(k, dtype=f32)] for n, k in ((5, 3), (1, 1), (2**63 - 1, 700))]


@BOTH_MODES
def test_a_loop_ends_by_its_count_or_its_condition(options):
    engine = check_calls(parse(FIBONACCI), *fibonacci_calls(), **options)
    x = floats(3)
    for count, go in ((0, True), (5, False)):
        assert_results(engine(np.array(count), np.array(go), x, -x), [x, -x, np.zeros((0, 3), f32)])


def test_a_loop_survives_saving(tmp_path):
    model = parse(FIBONACCI)
    tg.compile(model).save(tmp_path / "model.tg")
    for loaded in (tg.load(tmp_path / "model.tg"), tg.load(tmp_path / "model.tg", target="cpu:generic")):
        for call in fibonacci_calls():
            feed = {x.name: np.asarray(value) for x, value in zip(model.graph.input, call, strict=True)}
            assert_results(loaded(**feed), onnx_runtime(model, feed))


def test_carried_values_may_swap():
    model = parse("""m (int64 count, float[4] a0, float[4] b0) => (a, b) {
        a, b = Loop (count, , a0, b0) <body = step (int64 i, bool c, float[4] p, float[4] q)
            => (bool more, float[4] p2, float[4] q2) { more = Identity (c) p2 = Identity (q) q2 = Neg (p) }>
    }""")
    check_calls(model, *([i64(n), floats(4), floats(4)] for n in range(5)))


DECODER = f"""m (int64 count, float[1, 8] x, float[8, 8] w) => (keys, values, last) {CONSTANTS} {{
    none = Slice (x, first, first, first)
    keys, values, last = Loop (count, , none, none, x) <body = step (int64 i, bool c, k, v, q)
        => (bool more, k2, v2, q2) {{
        more = Identity (c)
        projected = MatMul (q, w)
        k2 = Concat <axis = 0> (k, projected)
        v2 = Concat <axis = 0> (v, q)
        turned = Transpose (k2)
        scores = MatMul (q, turned)
        weights = Softmax (scores)
        mixed = MatMul (weights, v2)
        moved = Add (mixed, projected)
        q2 = Tanh (moved)
    }}>
}}""".replace("k, v, q)", "float[?, 8] k, float[?, 8] v, float[1, 8] q)")


@BOTH_MODES
def test_carried_values_may_grow(options):
    check_calls(parse(DECODER), *([i64(n), floats(1, 8), floats(8, 8) / 9] for n in (3, 0, 1, 200)), **options)


def test_the_memory_limit_stops_a_loop_that_grows():
    engine = tg.compile(parse(DECODER), memory_limit=1 << 16)
    with pytest.raises(tg.OutOfMemory, match="memory_limit"):
        engine(np.array(10**9), floats(1, 8), floats(8, 8))
    assert engine(np.array(5), floats(1, 8), floats(8, 8))[0].shape == (5, 8)


@BOTH_MODES
def test_loops_and_branches_nest(options):
    model = parse(f"""m (float[n, 3] x) => (y, sums) {CONSTANTS} {{
        shape = Shape (x)
        count = Gather (shape, zero)
        start = Gather (x, zero)
        y, sums = Loop (count, yes, start) <body = outer (int64 i, bool c, float[3] s) => (bool more, s2, total) {{
            more = Identity (c)
            row = Gather (x, i)
            head = Gather (row, zero)
            is_large = Greater (head, half)
            s2 = If (is_large) <
                then_branch = a () => (float[3] r) {{
                    r = Loop (i, yes, s) <body = inner (int64 j, bool d, float[3] t) => (bool e, float[3] u) {{
                        e = Identity (d)
                        other = Gather (x, j)
                        halved = Mul (t, half)
                        u = Add (halved, other)
                    }}>
                }},
                else_branch = b () => (float[3] r) {{ r = Sub (s, row) }}
            >
            end = Unsqueeze (i, first)
            before = Slice (x, first, end, first)
            total = ReduceSum (before, first)
        }}>
    }}""")
    check_calls(model, *([floats(n, 3) + 0.5] for n in (9, 1, 40)), **options)


def test_rows_that_differ_in_shape_are_an_error():
    model = parse(f"""m (float[n, 3] x) => (y) {CONSTANTS} {{
        y = Scan (x) <num_scan_inputs = 1, body = step (float[3] row) => (kept) {{
            mask = Greater (row, half)
            kept = Compress (row, mask)
        }}>
    }}""")
    engine = check_calls(model, [f32([[1, 0, 2], [0, 3, 4]])], [f32([[0, 0, 1]] * 5)])
    with pytest.raises(tg.InputError, match="differ in shape"):
        engine(f32([[1, 0, 2], [0, 0, 4]]))


@pytest.mark.parametrize(
    "attributes",
    [
        "",
        ", scan_input_directions = [1, 0], scan_output_directions = [1]",
        ", scan_input_axes = [1, -1], scan_output_axes = [-1]",
    ],
)
def test_scan_follows_its_axes_and_directions(attributes):
    model = parse(f"""m (float[n] s, float[n, n] x, float[n, n] z) => (last, all) {{
        last, all = Scan (s, x, z) <num_scan_inputs = 2{attributes},
            body = step (float[n] h, float[n] a, float[n] b) => (h2, row) {{
            mixed = Mul (h, a)
            h2 = Add (mixed, b)
            row = Tanh (h2)
        }}>
    }}""")
    check_calls(model, *([floats(n), floats(n, n), floats(n, n)] for n in (4, 1, 9)))


def test_each_iteration_draws_its_own_random_numbers():
    model = parse("""m (int64 count) => (y) {
        y = Loop (count, "") <body = step (int64 i, bool c) => (bool more, float[2] row) {
            more = Identity (c)
            row = RandomUniform <shape = [2]> ()
        }>
    }""")
    assert len(np.unique(tg.compile(model, seed=1)(np.array(5)))) == 10


def test_ctrl_c_ends_a_loop_that_never_does():
    model = parse("""m (bool go, float[4] x) => (y) {
        y = Loop ("", go, x) <body = step (int64 i, bool c, float[4] p) => (bool more, q) {
            more = Identity (c)
            q = Neg (p)
        }>
    }""")
    engine = tg.compile(model)
    x = floats(4)
    assert_results(engine(np.array(False), x), [x])
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        engine(np.array(True), x)
    assert_results(engine(np.array(False), x), [x])


def test_chunks_of_a_dynamic_axis_need_no_late_size():
    model = parse(f"""m (float[3, n] x) => (a, b, count) {CONSTANTS[:-1]}, int64 four = {{4}}, int64 last = {{-1}}> {{
        chunks = SplitToSequence <axis = 1> (x, four)
        a = SequenceAt (chunks, zero)
        b = SequenceAt (chunks, last)
        count = SequenceLength (chunks)
    }}""")
    assert not check_calls(model, *([floats(3, n)] for n in (8, 9, 10, 11, 30))).report.late_sizes


def test_a_sequence_is_edited_and_read_at_a_position_from_the_data():
    model = parse(f"""m (float[n, 2] x, float[k, 2] z, int64 at) => (picked, joined) {CONSTANTS} {{
        two = SequenceConstruct (x, z)
        minus = Neg (x)
        three = SequenceInsert (two, minus, one)
        four = SequenceInsert (three, z)
        rest = SequenceErase (four, zero)
        picked = SequenceAt (rest, at)
        joined = ConcatFromSequence <axis = 0> (rest)
    }}""")
    check_calls(model, *([floats(3, 2), floats(n + 1, 2), i64(n)] for n in range(3)))


@pytest.mark.parametrize("joining", ["axis = 0", "axis = 1", "axis = -1, new_axis = 1"])
@pytest.mark.parametrize("rows", ["n", "3"])
def test_a_loop_appends_to_a_sequence(rows, joining):
    model = parse(f"""m (float[{rows}, 2] x) => (y) {CONSTANTS} {{
        pieces = SplitToSequence (x)
        count = SequenceLength (pieces)
        head = SequenceAt (pieces, zero)
        start = SequenceConstruct (head)
        all = Loop (count, yes, start) <body =
          step (int64 i, bool c, seq(float) so_far) => (bool more, seq(float) longer) {{
            more = Identity (c)
            piece = SequenceAt (pieces, i)
            halved = Mul (piece, half)
            longer = SequenceInsert (so_far, halved)
        }}>
        y = ConcatFromSequence <{joining}> (all)
    }}""")
    check_calls(model, *([floats(n, 2)] for n in ((3, 1, 70) if rows == "n" else (3,))))


def test_a_loop_appends_pieces_of_different_lengths():
    model = parse(f"""m (float[n] x, int64[n] repeats) => (y, second) {CONSTANTS} {{
        count = Size (x)
        start = SequenceEmpty ()
        all = Loop (count, yes, start) <body =
          step (int64 i, bool c, seq(float) so_far) => (bool more, seq(float) longer) {{
            more = Identity (c)
            value = Gather (x, i)
            times = Gather (repeats, i)
            shape = Unsqueeze (times, first)
            piece = Expand (value, shape)
            longer = SequenceInsert (so_far, piece)
        }}>
        y = ConcatFromSequence <axis = 0> (all)
        second = SequenceAt (all, one)
    }}""")
    check_calls(model, [floats(3), i64([2, 0, 3])], [floats(2), i64([1, 500])], [floats(4), i64([0, 1, 1, 9])])


def test_a_sequence_as_an_output_is_refused_when_compiling():
    with pytest.raises(tg.UnsupportedOperator, match="it is a sequence"):
        tg.compile(parse("m (float[n] x) => (seq(float) y) { y = SplitToSequence (x) }"))
