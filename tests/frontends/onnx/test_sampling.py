import itertools

import numpy as np
import pytest
from support.onnx_models import Fixed, assert_results, check_node, floats, one_node, onnx_runtime

import tensorglass as tg

long = pytest.mark.long
GRID_SETTINGS = itertools.product(["linear", "nearest", "cubic"], ["zeros", "border", "reflection"], [0, 1])


@pytest.mark.parametrize(
    ("mode", "padding", "align"),
    [pytest.param(*row, marks=[long] * (n % 8 > 0)) for n, row in enumerate(GRID_SETTINGS)],
)
def test_grid_sample(mode, padding, align):
    image = floats(2, 9 if align else 3, 5, 7)
    check_node("GridSample", image, floats(2, 4, 19, 2), mode=mode, padding_mode=padding, align_corners=align)


@long
def test_grid_sample_of_a_volume_and_of_one_pixel():
    check_node("GridSample", floats(2, 3, 4, 5, 6), floats(2, 2, 3, 4, 3), padding_mode="border")
    check_node("GridSample", floats(1, 2, 1, 1), floats(1, 2, 3, 2), padding_mode="reflection", align_corners=1)


def test_a_sample_outside_the_image_reads_no_pixel():
    image = np.full((1, 1, 3, 3), np.nan, "f")
    model, feed = one_node("GridSample", image, np.float32([[[[2, 0], [0, -1e30]]]]), dynamic=[2, 3])
    assert tg.compile(model)(**feed).tolist() == [[[[0, 0]]]]


BOXES = np.float32([[1, 2, 15, 9], [-9, -7, 30, 25], [4, 4, 4.5, 4], [17, 11, 23, 19]])
IMAGES = np.int64([1, 0, 1, 1])
BINS = {"output_height": 2, "output_width": 3, "spatial_scale": 0.5}


@pytest.mark.parametrize(
    ("channels", "attributes"),
    [
        (9, {"sampling_ratio": 2}),
        pytest.param(2, {"sampling_ratio": 4, "mode": "max", "opset": 11}, marks=long),
    ],
)
def test_roi_align(channels, attributes):
    check_node("RoiAlign", floats(2, channels, 8, 10), BOXES, IMAGES, **BINS, **attributes)


def test_a_box_in_an_image_that_is_not_there_fails_the_call():
    model, feed = one_node("RoiAlign", floats(2, 3, 8, 10), BOXES, IMAGES, sampling_ratio=1)
    engine = tg.compile(model)
    assert_results(engine(**feed), onnx_runtime(model, feed))
    for image in 2, -1:
        with pytest.raises(tg.TensorglassError, match="RoiAlign"):
            engine(**feed | {"x2": np.int64([0, image, 0, 0])})


@pytest.mark.parametrize("channels", [pytest.param(4, marks=long), 16])
def test_deformable_convolution(channels):
    weights = Fixed(floats(6, channels // 2, 3, 2) / 4)
    operands = floats(2, channels, 7, 6), weights, floats(2, 24, 4, 5), Fixed(floats(6)), floats(2, 12, 4, 5)
    settings = {"strides": [2, 1], "dilations": [1, 2], "pads": [1, 0, 1, 1]}
    check_node("DeformConv", *operands, group=2, offset_group=2, opset=22, **settings)
