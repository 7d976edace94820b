import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator
from support.onnx_models import Fixed, assert_results, check_node, draw, floats, one_node

import tensorglass as tg


def test_determinants_that_need_pivoting_or_are_zero():
    matrices = floats(5, 3, 3)
    matrices[0] = np.eye(3)[[1, 0, 2]]
    matrices[1, :, 0] = 0
    check_node("Det", matrices, dynamic=[0])


def test_unpooling():
    indices = draw.permutation(2 * 3 * 4 * 5)[:24].reshape(2, 3, 2, 2)
    check_node("MaxUnpool", floats(2, 3, 2, 2), indices, kernel_shape=[2, 3], strides=[2, 2])


@pytest.mark.parametrize("mode", ["linear", pytest.param("nearest", marks=pytest.mark.long)])
def test_resizing_a_crop_that_overhangs_the_image(mode):
    region = np.float32([0.13, -0.21, 0.82, 1.3])
    settings = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0, "axes": [1, 2]}
    check_node("Resize", floats(2, 6, 7), region, None, Fixed([4, 9]), mode=mode, **settings)


def test_interpolated_integers_are_rounded_and_saturated():
    image = np.uint8([[0, 255, 255, 0, 0, 90]])
    model, feed = one_node("Resize", image, None, None, Fixed([1, 17]), mode="cubic")
    assert_results(tg.compile(model)(**feed), ReferenceEvaluator(model).run(None, feed))


@pytest.mark.parametrize(
    ("kind", "shapes", "attributes", "cause"),
    [
        (
            "LSTM",
            [(2, 5, 8), (1, 20, 8), (1, 16, 4)],
            {},
            r"its W has the shape \[1, 20, 8\], and should have \[1, 16, 8",
        ),
        (
            "GRU",
            [(2, 5, 8), (1, 12, 8), (1, 12, 4)],
            {"direction": "up"},
            "its direction is 'up', and should be one of",
        ),
        ("GridSample", [(1, 3, 6, 6), (1, 3, 2)], {}, "its grid"),
        ("com.microsoft.Attention", [(2, 5, 8), (8, 24)], {"num_heads": 3}, "8 features don't divide into 3 heads"),
    ],
)
def test_an_invalid_node_says_why(kind, shapes, attributes, cause):
    with pytest.raises(tg.CaptureError, match=cause):
        tg.compile(one_node(kind, *(floats(*shape) for shape in shapes), **attributes)[0])


@pytest.mark.parametrize(
    ("transform", "rounding"),
    [("asymmetric", "floor"), ("half_pixel", "round_prefer_floor"), ("half_pixel", "round_prefer_ceil")],
)
def test_upsampling_by_whole_factors_takes_one_kernel(transform, rounding):
    scales = Fixed([1, 1, 2, 3], np.float32)
    modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
    engine = check_node("Resize", floats(2, 3, 5, 41), None, scales, dynamic=(2, 3), **modes)
    assert len(engine.report.kernels) == 1
