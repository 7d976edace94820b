"""Fused operators, most from ONNX Runtime's own domain. Those that it runs only on GPUs are compared with PyTorch."""

import logging

import numpy as np
import onnx
import pytest
import torch
from support.helpers import kernel_kinds
from support.onnx_models import Fixed, assert_results, check_node, draw, floats, one_node, onnx_runtime
from torch.nn import functional as F

import tensorglass as tg

long = pytest.mark.long
X = floats(2, 5, 8)


def weights(*shape):
    return Fixed(floats(*shape) / 2)


def ids(limit, *shape):
    return draw.integers(limit, size=shape, dtype=np.int32)


def named(x):
    return x if isinstance(x, str) else ""


@pytest.mark.parametrize(
    ("kind", "operands", "attributes"),
    [
        ("Gelu", [X], {}),
        ("BiasGelu", [X, weights(8)], {}),
        ("FastGelu", [X, weights(8)], {}),
        ("QuickGelu", [X], {}),
        ("QuickGelu", [X], {"alpha": 1.0}),
        ("SkipLayerNormalization", [X, X[0], weights(8)], {}),
        ("SkipLayerNormalization", [X, -X / 3, *(weights(8) for _ in "abc")], {"outputs": [1, 0, 0, 1]}),
        ("SkipSimplifiedLayerNormalization", [X, X[:1], weights(8), weights(8)], {"outputs": [1, 0, 0, 1]}),
        (
            "EmbedLayerNormalization",
            [ids(9, 2, 5), ids(2, 2, 5), weights(9, 8), weights(7, 8), weights(2, 8), X[0, 0], X[0, 1], ids(2, 2, 5)],
            {"outputs": 3},
        ),
        (
            "EmbedLayerNormalization",
            [ids(9, 2, 5), None, weights(9, 8), weights(7, 8), None, X[0, 0], X[0, 1], None, ids(7, 1, 5)],
            {"outputs": 2},
        ),
        ("ExpandDims", [X, Fixed(-1, np.int32)], {}),
        ("Pad", [X, Fixed([0, 1, 2, 1, 0, -1]), Fixed([2.5], "f")], {}),
        ("Range", [Fixed(2), Fixed(7)], {}),
        ("UnfoldTensor", [X], {"dim": 1, "size": 3, "step": 2}),
        ("CDist", [X[0], X[1, :3]], {"metric": "euclidean"}),
        ("FusedMatMul", [X, X], {"transB": 1, "alpha": 0.5}),
        ("FusedMatMul", [floats(4, 2, 3, 5), floats(4, 2, 3, 6)], {"transA": 1, "transBatchA": 1, "transBatchB": 1}),
        ("FusedGemm", [X[0], weights(3, 8), weights(3)], {"transB": 1, "activation": "Relu"}),
        ("FusedGemm", [X[0], weights(8, 3)], {"activation": "Selu", "activation_alpha": 2.0, "activation_gamma": 3.0}),
        ("FusedGemm", [X[0], weights(8, 3)], {"activation": "LeakyRelu", "activation_alpha": 0.2}),
        ("FusedConv", [X, weights(5, 5, 3), weights(5), X], {"pads": [1, 1], "activation": "Sigmoid"}),
        ("FusedConv", [X, weights(4, 5, 3)], {"activation": "Clip", "activation_params": [0.0, 0.6]}),
        ("FusedConv", [X, weights(4, 5, 3)], {"activation": "HardSigmoid", "activation_params": [0.3, 0.4]}),
        ("CausalConvWithState", [X, weights(5, 1, 3), weights(5), X[..., :2]], {"activation": "silu", "outputs": 2}),
        ("CausalConvWithState", [X, weights(8, 1, 4)], {"channels_last": 1, "dilation": 2, "outputs": 2}),
        *[
            (
                "MRotaryEmbedding",
                [floats(2, 5, 32), ids(9, 3, 2, 5).astype(int), weights(9, 8), weights(9, 8)],
                {"num_heads": 2, "mrope_section": [5, 2, 1], "mrope_layout": layout, "scale": 1.0 + layout},
            )
            for layout in (0, 1)
        ],
        ("RotaryEmbedding", [X, ids(9, 2, 5).astype(int), weights(9, 2), weights(9, 2)], {}),
        ("RotaryEmbedding", [floats(2, 3, 5, 8), np.array([3]), weights(9, 4), weights(9, 4)], {"interleaved": 1}),
        (
            "RotaryEmbedding",
            [floats(2, 5, 16), np.array([3]), weights(9, 2), weights(9, 2)],
            {"num_heads": 2, "rotary_embedding_dim": 4},
        ),
    ],
    ids=named,
)
def test_as_onnx_runtime(kind, operands, attributes):
    check_node(f"com.microsoft.{kind}", *operands, **attributes)


def test_what_onnx_runtime_has_only_on_gpus():
    def run(kind, *operands, **attributes):
        model, feed = one_node(f"com.microsoft.{kind}", *(x.numpy() for x in operands), **attributes)
        return tg.compile(model)(**feed)

    x, gain, bias, skip, w = map(torch.tensor, [floats(2, 3, 5, 8), *floats(2, 8), floats(2, 8), floats(4, 2, 2, 8)])
    value, gate = (x + bias).chunk(2, -1)
    total = x + skip[:, None, None] + bias
    normalized = F.silu(F.group_norm(total.movedim(-1, 1), 2, gain, bias)).movedim(1, -1)
    for got, want in [
        (run("BiasSplitGelu", x, bias), [value * F.gelu(gate)]),
        (run("BiasAdd", x, bias, x), [x + bias + x]),
        (run("GemmFastGelu", x, skip.T, bias[:2]), [F.gelu(x @ skip.T + bias[:2], approximate="tanh")]),
        (run("BiasSoftmax", x, skip, axis=3, is_inner_broadcast=1), [(x + skip[:, None, None]).softmax(3)]),
        (run("BiasSoftmax", x, x[0, 0], axis=3, is_inner_broadcast=0), [(x + x[0, 0]).softmax(3)]),
        (run("SkipGroupNorm", x, gain, bias, skip, bias, groups=2, activation=1, outputs=2), [normalized, total]),
        (
            run("GroupNorm", x, gain[:3], bias[:3], groups=3, activation=0, channels_last=0),
            [F.group_norm(x, 3, gain[:3], bias[:3])],
        ),
        (run("NhwcConv", x, w), [F.conv2d(x.movedim(-1, 1), w.movedim(-1, 1)).movedim(1, -1)]),
    ]:
        assert_results(got, [y.numpy() for y in want])


PADDED = np.int32([[1, 1, 1, 0, 0], [0, 0, 1, 1, 1]])
LOWEST = float(np.finfo("f").min)


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([np.int32([3, 0])], {"mask_filter_value": LOWEST}),
        ([ids(2, 2, 8), floats(2, 2, 2, 3, 4)], {"unidirectional": 1, "outputs": 2}),
        pytest.param([np.int32([4, 5, 1, 2])], {"scale": 0.3}, marks=long),
        pytest.param([PADDED], {"unidirectional": 1}, marks=long),
        pytest.param([PADDED], {"unidirectional": 1, "mask_filter_value": LOWEST}, marks=long),
        pytest.param([ids(2, 2, 5, 5), None, floats(1, 2, 5, 5)], {}, marks=long),
        pytest.param([], {"unidirectional": 1, "outputs": 2}, marks=long),
        pytest.param([], {"qkv_hidden_sizes": [6, 6, 12]}, marks=long),
    ],
)
def test_attention_with_its_projection(operands, attributes):
    operands = X, weights(8, 24), weights(24), *operands
    # A score of -10000 keeps three decimal places, and decides the rows whose keys are all hidden.
    tolerance = 1e-5 if attributes.get("mask_filter_value") or len(operands) == 3 else 2e-3
    engine = check_node("com.microsoft.Attention", *operands, num_heads=2, tolerance=tolerance, **attributes)
    assert kernel_kinds(engine).count("attention") == 1


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([*floats(2, 2, 5, 8), weights(24), None, None, *floats(2, 2, 2, 3, 4)], {"unidirectional": 1, "outputs": 3}),
        pytest.param([floats(2, 7, 8), floats(2, 7, 12), weights(28), np.int32([7, 2])], {}, marks=long),
        pytest.param([*floats(2, 2, 2, 7, 4), weights(24), None, floats(2, 1, 5, 7)], {}, marks=long),
        pytest.param([*floats(2, 2, 5, 8), None, PADDED], {"outputs": 3}, marks=long),
        pytest.param([X, X, None, np.int32([5, 3, 0, 5, 10, 0, 5, 8])], {}, marks=long),
        pytest.param([*floats(2, 2, 7, 8)], {"unidirectional": 1}, marks=long),
    ],
)
def test_multi_head_attention(operands, attributes):
    check_node("com.microsoft.MultiHeadAttention", X, *operands, num_heads=2, **attributes)


@long
def test_multi_head_attention_with_packed_operands():
    packed = floats(2, 5, 2, 3, 4)
    separate = [packed[:, :, :, n].reshape(2, 5, 8) for n in range(3)]
    want = onnx_runtime(*one_node("com.microsoft.MultiHeadAttention", *separate, num_heads=2))
    for operands in [packed], [separate[0], packed[:, :, :, 1:]]:
        model, feed = one_node("com.microsoft.MultiHeadAttention", *operands, num_heads=2)
        assert_results(tg.compile(model)(**feed), want)


TABLES = [weights(12, 8), weights(12, 8)]
ROTARY = {"do_rotary": 1}


@long
@pytest.mark.parametrize(
    ("queries", "capacity", "last", "others", "attributes"),
    [
        (5, 0, [4, 2], TABLES, ROTARY),
        (5, 9, [4, 2], [], {"local_window_size": 2}),
        (5, 0, [4, 4], [*TABLES, ids(7, 2, 5).astype(int)], ROTARY),
        (1, 6, [6, 3], [*TABLES, np.array([[9], [2]])], ROTARY | {"rotary_interleaved": 1}),
        (1, 9, [4, 6], [None, None, None, floats(2, 1, 1, 7)], {"scale": 0.1, "local_window_size": 3}),
        (3, 4, [6], [], {"softcap": 2.0}),
        (3, 4, [6], [], {"smooth_softmax": 1}),
        (3, 4, [6], [], {"causal": 0}),
        (3, 4, [6], [], {}),
        (3, 4, [6], [None] * 4 + [weights(4)], {}),
    ],
)
def test_group_query_attention(queries, capacity, last, others, attributes):
    batch = len(last)
    new = floats(batch, queries, 64), *floats(2, batch, queries, 32)
    operands = *new, *floats(2, batch, 2, capacity, 16), np.int32(last), Fixed(max(last) + 1, np.int32), *others
    check_node("com.microsoft.GroupQueryAttention", *operands, num_heads=4, kv_num_heads=2, outputs=3, **attributes)


@long
def test_group_query_attention_normalizes_each_head_first():
    q, k, v, gain = floats(1, 3, 64), floats(1, 3, 32), floats(1, 3, 32), floats(16)
    others = [v, None, None, np.int32([2]), Fixed(3, np.int32), *TABLES]
    settings = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, **ROTARY}
    heads = (F.rms_norm(torch.tensor(x).view(-1, 16), [16], torch.tensor(gain), 1e-6).view(x.shape) for x in (q, k))
    want = onnx_runtime(*one_node("com.microsoft.GroupQueryAttention", *heads, *others, **settings))
    model, feed = one_node("com.microsoft.GroupQueryAttention", q, k, *others, *[None] * 5, gain, gain, **settings)
    assert_results(tg.compile(model)(**feed), want)


def test_one_decoder_serves_a_prompt_and_each_later_token(caplog):
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17, "com.microsoft" : 1]>
        decoder (float[b, n, 128] x, int64[b, total] mask, float[b, 2, past, 16] k, float[b, 2, past, 16] v)
            => (float[b, n, 64] y, float[b, 2, total, 16] keys, float[b, 2, total, 16] values) <int64[1] one = {1}> {
            lengths = ReduceSum (mask, one)
            wide_last = Sub (lengths, one)
            last = Cast <to = 6> (wide_last)
            shape = Shape <start = 1> (mask)
            total = Cast <to = 6> (shape)
            y, keys, values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2, do_rotary = 1>
                (x, , , k, v, last, total, cosines, sines) }""")
    model.graph.initializer.extend(onnx.numpy_helper.from_array(floats(300, 8), name) for name in ("cosines", "sines"))
    engine = tg.compile(model)
    k = v = floats(1, 2, 0, 16)
    with caplog.at_level(logging.INFO, "tensorglass"):
        for count in 19, 1, 1, 4:
            feed = {"x": floats(1, count, 128), "mask": np.ones((1, k.shape[2] + count), int), "k": k, "v": v}
            _, k, v = got = engine(**feed)
            assert_results(got, onnx_runtime(model, feed))
    assert "Compiling" not in caplog.text and "attention" in kernel_kinds(engine)


@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([*floats(2, 2, 2, 5, 8), PADDED[:, None, None].repeat(5, 2) | np.eye(5, dtype=int) > 0], {"is_causal": 1}),
        pytest.param([*floats(2, 2, 2, 5, 8), floats(5, 8), *floats(2, 2, 2, 3, 8)], {"outputs": 3}, marks=long),
    ],
)
def test_the_standard_attention_reaches_the_fused_kernel(operands, attributes):
    engine = check_node("Attention", floats(2, 4, 5, 8), *operands, opset=23, **attributes)
    assert kernel_kinds(engine).count("attention") == 1
