"""Models that depend on how eager PyTorch lays a tensor out in its storage."""

import pytest
import torch
from support.helpers import assert_same, check

import tensorglass as tg


@pytest.mark.parametrize(
    "model",
    [
        lambda x: (x.T * 2).as_strided((3, 3), (1, 2)) + 1,
        lambda x: (x * 2)[1:, :4].as_strided((3, 7), (19, 1)) + 1,
        lambda x: x.as_strided((4, 6), (2, 1), 5) + 1,
        lambda x: (x.T + 1).as_strided_scatter(x[:3, :3], (3, 3), (4, 1), 2),
    ],
)
def test_as_strided_reads_eagers_storage(route, model):
    x = torch.randn(5, 19)
    assert_same(route(model, x)(x), model(x), 0)


def test_as_strided_on_an_input_with_other_strides_runs_in_pytorch(dynamo):
    def model(x):
        return x.as_strided((3, 3), (1, 2)) * 2

    x = torch.randn(9, 7).T[1:]
    for compiled in (tg.compile(model, (x,)), dynamo(model)):
        with pytest.warns(tg.TensorglassWarning, match="reads the storage"):
            assert_same(compiled(x), model(x), 0)


def test_a_write_that_other_strides_would_send_to_a_copy_is_refused():
    x = torch.zeros(4, 4)
    engine = check(lambda x: x.contiguous().add_(1) * 2, x)
    with pytest.raises(tg.InputError, match="contiguous"):
        engine(x.T)
    assert not x.any()
