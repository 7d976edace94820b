"""A node that breaks its operator's schema is named, with what is wrong in ONNX's own terms."""

import pytest
from support.onnx_models import floats, one_node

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
