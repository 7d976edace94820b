"""`tensorglass serve` in a process of its own."""

import json
import os
import signal
import socket

import onnx
import pytest
from support import speech, text_models
from support.onnx_models import parse
from support.serving import HOST, finish, serve_command, wait_until

from tensorglass.cli.main import main

KEY = {"Authorization": "Bearer sesame"}


def is_refused(port):
    with socket.socket() as probe:
        return probe.connect_ex((HOST, port)) != 0


def test_sigterm_finishes_the_requests_in_flight_and_no_pytorch_is_needed(llm, tmp_path):
    llm.save(tmp_path / "chat.tg")
    log = tmp_path / "log"
    environment = os.environ | {"TENSORGLASS_API_KEY": "sesame"}
    arguments = (tmp_path / "chat.tg", "--threads", 1)
    with serve_command(log, *arguments, absent=("torch", "transformers", "onnx"), env=environment) as (process, server):
        assert server.ask("/v1/models").status == 401
        body = json.dumps({"model": "chat", "prompt": "Once", "max_tokens": 30}).encode()
        # Its last byte is held back, so it is sure to be in flight. The later request shows that it has arrived.
        connection = server.begin("/v1/completions", body[:-1], KEY | {"Content-Length": len(body)})
        wait_until(lambda: b"tensorglass_queue_length 1" in server.ask("/metrics", None, KEY).body)
        process.send_signal(signal.SIGTERM)
        wait_until(lambda: is_refused(server.port))
        connection.send(body[-1:])
        answer = finish(connection)
        assert process.wait(60) == 0
    assert answer.json["choices"][0]["text"] == llm.generate("Once", 30)
    assert f"{answer.json['id']} POST /v1/completions 200" in log.read_text()


@pytest.mark.long
def test_every_saved_task_is_served_without_pytorch(llm, embedder, reranker, transcriber, engine, tmp_path):
    models = {"generate": llm, "embed": embedder, "rerank": reranker, "transcribe": transcriber, "infer": engine}
    for name, model in models.items():
        model.save(tmp_path / f"{name}.tg")
    onnx.save(parse("g (float[n] x) => (float[n] y) { y = Neg(x) }"), tmp_path / "model.onnx")
    files = [*(tmp_path / f"{name}.tg" for name in models), f"negate={tmp_path / 'model.onnx'}"]
    sound = speech.sound_file(speech.babble(1))
    with serve_command(tmp_path / "log", *files, "--threads", 1, absent=("torch", "transformers")) as (_, server):
        with server.openai() as client:
            assert {x.id: x.task for x in client.models.list()} == {x: x for x in models} | {"negate": "infer"}
            assert client.embeddings.create(model="embed", input="a").data[0].embedding == embedder.encode("a").tolist()
            heard = client.audio.transcriptions.create(model="transcribe", file=sound)
            assert heard.text == transcriber.transcribe(sound).text.strip()
        ranked = server.ask("/v1/rerank", {"query": "a", "documents": ["b"]}).json
        assert ranked["results"][0]["relevance_score"] == reranker.predict(("a", "b"))
        call = {"inputs": [{"name": "x", "datatype": "FP32", "shape": [2], "data": [1, -2]}]}
        assert server.ask("/v2/models/negate/infer", call).json["outputs"][0]["data"] == [-1, 2]


@pytest.mark.long
def test_a_folders_task_is_detected_and_its_generation_defaults_are_used(causal_model, llm, tmp_path):
    for part in causal_model:
        part.save_pretrained(tmp_path / "chat")
    defaults = tmp_path / "chat/generation_config.json"
    own = {"do_sample": True, "temperature": 0.7, "top_k": 5, "repetition_penalty": 1.5}
    defaults.write_text(json.dumps(json.loads(defaults.read_text()) | own))
    text_models.sentence_model(tmp_path / "bare").save(str(tmp_path / "vectors"), create_model_card=False)
    with serve_command(tmp_path / "log", tmp_path / "chat", tmp_path / "vectors", "--threads", 1) as (_, server):
        assert [(x["id"], x["task"]) for x in server.ask("/v1/models").json["data"]] == [
            ("chat", "generate"),
            ("vectors", "embed"),
        ]
        sampled = server.ask("/v1/completions", {"prompt": "Once", "seed": 1}).json["choices"][0]["text"]
        greedy = server.ask("/v1/completions", {"prompt": "Once", "temperature": 0}).json["choices"][0]["text"]
    assert sampled == llm.generate("Once", 16, seed=1, temperature=0.7, top_k=5, repetition_penalty=1.5)
    assert greedy == llm.generate("Once", 16, repetition_penalty=1.5)


def test_a_mistake_in_the_command_takes_one_line(capsys, tmp_path):
    with socket.create_server((HOST, 0)) as taken:
        mistakes = {
            "already in use": ["a.tg", "--port", str(taken.getsockname()[1])],
            "Two models would be named 'a'": ["a.tg", "other/a.onnx", "--port", "0"],
            "API key": ["a.tg", "--api-key", "", "--port", "0"],
            "absent.tg": [str(tmp_path / "absent.tg"), "--port", "0"],
        }
        for message, arguments in mistakes.items():
            assert main(["serve", *arguments]) == 1
            (line,) = capsys.readouterr().err.splitlines()
            assert message in line
