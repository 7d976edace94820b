"""An engine describes its flat tensors, and can be called by their names."""

import numpy as np
import pytest
import torch
from support.onnx_models import parse

import tensorglass as tg


def test_nested_arguments_and_results_go_by_their_paths(tmp_path):
    def model(pair, scale):
        return {"sum": pair[0] + pair[1] * scale, "turned": pair[0].t() > 0}

    rows = {0: torch.export.Dim("rows")}
    tg.compile(model, ((torch.ones(4, 3), torch.ones(3)), 2), dynamic_shapes=((rows, None), None)).save(
        tmp_path / "m.tg"
    )
    engine = tg.load(tmp_path / "m.tg")
    assert engine.inputs == [("pair[0]", "float32", (None, 3)), ("pair[1]", "float32", (3,))]
    assert engine.outputs == [("output.sum", "float32", (None, 3)), ("output.turned", "bool", (3, None))]

    x, y = np.arange(-7, 8, dtype="f4").reshape(5, 3), np.ones(3, "f4")
    results = engine.run_named({"pair[1]": y, "pair[0]": x})
    assert {name: z.tolist() for name, z in results.items()} == {
        "output.sum": (x + 2).tolist(),
        "output.turned": (x.T > 0).tolist(),
    }
    with pytest.raises(tg.InputError, match=r"inputs are \['pair\[0\]', 'pair\[1\]'\], and the call has \['x'\]"):
        engine.run_named({"x": x})


def test_an_onnx_model_keeps_its_declared_inputs_through_its_specializations():
    engine = tg.compile(parse("g (float[n] x, int64[1] axes) => (float[a, b] y) { y = Unsqueeze(x, axes) }"))
    declared = [("x", "float32", (None,)), ("axes", "int64", (1,))]
    assert (engine.inputs, engine.outputs) == (declared, [("y", None, None)])
    assert engine.run_named({"x": np.ones(3, "f4"), "axes": np.array([0])})["y"].shape == (1, 3)
    assert engine.inputs == declared
    assert engine.outputs[0].dtype == "float32"
