"""`tg.compare` and the commands, with an ONNX model as the subject or the reference."""

import json

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import numpy_helper
from onnxruntime import quantization

import tensorglass as tg
from tensorglass.cli.main import main

FEED = {"x": np.random.default_rng(1).standard_normal((8, 32)).astype(np.float32)}


def write_model(path, change=lambda weights: None, **settings):
    draw = np.random.default_rng(0)
    weights = {name: (draw.standard_normal((32, 32)) / 6).astype(np.float32) for name in ("w1", "w2", "w3", "w4")}
    change(weights)
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 17]>
        net (float[n,32] x) => (float[n,32] y) {
            a = MatMul (x, w1)
            first = Relu (a)
            second = MatMul (first, w2)
            third = MatMul (second, w3)
            y = MatMul (third, w4) }""")
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    onnx.save(model, path, **settings)
    return path


def quantize(source, style):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([FEED])

        def get_next(self):
            return next(self.feeds, None)

    path = source.with_name("quantized.onnx")
    if style == "dynamic":
        quantization.quantize_dynamic(source, path)
    else:
        settings = {"quant_format": quantization.QuantFormat[style], "activation_type": quantization.QuantType.QUInt8}
        quantization.quantize_static(source, path, Reader(), **settings)
    return path


@pytest.mark.parametrize("kind", [str, ort.InferenceSession, lambda x: ort.InferenceSession(x.read_bytes()), onnx.load])
def test_every_tensor_of_a_sound_model_agrees_with_onnx_runtime(kind, tmp_path):
    path = write_model(tmp_path / "m.onnx")
    comparison = tg.compare(tg.compile(path), kind(path), FEED)
    assert [layer.name for layer in comparison.layers] == ["a", "first", "second", "third", "y"]
    assert comparison.first is None and max(layer.error for layer in comparison.layers) < 1e-5


def test_a_changed_weight_is_blamed_on_its_layer(tmp_path):
    reference = write_model(tmp_path / "m.onnx", save_as_external_data=True)
    changed = write_model(tmp_path / "changed.onnx", lambda weights: weights["w2"].__imul__(1.1))
    comparison = tg.compare(changed, reference, FEED)
    assert [layer.name for layer in comparison.layers if layer.own_error > 1e-5] == ["second"]
    assert comparison.ranked[0] is comparison.first and list(comparison.first.weights) == ["w2"]


@pytest.mark.parametrize(("scale", "faulty"), [(2, None), (3, "y")])
def test_random_numbers_are_no_divergence_and_hide_none(scale, faulty):
    def model(scale):
        return onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
            net (float[8,32] x) => (float[8,32] y) <float k = {{{scale}}}> {{
                noise = RandomNormalLike (x)
                a = Add (x, noise)
                y = Mul (a, k) }}""")

    comparison = tg.compare(tg.compile(model(scale)), model(2), FEED)
    assert [layer.name for layer in comparison.layers] == ["a", "y"] and "'noise'" in comparison.notes[-1]
    assert (comparison.first and comparison.first.name) == faulty


def test_a_layer_that_only_moves_values_about_is_not_ranked():
    def model(scale):
        return onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
            net (float[8,32] x) => (float[32,8] y) <float k = {{{scale}}}> {{ a = Mul (x, k) y = Transpose (a) }}""")

    assert [layer.name for layer in tg.compare(tg.compile(model(2)), model(3), FEED).ranked] == ["a"]


@pytest.mark.parametrize("style", ["QDQ", "QOperator", "dynamic"])
def test_a_quantized_files_layers_are_ranked_by_the_error_that_each_adds(style, tmp_path):
    def add_outlier(weights):
        """Give one weight a huge value that meets only zeros, so that it coarsens its layer and no other."""
        weights["w1"][:, 0] = 0
        weights["w2"][0, 0] = 30

    original = write_model(tmp_path / "m.onnx", add_outlier)
    quantized = quantize(original, style)
    tg.compile(quantized).save(tmp_path / "m.tg")
    engine = tg.load(tmp_path / "m.tg")
    comparison = tg.compare(engine, original, FEED)
    worst, *others = comparison.ranked
    assert worst.name.startswith("second") and f"most error are '{worst.name}'" in str(comparison)
    assert len(others) >= 3 and worst.own_error > 5 * others[0].own_error
    assert comparison.layers[-1].error > 5 * comparison.layers[-1].own_error
    engine.save_report(tmp_path / "page.html", comparison)
    assert tg.compare(engine, quantized, FEED).first is None


def test_a_reference_that_does_not_fit_is_named(tmp_path):
    engine = tg.compile(write_model(tmp_path / "m.onnx"))
    header = '<ir_version: 9, opset_import: ["" : 17]> g'
    with pytest.raises(tg.InputError, match="takes x, but the reference takes p, q"):
        tg.compare(
            engine, onnx.parser.parse_model(f"{header} (float p, float q) => (float y) {{ y = Add (p, q) }}"), FEED
        )
    with pytest.raises(tg.InputError, match="ONNX Runtime can't run the reference"):
        tg.compare(engine, onnx.parser.parse_model(f"{header} (float[2] x) => (float[2] y) {{ y = Neg (x) }}"), FEED)
    with pytest.raises(tg.FileError, match="no file"):
        tg.compare(engine, tmp_path / "absent.onnx", FEED)


def test_the_commands_take_an_onnx_file(tmp_path, monkeypatch, capsys):
    def facts_of(command, status=0):
        assert main([*command.split(), "--json"]) == status
        return json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    write_model("m.onnx")
    write_model("changed.onnx", lambda weights: weights["w3"].__imul__(2))
    np.savez("in.npz", **FEED)
    assert facts_of("run m.onnx in.npz")["outputs"][0]["shape"] == [8, 32]
    assert facts_of("inspect m.onnx --html")["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 32]}]
    assert (tmp_path / "m.html").exists()
    assert facts_of("profile m.onnx --calls 1")["rows"]
    assert facts_of("compare m.onnx m.onnx")["first"] is None
    assert facts_of("compare changed.onnx m.onnx in.npz", status=3)["first"] == "third"


@pytest.mark.long
def test_bench_races_an_onnx_file(tmp_path, capsys):
    path = write_model(tmp_path / "m.onnx")
    assert main(["bench", str(path), "--rounds", "1", "--threads", "1", "--json"]) == 0
    results = json.loads(capsys.readouterr().out)["results"]
    assert list(results) == ["tensorglass", "onnxruntime", "openvino"]
    assert all("skipped" in x or (x["error"] < 1e-5 and x["latency_s"] > 0) for x in results.values())
