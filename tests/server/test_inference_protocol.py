"""Triton's own client runs plain engines through `/v2`."""

import json

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from support.onnx_models import parse
from support.serving import HOST, serving
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

import tensorglass as tg

MODEL = "org/scorer"
FEED = {"ids": np.array([3, 1, 4, 1, 5]), "shift": np.array([0.5, -1], "f4")}


def as_inputs(feed, is_binary=True):
    inputs = [triton.InferInput(name, list(x.shape), np_to_triton_dtype(x.dtype)) for name, x in feed.items()]
    return [each.set_data_from_numpy(x, is_binary) for each, x in zip(inputs, feed.values(), strict=True)]


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(f"{HOST}:{server.port}") as client:
        yield client


def test_the_server_and_its_models_are_described(client):
    assert client.is_server_live() and client.is_server_ready()
    assert client.is_model_ready(MODEL) and client.is_model_ready(MODEL, "1")
    assert not client.is_model_ready("absent") and not client.is_model_ready(MODEL, "2")
    assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
    metadata = client.get_model_metadata(MODEL)
    assert [tuple(x.values()) for x in metadata["inputs"] + metadata["outputs"]] == [
        ("ids", "INT64", [-1]),
        ("shift", "FP32", [2]),
        ("output.scores", "FP32", [-1, 2]),
        ("output.signs", "BOOL", [-1, 2]),
    ]


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
def test_binary_tensors_keep_their_bits(client, engine, plain_model, compression):
    result = client.infer(MODEL, as_inputs(FEED), "1", request_id="mine", request_compression_algorithm=compression)
    assert result.get_response()["id"] == "mine"
    for name, expected in engine(**FEED).items():
        assert result.get_output(f"output.{name}")["parameters"]["binary_data_size"] == expected.nbytes
        np.testing.assert_array_equal(result.as_numpy(f"output.{name}"), expected, strict=True)
    eager = plain_model(*map(torch.from_numpy, FEED.values()))["scores"]
    np.testing.assert_allclose(result.as_numpy("output.scores"), eager, atol=1e-6)


def test_json_and_binary_tensors_mix(client, engine):
    inputs = as_inputs({"shift": FEED["shift"]}, is_binary=False) + as_inputs({"ids": FEED["ids"]})
    outputs = [triton.InferRequestedOutput("output.signs"), triton.InferRequestedOutput("output.scores", False)]
    result = client.infer(MODEL, inputs, outputs=outputs)
    assert [x["name"] for x in result.get_response()["outputs"]] == ["output.signs", "output.scores"]
    assert "data" in result.get_output("output.scores")
    np.testing.assert_array_equal(result.as_numpy("output.scores"), engine(**FEED)["scores"], strict=True)


def test_an_onnx_model_takes_each_size_and_keeps_nan():
    engine = tg.compile(parse("g (float16[n] x, bool[n] keep) => (float16[n] y) { y = Where(keep, x, x) }"))
    with serving({"m": engine}) as server, triton.InferenceServerClient(f"{HOST}:{server.port}") as client:
        for x in np.array([1.5, np.nan, -np.inf], "f2"), np.array([], "f2"):
            for is_binary in True, False:
                outputs = [triton.InferRequestedOutput("y", is_binary)]
                result = client.infer("m", as_inputs({"x": x, "keep": x > 0}), outputs=outputs)
                np.testing.assert_array_equal(result.as_numpy("y"), x)


@pytest.mark.parametrize(
    ("feed", "outputs", "message"),
    [
        ({"ids": FEED["ids"]}, [], "inputs are"),
        (FEED | {"shift": np.ones(3, "f4")}, [], "Dimension 0 must be 2"),
        (FEED | {"shift": np.ones(2)}, [], "float64"),
        (FEED | {"ids": np.array([3, 10])}, [], "[Ii]ndex"),
        (FEED | {"ids": np.array([b"x"], object)}, [], "BYTES"),
        (FEED, ["table"], "no output 'table'"),
    ],
)
def test_a_bad_call_gets_tritons_form_of_error(client, feed, outputs, message):
    with pytest.raises(InferenceServerException, match=message) as raised:
        client.infer(MODEL, as_inputs(feed), outputs=[*map(triton.InferRequestedOutput, outputs)])
    assert raised.value.status() == "400"


def test_no_request_can_load_a_model_or_name_shared_memory(client):
    with pytest.raises(InferenceServerException) as raised:
        client.load_model("other")
    assert raised.value.status() == "404"
    with pytest.raises(InferenceServerException, match="shared_memory_"):
        client.infer(MODEL, [x.set_shared_memory("region", 8) for x in as_inputs(FEED)])


@pytest.mark.parametrize(
    ("changes", "binary", "message"),
    [
        ({"data": [[1, 2], [3]]}, b"", "and 3 values"),
        ({"data": [1, 2.5]}, b"", "no INT64"),
        ({"data": [1, 1 << 63]}, b"", "no INT64"),
        ({"data": [1, "2"]}, b"", "no INT64"),
        ({"data": [1, 1e39], "datatype": "FP32"}, b"", "no FP32"),
        ({"data": [], "shape": [0, 1 << 62, 1 << 62]}, b"", "can't have the shape"),
        ({"data": [1, 2], "shape": [-2]}, b"", "inputs[0].shape[0]"),
        ({}, b"", "either data"),
        ({"parameters": {"binary_data_size": 16}}, bytes(9), "takes 16 bytes, not 9"),
        ({"parameters": {"binary_data_size": 16}}, bytes(17), "belong to no input"),
    ],
)
def test_a_malformed_tensor_is_refused(server, changes, binary, message):
    text = json.dumps({"inputs": [{"name": "ids", "datatype": "INT64", "shape": [2]} | changes]}).encode()
    answer = server.ask(f"/v2/models/{MODEL}/infer", text + binary, {"Inference-Header-Content-Length": len(text)})
    assert answer.status == 400 and message in answer.json["error"]
