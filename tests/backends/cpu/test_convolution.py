import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from support.helpers import LONG, assert_same, check, kernel_kinds, with_specials, with_statistics
from torch import nn
from torch.export import Dim

import tensorglass as tg


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(3, 21, 7, 2, 3), (2, 3, 19, 23)),
        (lambda: nn.Conv2d(37, 53, 3, padding=1), (1, 37, 13, 14)),
        (lambda: nn.Conv2d(300, 10, (3, 2), (1, 2), (2, 0), 2, groups=1), (1, 300, 5, 7)),
        (lambda: nn.Conv2d(37, 37, 5, 2, 2, groups=37), (3, 37, 9, 11)),
        (lambda: nn.Conv2d(19, 19, 3, 1, (1, 3), (1, 3), groups=19), (2, 19, 3, 21)),
        (lambda: nn.Conv1d(16, 16, 9, padding=4, groups=16), (2, 16, 30)),
        (lambda: nn.Conv1d(34, 10, 4, groups=2, padding="same"), (2, 34, 150)),
        (lambda: nn.Conv3d(17, 5, 3, (1, 2, 1), 1), (1, 17, 4, 5, 6)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_each_kernel_under_each_tiling(each_isa, layer, shape):
    layer = layer()
    check(layer, torch.randn(shape))
    check(lambda x: layer(x.movedim(-1, 1)), torch.randn(shape).movedim(1, -1).contiguous())


@settings(max_examples=600 if LONG else 40)
@given(st.data())
def test_any_convolution(data):
    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    rank, groups, transposed = data.draw(st.tuples(st.integers(1, 3), st.sampled_from([1, 1, 2, 19]), st.booleans()))
    depth, columns = data.draw(st.tuples(st.sampled_from([1, 3, 18]), st.sampled_from([1, 2, 17])))
    dtype = data.draw(st.sampled_from([torch.float32] * 4 + [torch.float64, torch.bfloat16]))
    taps, strides, dilations, padding = each(1, 4), each(1, 3), each(1, 2), each(0, 2)
    space = [d * (k - 1) + 2 * p + extra for d, k, p, extra in zip(dilations, taps, padding, each(1, 4), strict=True)]
    more = [min(extra, stride - 1) * transposed for extra, stride in zip(each(0, 2), strides, strict=True)]

    def whole_numbers(*shape):
        return torch.randint(-2, 3, shape).to(dtype)

    x, bias = whole_numbers(data.draw(st.integers(1, 2)), groups * depth, *space), whole_numbers(groups * columns)
    w = whole_numbers(*((groups * depth, columns) if transposed else (groups * columns, depth)), *taps)
    settings = (strides, padding, dilations, transposed, more, groups)
    engine = tg.compile(lambda x, w: torch.convolution(x, w, bias, *settings), (x, w), strict=True)
    assert_same(engine(x, w), torch.convolution(x.double(), w.double(), bias.double(), *settings).to(dtype), 0)


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 20, 3, padding=1)
        self.widen = nn.Sequential(nn.Conv2d(20, 40, 1), nn.BatchNorm2d(40), nn.ReLU6())
        self.mix = nn.Sequential(nn.ZeroPad2d((0, 2, 1, 1)), nn.Conv2d(40, 40, 3, groups=40), nn.BatchNorm2d(40))
        self.narrow = nn.Sequential(nn.Hardswish(), nn.Conv2d(40, 20, 3, padding=1), nn.BatchNorm2d(20, affine=False))

    def forward(self, x):
        x = self.stem(x)
        return (x + self.narrow(self.mix(self.widen(x)))).relu().mean((2, 3))


def test_norms_activations_padding_and_the_residual_take_no_step_of_their_own():
    engine = check(with_statistics(Residual()), torch.randn(2, 3, 9, 12))
    assert kernel_kinds(engine) == ["loop", "convolution", "fuseddepthwise", "convolution", "loop"]


@pytest.mark.long
def test_one_engine_for_every_image_size():
    model = with_statistics(
        nn.Sequential(
            *(
                nn.Conv2d(3, 20, 3, 2, 1),
                nn.BatchNorm2d(20),
                nn.MaxPool2d(3, 2, 1),
                nn.Conv2d(20, 20, 3, 1, 1, groups=20),
            ),
            *(nn.GroupNorm(4, 20), nn.Upsample(scale_factor=1.7, mode="bilinear"), nn.ConvTranspose2d(20, 6, 3, 2, 1)),
            *(nn.AvgPool2d(3, 2, 1, ceil_mode=True), nn.Upsample(scale_factor=2), nn.AdaptiveAvgPool2d(1)),
        )
    )
    shapes = (dict.fromkeys((0, 2, 3), Dim.DYNAMIC),)
    engine = tg.compile(model, (torch.randn(2, 3, 40, 56),), dynamic_shapes=shapes, strict=True)
    for batch, height, width in ((1, 1, 5), (3, 7, 33), (1, 64, 50), (2, 101, 2)):
        x = torch.randn(batch, 3, height, width)
        assert_same(engine(x), model(x), 1e-4)


def test_an_image_smaller_than_the_kernel_is_refused():
    engine = tg.compile(nn.Conv1d(2, 2, 2), (torch.randn(1, 2, 9),), dynamic_shapes=({2: Dim.DYNAMIC},))
    with pytest.raises(tg.InputError, match=r"smaller than the kernel, in aten.conv1d"):
        engine(torch.randn(1, 2, 1))


def test_packed_weights_are_held_once_and_can_be_given_back():
    model = nn.Sequential(
        *(nn.Conv2d(64, 96, 3, groups=2), nn.Conv2d(96, 96, 3, groups=96)),
        *(nn.ConvTranspose2d(96, 16, 3), nn.ConvTranspose2d(16, 96, 4, 2, 1), nn.ConvTranspose2d(96, 16, 3, 2)),
    )
    x = torch.randn(1, 64, 6, 6, requires_grad=True)
    engine = tg.compile(model, (x,))
    assert engine.report.weight_bytes < 1.05 * sum(p.nbytes for p in model.parameters())
    with torch.enable_grad(), pytest.warns(tg.TensorglassWarning):
        assert_same(engine(x), model(x))


def test_infinity_spreads_no_further_than_in_eager():
    def model(x, w):
        return F.conv_transpose2d(x, w, stride=2), F.conv2d(x, w, padding=1)

    check(model, with_specials(torch.randn(1, 4, 7, 7), torch.inf, torch.nan), torch.rand(4, 4, 3, 3))


@pytest.mark.parametrize(
    "norm",
    [
        lambda: nn.GroupNorm(3, 21),
        lambda: nn.InstanceNorm2d(21, affine=True),
        lambda: nn.InstanceNorm2d(21, track_running_stats=True),
        lambda: nn.BatchNorm2d(21, track_running_stats=False),
        lambda: nn.LocalResponseNorm(3),
    ],
)
def test_channel_norms(route, norm):
    model, x = with_statistics(nn.Sequential(norm(), nn.Conv2d(21, 21, 2), norm())), torch.randn(2, 21, 6, 9) + 3
    assert_same(route(model, x)(x), model(x), 1e-4)


def test_batch_norm_in_training_updates_its_statistics(route):
    models = [nn.BatchNorm1d(5, momentum=0.4).train() for _ in range(2)]
    compiled = route(models[0], torch.randn(7, 5))
    for x in torch.randn(2, 7, 5):
        assert_same(compiled(x), models[1](x))
    if not isinstance(compiled, tg.Engine):
        assert_same(models[0].state_dict(), models[1].state_dict())


def test_instance_norm_in_training_updates_its_statistics(route):
    def model(x, mean, variance):
        return F.instance_norm(x, mean, variance)

    x, statistics = torch.randn(3, 2, 7), torch.rand(2, 2)
    ours, theirs = ([row.clone() for row in statistics] for _ in range(2))
    assert_same([route(model, x, *ours)(x, *ours), ours], [model(x, *theirs), theirs])


@pytest.mark.long
def test_the_weights_of_fused_layers_survive_a_file_that_is_compiled_again(tmp_path):
    first = [nn.Conv2d(3, 48, 7, 2, 3), nn.Conv2d(48, 48, 3, 2, 1)]
    inverted = [nn.Conv2d(48, 200, 1), nn.PReLU(200), nn.Conv2d(200, 200, 3, 2, 1, groups=200)]
    model = nn.Sequential(*first, *inverted, nn.Conv2d(200, 200, 3, padding=1))
    x = torch.randn(1, 3, 80, 96)
    engine = check(model, x)
    assert {"winogradline", "winogradconvolution", "fuseddepthwise", "winogradmatmul"} <= set(kernel_kinds(engine))
    engine.save(tmp_path / "model.tg")
    assert_same(tg.load(tmp_path / "model.tg", target="cpu:generic")(x), model(x))
