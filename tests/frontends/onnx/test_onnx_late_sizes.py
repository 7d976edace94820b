"""Sizes that the data decides, and shape arithmetic that one engine serves at every size."""

import numpy as np
import pytest
from support.onnx_models import Fixed, assert_results, check_calls, floats, one_node, onnx_runtime, parse

import tensorglass as tg

i64 = np.int64
f32 = np.float32
draw = np.random.default_rng(0)

POSITIVE_ROWS = """kept (float[n, 4] x) => (float[k, 4] y, float[4] total)
    <float zero = {0}, int64 first = {0}, int64[1] rows = {0}, float[4, 4] w = {1,2,3,4,5,6,7,8,9,1,2,3,4,5,6,7}> {
    column = Gather <axis = 1> (x, first)
    mask = Greater (column, zero)
    found = NonZero (mask)
    at = Squeeze (found, rows)
    picked = Gather (x, at)
    y = MatMul (picked, w)
    total = ReduceSum <keepdims = 0> (y, rows)
}"""


def rows_calls():
    return [[floats(9, 4)], [-np.ones((5, 4), f32)], [np.ones((1, 4), f32)], [floats(70_000, 4) / 100], [floats(0, 4)]]


@pytest.mark.parametrize("options", [{}, {"guard": "overflow"}, {"threads": 1}], ids=str)
def test_one_engine_serves_every_count_of_kept_rows(options):
    check_calls(parse(POSITIVE_ROWS), *rows_calls(), tolerance=1e-3, **options)


@pytest.mark.parametrize("target", [None, "cpu:generic"])
def test_late_sizes_survive_saving(tmp_path, target):
    model = parse(POSITIVE_ROWS)
    tg.compile(model).save(tmp_path / "model.tg")
    loaded = tg.load(tmp_path / "model.tg", target=target)
    for (x,) in rows_calls():
        assert_results(loaded(x), onnx_runtime(model, {"x": x}), 1e-3)


@pytest.mark.parametrize("dtype", [bool, f32, i64])
def test_nonzero_lists_every_axis(dtype):
    model, _ = one_node("NonZero", np.zeros((2, 3, 4), dtype), dynamic=(0, 2))
    check_calls(model, *([(draw.random(shape) < 0.4).astype(dtype)] for shape in ((2, 3, 4), (1, 3, 1), (5, 3, 0))))


@pytest.mark.parametrize("axis", [None, 0, -1])
def test_compress_takes_a_condition_of_any_length(axis):
    attribute = "" if axis is None else f"<axis = {axis}>"
    model = parse(f"m (float[a, b] x, bool[c] keep) => (y) {{ y = Compress {attribute} (x, keep) }}")
    check_calls(model, *([floats(4, 5), draw.random(n) < 0.6] for n in (4, 2, 0)), [floats(4, 5), np.zeros(3, bool)])


@pytest.mark.parametrize("attributes", [{}, {"sorted": 0}, {"axis": 0}, {"axis": 1, "sorted": 0}], ids=str)
def test_unique_gives_all_four_results(attributes):
    model, _ = one_node("Unique", floats(2, 3), outputs=4, dynamic=(0, 1), **attributes)
    check_calls(model, *([draw.integers(-1, 2, shape).astype(f32)] for shape in ((30, 2), (2, 30), (1, 1))))


@pytest.mark.parametrize("has_centres", [0, 1])
@pytest.mark.parametrize("threshold", [", low", ""])
def test_suppression_selects_as_onnx_runtime_does(has_centres, threshold):
    model = parse(f"""m (float[b, n, 4] boxes, float[b, c, n] scores, int64[1] most, float[1] low) => (y)
        <float[1] overlap = {{0.3}}> {{
        y = NonMaxSuppression <center_point_box = {has_centres}> (boxes, scores, most, overlap{threshold})
    }}""")

    def call(images, classes, count, most, low):
        scores = draw.integers(0, 20, (images, classes, count)).astype(f32) / 20  # Many are tied.
        return [draw.random((images, count, 4), f32), scores, i64([most]), f32([low])]

    calls = [(2, 3, 50, 5, 0.3), (1, 1, 300, 2**63 - 1, 0), (1, 2, 9, 3, 2), (1, 2, 9, 0, 0), (1, 1, 1, 1, -1)]
    check_calls(model, *(call(*x) for x in calls))


@pytest.mark.parametrize("options", [{"guard": "overflow"}, {"target": "cpu:generic"}], ids=["guarded", "generic"])
def test_suppression_of_transposed_scores_of_either_sign(options):
    model = parse("""m (float[b, 4, n] columns, float[b, n, c] logits) => (y)
        <int64[1] most = {40}, float[1] overlap = {0.5}> {
        boxes = Transpose <perm = [0, 2, 1]> (columns)
        scores = Transpose <perm = [0, 2, 1]> (logits)
        y = NonMaxSuppression (boxes, scores, most, overlap)
    }""")
    logits = draw.choice(f32([-np.inf, -2, -0.5, -0.0, 0, 1e-40, 3, np.inf]), (2, 37, 3))
    check_calls(model, [draw.random((2, 4, 37), f32), logits], [floats(1, 4, 130), floats(1, 130, 2)], **options)


def test_an_axis_that_the_data_leaves_empty_is_resized():
    model = parse("""m (float[n, 4] x, bool[n] keep) => (y) <float[2] scales = {1.5, 2}> {
        kept = Compress <axis = 0> (x, keep)
        y = Resize <mode = "linear"> (kept, "", scales)
    }""")
    check_calls(model, [floats(2, 4), [True, True]], [floats(2, 4), [False, False]], specializations=2)


MASK = """mask (int64[b] lengths) => (bool[b, n] y) <int64 zero = {0}, int64 one = {1}, int64[1] last = {1}> {
    longest = ReduceMax <keepdims = 0> (lengths)
    positions = Range (zero, longest, one)
    column = Unsqueeze (lengths, last)
    y = Less (positions, column)
}"""


def test_a_mask_is_as_long_as_its_longest_row():
    check_calls(parse(MASK), [i64([3, 5])], [i64([1])], [i64([700, 2, 9])], [i64([0, 0])])


def test_a_negative_value_compiles_a_specialization_and_both_stay_right():
    check_calls(parse(MASK), [i64([3])], [i64([-2])], [i64([4])], [i64([-2, -3])], specializations=2)


def test_a_shape_from_an_input_may_hold_zero_and_minus_one():
    model = parse("m (float[2, 3, 4] x, int64[2] shape) => (y) { y = Reshape (x, shape) }")
    x = floats(2, 3, 4)
    engine = check_calls(model, *([x, i64(s)] for s in ([6, 4], [1, 24], [0, -1], [12, 2], [0, -1])), specializations=2)
    with pytest.raises(tg.InputError, match="can't take"):
        engine(x, i64([5, 5]))
    assert engine(x, i64([8, 3])).shape == (8, 3)


def test_a_late_size_of_one_broadcasts_and_one_that_differs_is_refused():
    model = parse("""m (float[n] x, bool[n] keep, float[5] z) => (y) { k = Compress (x, keep) y = Add (k, z) }""")
    calls = [[floats(8), np.arange(8) < count, floats(5)] for count in (5, 1, 5)]
    engine = check_calls(model, *calls, specializations=2)
    with pytest.raises(tg.InputError, match="can't take"):
        engine(floats(8), np.arange(8) < 3, floats(5))


def test_slices_at_positions_from_the_data_are_clamped():
    model = parse("m (float[n] x, int64[1] a, int64[1] b) => (y) { y = Slice (x, a, b) }")
    check_calls(model, *([floats(9), i64([a]), i64([b])] for a, b in ((2, 5), (0, 2**63 - 1), (7, 3), (20, 30))))


def test_the_top_k_of_a_late_count_may_be_all_of_it():
    model = parse("""m (float[n] x) => (y, at) <float zero = {0}, int64[1] most = {3}> {
        mask = Greater (x, zero)
        kept = Compress (x, mask)
        count = Shape (kept)
        k = Min (count, most)
        y, at = TopK (kept, k)
    }""")
    check_calls(model, [floats(50)], [f32([1, -1, 2])], [f32([-1])], [f32([4, -1])])


LENGTH = """n = Shape (x) length = Cast <to = 1> (n)"""
ARITHMETIC = {
    "pad to four": "n = Shape (x) minus = Neg (n) count = Mod (minus, four)",
    "truncated": "n = Shape (x) minus = Neg (n) part = Div (minus, four) count = Neg (part)",
    "is a multiple": "n = Shape (x) r = Mod (n, four) is = Cast <to = 9> (r) count = Where (is, n, four)",
    "ceil": f"{LENGTH} part = Div (length, three) whole = Ceil (part) count = Cast <to = 7> (whole)",
    "fraction": f"{LENGTH} part = Mul (length, tenths) count = Cast <to = 7> (part)",
    "third of thrice": f"{LENGTH} part = Div (length, three) all = Mul (part, three) count = Cast <to = 7> (all)",
    "root": f"{LENGTH} root = Sqrt (length) count = Cast <to = 7> (root)",
}


@pytest.mark.parametrize("name", ARITHMETIC)
def test_arithmetic_on_a_length_stays_symbolic(name):
    model = parse(f"""m (float[n] x) => (y) <int64[1] four = {{4}}, float three = {{3}}, float tenths = {{0.7}}> {{
        {ARITHMETIC[name]}
        ones = ConstantOfShape <value = float[1] {{1}}> (count)
        y = Concat <axis = 0> (x, ones)
    }}""")
    engine = check_calls(model, *([floats(n)] for n in (*range(8, 41), 1000)))
    is_late = name in ("fraction", "third of thrice", "root")
    assert bool(engine.report.late_sizes) == is_late


@pytest.mark.parametrize("step", [1, 0.25, 0.3])
def test_a_float_range_over_a_length(step):
    model = parse(f"""m (float[n] x) => (y) <float start = {{0}}, float step = {{{step}}}> {{
        n = Size (x)
        end = Cast <to = 1> (n)
        y = Range (start, end, step)
    }}""")
    check_calls(model, *([floats(n)] for n in (1, 2, 3, 9, 10, 33)), tolerance=1e-4)


@pytest.mark.parametrize("scale", [0.5, 1.5, 0.7, 1 / 3])
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_resizing_by_a_fraction_serves_every_size(scale, mode):
    scales = Fixed([1, 1, scale, scale], f32)
    attributes = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor", "mode": mode}
    model, _ = one_node("Resize", floats(1, 2, 4, 4), None, scales, dynamic=(2, 3), **attributes)
    check_calls(model, *([floats(1, 2, n, 40 - n)] for n in (9, 10, 11, 30)))


def test_resizing_by_scales_that_are_computed_from_sizes():
    model = parse("""m (float[1, 2, h, w] x, float[1, 2, a, b] like) => (y) <float[2] ones = {1, 1}> {
        old = Shape <start = 2> (x)
        new = Shape <start = 2> (like)
        old_size = Cast <to = 1> (old)
        new_size = Cast <to = 1> (new)
        ratios = Div (new_size, old_size)
        scales = Concat <axis = 0> (ones, ratios)
        y = Resize <mode = "linear"> (x, , scales)
    }""")
    check_calls(model, *([floats(1, 2, n, 7), floats(1, 2, 12, n + 1)] for n in (5, 6, 17)))


def test_the_memory_limit_holds_for_late_sizes():
    engine = tg.compile(parse("m (int64[1] n) => (y) { y = ConstantOfShape (n) }"), memory_limit=1 << 20)
    with pytest.raises(tg.OutOfMemory, match="memory_limit"):
        engine(i64([1 << 20]))
    assert engine(i64([1000])).shape == (1000,)


@pytest.mark.parametrize("size", [1 << 50, 2**63 - 1])
def test_a_size_that_no_machine_holds_is_an_error(size):
    engine = tg.compile(parse("m (int64[2] n) => (y) { y = ConstantOfShape (n) }"))
    with pytest.raises(tg.OutOfMemory):
        engine(i64([size, size]))
    assert engine(i64([2, 3])).shape == (2, 3)


def test_the_report_says_which_memory_is_known_only_at_run_time():
    bounded = tg.compile(parse(POSITIVE_ROWS)).report
    assert len(bounded.late_sizes) == 1 and "onnx.NonZero" in bounded.late_sizes[0]
    assert bounded.arena_is_complete
    engine = tg.compile(parse(MASK))
    unbounded = engine.report
    assert not unbounded.arena_is_complete and not engine.arena_bytes().complete
    assert "known only at run time" in str(unbounded) and unbounded.late_buffers[0] in str(unbounded)
