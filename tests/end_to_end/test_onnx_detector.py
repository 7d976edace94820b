"""A small detector in the style of YOLOv8, exported with a dynamic batch, height and width."""

import logging

import numpy as np
import pytest
import torch
from torch import nn

import tensorglass as tg

BINS = 4
CLASSES = 3
STRIDES = (2, 4)


def block(inputs, outputs, size=1, stride=1):
    return nn.Sequential(nn.Conv2d(inputs, outputs, size, stride, size // 2), nn.SiLU())


def anchor_points(level, stride):
    """Give the centre of each of a level's cells, in pixels, as `[2, cells]`."""
    rows, columns = (torch.arange(extent, dtype=level.dtype) + 0.5 for extent in level.shape[2:])
    y, x = torch.meshgrid(rows, columns, indexing="ij")
    return torch.stack((x, y)).view(2, -1) * stride


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = block(3, 8, 3, stride=2)
        self.bottleneck = block(4, 4, 3)
        self.down = block(12, 8, 3, stride=2)
        self.pool = nn.MaxPool2d(5, 1, 2)
        self.up = nn.Upsample(scale_factor=2)
        self.heads = nn.ModuleList(nn.Conv2d(inputs, 2 * BINS + CLASSES, 1) for inputs in (28, 16))

    def forward(self, image):
        kept, half = self.stem(image).chunk(2, 1)
        fine = torch.cat((kept, half, half + self.bottleneck(half)), 1)
        coarse = self.down(fine)
        coarse = torch.cat((coarse, self.pool(coarse)), 1)
        levels = (torch.cat((self.up(coarse), fine), 1), coarse)
        cells = torch.cat([head(level).flatten(2) for head, level in zip(self.heads, levels, strict=True)], 2)
        logits, scores = cells.split((2 * BINS, CLASSES), 1)
        distribution = logits.view(image.shape[0], 2, BINS, -1).softmax(2)
        offsets = (distribution * torch.arange(BINS).view(BINS, 1)).sum(2)
        anchors = torch.cat([anchor_points(*level) for level in zip(levels, STRIDES, strict=True)], 1)
        return torch.cat((anchors + offsets, scores.sigmoid()), 1)


@pytest.mark.filterwarnings("ignore")  # PyTorch warns about its older exporter, which such models are shipped from.
def test_one_compilation_serves_every_image_size(tmp_path, caplog):
    model = Detector().eval().requires_grad_(False)
    path = tmp_path / "detector.onnx"
    axes = {"image": {0: "batch", 2: "height", 3: "width"}}
    torch.onnx.export(model, torch.rand(1, 3, 16, 16), path, input_names=["image"], dynamic_axes=axes, dynamo=False)
    engine = tg.compile(path)
    with caplog.at_level(logging.INFO, "tensorglass"):
        for batch, height, width in (1, 32, 32), (2, 12, 40), (1, 4, 4):
            image = torch.rand(batch, 3, height, width)
            np.testing.assert_allclose(engine(image.numpy()), model(image), rtol=1e-5, atol=1e-5)
    assert "Compiling" not in caplog.text
