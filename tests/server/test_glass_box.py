"""A request can see its own tensors and no other's, and an operator can profile the live server."""

import base64

import numpy as np
import pytest
import torch
import tritonclient.http as triton
from support import encoder_decoders, language_models
from support.serving import HOST, finish, serving, wait_until

import tensorglass as tg
from tensorglass.events import tracing

COMPLETIONS = "/v1/completions"
NORM = "model.norm"
LAYER = "model.layers.0.input_layernorm"


def arrays(fields):
    return {
        name: np.frombuffer(base64.b64decode(x["data"]), x["dtype"]).reshape(x["shape"]) for name, x in fields.items()
    }


@pytest.fixture(scope="module")
def glass(llm, engine):
    with serving({"chat": llm, "scorer": engine}, glass_box=True, max_tensor_bytes=200_000) as endpoint:
        yield endpoint


def test_it_is_off_by_default(server):
    for path, body in (COMPLETIONS, {"prompt": "x", "tensors": [NORM]}), ("/glass-box/profile", {}):
        assert server.ask(path, body).json["error"]["code"] == "glass_box_off"
    assert server.ask("/glass-box/tensors/org/chat").status == 403


def test_a_request_gets_its_hidden_states_though_its_prompt_is_cached(glass, llm, causal_model):
    assert LAYER in glass.ask("/glass-box/tensors/chat").json["tensors"]
    prompt = list(range(50))
    tokens = prompt + llm.generate(prompt, 4)
    with glass.openai() as client:
        fields = {"model": "chat", "prompt": prompt, "max_tokens": 4, "extra_body": {"tensors": [LAYER, "output"]}}
        whole = client.completions.create(**fields).tensors
        *_, last = client.completions.create(**fields, stream=True)
    assert last.tensors == whole
    model, _ = causal_model
    expected = model(torch.tensor([tokens[:-1]]), output_hidden_states=True)
    got = arrays(whole)
    np.testing.assert_allclose(got[LAYER], model.model.layers[0].input_layernorm(expected.hidden_states[0]), atol=1e-5)
    np.testing.assert_allclose(got["output"].reshape(4, -1), expected.logits[0, -4:], atol=1e-4)


def test_requests_that_share_a_batch_and_preempt_each_other_see_only_their_own_rows(llm, valve, tmp_path):
    llm.save(tmp_path / "m.tg")
    cramped = tg.load(tmp_path / "m.tg", cache_bytes=6 * llm.usage.page_bytes, max_batch_tokens=24, threads=1)
    bodies = [{"prompt": [n] * (20 + n), "max_tokens": 30, "ignore_eos": True} for n in range(3)]
    bodies = [body | {"tensors": ["tokens", "*.mlp", "output"]} for body in bodies]
    with serving({"chat": cramped}, glass_box=True) as server:
        alone = [server.ask(COMPLETIONS, body).json["tensors"] for body in bodies]
        iterations = valve(cramped._runner, "run")
        connections = [server.begin(COMPLETIONS, body) for body in bodies]
        wait_until(lambda: cramped.queue.running + cramped.queue.waiting == 3)
        iterations.open()
        assert [finish(x).json["tensors"] for x in connections] == alone
    assert cramped.usage.preemptions
    for body, tensors in zip(bodies, alone, strict=True):
        assert arrays(tensors)["tokens"].tolist() == body["prompt"] + llm.generate(body["prompt"], 29, stop_tokens=())


@pytest.mark.parametrize(
    ("fields", "status", "message"),
    [
        ({"tensors": ["keys"]}, 400, "no rows that are this request's alone"),
        ({"tensors": ["model.nrm"]}, 400, "Did you mean 'model.norm'"),
        ({"tensors": [LAYER], "n": 2}, 400, "n is 1"),
        ({"tensors": [LAYER], "prompt": "x" * 1000}, 413, "max_tensor_bytes"),
    ],
)
@pytest.mark.filterwarnings("ignore:The budget")
def test_what_is_shared_unknown_or_too_large_is_refused(glass, llm, fields, status, message):
    answer = glass.ask(COMPLETIONS, {"prompt": "x", "max_tokens": 2} | fields)
    assert answer.status == status and message in answer.json["error"]["message"]
    wait_until(lambda: llm._engine._watch is None)


def test_the_rows_of_a_beam_search_are_refused(glass, llm, monkeypatch):
    monkeypatch.setitem(llm._maker._model_config.settings, "num_beams", 2)
    body = {"prompt": "x", "max_tokens": 4, "tensors": [LAYER]}
    assert "beams" in glass.ask(COMPLETIONS, body).json["error"]["message"]
    assert glass.ask(COMPLETIONS, body | {"temperature": 0}).status == 200


@pytest.mark.long
def test_an_encoder_decoder_gives_the_encoders_rows_and_the_decoders_logits():
    model = encoder_decoders.build("t5")
    translator = tg.LanguageModel(model, tokenizer=language_models.make_tokenizer("gpt2"), threads=1)
    (prompt,) = encoder_decoders.sources_of(7)
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "tensors": ["encoder.final_layer_norm", "output"]}
    with serving({"t5": translator}, glass_box=True) as server:
        hidden, logits = arrays(server.ask(COMPLETIONS, body).json["tensors"]).values()
    answer = [0, *translator.generate(prompt, 3, stop_tokens=())]
    with torch.no_grad():
        expected = model(torch.tensor([prompt]), decoder_input_ids=torch.tensor([answer]))
    np.testing.assert_allclose(hidden.reshape(7, -1), expected.encoder_last_hidden_state[0], atol=1e-4)
    np.testing.assert_allclose(logits.reshape(4, -1), expected.logits[0], atol=1e-3)


@pytest.mark.long
def test_an_embedding_request_gets_the_rows_of_its_own_texts(embedder, valve):
    name = next(x for x in embedder.tensor_names if x.endswith("embeddings"))
    bodies = [{"input": texts, "tensors": [name, "positions"]} for texts in (["a"], ["a stone", "b"], ["the river"])]
    with serving({"vectors": embedder}, glass_box=True) as server:
        alone = [server.ask("/v1/embeddings", body).json for body in bodies]
        batches = valve(embedder._loop._batcher, "_call_engine")
        connections = [server.begin("/v1/embeddings", body) for body in bodies]
        wait_until(lambda: len(embedder._loop._unfinished) == 3)
        batches.open()
        assert [finish(x).json for x in connections] == alone
    assert batches.calls < 3
    got = arrays(alone[1]["tensors"])
    assert got[name].shape[-2] == alone[1]["usage"]["prompt_tokens"] and (got["positions"] == 0).sum() == 2


def test_an_engines_inner_tensor_is_one_more_output(glass, plain_model):
    ids = triton.InferInput("ids", [2], "INT64").set_data_from_numpy(np.array([7, 2]))
    shift = triton.InferInput("shift", [2], "FP32").set_data_from_numpy(np.ones(2, "f4"))
    with triton.InferenceServerClient(f"{HOST}:{glass.port}") as client:
        result = client.infer("scorer", [ids, shift], outputs=[triton.InferRequestedOutput("table")])
    np.testing.assert_array_equal(result.as_numpy("table"), plain_model.table.weight[[7, 2]])


@pytest.mark.long
@pytest.mark.parametrize("form", ["table", "trace"])
def test_a_profile_covers_the_requests_of_its_seconds(glass, form):
    profiling = glass.begin("/glass-box/profile", {"seconds": 2, "format": form})
    wait_until(lambda: tracing.collector)
    assert glass.ask("/glass-box/profile", {}).status == 409
    request_id = glass.ask(COMPLETIONS, {"prompt": "Once"}).json["id"]
    assert ("model.layers.0" if form == "table" else request_id) in finish(profiling).body.decode()
