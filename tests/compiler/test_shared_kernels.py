"""Layers of different sizes share their kernels' code."""

import torch
from support.helpers import check
from torch import nn

from tensorglass.compiler import generalization


def test_depthwise_layers_with_different_channel_counts_share_a_kernel():
    class Two(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(nn.Conv2d(n, n, 3, padding=1, groups=n) for n in (192, 384))

        def forward(self, x, y):
            return self.layers[0](x.permute(0, 3, 1, 2)), self.layers[1](y.permute(0, 3, 1, 2))

    engine = check(Two().eval(), torch.randn(1, 7, 7, 192), torch.randn(1, 7, 7, 384))
    names = [kernel.name for kernel in engine.report.kernels if kernel.name.startswith("depthwise")]
    assert len(names) == 2
    assert names[0] == names[1]


def test_larger_weights_share_the_code_that_packs_them_up_to_a_total(empty_cache, monkeypatch):
    monkeypatch.setattr(generalization, "MAX_ELEMENTS", 0)
    monkeypatch.setattr(generalization, "MAX_UNDIVIDED_ELEMENTS", 2 * 96 * 96)
    sizes = []
    generalized = generalization._generalized
    monkeypatch.setattr(
        generalization, "_generalized", lambda x: sizes.append(x.row.extent * x.column.extent) or generalized(x)
    )
    for layers, is_general in (2, True), (3, False):
        sizes.clear()
        check(nn.Sequential(*(nn.Linear(96, 96) for _ in range(layers))), torch.randn(2, 96))
        assert (96 * 96 in sizes) == is_general
