"""Small models that between them use every kind of kernel. Each function gives the arguments of `tg.compile`."""

import math

import numpy as np
import onnx
import torch
import torch.nn.functional as F
import transformers
from torch import nn


def encoder():
    layer = nn.TransformerEncoderLayer(64, 4, 160, batch_first=True, activation="gelu").eval()
    length = torch.export.Dim("length", max=512)
    return {"model": layer, "args": (torch.randn(2, 37, 64),), "dynamic_shapes": ({1: length},)}


def half_encoder():
    return {"model": encoder()["model"].half(), "args": (torch.randn(1, 20, 64).half(),)}


def written_attention():
    def attend(q, k, v, mask):
        scores = q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1])
        return (scores + mask).softmax(-1) @ v

    return {"model": attend, "args": (*torch.randn(3, 2, 4, 19, 16), torch.randn(2, 1, 1, 19))}


def written_norms():
    def normalize(x):
        centred = x - x.mean(-1, keepdim=True)
        x = centred / torch.sqrt((centred * centred).mean(-1, keepdim=True) + 1e-5)
        return 0.5 * x * (1 + torch.erf(x / math.sqrt(2)))

    return {"model": normalize, "args": (torch.randn(9, 50),)}


def convolutions():
    model = nn.Sequential(
        nn.Conv2d(3, 48, 3, stride=2),
        nn.BatchNorm2d(48),
        nn.ReLU(),
        nn.Conv2d(48, 48, 3, padding=1),
        nn.Conv2d(48, 48, 3, groups=48),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(48, 8, 2, stride=2),
        nn.AdaptiveAvgPool2d(1),
    )
    return {"model": model.eval(), "args": (torch.randn(1, 3, 48, 48),)}


def resizing():
    def resize(x):
        return (
            F.interpolate(x, scale_factor=2),
            F.interpolate(x, (13, 7), mode="nearest-exact"),
            F.interpolate(x, scale_factor=1.5, mode="bilinear"),
            F.interpolate(x, (5, 14), mode="bicubic", align_corners=True),
            F.interpolate(x, (4, 4), mode="bilinear", antialias=True),
        )

    return {"model": resize, "args": (torch.randn(1, 3, 9, 10),)}


def recurrent():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(8, 12, bidirectional=True, batch_first=True)
            self.gru = nn.GRU(24, 12)

        def forward(self, x):
            y, state = self.lstm(x)
            return self.gru(y), state

    return {"model": Recurrent().eval(), "args": (torch.randn(2, 6, 8),)}


def indexing():
    def select(table, ids):
        rows = F.embedding(ids, table)
        totals = torch.zeros_like(table).index_add(0, ids, rows)
        return rows.cumsum(1).topk(3), totals.argmax(0), torch.cat([rows, table]).sort(0).values, ids // 3

    return {"model": select, "args": (torch.randn(30, 20), torch.randint(30, (11,)))}


def functions():
    def apply(x, y):
        return x.exp().log1p().tanh() + x.erf().sin() + x.abs().log(), y.exp().sum(0), x.var(1), x.t().bfloat16()

    return {"model": apply, "args": (torch.randn(40, 33), torch.randn(7, 5).double())}


def state_and_branch():
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", torch.ones(8))

        def forward(self, x):
            self.total.add_(x.sum(0))
            return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * self.total,))

    return {"model": Counter().eval(), "args": (torch.randn(3, 8),)}


def fallback():
    return {"model": lambda x: torch.fft.rfft(x * 2).abs() + 1, "args": (torch.randn(4, 16),)}


def onnx_model(text, **shapes):
    """Parse a graph, and give it a random weight of each shape."""
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["" : 18]> {text}')
    for name, shape in shapes.items():
        weight = torch.randn(shape).numpy().astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weight, name))
    return {"model": model}


def onnx_encoder():
    text = """
    net (float[batch, length, 32] x, float[batch, 1, 1, length] mask) => (float[batch, length, 32] y)
    <int64[4] split = {0, 0, 4, 8}, int64[3] joined = {0, 0, 32}, int64[1] last = {-1}, float eps = {1e-5},
     float root8 = {2.8284271}, float root2 = {1.4142135}, float one = {1}, float half = {0.5}> {
        projected = MatMul (x, w)
        biased = Add (projected, b)
        heads = Reshape (biased, split)
        q = Transpose <perm = [0, 2, 1, 3]> (heads)
        k = Transpose <perm = [0, 2, 3, 1]> (heads)
        scores = MatMul (q, k)
        scaled = Div (scores, root8)
        masked = Add (scaled, mask)
        weights = Softmax (masked)
        mixed = MatMul (weights, q)
        by_token = Transpose <perm = [0, 2, 1, 3]> (mixed)
        context = Reshape (by_token, joined)
        mean = ReduceMean (context, last)
        centred = Sub (context, mean)
        squares = Mul (centred, centred)
        variance = ReduceMean (squares, last)
        padded = Add (variance, eps)
        deviation = Sqrt (padded)
        normal = Div (centred, deviation)
        hidden = MatMul (normal, u)
        argument = Div (hidden, root2)
        curve = Erf (argument)
        gate = Add (curve, one)
        gated = Mul (hidden, gate)
        y = Mul (gated, half)
    }"""
    return onnx_model(text, w=(32, 32), b=(32,), u=(32, 32))


def onnx_convolutions():
    text = """
    net (float[batch, 3, 20, 20] x) => (float[batch, 10] y) {
        features = Conv <pads = [1, 1, 1, 1]> (x, w)
        active = HardSwish (features)
        pooled = AveragePool <kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1> (active)
        means = GlobalAveragePool (pooled)
        flat = Flatten (means)
        y = Gemm <transB = 1> (flat, u, b)
    }"""
    return onnx_model(text, w=(16, 3, 3, 3), u=(10, 16), b=(10,))


def onnx_resizing():
    text = """
    net (float[1, 3, 9, 10] x) => (float[1, 3, 18, 20] a, float[1, 3, 5, 14] b, float[1, 3, 5, 14] c,
                                   float[1, 3, 5, 14] d)
    <float[4] twice = {1, 1, 2, 2}, int64[4] sizes = {1, 3, 5, 14}> {
        a = Resize <mode = "nearest"> (x, , twice)
        b = Resize <mode = "linear"> (x, , , sizes)
        c = Resize <mode = "cubic", coordinate_transformation_mode = "align_corners"> (x, , , sizes)
        d = Resize <mode = "linear", antialias = 1> (x, , , sizes)
    }"""
    return onnx_model(text)


def onnx_recurrent():
    text = """
    net (float[time, 2, 8] x) => (float[time, 2, 2, 12] y, float[2, 2, 12] h, float[time, 1, 2, 12] z) {
        y, h = LSTM <hidden_size = 12, direction = "bidirectional"> (x, w, r, b)
        z = GRU <hidden_size = 12, linear_before_reset = 1> (x, gw, gr, gb)
    }"""
    return onnx_model(text, w=(2, 48, 8), r=(2, 48, 12), b=(2, 96), gw=(1, 36, 8), gr=(1, 36, 12), gb=(1, 72))


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "vocab_size": 200}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True)
    # As in a checkpoint that was stored in bfloat16, whose weights an engine keeps narrow.
    return {"model": transformers.LlamaForCausalLM(config).bfloat16().float()}


def gpt2():
    ends = {"bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=200, n_embd=64, n_layer=1, n_head=4, n_positions=128, **ends)
    return {"model": transformers.GPT2LMHeadModel(config)}
