"""Whatever an ONNX model has that is refused comes in one error, when it is compiled."""

import numpy as np
import onnx
import pytest

import tensorglass as tg

X = np.ones((2, 4), np.float32)


def parse(text):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 19, "ai.onnx.ml" : 3, "my" : 1]> g {text}')


def refusal_of(text, *args):
    with pytest.raises(tg.UnsupportedOperator) as caught:
        tg.compile(parse(text), args)
    return [line.strip() for line in str(caught.value).splitlines()[1:]]


def test_operators_attributes_and_types_are_refused_together():
    lines = refusal_of("""(float[n,4] x, string[1] text) => (float[] y, string[] c, string[] same) {
        a = Relu <novel = 1> (x)
        b = Relu <novel = 1> (a)
        c = Cast <to = 8> (b)
        y = ai.onnx.ml.Binarizer (b)
        same = Identity (text) }""")
    assert lines == [
        "Cast 'c': there are no kernels for string",
        "Relu (2 of them, such as 'a'): its attribute 'novel' is not known",
        "The input 'text': there are no kernels for string",
        "ai.onnx.ml.Binarizer 'y': it has no kernel",
    ]


@pytest.mark.parametrize(
    "start",
    [
        "(float[n,4] x, int64[1] axis) => (float[] y) { a = ReduceSum (x, axis)",
        "(float[n,4] x, int64[2] shape) => (float[] y) { a = Reshape (x, shape)",
        "(float[] x) => (float[] y) { a = Neg (x)",
        "(float[n,m] x) => (float[] y) <int64[1] shape = {7}> { a = Reshape (x, shape)",
    ],
    ids=["axis", "shape", "rank", "sizes"],
)
def test_a_model_that_waits_for_its_first_call_is_refused_before_it(start):
    tg.compile(parse(start + " y = Relu (a) }"))
    assert refusal_of(start + " y = Relu <novel = 1> (a) }") == ["Relu 'y': its attribute 'novel' is not known"]


BRANCHES = """(float[n,4] x) => (float[] y) <int64[1] one = {{1}}> {{
    size = Shape <start = {0}, end = {1}> (x)
    single = Equal (size, one)
    y = If (single) <then_branch = a () => (float[] p) {{ p = Relu <novel = 1> (x) }},
                     else_branch = b () => (float[] q) {{ q = Neg (x) }}> }}"""


@pytest.mark.parametrize("args", [(), (X,)], ids=["guessed", "example"])
def test_a_branch_that_only_a_later_call_would_take_is_refused_at_once(args):
    assert refusal_of(BRANCHES.format(0, 1), *args) == ["Relu 'p': its attribute 'novel' is not known"]


def test_a_branch_that_no_call_can_take_is_not_refused():
    np.testing.assert_array_equal(tg.compile(parse(BRANCHES.format(1, 2)))(X), -X)


def test_a_functions_refusal_names_the_node_inside_it():
    lines = refusal_of("""(float[n,4] x) => (float[] y) { a = my.F (x) y = my.F (a) }
        <domain: "my", opset_import: ["" : 19]> F (x) => (out) { out = Relu <novel = 1> (x) }""")
    assert lines == ["Relu 'out': its attribute 'novel' is not known"]
