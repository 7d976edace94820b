"""ONNX's and ONNX Runtime's quantized operators, one at a time."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from support.helpers import kernel_kinds
from support.onnx_models import Fixed, assert_results, check_node, draw, floats, one_node, onnx_runtime, parse

import tensorglass as tg

U8, I8, F32 = np.uint8, np.int8, np.float32


def integers(dtype, *shape, limit=None):
    """Draw from the whole of `dtype`, or only up to `limit`, under which ONNX Runtime's AVX2 kernels don't saturate."""
    info = ml_dtypes.iinfo(dtype)
    low, high = (max(info.min, -limit), limit) if limit else (info.min, info.max)
    return draw.integers(low, high, shape, endpoint=True).astype(dtype)


def scales(*shape, dtype=F32):
    return Fixed(draw.uniform(0.01, 0.02, shape), dtype)


def quantized(dtype, *shape):
    """Make an operand with its scale and its zero point."""
    return integers(dtype, *shape), scales(), Fixed(integers(dtype, limit=40))


def check_within_a_step(title, *operands, **settings):
    """A float that differs in its last bit may round to the next integer."""
    model, feed = one_node(title, *operands, **settings)
    (want,) = onnx_runtime(model, feed)
    got = tg.compile(model)(**feed)
    assert (got.dtype, got.shape) == (want.dtype, want.shape) and len(np.unique(want)) > 2
    assert np.abs(got.astype(int) - want).max() <= 1 and (got != want).mean() < 0.02


@pytest.mark.parametrize(
    ("a", "b", "a_zero", "b_zero"),
    [
        ((3, 5, 37), (37, 19), (), (19,)),
        ((2, 3, 5, 9), (3, 9, 4), (), ()),
        ((7, 9), (9, 4), (7,), ()),
        ((9,), (9,), (), ()),
    ],
)
def test_integer_matmuls_follow_numpy(a, b, a_zero, b_zero):
    a, b, a_zero, b_zero = (integers(U8, *shape) for shape in (a, b, a_zero, b_zero))
    model, feed = one_node("MatMulInteger", a, b, a_zero, b_zero)
    by_row = a_zero[:, None] if a_zero.ndim else a_zero
    np.testing.assert_array_equal(tg.compile(model)(**feed), (a.astype(int) - by_row) @ (b.astype(int) - b_zero))


@pytest.mark.parametrize("book", [0, 1])
def test_a_matmul_by_codes_of_bitsandbytes(book):
    weight = Fixed(integers(U8, 211 * 41 // 2 + 1)), scales(211 * 41 // 16 + 1)
    settings = {"K": 41, "N": 211, "block_size": 16, "quant_type": book}
    engine = check_node("com.microsoft.MatMulBnb4", floats(2, 3, 41), *weight, **settings)
    assert engine.report.weight_bytes < 1.1 * sum(x.array.nbytes for x in weight)


def test_matmuls_that_give_floats():
    weight = Fixed(integers(I8, 40, 24, limit=63))
    check_node("com.microsoft.DynamicQuantizeMatMul", floats(2, 5, 40), weight, scales(24), None, Fixed(floats(24)))
    a, a_scale, a_zero = quantized(U8, 5, 40)
    check_node("com.microsoft.MatMulIntegerToFloat", a, weight, a_scale, scales(), a_zero, Fixed(3, I8))
    b = (Fixed(weight.array.T), scales(24), Fixed(np.zeros(24), I8), Fixed(integers(np.int32, 24, limit=999)))
    check_node("com.microsoft.QGemm", a, a_scale, a_zero, *b, transB=1, alpha=0.5)
    check_within_a_step("com.microsoft.QGemm", a, a_scale, a_zero, *b, Fixed(0.1, F32), Fixed(99, U8), transB=1)


@pytest.mark.parametrize("x", [floats(3, 50), np.abs(floats(9)), -np.abs(floats(9)), np.zeros(4, F32)])
def test_dynamic_quantization(x):
    check_node("DynamicQuantizeLinear", x, outputs=3)


@pytest.mark.parametrize("dtype", [U8, I8])
def test_the_qlinear_family(dtype):
    x = quantized(dtype, 2, 6, 5, 7)
    result = (Fixed(0.02, F32), Fixed(5, dtype))
    fractions = (Fixed(1 / 256, F32), Fixed(np.iinfo(dtype).min, dtype))
    for name, operands, settings in [
        ("Add", (*x, *quantized(dtype, 6, 1, 1), *result), {}),
        ("Mul", (*x, *quantized(dtype, 7), *result), {}),
        ("Sigmoid", (*x, *fractions), {}),
        ("LeakyRelu", (*x, *result), {"alpha": 0.2}),
        ("GlobalAveragePool", (*x, *result), {"channels_last": 1}),
        ("AveragePool", (*x, *result), {"kernel_shape": [3, 3], "pads": [1, 1, 1, 1]}),
        ("Concat", (*result, *x, *quantized(dtype, 2, 3, 5, 7)), {"axis": 1}),
        ("Where", (floats(2, 6, 5, 7) > 0, *x, *quantized(dtype, 7), *result), {}),
    ]:
        check_within_a_step(f"com.microsoft.QLinear{name}", *operands, **settings)


@pytest.mark.parametrize("opset", [11, 13])
def test_quantized_softmax(opset):
    model, feed = one_node(
        "com.microsoft.QLinearSoftmax", *quantized(U8, 2, 3, 4), Fixed(1 / 256, F32), Fixed(0, U8), axis=1
    )
    model.graph.node[0].attribute.append(onnx.helper.make_attribute("opset", opset))
    np.testing.assert_allclose(tg.compile(model)(**feed), onnx_runtime(model, feed)[0], atol=1)


def test_quantized_convolution():
    weight = (Fixed(integers(I8, 12, 4, 3, 3, limit=63)), scales(12), Fixed(np.zeros(12), I8))
    operands = (
        *quantized(U8, 2, 8, 7, 6),
        *weight,
        Fixed(0.1, F32),
        Fixed(99, U8),
        Fixed(integers(np.int32, 12, limit=999)),
    )
    check_within_a_step("QLinearConv", *operands, group=2, pads=[1, 0, 1, 2], strides=[2, 1])


@pytest.mark.parametrize(
    ("bits", "block", "k", "zeros", "dtype"),
    [
        (4, 32, 96, None, F32),
        (4, 16, 300, U8, F32),
        (8, 64, 128, U8, F32),
        (2, 32, 64, None, F32),
        (4, 32, 64, F32, F32),
        (4, 128, 128, None, np.float16),
    ],
)
def test_block_quantized_matmul(bits, block, k, zeros, dtype):
    columns, blocks = 37, -(-k // block)
    packed = Fixed(integers(U8, columns, blocks, block * bits // 8))
    zeros = {
        None: None,
        U8: Fixed(integers(U8, columns, -(-blocks * bits // 8))),
        F32: Fixed(floats(columns, blocks) + 8),
    }[zeros]
    operands = (
        floats(2, 5, k).astype(dtype),
        packed,
        scales(columns, blocks, dtype=dtype),
        zeros,
        None,
        Fixed(floats(columns), dtype),
    )
    model, feed = one_node(
        "com.microsoft.MatMulNBits", *operands, K=k, N=columns, bits=bits, block_size=block, dynamic=[1]
    )
    engine = tg.compile(model, guard="overflow")
    (want,) = onnx_runtime(model, feed)
    np.testing.assert_allclose(engine(**feed), want, atol=np.abs(want).max() * (1e-4 if dtype is F32 else 2e-3))
    assert "blockmatmul" in kernel_kinds(engine)


def test_block_quantized_matmul_with_scattered_blocks():
    order = Fixed(draw.permutation(64) // 16, np.int32)
    operands = (floats(3, 64), Fixed(integers(U8, 8, 4, 8)), scales(8, 4), None, order)
    check_node("com.microsoft.MatMulNBits", *operands, K=64, N=8, bits=4, block_size=16)


@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, U8])
def test_block_quantized_gather_keeps_its_table_packed(dtype):
    table = Fixed(integers(dtype, 301, 32 if dtype is U8 else 64))
    zeros = None if dtype is U8 else Fixed(integers(dtype, 301, 4))
    indices = np.array([[0, 300, 7], [-1, 8, 9]])
    engine = check_node("com.microsoft.GatherBlockQuantized", table, indices, scales(301, 4), zeros, block_size=16)
    assert engine.report.weight_bytes < 301 * 64


def test_four_bit_activations():
    model = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["" : 21]>
        net (float[40] x) => (float[40] y) <float scale = {0.25}> {
            q = QuantizeLinear <output_dtype = 22> (x, scale)
            y = DequantizeLinear (q, scale)
        }""")
    x = 2 * floats(40)
    np.testing.assert_array_equal(tg.compile(model)(x), np.clip(np.rint(x * 4), -8, 7) / 4)


@pytest.mark.parametrize("to", [onnx.TensorProto.INT4, onnx.TensorProto.UINT4])
def test_a_cast_to_four_bits_rounds_and_wraps_as_onnx_runtime_does(to):
    model = onnx.parser.parse_model(f"""<ir_version: 10, opset_import: ["" : 21]>
        net (float[n] x) => (int32[n] y) {{
            narrow = Cast <to = {to}> (x)
            y = Cast <to = 6> (narrow)
        }}""")
    x = np.append(np.arange(-20, 20, 0.25, F32), np.nextafter(F32(0.5), F32(0)))
    np.testing.assert_array_equal(tg.compile(model)(x), onnx_runtime(model, {"x": x})[0])


def test_four_bit_weights_in_a_file_of_their_own(tmp_path):
    model, _ = one_node("DequantizeLinear", Fixed(weight := integers(ml_dtypes.int4, 33, 65)), np.array(2, F32))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, size_threshold=0)
    np.testing.assert_array_equal(tg.compile(tmp_path / "model.onnx")(np.array(2, F32)), weight.astype(F32) * 2)


def test_quantized_attention():
    x, x_scale, x_zero = quantized(U8, 2, 9, 16)
    weight = Fixed(integers(I8, 16, 48, limit=63))
    operands = (x, weight, Fixed(floats(48)), x_scale, scales(48), np.int32([9, 4]), x_zero, Fixed(np.zeros(48), I8))
    assert "integermatmul" in kernel_kinds(
        check_node("com.microsoft.QAttention", *operands, num_heads=2, tolerance=1e-4)
    )


def test_quantized_embedding():
    ids = draw.integers(0, 2, (3, 2, 5)).astype(np.int32)
    tables = [Fixed(integers(U8, *shape)) for shape in ((9, 8), (6, 8), (2, 8), (8,), (8,))]
    parameters = [*(scales() for _ in tables), *(Fixed(integers(U8)) for _ in tables)]
    mask = np.ones((2, 5), np.int32)
    check_node(
        "com.microsoft.QEmbedLayerNormalization", *ids[:2], *tables, mask, *parameters, outputs=2, tolerance=1e-4
    )


def test_lstm_with_quantized_weights():
    weights = [Fixed(integers(I8, 2, features, 24, limit=30)) for features in (8, 6)]
    parameters = (scales(2, 24), Fixed(np.zeros((2, 24)), I8), scales(2), Fixed([0, 1], I8))
    operands = (floats(5, 3, 8), *weights, Fixed(floats(2, 48)), None, None, None, None, *parameters)
    # ONNX Runtime also rounds the input and the states to 8 bits.
    check_node(
        "com.microsoft.DynamicQuantizeLSTM",
        *operands,
        hidden_size=6,
        direction="bidirectional",
        outputs=3,
        tolerance=0.03,
    )


def with_decoded_weights(text, **weights):
    """Parse a model, and give each of its weights `w` as `w_q`, `w_scale` and `w_zero`, by row along `axis`."""
    model = parse(text, opset=21)
    for name, (dtype, shape, axis) in weights.items():
        parts = integers(dtype, *shape), scales(shape[axis]).array / 8, integers(dtype, shape[axis])
        names = [f"{name}_q", f"{name}_scale", f"{name}_zero"]
        model.graph.initializer.extend(map(onnx.numpy_helper.from_array, parts, names))
        model.graph.node.insert(0, onnx.helper.make_node("DequantizeLinear", names, [name], axis=axis))
    return model


@pytest.mark.parametrize(("dtype", "target"), [(U8, "cpu"), (I8, "cpu:generic")])
def test_floats_multiply_a_weights_bytes_with_no_step_that_decodes_them(dtype, target):
    model = with_decoded_weights(
        """m (float[4, b, 70] x) => (y, z) {
            y = LSTM <hidden_size = 50, direction = "bidirectional"> (x, w, r)
            z = MatMul (x, experts)
        }""",
        w=(dtype, (2, 200, 70), 1),
        r=(dtype, (2, 200, 50), 1),
        experts=(dtype, (4, 70, 37), 2),
    )
    engine = tg.compile(model, target=target)
    for batch in 1, 19:
        feed = {"x": floats(4, batch, 70)}
        assert_results(engine(**feed), ReferenceEvaluator(model).run(None, feed), 1e-4)
    assert engine.report.weight_bytes < 1.5 * (400 * 120 + 4 * 70 * 37)
    assert not any(kernel.operators == ("onnx.DequantizeLinear",) for kernel in engine.report.kernels)
    assert engine.arena_bytes((4, 1, 70)) < 4 * 200 * 50


def test_mistakes_are_named():
    model, _ = one_node("MatMulInteger", integers(U8, 2, 3), integers(U8, 3, 2), Fixed(1, I8))
    with pytest.raises(tg.CaptureError, match="zero point is int8"):
        tg.compile(model)
    operands = (floats(1, 32), Fixed(integers(U8, 4, 1, 12)), scales(4, 1))
    model, _ = one_node("com.microsoft.MatMulNBits", *operands, K=32, N=4, bits=3, block_size=32)
    with pytest.raises(tg.UnsupportedOperator, match="3 bits"):
        tg.compile(model)
