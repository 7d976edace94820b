"""A node that breaks its operator's schema is named, with what is wrong in ONNX's own terms."""

import pytest
from support.onnx_models import floats, one_node, parse

import tensorglass as tg

X = floats(2, 3)


@pytest.mark.parametrize(
    ("title", "operands", "reason"),
    [
        ("Add", (X, None), "its input 'B' is missing"),
        ("Mul", (None, X), "its input 'A' is missing"),
        ("Relu", (X, X), "it has 2 inputs, and takes at most 1"),
        ("Cast", (X,), "its attribute 'to' is missing"),
        ("Det", (X[0],), r"its operands, float32\[3\], don't fit"),
    ],
)
def test_the_reason_is_given(title, operands, reason):
    with pytest.raises(tg.CaptureError, match=f"The {title} .* is not valid: .*{reason}"):
        tg.compile(one_node(title, *operands)[0])


def test_a_node_in_a_loop_is_named():
    model = parse("""m (float[3] x, int64 count) => (y) {
        y = Loop (count, "", x) <body = step (int64 i, bool c, p) => (more, q) { more = Identity (c) q = Add (p) }>
    }""")
    with pytest.raises(tg.CaptureError, match=r"The Loop 'y' .* its input 'B' is missing, in the Add 'q'"):
        tg.compile(model)
