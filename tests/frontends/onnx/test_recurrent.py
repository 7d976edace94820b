import numpy as np
import pytest
from support.helpers import kernel_kinds
from support.onnx_models import Fixed, assert_results, check_node, floats, one_node, onnx_runtime

import tensorglass as tg

long = pytest.mark.long
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
X = floats(6, 4, 3)
LENGTHS = np.int32([4, 6, 0, 1])
FEATURES = 19
BOTH = {"direction": "bidirectional"}


def layer(kind, lengths=None, peepholes=False, **attributes):
    """Make the operands and the settings of a layer over `X`."""
    runs = 2 if attributes.get("direction") == "bidirectional" else 1
    rows = GATES[kind] * FEATURES
    weights = [Fixed(floats(runs, *shape) / 3) for shape in [(rows, 3), (rows, FEATURES), (2 * rows,)]]
    states = floats(2 if kind == "LSTM" else 1, runs, 4, FEATURES)
    operands = [X, *weights, lengths, *states, *[Fixed(floats(runs, 3 * FEATURES))] * peepholes]
    return operands, {"hidden_size": FEATURES, "outputs": 1 + len(states), **attributes}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("LSTM", {"lengths": LENGTHS, "peepholes": True, "clip": 0.7, **BOTH}),
        ("GRU", {"lengths": LENGTHS, "direction": "reverse"}),
        ("RNN", {"activations": ["LeakyRelu"], "activation_alpha": [0.3], "activation_beta": [0.0], "clip": 1.5}),
        pytest.param("LSTM", {"lengths": Fixed(LENGTHS), "input_forget": 1}, marks=long),
        pytest.param(
            "LSTM", {"activations": ["HardSigmoid", "Softsign", "Elu", "Sigmoid", "Relu", "Tanh"], **BOTH}, marks=long
        ),
        pytest.param("GRU", {"clip": 0.5, **BOTH}, marks=long),
        pytest.param("GRU", {"lengths": LENGTHS, "linear_before_reset": 1, "clip": 0.9, **BOTH}, marks=long),
        pytest.param(
            "GRU",
            {
                "activations": ["HardSigmoid", "ScaledTanh"],
                "activation_alpha": [0.3, 0.8],
                "activation_beta": [0.4, 2.0],
            },
            marks=long,
        ),
        pytest.param("RNN", {"lengths": np.int32([4, 6, 2, 1]), "activations": ["Relu", "Tanh"], **BOTH}, marks=long),
    ],
)
def test_lengths_and_attributes(kind, settings):
    operands, attributes = layer(kind, **settings)
    assert "recurrence" in kernel_kinds(check_node(kind, *operands, **attributes))


def test_a_saved_layer_serves_any_lengths_and_ignores_what_pads_them(tmp_path):
    operands, attributes = layer("GRU", LENGTHS, activations=["Softsign", "Tanh"] * 2, **BOTH)
    model, feed = one_node("GRU", *operands, dynamic=[0], **attributes)
    tg.compile(model).save(tmp_path / "a.tg")
    engine = tg.load(tmp_path / "a.tg", trust_code=False)
    feed |= {"x0": X[:3].copy(), "x4": np.int32([1, 3, 2, 3])}
    want = onnx_runtime(model, feed)
    feed["x0"][1:, 0] = np.nan
    assert_results(engine(**feed), want)
    for length in 4, -1:
        with pytest.raises(tg.TensorglassError, match="GRU"):
            engine(**feed | {"x4": np.int32([1, length, 2, 3])})
