"""A size that a model puts in a tensor and reads back, as DeBERTa does with its attention span."""

import torch

import tensorglass as tg


class Centre(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(16, 4))

    def forward(self, x):
        span = torch.tensor(min(x.shape[0], 8))
        return self.table[8 - span : 8 + span].sum(0) + x.clamp(0, (span * 2 - 1).item())


def test_it_stays_a_size_and_needs_no_fallback():
    model = Centre()
    engine = tg.compile(model, (torch.randn(5, 4),), dynamic_shapes=[{0: torch.export.Dim.AUTO}], strict=True)
    for rows in (2, 5, 11):
        x = 10 * torch.randn(rows, 4)
        torch.testing.assert_close(engine(x), model(x))
