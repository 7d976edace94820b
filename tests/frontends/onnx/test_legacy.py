import numpy as np
import pytest
from support.onnx_models import Fixed, check_node, floats

IMAGE = floats(2, 3, 6, 8)
BY_POSITION = [Fixed(floats(3, 6, 8) ** 2) for _ in range(4)]


@pytest.mark.parametrize(
    ("kind", "opset", "operands", "attributes"),
    [
        ("Slice", 9, [], {"starts": [1, -3], "ends": [2**63 - 1, -1], "axes": [3, 2]}),
        ("Slice", 7, [], {"starts": [1], "ends": [2]}),
        ("Slice", 10, [Fixed([5]), Fixed([0]), Fixed([2]), Fixed([-2])], {}),
        ("DynamicSlice", 9, [Fixed([1]), Fixed([4]), Fixed([2])], {}),
        ("Pad", 7, [], {"pads": [0, 0, 1, 2, 0, 0, 3, -1], "value": 1.5}),
        ("Pad", 10, [], {"pads": [0, 0, 1, 2, 0, 0, 3, 1], "mode": "reflect"}),
        ("Clip", 7, [], {"min": 0.0}),
        ("Clip", 10, [], {"min": -0.5, "max": 0.0}),
        ("TopK", 9, [], {"k": 2, "axis": 2, "outputs": 2}),
        ("TopK", 10, [Fixed([3])], {"outputs": 2}),
        ("Dropout", 7, [], {"ratio": 0.3}),
        ("Dropout", 10, [], {"ratio": 0.3}),
        ("Scatter", 9, [Fixed([[[[1, 4]]]]), floats(1, 1, 1, 2)], {"axis": 2}),
        ("BatchNormalization", 7, BY_POSITION, {"spatial": 0}),
        ("BatchNormalization", 8, [Fixed(floats(3) ** 2) for _ in range(4)], {"spatial": 1, "epsilon": 0.1}),
        ("Upsample", 7, [], {"scales": [1.0, 1.0, 2.0, 1.5]}),
        ("Upsample", 9, [Fixed([1, 1, 2.5, 2], "f")], {"mode": "linear"}),
        ("Resize", 10, [Fixed([1, 1, 0.6, 1.7], "f")], {}),
        ("Resize", 10, [Fixed([1, 1, 0.6, 1.7], "f")], {"mode": "linear"}),
        ("Softmax", 7, [], {}),
        ("Elu", 7, [], {}),
        ("MaxPool", 7, [], {"kernel_shape": [3, 2], "auto_pad": "SAME_UPPER", "strides": [2, 2]}),
        ("ImageScaler", 8, [], {"scale": 0.5, "bias": [1.0, 2.0, 3.0]}),
        ("Affine", 8, [], {"alpha": 0.5, "beta": 2.0}),
        ("Scale", 8, [], {"scale": 3.0}),
        ("ScaledTanh", 8, [], {"alpha": 0.5, "beta": 2.0}),
        ("ParametricSoftplus", 8, [], {"alpha": 0.5, "beta": 2.0}),
        ("ThresholdedRelu", 8, [], {"alpha": 0.5}),
        ("Crop", 8, [], {"border": [1, 2, 3, 1]}),
        ("Crop", 8, [], {"border": [1, 2, 0, 0], "scale": [3, 2]}),
        ("LayerNormalization", 11, [Fixed(floats(8)), Fixed(floats(8))], {}),
        ("SimplifiedLayerNormalization", 14, [Fixed(floats(8))], {"epsilon": 0.1, "outputs": 2}),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_an_earlier_form(kind, opset, operands, attributes):
    check_node(kind, IMAGE, *operands, opset=opset, **attributes)


def test_upsampling_keeps_a_dynamic_size():
    engine = check_node("Upsample", IMAGE, opset=7, dynamic=[2], scales=[1.0, 1.0, 2.0, 1.0])
    np.testing.assert_array_equal(engine(IMAGE[:, :, :5]), IMAGE[:, :, :5].repeat(2, 2))
